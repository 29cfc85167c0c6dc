"""The gauges of each model's last hour: its mean score, and its largest shift from the day before.

They come from a sample of the store, so every worker and replica sees all the traffic, a restart
loses nothing, and an erased record is gone from the next measurement. The work for a model has a
bound, whatever its volume, and none is done unless someone scrapes.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import Connection, select

from whyphi.cohorts import columns
from whyphi.cohorts.comparison import Groups, compare
from whyphi.cohorts.gaps import FEWEST_DECISIONS
from whyphi.cohorts.stored import STORED_COLUMNS, version_tables
from whyphi.cohorts.timeline import ALERT_BASELINE, ALERT_PERIOD, main_part, with_basis
from whyphi.records.record import PayloadReader
from whyphi.records.search import StoredRow
from whyphi.registry.reading import list_models, read_model
from whyphi.schemas.cohorts import Basis, Cohort
from whyphi.schemas.errors import Unavailable
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import RegisteredModel
from whyphi.store.database import Database
from whyphi.store.ids import first_id_at
from whyphi.store.tables import records

SLICES = 12
"""A period with too many records is sampled: the latest of each of this many equal slices."""
ROWS_PER_SLICE = 100
_CELLS_PER_SLICE = 10_000  # so fewer rows of a wide model
# A comparison may raise a false alarm once in a hundred, which is too often for one every minute.
_STANDARD_ERRORS = 4
_FRESH_SECONDS, _STALE_SECONDS = 60, 300
_SECONDS_PER_SCRAPE = 2  # the models that this leaves out are the first of the next scrape


class LastHour(NamedTuple):
    basis: Basis
    score: float
    player: str  # the one that shifted most, or "" if none did
    shift: float | None  # in standard deviations of the baseline's score; None if it is too small


def measure(tables: Sequence[pa.Table], now: datetime, groups: Groups) -> LastHour | None:
    """Measure the last hour's shift, on its commonest basis. None if it has too few decisions."""

    def rows(cohort: Cohort) -> list[pa.Table]:
        return [found for table in tables if len(found := columns.select(table, cohort))]

    start = now - ALERT_PERIOD
    hour = Cohort(since=start, until=now)
    part = main_part(rows(hour))
    if part is None or part.count < FEWEST_DECISIONS:
        return None
    assert part.basis is not None
    assert part.mean_prediction is not None
    reading = LastHour(part.basis, part.mean_prediction, "", None)
    baseline = rows(with_basis(Cohort(since=start - ALERT_BASELINE, until=start), part.basis))
    found = compare(baseline, rows(with_basis(hour, part.basis)), groups)
    if found.too_small:
        return reading

    def spread(column: str) -> float:
        return float(np.concatenate([table[column].to_numpy() for table in baseline]).std())

    noise = (1 / found.baseline.count + 1 / found.current.count) ** 0.5
    for each in (each for each in found.players if each.shifted):
        if each.distance > _STANDARD_ERRORS * noise * spread(columns.PHI + each.player):
            unit = spread("prediction")
            return reading._replace(
                player=each.player, shift=each.distance / unit if unit else np.inf
            )
    return reading._replace(shift=0.0)


class ShiftGauges:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._measuring = threading.Lock()
        self._readings: dict[str, tuple[float, LastHour | None]] = {}  # with the time of each

    def collect(self, caller: Caller) -> list[GaugeMetricFamily]:
        """Measure again the caller's models that are due, unless another scrape is doing so."""
        if self._measuring.acquire(blocking=False):
            try:
                with suppress(Unavailable):
                    self._refresh(caller)
            finally:
                self._measuring.release()
        scores = GaugeMetricFamily(
            "whyphi_mean_score",
            "Mean prediction in a sample of the last hour.",
            labels=["model", "version", "scale", "target"],
        )
        shifts = GaugeMetricFamily(
            "whyphi_largest_shift",
            "Of a player's phi in the last hour, in standard deviations of the score before.",
            labels=["model", "player"],
        )
        for name, (moment, reading) in sorted(self._readings.copy().items()):
            if reading and time.monotonic() - moment < _STALE_SECONDS:
                basis = reading.basis
                target = "" if basis.target is None else columns.as_text(basis.target)
                scores.add_metric([name, str(basis.version), basis.scale, target], reading.score)
                if reading.shift is not None:
                    shifts.add_metric([name, reading.player], reading.shift)
        return [scores, shifts]

    def _refresh(self, caller: Caller) -> None:
        start = time.monotonic()
        with self._database.read() as connection:
            names = [each.name for each in list_models(connection) if caller.reaches(each.name)]
        for last, name in sorted((self._readings.get(n, (-np.inf,))[0], n) for n in names):
            if start - last < _FRESH_SECONDS or time.monotonic() - start > _SECONDS_PER_SCRAPE:
                break
            self._readings[name] = start, self._read(name)

    def _read(self, name: str) -> LastHour | None:
        now = datetime.now(UTC)
        with self._database.read() as connection:
            model = read_model(connection, name)
            payloads = [*_sample(connection, model, now, ALERT_PERIOD)]
            if len(payloads) < FEWEST_DECISIONS:
                return None
            payloads += _sample(connection, model, now - ALERT_PERIOD, ALERT_BASELINE)
            features = {version.version: version.features for version in model.versions}
            # A version may have been registered since the model was read.
            known = (each for each in payloads if each.version in features)
            tables = version_tables(PayloadReader(connection), known, features)
        groups = {version.version: version.groups for version in model.versions}
        return measure([*tables.values()], now, groups)


def _sample(
    connection: Connection, model: RegisteredModel, end: datetime, length: timedelta
) -> Iterator[StoredRow]:
    """The `STORED_COLUMNS` of some of the explanations recorded in a period."""
    width = max(len(version.features) for version in model.versions)
    limit = min(ROWS_PER_SLICE, max(_CELLS_PER_SLICE // width, FEWEST_DECISIONS))
    edges = [first_id_at(end - length * step / SLICES) for step in range(SLICES + 1)]
    wanted = select(*records.c[STORED_COLUMNS]).where(
        records.c.model == model.name,
        records.c.salt.is_not(None),
        records.c.kind == "explanation",
        records.c.derived_from.is_(None),
    )
    whole = wanted.where(records.c.id >= edges[-1], records.c.id < edges[0])
    one_too_many = (
        whole.with_only_columns(records.c.id).order_by(records.c.id).offset(limit * SLICES)
    )
    if connection.scalar(one_too_many.limit(1)) is None:
        edges, limit = [edges[0], edges[-1]], limit * SLICES
    for stop, start in pairwise(edges):
        query = wanted.where(records.c.id >= start, records.c.id < stop)
        yield from connection.execute(query.order_by(records.c.id.desc()).limit(limit))
