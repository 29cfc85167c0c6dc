"""Erasure, expiry, and the legal holds that stop both.

Erasing a record removes its payload. The envelope stays, so the chain still verifies. The use case
in `service.records.erasing` puts these steps in order, and also erases from open jobs.
"""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from threading import Event
from typing import TypeVar

from sqlalchemy import ColumnElement, Connection, delete, exists, insert, or_, select, update

from whyphi.records.acts import SERVICE, record_act
from whyphi.records.record import ERASABLE, IdHasher, Record
from whyphi.records.search import ROW_KINDS, StoredRow, is_row_of
from whyphi.schemas.audit import Hold, HoldRequest
from whyphi.schemas.errors import Conflict, NotFound
from whyphi.schemas.keys import Caller
from whyphi.store.database import Database
from whyphi.store.ids import MAX_ROWS, created_at, first_id_at, new_id, request_id_of
from whyphi.store.tables import OPEN_STATUSES, holds, jobs, models, open_batches, records

PERSONAL_KINDS = (*ROW_KINDS, "backtest")
ERASURE_ACT = "records.erased"
ERASED_ROW = NotFound("This row was erased.", code="erased")

_PIECE = 1000

Item = TypeVar("Item")
# Longer than a writer waits for its turn.
_STALLED_SECONDS = 15
_POLL_SECONDS = 0.02

_IS_STAGING = jobs.c.status == "staging"


def erase(
    connection: Connection, caller: Caller, which: ColumnElement[bool], cause: str
) -> list[str]:
    """Erase the matching rows and all that derive from them, or none if any is under a hold."""
    # A matching row that is already erased may have left some that a hold then covered.
    parents = connection.scalars(select(records.c.id).where(which)).all()
    found = _live_rows(connection, which) | _descendants(connection, parents)
    if held := sum(found.values()):
        raise Conflict(
            f"A legal hold covers {held} of these {len(found)} records, so none was erased.",
            code="legal_hold",
        )
    blank(connection, caller, list(found), cause)
    return list(found)


def expire(database: Database, *, until: Event) -> int:
    """Erase what is past its model's retention, and what derives from that, unless it is held.

    It works in short transactions.
    """
    count = 0
    with database.read() as connection:
        limited = connection.execute(select(models).where(models.c.retention_days > 0)).all()
    for name, days in limited:
        cutoff = first_id_at(datetime.now(UTC) - timedelta(days=days))
        expired = select(records.c.id).where(
            records.c.model == name, records.c.id < cutoff, _is_live_row(), ~is_held()
        )
        after = ""
        while not until.is_set():
            with database.write() as connection:
                remaining = expired.where(records.c.id > after).order_by(records.c.id)
                piece = connection.scalars(remaining.limit(_PIECE)).all()
                derived = [
                    each for each, held in _descendants(connection, piece).items() if not held
                ]
                gone = sorted({*piece, *derived})
                blank(connection, SERVICE, gone, "retention")
            count += len(gone)
            if len(piece) < _PIECE:
                break
            after = piece[-1]
    return count


def blank(connection: Connection, caller: Caller, record_ids: Sequence[str], cause: str) -> None:
    """Erase these rows whatever the holds, and record the act that accounts for it."""
    for piece in _pieces(record_ids):
        positions = _blank(connection, piece)
        requests = {request_id_of(record_id) for record_id in piece}
        # A batch's first answer can no longer be given whole.
        free_keys(connection, requests)
        _record_erasure(connection, caller, cause, positions + _blank_unused(connection, requests))


def orphans(connection: Connection, derived: Sequence[Record]) -> list[str]:
    """The ids of those that derive from a record which has expired, or been erased."""
    parents = records.c.id.in_({record.derived_from for record in derived})
    gone = set(connection.scalars(select(records.c.id).where(parents, records.c.salt.is_(None))))
    return [record.id for record in derived if record.derived_from in gone]


def free_keys(connection: Connection, request_ids: Iterable[str]) -> None:
    """Let these requests' idempotency keys be used afresh."""
    chosen = update(records).where(records.c.id.in_(request_ids))
    connection.execute(chosen.values(idempotency_hash=None, request_hash=None))


def blank_if_unused(connection: Connection, request_id: str, cause: str) -> None:
    """Erase a request's own record if it has no rows and will get none."""
    if positions := _blank_unused(connection, [request_id]):
        _record_erasure(connection, SERVICE, cause, positions)


def _record_erasure(
    connection: Connection, caller: Caller, cause: str, positions: list[int]
) -> None:
    record_act(connection, caller, ERASURE_ACT, None, cause=cause, positions=sorted(positions))


def _blank_unused(connection: Connection, request_ids: Iterable[str]) -> list[int]:
    """Erase what a request's rows shared, such as an inline background, once no row is left."""
    unused = {each for each in request_ids if not _has_rows(connection, each)}
    has_rows_to_come = jobs.c.id.in_(unused) & jobs.c.status.in_(OPEN_STATUSES)
    unused -= set(connection.scalars(select(jobs.c.id).where(has_rows_to_come)))
    return _blank(connection, unused)


def _blank(connection: Connection, record_ids: Iterable[str]) -> list[int]:
    chosen = update(records).where(records.c.id.in_(record_ids), records.c.payload.is_not(None))
    erased = chosen.values(dict.fromkeys(ERASABLE)).returning(records.c.position)
    return list(connection.scalars(erased))


def _has_rows(connection: Connection, request_id: str) -> bool:
    within = is_row_of(request_id, 0, MAX_ROWS)
    # From the end, since expiry empties a batch from its start.
    live = select(records.c.id).where(within, _is_live_row()).order_by(records.c.id.desc())
    return connection.scalar(live.limit(1)) is not None


def _descendants(connection: Connection, parents: Sequence[str]) -> dict[str, bool]:
    """As `_live_rows`, for all that derive from these records, at any remove."""
    found: dict[str, bool] = {}
    while parents:
        children: dict[str, bool] = {}
        for piece in _pieces(parents):
            children |= _live_rows(connection, records.c.derived_from.in_(piece))
        parents = [record_id for record_id in children if record_id not in found]
        found |= children
    return found


def _live_rows(connection: Connection, which: ColumnElement[bool]) -> dict[str, bool]:
    """The ids of the matching rows that are not erased, each with whether it is under a hold."""
    rows = connection.execute(select(records.c.id, is_held()).where(which, _is_live_row()))
    return {record_id: bool(held) for record_id, held in rows}


def _is_live_row() -> ColumnElement[bool]:
    return records.c.salt.is_not(None) & records.c.kind.in_(PERSONAL_KINDS)


def _pieces(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + _PIECE] for start in range(0, len(items), _PIECE))


def is_held() -> ColumnElement[bool]:
    """The condition that a legal hold covers a row of `records`."""
    scopes = ("model", "decision_hash", "subject_hash")
    return exists().where(or_(*(holds.c[scope] == records.c[scope] for scope in scopes)))


def place_hold(connection: Connection, request: HoldRequest, hasher: IdHasher) -> Hold:
    placed = insert(holds).values(
        id=new_id(),
        reason=request.reason,
        model=request.model,
        decision_hash=hasher.decision(request.decision_id),
        subject_hash=hasher.subject(request.subject_id),
    )
    return _as_hold(connection.execute(placed.returning(holds)).one())


def release_hold(connection: Connection, hold_id: str) -> None:
    if not connection.execute(delete(holds).where(holds.c.id == hold_id)).rowcount:
        raise NotFound(f"There is no hold {hold_id}.")
    # SQLite may have left copies of the row as it moved it. Emptying the table zeroes its pages.
    kept = [row._asdict() for row in connection.execute(select(holds))]
    connection.execute(delete(holds))
    if kept:
        connection.execute(insert(holds), kept)


def list_holds(connection: Connection) -> list[Hold]:
    return list(map(_as_hold, connection.execute(select(holds).order_by(holds.c.id))))


def _as_hold(row: StoredRow) -> Hold:
    return Hold(
        id=row.id,
        created_at=created_at(row.id),
        reason=row.reason,
        scope="model" if row.model else "decision" if row.decision_hash else "subject",
        model=row.model,
    )


def being_stored(connection: Connection) -> dict[str, float]:
    """The ids of partly stored batches and jobs, each with a number that its commits change."""
    staging = select(jobs.c.id, jobs.c.lease_until).where(_IS_STAGING)
    return dict(connection.execute(staging.union_all(select(open_batches))).all())


def wait_until_stored(database: Database, request_ids: Collection[str]) -> None:
    """Return once none of these requests can store another row, on any replica.

    An erasure waits for this so that it reaches all their rows. A request that has stalled is
    dropped from the store's list, after which its commits are refused.
    """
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
