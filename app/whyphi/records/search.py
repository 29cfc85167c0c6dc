"""Finding and reading records."""

from collections.abc import Collection
from itertools import chain
from typing import Any, NamedTuple

import orjson
from sqlalchemy import ColumnElement, Connection, Row, Select, select

from whyphi.records.record import IdHasher, PayloadReader
from whyphi.schemas.errors import NotFound
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ContentFilter, RecordFilter, RecordSearch
from whyphi.store.ids import first_id_at, request_id_of, row_id
from whyphi.store.tables import has_hash, records

REFUSAL_KINDS = ("mismatch", "failure")
EXPLAIN_KINDS = ("explanation", *REFUSAL_KINDS)
ROW_KINDS = (*EXPLAIN_KINDS, "recourse")
"""The records that are about one row, and so about a person."""

MOST_RECORDS_READ = 10_000
"""For one page of a search by content."""
_MOST_BYTES_READ = 50_000_000
_RECORDS_PER_READ = 500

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
    connection: Connection,
    wanted: RecordSearch,
    caller: Caller,
    hasher: IdHasher,
    content: ContentFilter | None = None,
    which: ColumnElement[bool] | None = None,
) -> dict[str, Any]:
    """A `RecordPage`. It ends early, with a cursor, if finding `content` takes much reading.

    `which` selects other records than explanations and their refusals.
    """
    which = records.c.kind.in_(EXPLAIN_KINDS) if which is None else which
    texts, protected = needles(content) if content else [], caller.can("audit")
    reader, version = PayloadReader(connection), content and content.version
    size = max(wanted.limit + 1, _RECORDS_PER_READ if texts or version else 0)
    items: list[dict[str, Any]] = []
    cursor, count, read_bytes = wanted.cursor, 0, 0
    while True:
        query = _page(wanted, caller, hasher, cursor).where(which)
        rows = connection.execute(query.limit(size)).all()
        for record_id, kind, own_version, payload in rows:
            if version in (None, own_version) and all(text in payload for text in texts):
                record = as_record(kind, reader.content(record_id, payload), protected=protected)
                if content is None or fits(record, content):
                    if len(items) == wanted.limit:
                        return {"items": items, "next_cursor": cursor}
                    items.append(record)
            cursor, read_bytes = record_id, read_bytes + len(payload)
        if len(rows) < size:
            return {"items": items, "next_cursor": None}
        count += len(rows)
        if count >= MOST_RECORDS_READ or read_bytes >= _MOST_BYTES_READ:
            return {"items": items, "next_cursor": cursor}


def _page(
    wanted: RecordSearch, caller: Caller, hasher: IdHasher, cursor: str | None
) -> Select[*tuple[Any, ...]]:
    query = select(*records.c["id", "kind", "version", "payload"])
    query = query.where(*matching(wanted, caller, hasher))
    if wanted.decision_id is not None:
        # In the order of their commits. Ids follow the clock, which can step back.
        position = records.c.position + 0
        if cursor is not None:
            last = select(records.c.position).where(records.c.id == cursor)
            query = query.where(position > last.correlate(None).scalar_subquery())
        return query.order_by(position)
    record_id = records.c.id if wanted.subject_id is None else records.c.id + ""
    if cursor is not None:
        query = query.where(record_id < cursor)
    return query.order_by(record_id.desc())


def fits(record: dict[str, Any], wanted: ContentFilter) -> bool:
    """Whether a record, as `as_record` gives it, meets every condition."""
    for code, key in ((wanted.reason, "reasons"), (wanted.warning, "warnings")):
        if code is not None and all(each["code"] != code for each in record.get(key) or ()):
            return False
    return (
        wanted.outcome in (None, record.get("outcome"))
        and wanted.version in (None, record["model"]["version"])
        and (wanted.tags or {}).items() <= record.get("tags", {}).items()
        and (wanted.protected or {}).items() <= record.get("protected", {}).items()
    )


def needles(wanted: ContentFilter) -> list[bytes]:
    """Texts that every fitting payload contains. Looking for them is far quicker than parsing."""
    texts = [
        *(wanted.outcome, wanted.reason, wanted.warning),
        *chain.from_iterable((wanted.tags or {}).items()),
        *chain.from_iterable((wanted.protected or {}).items()),
    ]
    # Text that JSON escapes is spelt differently in the two forms of payload.
    return [raw for text in texts if text and (raw := text.encode()) == orjson.dumps(text)[1:-1]]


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


class StoredRequest(NamedTuple):
    """A request's own record, with what its payload says."""

    record: StoredRow
    heading: dict[str, Any]
    rows: int

    @property
    def is_batch(self) -> bool:
        return bool(self.heading["is_batch"])


def read_request(record: StoredRow) -> StoredRequest:
    """Parse a request's record, which may hold a whole inline background."""
    content = orjson.loads(payload_of(record))
    return StoredRequest(record, content["heading"], content["rows"])


def find_batch(connection: Connection, batch_id: str, caller: Caller) -> StoredRequest:
    """A batch's own record, which is not erased."""
    request = read_request(find(connection, batch_id, caller, kinds=["request"]))
    if not request.is_batch:
        raise NotFound(f"{request.record.id} is not a batch.")
    return request


def is_row_of(request_id: str, start: int, stop: int) -> ColumnElement[bool]:
    """Selects the records of a request's rows, from `start` up to but not including `stop`."""
    return records.c.id.between(row_id(request_id, start), row_id(request_id, stop - 1))


def payload_of(row: StoredRow) -> bytes:
    if row.payload is None:
        raise NotFound(f"The record {row.id} was erased.", code="erased")
    payload: bytes = row.payload
    return payload


def read_record(
    connection: Connection, row: StoredRow, *, protected: bool = False
) -> dict[str, Any]:
    """As `as_record`, with the rows of an inline background put back in the request."""
    content = PayloadReader(connection).content(row.id, payload_of(row))
    record = as_record(row.kind, content, protected=protected)
    if record["background"]["name"] is None:
        shared = connection.scalar(
            select(records.c.payload).where(records.c.id == request_id_of(row.id))
        )
        if shared is not None:
            record["request"]["background"] = orjson.loads(shared)["background"]
    return record


def as_record(kind: str, content: dict[str, Any], *, protected: bool = False) -> dict[str, Any]:
    """An `ExplanationRecord` or a `RefusalRecord`. Only auditors and admins get `protected`."""
    content = {**content}
    if not protected:
        content.pop("protected", None)
    answer = content.pop("answer")
    if "values" in answer:
        content["request"].setdefault("row", answer["values"])
    return {"kind": kind, **answer, **content}
