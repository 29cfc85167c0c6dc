"""Commits records durably. Requests that arrive during one commit share the next."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache
from itertools import count
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from prometheus_client import Counter
from sqlalchemy import Connection, delete, select
from sqlalchemy.exc import IntegrityError

from whyphi.records.appending import BatchPart, append, parent_erased
from whyphi.records.erasure import blank
from whyphi.records.record import (
    RECORDS_PER_COMMIT,
    ROWS_PER_STATEMENT,
    Opening,
    Record,
    unpack_opening,
)
from whyphi.records.repeats import Repeats
from whyphi.records.trace import current_trace
from whyphi.schemas.errors import Conflict, Overloaded, Unavailable
from whyphi.schemas.keys import Caller
from whyphi.store import tables
from whyphi.store.database import Database
from whyphi.store.ids import row_ids
from whyphi.store.tables import open_batches

Piece = TypeVar("Piece")

_MAX_WAITING = 10_000
_STUCK_SECONDS = 15
_UNREADABLE = Opening(b"", b"", 0)


class AlreadyRecorded(Exception):
    """Another request has the same idempotency key, so none of these records was stored."""


def require_parents(connection: Connection, derived_from: Iterable[str | None]) -> None:
    """Refuse rows that derive from a record which was erased since the request read it."""
    if parents := set(filter(None, derived_from)):
        erased = select(tables.records.c.id).filter_by(salt=None)
        if record_id := connection.scalar(erased.where(tables.records.c.id.in_(parents)).limit(1)):
            raise parent_erased(record_id)


class _Submission(NamedTuple):
    records: Sequence[Record]
    part: BatchPart | None
    done: Future[Repeats]


class Recorder:
    def __init__(self, database: Database) -> None:
        self.explanations = Counter(
            "whyphi_explanations", "Rows explained and recorded.", ["explainer"], registry=None
        )
        self.evaluations = Counter(
            "whyphi_evaluations", "Model rows evaluated for them.", ["explainer"], registry=None
        )
        self.decisions = Counter(
            "whyphi_decisions", "Decisions as issued.", ["model", "outcome"], registry=None
        )
        self.warnings = Counter(
            "whyphi_warnings", "Warnings on those decisions.", ["model", "code"], registry=None
        )
        # Finding a series by its labels takes longer than the rest of counting a row.
        self._series = cache(Counter.labels)
        self.last_submitted = 0.0  # by the monotonic clock
        self._database = database
        self._waiting: SimpleQueue[_Submission | None] = SimpleQueue()
        self._committing_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        return self._waiting.qsize()

    def submit(self, records: Sequence[Record], part: BatchPart | None = None) -> Future[Repeats]:
        """The records are stored together or not at all. The future is done once they are safe.

        A batch that takes several commits says which `part` of it these are.
        """
        if self.depth >= _MAX_WAITING:
            raise Overloaded("Records are arriving faster than the store can commit them.")
        since = self._committing_since
        if since is not None and time.monotonic() - since > _STUCK_SECONDS:
            raise Unavailable("The store doesn't answer, so nothing was done. Try again shortly.")
        if (trace := current_trace.get()) and trace.explainer is None:
            trace.explainer = next(filter(None, map(_explainer_of, records)), None)
        self.last_submitted = time.monotonic()
        done: Future[Repeats] = Future()
        done.set_running_or_notify_cancel()  # a caller that hangs up can't withdraw them
        self._waiting.put(_Submission(records, part, done))
        return done

    def commit_batch(
        self,
        batch_id: str,
        total: int,
        caller: Caller,
        pieces: Iterable[tuple[Piece, list[Record]]],
    ) -> Iterator[tuple[Piece, Repeats]]:
        """Commit each piece of `RECORDS_PER_COMMIT` rows while the caller works on the next.

        A piece is yielded once it is safe. If one is refused, those before are erased.
        """
        last: tuple[Piece, Future[Repeats]] | None = None
        start = 0
        try:
            for start, (piece, records) in zip(count(0, RECORDS_PER_COMMIT), pieces):
                safe = [(last[0], last[1].result())] if last else []
                stop = min(start + RECORDS_PER_COMMIT, total)
                last = piece, self.submit(records, BatchPart(batch_id, start, stop, total))
                yield from safe
            if last:
                yield last[0], last[1].result()
        except (AlreadyRecorded, Conflict) as error:
            is_retry = isinstance(error, AlreadyRecorded)
            cause = "duplicate of a concurrent request" if is_retry else "a batch that was refused"
            with self._database.write() as connection:
                blank(connection, caller, row_ids(batch_id, 0, start), cause)
                connection.execute(delete(open_batches).filter_by(id=batch_id))
            raise

    def count_committed(self, records: Iterable[Record], repeats: Repeats) -> None:
        """Add to the metrics. Jobs commit their own records, and then call this."""
        tallies: dict[tuple[str, str | None, str | None], list[Opening]] = defaultdict(list)
        for record in records:
            if record.kind == "explanation" and record.method:
                try:
                    row = unpack_opening(record.payload)
                except ValueError:  # a metric must never stop the commits
                    row = _UNREADABLE
                is_first = not (record.derived_from or record.id in repeats or row is _UNREADABLE)
                outcome = (row.outcome or "unknown") if is_first else None
                tallies[record.method, record.model, outcome].append(row)
        for (method, model, outcome), rows in tallies.items():
            explainer = method.partition("/")[0]
            self._series(self.explanations, explainer).inc(len(rows))
            if evaluations := sum([row.evaluations or 0 for row in rows]):
                self._series(self.evaluations, explainer).inc(evaluations)
            if outcome:
                self._series(self.decisions, model, outcome).inc(len(rows))
                codes = [warning["code"] for row in rows for warning in row.warnings or ()]
                for code in set(codes):
                    self._series(self.warnings, model, code).inc(codes.count(code))

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _run(self) -> None:
        while first := self._waiting.get():
            self._committing_since = time.monotonic()
            *others, last = group = self._gather([first], RECORDS_PER_COMMIT)
            # Single rows don't wait for the piece of a batch that came after them.
            for some in (others, [last]) if others and last.part else (group,):
                self._commit(some)
            self._committing_since = None

    def _gather(self, group: list[_Submission], most: float) -> list[_Submission]:
        """The group, and waiting entries until it has `most` records."""
        size = sum(len(entry.records) for entry in group)
        while size < most:
            try:
                entry = self._waiting.get_nowait()
            except Empty:
                break
            if entry is None:
                self._waiting.put(None)
                break
            group.append(entry)
            size += len(entry.records)
        return group

    def _commit(self, group: list[_Submission]) -> None:
        records = [record for entry in group for record in entry.records]
        try:
            repeats = self._store(records, [entry.part for entry in group if entry.part])
        except (IntegrityError, Conflict) as error:
            if len(group) == 1:
                refusal = error if isinstance(error, Conflict) else AlreadyRecorded()
                group[0].done.set_exception(refusal)
            else:
                for entry in group:
                    self._commit([entry])
        except Unavailable as error:
            # Those that waited meanwhile would each wait as long again, only to fail too.
            for entry in self._gather([*group], math.inf):
                entry.done.set_exception(Unavailable(error.detail, code=error.code))
        except Exception as error:
            for entry in group:
                entry.done.set_exception(error)
        else:
            self.count_committed(records, repeats)
            for entry in group:
                entry.done.set_result(repeats)

    def _store(self, records: list[Record], parts: list[BatchPart]) -> Repeats:
        database = self._database
        parents = {record.derived_from for record in records if record.derived_from}
        return database.append(
            lambda execute: append(execute, database.is_sqlite, records, parts, parents),
            writes_once=not parts and len(records) <= ROWS_PER_STATEMENT,
        )


def _explainer_of(record: Record) -> str | None:
    if record.kind != "explanation":
        return None
    return record.method and record.method.partition("/")[0]
