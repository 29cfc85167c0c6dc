"""Legal holds, which stop erasure and expiry."""

from sqlalchemy import ColumnElement, Connection, delete, exists, insert, or_, select

from whyphi.records.record import IdHasher
from whyphi.records.search import StoredRow
from whyphi.schemas.audit import Hold, HoldRequest
from whyphi.schemas.errors import NotFound
from whyphi.store.ids import created_at, new_id
from whyphi.store.tables import holds, records


def is_held() -> ColumnElement[bool]:
    """A condition on `records`."""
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
