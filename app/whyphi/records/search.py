"""Finding and reading records."""

from collections.abc import Collection
from typing import Any

import orjson
from sqlalchemy import ColumnElement, Connection, Row, select

from whyphi.records.record import IdHasher
from whyphi.schemas.errors import NotFound
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import RecordFilter, RecordSearch
from whyphi.store.ids import first_id_at, request_id_of
from whyphi.store.tables import has_hash, records

ROW_KINDS = ("explanation", "mismatch", "failure")

StoredRow = Row[*tuple[Any, ...]]


def matching(wanted: RecordFilter, caller: Caller, hasher: IdHasher) -> list[ColumnElement[bool]]:
    """The conditions for unerased records that fit a filter and that the caller may read."""
    conditions: list[ColumnElement[bool]] = [records.c.salt.is_not(None)]
    if wanted.decision_id is not None:
        conditions.append(has_hash("decision_hash", hasher.decision(wanted.decision_id)))
    if wanted.subject_id is not None:
        conditions.append(has_hash("subject_hash", hasher.subject(wanted.subject_id)))
    # Appending nothing keeps SQLite from preferring a broad index that is already in order.
    is_narrow = len(conditions) > 1
    model, owner, record_id = (
        column + "" if is_narrow else column
        for column in (records.c.model, records.c.caller, records.c.id)
    )
    if wanted.model is not None:
        conditions.append(model == wanted.model)
    if caller.models is not None:
        conditions.append(model.in_(caller.models))
    if not caller.can("investigate"):
        conditions.append(owner == caller.id)
    if wanted.since is not None:
        conditions.append(record_id >= first_id_at(wanted.since))
    if wanted.until is not None:
        conditions.append(record_id < first_id_at(wanted.until))
    return conditions


def search(
    connection: Connection, wanted: RecordSearch, caller: Caller, hasher: IdHasher
) -> dict[str, Any]:
    """A `RecordPage`."""
    conditions = matching(wanted, caller, hasher)
    query = select(records).where(records.c.kind.in_(ROW_KINDS), *conditions)
    if wanted.decision_id is not None:
        # In the order of their commits. Ids follow the clock, which can step back.
        position = records.c.position + 0
        query = query.order_by(position)
        if wanted.cursor is not None:
            last = select(records.c.position).where(records.c.id == wanted.cursor)
            query = query.where(position > last.correlate(None).scalar_subquery())
    else:
        record_id = records.c.id if wanted.subject_id is None else records.c.id + ""
        query = query.order_by(record_id.desc())
        if wanted.cursor is not None:
            query = query.where(record_id < wanted.cursor)
    rows = connection.execute(query.limit(wanted.limit + 1)).all()
    return {
        "items": [as_record(row.kind, row.payload) for row in rows[: wanted.limit]],
        "next_cursor": rows[-2].id if len(rows) > wanted.limit else None,
    }


def find(
    connection: Connection, record_id: str, caller: Caller, kinds: Collection[str] = ROW_KINDS
) -> StoredRow:
    """A record, perhaps erased. One that the caller may not read is reported as not found."""
    row = connection.execute(select(records).where(records.c.id == record_id)).first()
    if (
        row is None
        or not caller.reaches(row.model)
        or not (caller.can("investigate") or row.caller == caller.id)
    ):
        raise NotFound(f"There is no record {record_id} that this key may read.")
    if row.kind not in kinds:
        hint = " It is a batch: see /batches/{id}." if row.kind == "request" else ""
        raise NotFound(f"{record_id} is another kind of record.{hint}")
    return row


def payload_of(row: StoredRow) -> bytes:
    if row.payload is None:
        raise NotFound(f"The record {row.id} was erased.", code="erased")
    payload: bytes = row.payload
    return payload


def read_record(connection: Connection, row: StoredRow) -> dict[str, Any]:
    """As `as_record`, with the rows of an inline background put back in the request."""
    record = as_record(row.kind, payload_of(row))
    if record["background"]["name"] is None:
        shared = connection.scalar(
            select(records.c.payload).where(records.c.id == request_id_of(row.id))
        )
        if shared is not None:
            record["request"]["background"] = orjson.loads(shared)["background"]
    return record


def as_record(kind: str, payload: bytes) -> dict[str, Any]:
    """An `ExplanationRecord` or a `RefusalRecord`."""
    content = orjson.loads(payload)
    answer = content.pop("answer")
    if "values" in answer:
        content["request"].setdefault("row", answer["values"])
    return {"kind": kind, **answer, **content}
