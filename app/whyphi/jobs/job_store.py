"""Jobs in the store: their leases, their parts, and how they end."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from whyphi.records.erasure import blank_if_unused, free_keys
from whyphi.records.search import StoredRow
from whyphi.schemas.errors import Overloaded, Problem
from whyphi.schemas.jobs import JobStatus
from whyphi.store.database import Database
from whyphi.store.tables import OPEN_STATUSES, job_parts, jobs

PartKind = Literal["brief", "rows", "sums"]
SPEC: PartKind = "brief"  # the stored name of the part that holds a job's spec
VERIFICATION = "verification"  # the kind of job that the `Verifier` runs, and not the dispatcher
# A job whose next piece doesn't come within this time is taken to have lost its server.
SECONDS_PER_PIECE = 120

IS_OPEN = jobs.c.status.in_(OPEN_STATUSES)
IS_LIVE = job_parts.c.data.is_not(None)
IS_LEFT_OVER = IS_LIVE & job_parts.c.job.not_in(select(jobs.c.id).where(IS_OPEN))

_IS_ACCEPTED = jobs.c.status.in_(("queued", "running"))
_PARTS_PER_WIPE = 16
_SLOTS_PER_FREE_SLOT = 4  # that one key may hold: 80 of 100 for the first, and 16 for the next


class Superseded(Exception):
    """The job has ended, lost rows to an erasure, or been taken over."""


class Lease(NamedTuple):
    job_id: str
    epoch: int

    @contextmanager
    def write(
        self, database: Database, *, alone: bool = True, **changes: Any
    ) -> Iterator[Connection]:
        """A transaction that changes the job, and happens only while this lease stands.

        It must be `alone` if it ends the job or erases: see `Database.write`.
        """
        stands = update(jobs).filter_by(id=self.job_id, epoch=self.epoch).where(IS_OPEN)
        with database.write(alone=alone) as connection:
            if not connection.execute(stands.values(epoch=self.epoch, **changes)).rowcount:
                raise Superseded
            yield connection


class LeaseTimer:
    """Tells which leases have lapsed, even if the clock has stepped back since they were written.

    A holder keeps moving its lease's end. So one that stands still for `seconds` has lapsed too.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._first_seen: dict[tuple[str, float], float] = {}

    def lapsed(self, leased: Sequence[StoredRow]) -> set[str]:
        """The ids of those of these jobs whose leases have lapsed. Pass all of them each time."""
        now, leases = time.monotonic(), [(job.id, job.lease_until) for job in leased]
        self._first_seen = {lease: self._first_seen.get(lease, now) for lease in leases}
        return {
            job_id
            for (job_id, until), seen in self._first_seen.items()
            if until < time.time() or now - seen > self._seconds
        }


def require_slot(connection: Connection, key_id: str, most_open: int) -> None:
    """Raise `Overloaded` unless this key may have one more open job."""
    own = connection.scalar(select(func.count()).where(IS_OPEN, jobs.c.caller == key_id)) or 0
    left = most_open - count_open(connection) - 1
    if left < 0:
        raise Overloaded(f"{most_open} jobs are unfinished. Try again later.")
    if own and own + 1 > _SLOTS_PER_FREE_SLOT * left:
        raise Overloaded(f"This key has its share of unfinished jobs: {own}. Try again later.")


def count_open(connection: Connection) -> int:
    return connection.scalar(select(func.count()).where(IS_OPEN)) or 0


def accepted_jobs(database: Database, *, verifications: bool = False) -> Sequence[StoredRow]:
    """The jobs that have not ended, oldest first."""
    wanted = select(jobs.c.id, jobs.c.holder, jobs.c.epoch, jobs.c.lease_until)
    kind = jobs.c.kind == VERIFICATION if verifications else jobs.c.kind != VERIFICATION
    with database.read() as connection:
        return sorted(connection.execute(wanted.where(_IS_ACCEPTED, kind)).all())


def claim(database: Database, job: StoredRow, holder: str, seconds: float) -> StoredRow | None:
    """Take the lease of one of `accepted_jobs`, and return the job's whole row.

    Returns None if another holder has taken or renewed the lease since it was read.
    """
    is_free = (jobs.c.holder == holder) | (jobs.c.lease_until == job.lease_until)
    chosen = update(jobs).where(jobs.c.id == job.id, _IS_ACCEPTED, is_free)
    with database.write() as connection:
        until = time.time() + seconds
        taken = chosen.values(holder=holder, lease_until=until, epoch=jobs.c.epoch + 1)
        return connection.execute(taken.returning(jobs)).first()


def renew(database: Database, holder: str, until: float) -> None:
    """Move the end of a holder's leases. 0 frees them at once, whatever any clock says."""
    with database.write() as connection:
        held = update(jobs).where(jobs.c.holder == holder, _IS_ACCEPTED)
        connection.execute(held.values(lease_until=until))


def add_part(
    connection: Connection,
    job_id: str,
    kind: PartKind,
    data: bytes,
    first_row: int = 0,
    links: bytes | None = None,
) -> None:
    part = {"job": job_id, "kind": kind, "first_row": first_row, "links": links, "data": data}
    connection.execute(insert(job_parts).values(part))


def parts_of(job_id: str, kind: PartKind) -> ColumnElement[bool]:
    return IS_LIVE & (job_parts.c.job == job_id) & (job_parts.c.kind == kind)


def read_part(database: Database, job_id: str, kind: PartKind, row: int = 0) -> StoredRow | None:
    """The last part of this kind that starts at this row or before."""
    wanted = select(job_parts.c.first_row, job_parts.c.data).where(
        parts_of(job_id, kind), job_parts.c.first_row <= row
    )
    with database.read() as connection:
        return connection.execute(wanted.order_by(job_parts.c.first_row.desc()).limit(1)).first()


def wipe(connection: Connection, which: ColumnElement[bool], limit: int | None = None) -> int:
    chosen = job_parts.c.position.in_(select(job_parts.c.position).where(which).limit(limit))
    return connection.execute(
        update(job_parts).where(chosen).values(links=None, data=None)
    ).rowcount


def end(
    connection: Connection,
    job_id: str,
    status: JobStatus,
    error: Problem | None = None,
    **changes: Any,
) -> None:
    """Does nothing to a job that has ended. `error` must say nothing about a subject."""
    changes |= {"status": status, "seconds_left": None, "error": error and error.model_dump_json()}
    if status == "succeeded":
        changes["done"] = jobs.c.total
    ending = update(jobs).where(jobs.c.id == job_id, IS_OPEN).values(changes)
    job = connection.execute(ending.returning(jobs.c.rows, jobs.c.rows_done)).first()
    if job is None:
        return
    if job.rows_done < job.rows:
        free_keys(connection, [job_id])  # so that sending the request again starts it again
    blank_if_unused(connection, job_id, "a job that left no rows")
    # `sweep` gets to the rest of a large job, without holding up other writers.
    wipe(connection, IS_LIVE & (job_parts.c.job == job_id), _PARTS_PER_WIPE)


def sweep(database: Database, timer: LeaseTimer) -> None:
    """Wipe what ended jobs left, and forget those whose server died while it was storing them."""
    with database.read() as connection:
        if connection.scalar(select(job_parts.c.position).limit(1)) is None:
            return
        leases = select(jobs.c.id, jobs.c.lease_until).filter_by(status="staging")
        lapsed = timer.lapsed(staging := connection.execute(leases).all())
        abandoned = [job._asdict() for job in staging if job.id in lapsed]
        wanted = select(job_parts.c.position).where(IS_LEFT_OVER).limit(1)
        has_work = abandoned or connection.scalar(wanted) or not count_open(connection)
    while has_work:
        with database.write() as connection:
            for lease in abandoned:
                connection.execute(delete(jobs).filter_by(status="staging", **lease))
            has_work = wipe(connection, IS_LEFT_OVER, _PARTS_PER_WIPE)
            # Deleting can leave copies of the neighbouring rows, so it waits until all are empty.
            if not has_work and not count_open(connection):
                connection.execute(delete(job_parts))
