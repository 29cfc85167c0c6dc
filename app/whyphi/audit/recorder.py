"""Commits records durably. Requests that arrive during one commit share the next."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import NamedTuple

from sqlalchemy.exc import IntegrityError

from whyphi.audit.counts import count_committed, explainer_of
from whyphi.audit.records import Record, insert_records, insertions
from whyphi.audit.storing import BatchPart, require_parents
from whyphi.audit.trace import current_trace
from whyphi.schemas.errors import Conflict, Overloaded, Unavailable
from whyphi.store.database import Database

RECORDS_PER_COMMIT = 500
"""A batch is committed in pieces of this size, so that single rows get their turn in between."""

_MAX_WAITING = 10_000
_STUCK_SECONDS = 15


class AlreadyRecorded(Exception):
    """Another request has the same idempotency key, so none of these records was stored."""


class _Entry(NamedTuple):
    records: Sequence[Record]
    part: BatchPart | None
    done: Future[None]


class Recorder:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: SimpleQueue[_Entry | None] = SimpleQueue()
        self._committing_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    @property
    def depth(self) -> int:
        return self._waiting.qsize()

    def submit(self, records: Sequence[Record], part: BatchPart | None = None) -> Future[None]:
        """The records are stored together or not at all. The future is done once they are safe.

        A batch that takes several commits says which `part` of it these are.
        """
        if self.depth >= _MAX_WAITING:
            raise Overloaded("Records are arriving faster than the store can commit them.")
        since = self._committing_since
        if since is not None and time.monotonic() - since > _STUCK_SECONDS:
            raise Unavailable("The store doesn't answer, so nothing was done. Try again shortly.")
        if (trace := current_trace.get()) and trace.explainer is None:
            trace.explainer = next(filter(None, map(explainer_of, records)), None)
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # a caller that hangs up can't withdraw them
        self._waiting.put(_Entry(records, part, done))
        return done

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _run(self) -> None:
        while first := self._waiting.get():
            self._committing_since = time.monotonic()
            self._commit(self._gather([first], RECORDS_PER_COMMIT))
            self._committing_since = None

    def _gather(self, group: list[_Entry], most: float) -> list[_Entry]:
        """The group, and waiting entries until it has `most` records."""
        count = sum(len(entry.records) for entry in group)
        while count < most:
            try:
                entry = self._waiting.get_nowait()
            except Empty:
                break
            if entry is None:
                self._waiting.put(None)
                break
            group.append(entry)
            count += len(entry.records)
        return group

    def _commit(self, group: list[_Entry]) -> None:
        records = [record for entry in group for record in entry.records]
        try:
            self._store(records, [entry.part for entry in group if entry.part])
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
            count_committed(records)
            for entry in group:
                entry.done.set_result(None)

    def _store(self, records: list[Record], parts: list[BatchPart]) -> None:
        parents = [record.derived_from for record in records if record.derived_from]
        if not parts and not parents:
            self._database.commit(insertions(records, is_sqlite=self._database.is_sqlite))
            return
        with self._database.write() as connection:
            require_parents(connection, parents)
            for part in parts:
                part.note(connection)
            insert_records(connection, records)
