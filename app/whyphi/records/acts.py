"""Administrative acts. They are records, so the same chain seals them."""

from typing import Any

import orjson
from sqlalchemy import ColumnElement, Connection, Row, and_, select, text

from whyphi.records.record import Record, insert_records, salted
from whyphi.schemas.audit import Act, ActPage
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import Paging
from whyphi.store.ids import created_at, new_id
from whyphi.store.tables import records

SERVICE = Caller(id="service", name="service", role="admin")
"""Stands for what the service does by itself, such as expiring records."""
OPERATOR = Caller(id="operator", name="operator", role="admin")
"""Whoever sets up a server or runs a command on its data directory, which takes no key."""

# Written out, because a bound value would not match the partial index.
_IS_ACT = and_(text("kind = 'act'"), records.c.payload.is_not(None))


def record_act(
    connection: Connection, caller: Caller, action: str, model: str | None, **details: Any
) -> None:
    """Acts are never erased, so `details` holds nothing about a subject, not even an id."""
    content = {"action": action, "caller": vars(caller), "details": details}
    act = Record(new_id(), "act", caller.id, model, None, None, *salted(content))
    insert_records(connection, [act])


def readable(caller: Caller) -> list[ColumnElement[bool]]:
    """The conditions for the acts that a caller may read."""
    if caller.models is None:
        return [_IS_ACT]
    return [_IS_ACT, (records.c.model + "").in_(caller.models)]


def list_acts(connection: Connection, caller: Caller, paging: Paging) -> ActPage:
    query = select(records).where(*readable(caller))
    if paging.cursor is not None:
        query = query.where(records.c.id < paging.cursor)
    rows = connection.execute(query.order_by(records.c.id.desc()).limit(paging.limit + 1)).all()
    return ActPage(
        items=[_as_act(row) for row in rows[: paging.limit]],
        next_cursor=rows[-2].id if len(rows) > paging.limit else None,
    )


def changes_to(connection: Connection, model: str) -> list[Act]:
    """The acts that changed a model, oldest first. Those about its records are left out."""
    rows = connection.execute(
        select(records).where(_IS_ACT, records.c.model + "" == model).order_by("id")
    )
    return [act for act in map(_as_act, rows) if not act.action.startswith(("records.", "hold."))]


def _as_act(row: Row[*tuple[Any, ...]]) -> Act:
    content = orjson.loads(row.payload)
    return Act(id=row.id, created_at=created_at(row.id), model=row.model, **content)
