"""Administrative acts. They are records, so the same chain seals them."""

from typing import Any

import orjson
from sqlalchemy import Connection, select, text

from whyphi.records.record import Record, insert_records, salted
from whyphi.schemas.audit import Act, ActPage
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import Paging
from whyphi.store.ids import created_at, new_id
from whyphi.store.tables import records

SERVICE = Caller(id="service", name="service", role="admin")
"""Stands for what the service does by itself, such as expiring records."""


def record_act(
    connection: Connection, caller: Caller, action: str, model: str | None, **details: Any
) -> None:
    """Acts are never erased, so `details` holds nothing about a subject, not even an id."""
    content = {"action": action, "caller": vars(caller), "details": details}
    act = Record(new_id(), "act", caller.id, model, None, None, *salted(content))
    insert_records(connection, [act])


def list_acts(connection: Connection, caller: Caller, paging: Paging) -> ActPage:
    # Written out, because a bound value would not match the partial index.
    query = select(records).where(text("kind = 'act'"), records.c.payload.is_not(None))
    if caller.models is not None:
        query = query.where((records.c.model + "").in_(caller.models))
    if paging.cursor is not None:
        query = query.where(records.c.id < paging.cursor)
    rows = connection.execute(query.order_by(records.c.id.desc()).limit(paging.limit + 1)).all()
    return ActPage(
        items=[
            Act(
                id=row.id,
                created_at=created_at(row.id),
                model=row.model,
                **orjson.loads(row.payload),
            )
            for row in rows[: paging.limit]
        ],
        next_cursor=rows[-2].id if len(rows) > paging.limit else None,
    )
