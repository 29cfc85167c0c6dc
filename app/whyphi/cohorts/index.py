"""A copy of the decisions in columns, which each process gathers when it is asked.

Nothing here is a source of truth. The columns are in temporary files that have no name, so the
system removes them when the process ends, and no backup or stopped replica holds any. While the
process runs, it follows the store's acts of erasure and rewrites what they touch.
"""

import mmap
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import finalize

import numpy as np
import pyarrow as pa
from sqlalchemy import Connection

from whyphi.cohorts import columns
from whyphi.cohorts.reading import ColumnReader, Head, Signer, erased_between
from whyphi.cohorts.stored import UNMARKED
from whyphi.records.recorder import Recorder
from whyphi.schemas.cohorts import Cohort
from whyphi.schemas.errors import Unavailable
from whyphi.shapley.arrays import Integers
from whyphi.store.database import Database, settled_position

_SEGMENT_BYTES = 24 * 2**20
_IN_MEMORY_BYTES = 2**18  # a smaller segment is not worth a file descriptor
_SHARE_BESIDE_EXPLANATIONS = 1 / 6  # of the time, for a question


class _Segment:
    """A table of one version's decisions, in the order of their positions. It never changes."""

    def __init__(self, table: pa.Table, directory: Path) -> None:
        table = columns.encoded(table)
        positions, times = table["position"].to_numpy(), table["time"].to_numpy()
        self.first, self.last = int(positions[0]), int(positions[-1])
        self.earliest, self.latest = int(times.min()), int(times.max())
        self.has_unmarked = table[UNMARKED].null_count < len(table)
        self.size: int = table.nbytes
        self._table = table if self.size < _IN_MEMORY_BYTES else None
        if self._table is None:
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
            finalize(self, self._file.close)  # once no query is reading it
            with pa.ipc.new_file(self._file, table.schema) as writer:
                writer.write_table(table)

    def read(self) -> pa.Table:
        """Mapped for as long as the table is used, so a scan holds one segment at a time."""
        if self._table is not None:
            return self._table
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_file(pa.py_buffer(mapped)).read_all()


@dataclass
class _Model:
    read_to: int = 0  # the last position that has been looked at
    segments: dict[int, list[_Segment]] = field(default_factory=dict)  # by version
    repeats: Integers | None = None  # the positions of unmarked repeats, once worked out


class Snapshot:
    """A model's decisions as of one moment. Drop it soon: it keeps what is erased later."""

    def __init__(
        self, segments: dict[int, list[_Segment]], repeats: Integers, recorder: Recorder
    ) -> None:
        self._segments = segments
        self._repeats = repeats
        self._recorder = recorder
        self._resumed = time.monotonic(), time.thread_time()

    def pause(self) -> None:
        """If explanations were asked for during the last piece of work, leave them the process.

        They share its cores, its caches and the GIL, and a decision is waiting for each.
        """
        moment, worked = self._resumed
        if self._recorder.last_submitted > moment:
            time.sleep((time.thread_time() - worked) * (1 / _SHARE_BESIDE_EXPLANATIONS - 1))
        self._resumed = time.monotonic(), time.thread_time()

    def tables(self, cohort: Cohort) -> Iterator[pa.Table]:
        """The cohort's decisions, in the layout of `columns`. Its `version` must be a number."""
        start, stop = columns.period(cohort)
        for version, segments in sorted(self._segments.items()):
            if cohort.version not in (None, str(version)):
                continue
            for segment in segments:
                if segment.latest >= start and segment.earliest < stop:
                    table = _without(segment.read(), self._repeats).drop_columns(UNMARKED)
                    if len(table) and len(table := columns.select(table, cohort)):
                        yield table
                    self.pause()


class DecisionIndex:
    """Safe to share between threads. Call `forget_erased` often, whether or not anyone asks."""

    def __init__(
        self, database: Database, directory: Path, signer: Signer, recorder: Recorder
    ) -> None:
        self._recorder = recorder
        self.reader = ColumnReader(database, signer)
        self._database = database
        self._directory = directory
        self._lock, self._next_turn = threading.Lock(), threading.Lock()
        self._models: dict[str, _Model] = {}
        self._checked = Head()  # the last record looked at for erasures

    def snapshot(self, name: str) -> Snapshot:
        """Every decision that was committed before this call, less those that are erased."""
        with self._database.read() as connection:
            head = settled_position(connection)
        while True:
            with self._turn(), self._database.read() as connection:
                self._forget_erased(connection)
                if name not in self._models:
                    self.reader.follow(connection, name)
                model = self._models.setdefault(name, _Model())
                head = min(head, self._checked.position)
                if model.read_to >= head:
                    segments = {version: [*each] for version, each in model.segments.items()}
                    if model.repeats is None:
                        model.repeats = _unmarked_repeats(model)
                    return Snapshot(segments, model.repeats, self._recorder)
                self._read_more(connection, name, model, head)

    def forget_erased(self) -> None:
        """Drop whatever any replica has erased or expired since the last call."""
        if self._models:
            with self._turn(), self._database.read() as connection:
                self._forget_erased(connection)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # With one lock, a long first reading would take it again before an erasure had woken.
        with self._next_turn:
            self._lock.acquire()
        try:
            yield
        except OSError as error:
            self._models.clear()  # since a segment that can't be rewritten would keep its rows
            detail = (
                f"The cohorts' columns can't be written in the data directory: {error.strerror}."
            )
            raise Unavailable(detail, code="columns_unavailable") from error
        finally:
            self._lock.release()

    def _forget_erased(self, connection: Connection) -> None:
        head = Head.read(connection)
        if not self._checked.is_in(connection):
            self._models.clear()
        if self._models and len(erased := erased_between(connection, self._checked, head)):
            self._remove(erased)
        self._checked = head

    def _remove(self, positions: Integers) -> None:
        for model in self._models.values():
            for segments in model.segments.values():
                for segment in [*segments]:
                    if not len(_within(positions, segment.first, segment.last)):
                        continue
                    left = _without(table := segment.read(), positions)
                    if len(left) < len(table):
                        place = segments.index(segment)
                        rewritten = [_Segment(left, self._directory)] if len(left) else []
                        segments[place : place + 1] = rewritten
                        if segment.has_unmarked:
                            model.repeats = None

    def _read_more(self, connection: Connection, name: str, model: _Model, head: int) -> None:
        found, read_to = self.reader.read(connection, name, model.read_to, head)
        extended = {}
        for version, tables in found.items():
            extended[version] = self._extended(model.segments.get(version, []), tables)
            if any(table[UNMARKED].null_count < len(table) for table in tables):
                model.repeats = None
        model.segments |= extended
        model.read_to = read_to

    def _extended(self, segments: list[_Segment], tables: list[pa.Table]) -> list[_Segment]:
        """Merges the last segments while they are of like size, so that a row is seldom copied."""
        segments, tables = [*segments], [*tables]
        size = sum(table.nbytes for table in tables)
        while segments and segments[-1].size <= min(2 * size, _SEGMENT_BYTES - size):
            size += segments[-1].size
            tables.insert(0, segments.pop().read())
        return [*segments, _Segment(pa.concat_tables(tables), self._directory)]


def _unmarked_repeats(model: _Model) -> Integers:
    """The positions of unmarked records whose decision has an earlier one."""
    tables = [
        segment.read().select(["position", UNMARKED]).drop_null()
        for segments in model.segments.values()
        for segment in segments
        if segment.has_unmarked
    ]
    if not tables:
        return np.empty(0, np.int64)
    table = pa.concat_tables(tables)
    firsts = table.group_by(UNMARKED, use_threads=False).aggregate([("position", "min")])
    positions = table["position"].to_numpy()
    return np.sort(positions[~np.isin(positions, firsts["position_min"].to_numpy())])


def _within(positions: Integers, first: int, last: int) -> Integers:
    start, stop = np.searchsorted(positions, [first, last + 1])
    return positions[start:stop]


def _without(table: pa.Table, positions: Integers) -> pa.Table:
    """`positions` are sorted."""
    own = table["position"].to_numpy()
    nearby = _within(positions, own[0], own[-1])
    return table.filter(~np.isin(own, nearby)) if len(nearby) else table
