"""What the console shows of a model's live traffic: its timeline, what moved, and the records."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field, model_validator
from sqlalchemy import select

from whyphi.cohorts.columns import PHI, VALUE
from whyphi.cohorts.comparison import compare
from whyphi.cohorts.index import Snapshot
from whyphi.cohorts.summary import summarise
from whyphi.cohorts.timeline import (
    ALERT_BASELINE,
    ALERT_PERIOD,
    LENGTHS,
    Period,
    Step,
    Timeline,
    build_timeline,
    highest,
    is_alike,
    main_part,
    parts_of,
    with_basis,
)
from whyphi.records.record import PayloadReader
from whyphi.records.search import as_record
from whyphi.registry.resolve import find_version
from whyphi.schemas.base import Request
from whyphi.schemas.cohorts import Cohort, Comparison
from whyphi.schemas.errors import NotFound, invalid_field
from whyphi.schemas.importance import ModelImportance, SurveyedRows
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ExplanationRecord
from whyphi.schemas.registry import ModelVersion, RegisteredModel
from whyphi.service.core import Service, use_case
from whyphi.service.models.registry import read_model
from whyphi.service.records.cohorts import settle
from whyphi.shapley.arrays import Floats
from whyphi.store.tables import records

RECORDS_PER_PAGE, MOST_PAGES = 50, 200
_CHART_ROWS, _CHART_CELLS = 500, 50_000


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9000:
        raise ValueError("give a time from 1970 to 8999")
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)


_Moment = Annotated[datetime, AfterValidator(_in_utc)]


class PeriodChoice(Request):
    """With nothing chosen it is the latest period. A baseline is by default the period before."""

    by: Step | None = None
    view: Literal["alert"] | None = None  # the periods that the metrics compare
    since: _Moment | None = None
    until: _Moment | None = None
    baseline_since: _Moment | None = None
    baseline_until: _Moment | None = None

    @model_validator(mode="after")
    def _has_whole_periods(self) -> Self:
        for start, end in ((self.since, self.until), (self.baseline_since, self.baseline_until)):
            if (start or end) and not (start and end and start < end):
                raise ValueError("a period needs a start, and an end after it")
        return self


class Side(NamedTuple):
    period: Period
    cohort: Cohort  # of one basis, if it has any decision
    left_out: int  # the period's decisions that have another basis


class Traffic(NamedTuple):
    model: RegisteredModel
    timeline: Timeline
    baseline: Side
    current: Side
    comparison: Comparison


@use_case("investigate", "cohorts")
def view_traffic(
    service: Service, caller: Caller, name: str, cohort: Cohort, choice: PeriodChoice
) -> Traffic | None:
    """A model's timeline and a comparison of two periods, or None if there is no decision.

    `cohort` narrows both periods, and has no times.
    """
    model = read_model(service, caller, name)
    cohort, now = settle(cohort, model, caller), datetime.now(UTC).replace(microsecond=0)
    snapshot = service.decisions.snapshot(name)

    def timeline_to(end: datetime, step: Step | None) -> Timeline | None:
        return build_timeline(snapshot, cohort.model_copy(update={"until": end}), step)

    # One decision that is dated years ahead must not become the latest period.
    if (timeline := timeline_to(now + ALERT_PERIOD, choice.by)) is None:
        return None
    if choice.until and choice.until <= timeline.bars[0].period.since:
        end = choice.until + LENGTHS[timeline.step] * (len(timeline.bars) // 4)
        timeline = timeline_to(end, timeline.step) or timeline

    before, after = timeline.latest_periods()
    if choice.since and choice.until:
        after = Period(choice.since, choice.until)
        length = min(after.until - after.since, after.since - datetime.fromtimestamp(0, UTC))
        before = Period(after.since - length, after.since)
    elif choice.view == "alert":
        after = Period(now - ALERT_PERIOD, now)
        before = Period(after.since - ALERT_BASELINE, after.since)
    if choice.baseline_since and choice.baseline_until:
        before = Period(choice.baseline_since, choice.baseline_until)

    baseline, current = _sides(snapshot, cohort, before, after)
    groups = {version.version: version.groups for version in model.versions}
    sides = snapshot.tables(baseline.cohort), snapshot.tables(current.cohort)
    found = compare(*sides, groups, snapshot.pause)
    return Traffic(model, timeline, baseline, current, found)


def _sides(snapshot: Snapshot, cohort: Cohort, before: Period, after: Period) -> list[Side]:
    """Each period's largest part. The baseline's must measure what the current one does."""
    sides: list[Side] = []
    wanted = None
    for period in (after, before):
        whole = cohort.model_copy(update=period._asdict())
        figures = summarise(snapshot.tables(whole))
        parts = [p for p in parts_of(figures) if wanted is None or is_alike(p.basis, wanted)]
        count = parts[0].count if parts else 0
        wanted = parts[0].basis if parts else wanted
        narrowed = with_basis(whole, wanted) if wanted else whole
        sides.insert(0, Side(period, narrowed, figures.count - count))
    return sides


class RowChoice(Request):
    """Which of a cohort's decisions to list, and in what order. By default, all, latest first."""

    feature: str | None = None  # those that have `value` for it
    value: str | None = None  # None is a missing value
    player: str | None = None  # ordered by its phi
    order: Literal["highest", "lowest"] = "highest"
    page: int = Field(default=1, ge=1, le=MOST_PAGES)

    def key(self, table: pa.Table) -> Floats:
        if self.player is None:
            return np.asarray(table["time"].to_numpy(), float)
        phi: Floats = table[PHI + self.player].to_numpy()
        return phi if self.order == "highest" else -phi

    def keep(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        needed = {kind + name for kind, name in ((VALUE, self.feature), (PHI, self.player)) if name}
        for table in tables:
            if needed <= set(table.column_names):
                yield (
                    table.filter(self._fits(table[VALUE + self.feature])) if self.feature else table
                )

    def _fits(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if self.value is None:
            return column.is_null()
        try:
            wanted = float(self.value) if pa.types.is_floating(column.type) else self.value
        except ValueError:
            raise invalid_field("value", "This feature takes a number.") from None
        return pc.equal(column, wanted)


@use_case("investigate", "cohorts")
def list_decisions(
    service: Service, caller: Caller, name: str, cohort: Cohort, choice: RowChoice
) -> tuple[list[ExplanationRecord], int]:
    """One page of a cohort's decisions, and how many there are in all."""
    model = read_model(service, caller, name)
    cohort = settle(cohort, model, caller)
    snapshot = service.decisions.snapshot(name)
    total = sum(map(len, choice.keep(snapshot.tables(cohort))))
    stop = choice.page * RECORDS_PER_PAGE
    positions = highest(choice.keep(snapshot.tables(cohort)), choice.key, stop)
    return _read(service, model, positions[stop - RECORDS_PER_PAGE :]), total


class LiveOverview(NamedTuple):
    version: ModelVersion
    importance: ModelImportance  # over every decision
    sample: list[ExplanationRecord]

    def of_sample(self) -> ModelImportance:
        """The same, labelled for a chart that has a dot for each record of the sample."""
        count, total = len(self.sample), self.importance.rows.count
        if count == total:
            return self.importance
        description = f"a sample of {count:,}, from {self.importance.rows.description}"
        rows = SurveyedRows(count=count, sampled=True, description=description)
        return self.importance.model_copy(update={"rows": rows})


@use_case("investigate", "cohorts")
def live_overview(service: Service, caller: Caller, name: str, cohort: Cohort) -> LiveOverview:
    """An overview of the cohort's commonest basis, since unlike decisions can't be averaged."""
    model = read_model(service, caller, name)
    cohort = settle(cohort, model, caller)
    snapshot = service.decisions.snapshot(name)
    part, sample = main_part(snapshot.tables(cohort)), []
    if part and part.basis:
        count = min(_CHART_ROWS, max(_CHART_CELLS // len(part.players), 50))
        tables = snapshot.tables(with_basis(cohort, part.basis))
        sample = _read(service, model, highest(tables, _scrambled, count))
    if not (part and sample):
        raise NotFound("No decision is in this period.")
    # If any is an estimate, the caption must not say that all are exact.
    labelled = min(sample, key=lambda record: record.explainer.exact)
    importance = ModelImportance(
        **{key: getattr(labelled, key) for key in ("model", "background", "output", "explainer")},
        rows=SurveyedRows(
            count=part.count,
            sampled=False,
            description=f"all {part.count:,} decisions of the period",
        ),
        importance={player: each.mean_abs_phi for player, each in part.players.items()},
        importance_error=None,
    )
    return LiveOverview(find_version(model, str(labelled.model.version)), importance, sample)


def _scrambled(table: pa.Table) -> Floats:
    """A key that spreads a sample evenly over the records, and is the same on every replica."""
    return np.asarray(table["position"].to_numpy() * (5**0.5 / 2) % 1)


def _read(
    service: Service, model: RegisteredModel, positions: list[int]
) -> list[ExplanationRecord]:
    """In the order given, less any that has just been erased."""
    columns = records.c["position", "id", "payload"]
    query = select(*columns).where(records.c.position.in_(positions), records.c.salt.is_not(None))
    with service.database.read() as connection:
        reader = PayloadReader(connection)
        contents = {at: reader.content(*stored) for at, *stored in connection.execute(query).all()}
    found = [as_record("explanation", each) for each in filter(None, map(contents.get, positions))]
    versions = {version.version: version for version in model.versions}
    return [
        ExplanationRecord(**versions[record["model"]["version"]].record_as_written(record))
        for record in found
    ]
