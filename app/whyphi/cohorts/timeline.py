"""A model's decisions over time, the two periods to compare at first, and the rows behind them."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from whyphi.cohorts.columns import as_text
from whyphi.cohorts.gaps import FEWEST_DECISIONS
from whyphi.cohorts.index import Snapshot
from whyphi.cohorts.summary import summarise
from whyphi.schemas.cohorts import Averages, Basis, Cohort, CohortFigures
from whyphi.shapley.arrays import Floats

Step = Literal["hour", "day"]

ALERT_PERIOD, ALERT_BASELINE = timedelta(hours=1), timedelta(days=1)
"""The metrics compare the latest period of this length with the baseline just before it."""

LENGTHS: dict[Step, timedelta] = {"hour": timedelta(hours=1), "day": timedelta(days=1)}
_BARS = 48
_EPOCH = datetime.fromtimestamp(0, UTC)


class Period(NamedTuple):
    since: datetime
    until: datetime


class Bar(NamedTuple):
    period: Period
    count: int = 0  # type: ignore[assignment]
    adverse_rate: float | None = None
    score: float | None = None  # the mean of its largest part that has the timeline's quantity
    warning_rate: float | None = None  # warnings for each decision


class Timeline(NamedTuple):
    step: Step
    bars: list[Bar]
    basis: Basis  # whose scale and target the scores have

    def latest_periods(self) -> tuple[Period, Period]:
        """The last bar and the one before. Each takes in earlier bars while it is too small."""
        periods, stop = [], len(self.bars)
        for fewest_left in (1, 0):
            start, count = stop, 0
            while start > fewest_left and count < FEWEST_DECISIONS:
                start -= 1
                count += self.bars[start].count
            if count < FEWEST_DECISIONS:
                start = stop - 1
            periods.append(Period(self.bars[start].period.since, self.bars[stop - 1].period.until))
            stop = start
        return periods[1], periods[0]


def build_timeline(snapshot: Snapshot, cohort: Cohort, step: Step | None) -> Timeline | None:
    """The bars that end with the cohort's latest decision. None if it has no decision.

    Without a `step` they are hours, unless the last two days have too few decisions for that.
    """
    latest = max((table["time"].to_numpy().max() for table in snapshot.tables(cohort)), default=-1)
    if latest < 0:
        return None
    by = step or "hour"
    length = LENGTHS[by]
    end = _EPOCH + (timedelta(milliseconds=int(latest)) // length + 1) * length
    window = cohort.model_copy(update={"since": end - _BARS * length})
    summary = summarise(snapshot.tables(window), by)
    groups = {_moment(key): group for key, group in (summary.groups or {}).items()}
    if step is None and summary.count < FEWEST_DECISIONS * len(groups) / 2 and len(groups) > 2:
        return build_timeline(snapshot, cohort, "day")
    # A stray decision of another scale, alone in the last bar, must not hide the others' scores.
    sizeable = (groups[at] for at in sorted(groups)[::-1] if groups[at].count >= FEWEST_DECISIONS)
    basis = parts_of(next(sizeable, summary))[0].basis
    assert basis is not None
    count = max((end - min(groups)) // length, _BARS // 2)
    periods = [Period(end - n * length, end - (n - 1) * length) for n in range(count, 0, -1)]
    return Timeline(by, [_bar(each, groups.get(each.since), basis) for each in periods], basis)


def _moment(key: str) -> datetime:
    return datetime.fromisoformat(key).replace(tzinfo=UTC)


def _bar(period: Period, figures: CohortFigures | None, basis: Basis) -> Bar:
    if figures is None:
        return Bar(period)
    scores = (part.mean_prediction for part in parts_of(figures) if is_alike(part.basis, basis))
    warning_rate = sum(figures.warnings.values()) / figures.count
    return Bar(period, figures.count, figures.adverse_rate, next(scores, None), warning_rate)


def parts_of(figures: CohortFigures) -> list[Averages]:
    """The decisions of each basis, the largest part first."""
    return figures.parts or ([figures] if figures.count else [])


def main_part(tables: Iterable[pa.Table]) -> Averages | None:
    return next(iter(parts_of(summarise(tables))), None)


def is_alike(one: Basis | None, other: Basis) -> bool:
    """Whether their predictions measure the same thing."""
    quantity = other.scale, other.unit, other.target
    return one is not None and (one.scale, one.unit, one.target) == quantity


def with_basis(cohort: Cohort, basis: Basis) -> Cohort:
    """The cohort's decisions that have this basis."""
    return cohort.model_copy(
        update={
            "version": str(basis.version),
            "background": basis.background_sha256,
            "scale": basis.scale,
            "target": None if basis.target is None else as_text(basis.target),
        }
    )


def highest(tables: Iterable[pa.Table], key: Callable[[pa.Table], Floats], count: int) -> list[int]:
    """The positions of the `count` rows with the highest keys, in order. Ties go to the latest."""
    keys, positions = np.empty(0), np.empty(0, np.int64)
    for table in tables:
        keys = np.concatenate([keys, key(table)])
        positions = np.concatenate([positions, table["position"].to_numpy()])
        if len(keys) > count:
            is_near = keys >= np.partition(keys, -count)[-count]
            keys, positions = keys[is_near], positions[is_near]
        order = np.lexsort((-positions, -keys))[:count]
        keys, positions = keys[order], positions[order]
    return [*map(int, positions)]
