"""Orders erasures and the requests that take several commits to store.

An erasure waits until such a request is whole, on whichever replica it runs, and so reaches all of
its rows. A request that has stalled is dropped from the store's list, and can then add no more.
"""

import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from whyphi.schemas.errors import Conflict
from whyphi.store.database import Database
from whyphi.store.tables import jobs, open_batches, records

# Longer than a writer waits for its turn.
_STALLED_SECONDS = 15
_POLL_SECONDS = 0.02

_IS_STAGING = jobs.c.status == "staging"


class BatchPart(NamedTuple):
    """The rows from `start` to `stop` of an inline batch that has `total` rows."""

    batch_id: str
    start: int
    stop: int
    total: int

    def note(self, connection: Connection) -> None:
        """Call this in the transaction that stores these rows."""
        this = open_batches.c.id == self.batch_id
        if self.start == 0:
            connection.execute(insert(open_batches).values(id=self.batch_id, rows_stored=0))
        advance = update(open_batches).where(this).values(rows_stored=self.stop)
        if not connection.execute(advance).rowcount:
            detail = "This batch stalled while it was being stored, and an erasure ended it."
            raise Conflict(detail, code="batch_not_stored")
        if self.stop == self.total:
            close_batch(connection, self.batch_id)


def close_batch(connection: Connection, batch_id: str) -> None:
    connection.execute(delete(open_batches).filter_by(id=batch_id))


def require_parents(connection: Connection, derived_from: Iterable[str | None]) -> None:
    """Refuse rows that derive from a record which was erased since the request read it."""
    if parents := set(filter(None, derived_from)):
        erased = select(records.c.id).where(records.c.id.in_(parents), records.c.salt.is_(None))
        if record_id := connection.scalar(erased.limit(1)):
            detail = f"This request derives from {record_id}, which has just been erased."
            raise Conflict(detail, code="erased")


def being_stored(connection: Connection) -> dict[str, float]:
    """The ids of partly stored batches and jobs, each with a number that its commits change."""
    staging = select(jobs.c.id, jobs.c.lease_until).where(_IS_STAGING)
    return dict(connection.execute(staging.union_all(select(open_batches))).all())


def wait_until_stored(database: Database, request_ids: Collection[str]) -> None:
    """Return once none of these requests can store another row."""
    seen: dict[str, float] = {}
    changed_at = time.monotonic()
    while True:
        with database.read() as connection:
            progress = {k: v for k, v in being_stored(connection).items() if k in request_ids}
        if not progress:
            return
        if progress != seen:
            seen, changed_at = progress, time.monotonic()
        elif time.monotonic() - changed_at > _STALLED_SECONDS:
            with database.write() as connection:
                connection.execute(delete(open_batches).where(open_batches.c.id.in_(seen)))
                connection.execute(delete(jobs).where(jobs.c.id.in_(seen), _IS_STAGING))
        time.sleep(_POLL_SECONDS)


class StillStoring(Exception):
    """An erasure met rows of a request that is partly stored, so it must be undone and wait."""
