"""A job while a dispatcher holds it: what to compute next, and what to store.

Blocks finish in any order but are absorbed in the order of their rows and hybrids. So a checkpoint
is one position, the recorded rows are always the first so many, and every sum has one order.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson

from whyphi.audit.replay import unavailable
from whyphi.jobs import job_store
from whyphi.jobs.pieces import Piece
from whyphi.jobs.worker import HybridRange, Outcome, PartialSum, Task, WorkerConfig
from whyphi.records.acts import SERVICE
from whyphi.records.appending import insert_marking_repeats
from whyphi.records.erasure import ERASED_ROW, blank, orphans
from whyphi.records.issuing import Chunk
from whyphi.records.record import RECORDS_PER_COMMIT, Record
from whyphi.records.recorder import Recorder
from whyphi.records.search import REFUSAL_KINDS, StoredRow
from whyphi.schemas.errors import Problem
from whyphi.schemas.records import Replay
from whyphi.store.database import Database
from whyphi.store.tables import job_parts, jobs

_CHECKPOINT_SECONDS = 0.5
_BLOCK_SECONDS = 0.4
_LONG_SECONDS = 2.0
_LARGEST_GROWTH = 4
_MEMORY_SECONDS = 30


class Pace:
    """Sizes blocks, in rows or grains, by how long the last one took. No value depends on it."""

    def __init__(self) -> None:
        self.size = 1
        self.is_too_slow = False  # even the smallest block takes long

    def observe(self, size: int, seconds: float) -> None:
        fitting = int(size * _BLOCK_SECONDS / max(seconds, 1e-6))
        # A short block, as at the end of a piece, doesn't show that longer ones are too long.
        self.size = max(min(fitting, max(size * _LARGEST_GROWTH, self.size)), 1)
        self.is_too_slow = seconds / size > _LONG_SECONDS


class Forecast:
    """Estimates the time left from the recent rate, which reflects the jobs that share workers."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def seconds_left(self, done: int, total: int) -> float | None:
        now = time.monotonic()
        self._marks.append((now, done))
        while len(self._marks) > 2 and self._marks[1][0] < now - _MEMORY_SECONDS:
            self._marks.popleft()
        then, done_then = self._marks[0]
        if done == done_then:
            return None
        return round((total - done) * (now - then) / (done - done_then), 1)


@dataclass(eq=False)
class Block:
    first_row: int
    chunk: Chunk
    hybrids: HybridRange | None = None  # None: it answers its rows
    needs_sums: bool = False
    ends_piece: bool = False
    is_out: bool = False
    outcome: Outcome | None = None
    crashes: int = 0
    failures: int = 0  # of a remote model
    not_before: float = 0.0
    wanted_files: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        """How many rows the block has, or how many grains if it is part of an enumeration."""
        if self.hybrids is None:
            return len(self.chunk.asked)
        return len(range(*self.hybrids[1:]))


class JobRun:
    def __init__(self, database: Database, recorder: Recorder, job: StoredRow) -> None:
        self.lease = job_store.Lease(job.id, job.epoch)
        self.caller, self.model = job.caller, job.label  # a label names one version
        self.last_turn = 0.0
        self.has_ended = False
        self._database = database
        self._recorder = recorder
        self._job = job
        self._done: int = job.done
        self._spec = job.kind, self._part(job_store.SPEC, 0).data
        # Of the row that is being enumerated, by plan.
        saved = job_store.read_part(database, job.id, "sums", job.rows_done)
        self._sums = {p: PartialSum(*each) for p, each in orjson.loads(saved.data)} if saved else {}
        self._failed_row: int | None = None
        self._saved_at = 0.0
        self._row_pace, self._grain_pace = Pace(), Pace()
        self._forecast = Forecast()
        self._window: deque[Block] = deque()
        self._coming = self._blocks(job.rows_done, dict(self._sums))

    @property
    def has_long_blocks(self) -> bool:
        return self._row_pace.is_too_slow or self._grain_pace.is_too_slow

    def next_block(self, window: int) -> Block | None:
        """A block that can be sent now. At most `window` are held until they can be absorbed."""
        unfinished = [block for block in self._window if block.outcome is None]
        # A block that failed goes again alone, so that it can't take down every worker at once.
        if suspect := next(
            (block for block in unfinished if block.crashes or block.failures), None
        ):
            return None if suspect.is_out or time.monotonic() < suspect.not_before else suspect
        for block in unfinished:
            if self._can_go(block):
                return block
        while len(self._window) < window and (coming := next(self._coming, None)):
            self._window.append(coming)
            if self._can_go(coming):
                return coming
        return None

    def task(self, block: Block, config: WorkerConfig) -> Task:
        if self.last_turn == 0:
            with self.lease.write(self._database, alone=False, status="running"):
                pass
        self.last_turn = time.monotonic()
        work = block.hybrids or (dict(self._sums) if block.needs_sums else {})
        return Task(config, self._spec, block.first_row, block.chunk, work)

    def finish(self, block: Block, outcome: Outcome) -> None:
        block.outcome = outcome
        if outcome.row_error is None:
            pace = self._row_pace if block.hybrids is None else self._grain_pace
            pace.observe(block.size, outcome.seconds)

    def absorb(self) -> bool:
        """Take in the first block, if it has finished."""
        if not self._window or (outcome := self._window[0].outcome) is None:
            return False
        block = self._window.popleft()
        if block.hybrids is not None:
            self._add_terms(block.first_row, block.hybrids, outcome)
        elif outcome.replay is not None:
            self._end_replay(outcome.replay)
        else:
            self._record(block, outcome.records or [])
        return True

    def fail(self, problem: Problem) -> None:
        if self._job.kind == "replay":
            self._end_replay(unavailable(problem.detail))
            return
        with self.lease.write(self._database) as connection:
            job_store.end(connection, self._job.id, "failed", problem)
        self.has_ended = True

    def _can_go(self, block: Block) -> bool:
        return not block.is_out and (not block.needs_sums or block is self._window[0])

    def _blocks(self, row: int, sums: dict[int, PartialSum]) -> Iterator[Block]:
        """From a checkpoint on. Each is sized only when it is asked for, by the pace so far."""
        while row < self._job.rows:
            first, data = self._part("rows", row)
            piece = Piece.from_bytes(data)
            if row >= first + piece.size:
                raise job_store.Superseded
            while (start := row - first) < piece.size:
                stop = start + 1
                if start in piece.splits:
                    yield from self._enumerating(piece, start, row, sums)
                    sums = {}
                else:
                    most = min(start + min(self._row_pace.size, RECORDS_PER_COMMIT), piece.size)
                    stop = next((at for at in range(stop, most) if at in piece.splits), most)
                chunk = piece.cut(start, stop)
                yield Block(row, chunk, None, start in piece.splits, stop == piece.size)
                row = first + stop

    def _enumerating(
        self, piece: Piece, place: int, row: int, sums: dict[int, PartialSum]
    ) -> Iterator[Block]:
        chunk = piece.cut(place, place + 1)
        for plan, count in enumerate(piece.splits[place]):
            start = sums.get(plan, PartialSum()).hybrids
            while start < count and self._failed_row != row:
                stop = min(start + self._grain_pace.size * piece.grain, count)
                yield Block(row, chunk, HybridRange(plan, start, stop, piece.grain))
                start = stop

    def _add_terms(self, row: int, hybrids: HybridRange, outcome: Outcome) -> None:
        _, phi, error = self._sums.get(hybrids.plan, PartialSum())
        if outcome.terms is None:
            self._failed_row = row
        else:
            with np.errstate(all="ignore"):  # the row's answer will report what is not finite
                phi = sum(outcome.terms, np.array(phi or 0.0, float)).tolist()
        self._sums[hybrids.plan] = PartialSum(hybrids.stop, phi, error or outcome.row_error)
        self._done += hybrids.stop - hybrids.start
        if self._failed_row != row and time.monotonic() > self._saved_at + _CHECKPOINT_SECONDS:
            data = orjson.dumps(list(self._sums.items()), default=tuple)
            with self.lease.write(self._database, alone=False, **self._progress()) as connection:
                job_store.wipe(connection, job_store.parts_of(self._job.id, "sums"))
                job_store.add_part(connection, self._job.id, "sums", data, row)
            self._saved_at = time.monotonic()

    def _record(self, block: Block, records: list[Record]) -> None:
        job, rows_done = self._job, block.first_row + len(records)
        if job.unit == "rows":
            self._done = rows_done
        errors = block.chunk.parsed.errors
        erased = [records[row].id for row in errors if errors[row].code == ERASED_ROW.code]
        may_erase = bool(erased) or job.kind == "backtest" or rows_done == job.rows
        failed = jobs.c.rows_failed + sum(each.kind in REFUSAL_KINDS for each in records)
        progress = {"rows_done": rows_done, "rows_failed": failed, **self._progress()}
        with self.lease.write(self._database, alone=may_erase, **progress) as store:
            if job.kind == "backtest":  # a decision may have expired since the job began
                erased += orphans(store, records)
            repeats = insert_marking_repeats(store, records)
            blank(store, SERVICE, erased, "erasure while its job was open")
            if block.needs_sums:
                job_store.wipe(store, job_store.parts_of(job.id, "sums"))
            if block.ends_piece:
                job_store.wipe(
                    store, job_store.parts_of(job.id, "rows") & (job_parts.c.first_row < rows_done)
                )
            if rows_done == job.rows:
                is_good = job.kind == "batch" or records[0].kind == job.kind
                job_store.end(store, job.id, "succeeded" if is_good else "failed")
        self._recorder.count_committed(records, repeats)
        self._sums = {}
        self.has_ended = rows_done == job.rows

    def _end_replay(self, replay: Replay) -> None:
        with self.lease.write(self._database) as connection:
            job_store.end(connection, self._job.id, "succeeded", replay=replay.model_dump_json())
        self.has_ended = True

    def _progress(self) -> dict[str, Any]:
        left = self._forecast.seconds_left(self._done, self._job.total)
        return {"done": self._done, "seconds_left": left}

    def _part(self, kind: job_store.PartKind, row: int) -> StoredRow:
        part = job_store.read_part(self._database, self._job.id, kind, row)
        if part is None:
            raise job_store.Superseded
        return part
