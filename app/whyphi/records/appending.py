"""Adds records to the store, unless something that they depend on has changed.

An append assumes that its records' parents are not erased, that its batches are still open, and
that it knows each decision's first explanation, at first that there is none. The store checks all
this and inserts the records as one step, or else says what it found. On PostgreSQL that step is
one call of the function `append_records`, which migration 5 defines.
"""

from collections.abc import Collection, Sequence
from functools import partial
from hashlib import sha256
from itertools import chain
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection

from whyphi.records.record import COLUMNS, PayloadReader, Record, insert_statements, shared_files
from whyphi.records.repeats import Decision, First, Repeats, decisions_of, mark_repeats
from whyphi.schemas.errors import Conflict
from whyphi.store.database import Execute
from whyphi.store.postgresql import array
from whyphi.store.tables import INDEXED_BYTES

# Appends that share a decision or an idempotency key take turns, by locking a slot for each hash.
# PostgreSQL has room for only some thousands of locks, so a hash can't have its own.
_SLOTS = 1024

_RECORD_TYPES = (
    *("text", "text", "text", "text", "int", "text"),
    *("bytea", "bytea", "bytea", "bytea", "bytea", "text", "bytea", "bytea"),
)
_APPEND_RECORDS = f"""
WITH shared AS (
    INSERT INTO blobs SELECT encode(sha256(data), 'hex'), 0, data FROM unnest(%b::bytea[]) AS data
    ON CONFLICT DO NOTHING
) SELECT * FROM append_records({", ".join(["%b"] * (len(_RECORD_TYPES) + 9))})
"""

# Adding nothing to the model keeps the planner from preferring the model's index.
_FIRSTS = """
WITH wanted (place, hash, model, assumed) AS (VALUES {values})
SELECT 'first', place, id, payload FROM wanted LEFT JOIN records AS earliest ON position = (
    SELECT position FROM records
    WHERE substr(decision_hash, 1, {prefix}) = substr(wanted.hash, 1, {prefix})
    AND decision_hash = wanted.hash AND records.model || '' = wanted.model
    AND kind = 'explanation' AND derived_from IS NULL
    ORDER BY position LIMIT 1
) WHERE id IS NOT assumed
"""


class BatchPart(NamedTuple):
    """The rows from `start` to `stop` of an inline batch that has `total` rows."""

    batch_id: str
    start: int
    stop: int
    total: int


class _Assumed(NamedTuple):
    """The id of a decision's first explanation, as far as the append knows."""

    decision_hash: bytes
    model: str | None
    first_id: str | None


# What was wrong, the place of the `_Assumed`, and the id and payload of what was found instead.
_Obstacle = tuple[Literal["erased", "stalled", "first"], Any, Any, Any]


def append(
    execute: Execute,
    is_sqlite: bool,
    records: Sequence[Record],
    parts: Sequence[BatchPart] = (),
    parents: Collection[str] = (),
) -> Repeats:
    """Store at most a few thousand records, and return those that are repeats.

    Raises `Conflict` if one of `parents` is erased, or if an erasure has ended one of the batches.
    """
    attempt = _attempt_on_sqlite if is_sqlite else _attempt_on_postgresql
    decisions = decisions_of(records)
    distinct = list(dict.fromkeys(decisions.values()))
    firsts: dict[Decision, First] = {}
    reader = PayloadReader(partial(_shared_file, execute, records))
    while True:
        marked, repeats = mark_repeats(records, decisions, firsts, reader)
        assumed = [
            _Assumed(*each, firsts[each].id if each in firsts else None) for each in distinct
        ]
        if not (obstacles := attempt(execute, marked, parts, parents, assumed)):
            return repeats
        for obstacle, place, found_id, payload in obstacles:
            if obstacle == "erased":
                raise parent_erased(found_id)
            if obstacle == "stalled":
                detail = "This batch stalled while it was being stored, and an erasure ended it."
                raise Conflict(detail, code="batch_not_stored")
            if found_id is None:  # erased since the last attempt
                del firsts[distinct[place]]
            else:
                firsts[distinct[place]] = First(found_id, payload)


def _shared_file(execute: Execute, records: Sequence[Record], digest: str) -> bytes:
    """The file of this hash, which is in the store unless these records bring it."""
    for text in shared_files(records):
        if sha256(text).hexdigest() == digest:
            return text
    stored = execute(f"SELECT data FROM blobs WHERE sha256 = '{digest}'", ())  # only hex digits
    return b"".join(data for (data,) in stored)


def insert_marking_repeats(connection: Connection, records: Sequence[Record]) -> Repeats:
    """As `append`, within a write transaction."""
    return append(connection.exec_driver_sql, connection.dialect.name == "sqlite", records)


def parent_erased(record_id: str) -> Conflict:
    detail = f"This request derives from {record_id}, which has just been erased."
    return Conflict(detail, code="erased")


def _attempt_on_postgresql(
    execute: Execute,
    records: Sequence[Record],
    parts: Sequence[BatchPart],
    parents: Collection[str],
    assumed: Sequence[_Assumed],
) -> Sequence[_Obstacle]:
    hashes = [each for r in records for each in (r.decision_hash, r.idempotency_hash) if each]
    # In one order everywhere, so that no two appends wait for each other.
    slots = sorted({int.from_bytes(each[:2]) % _SLOTS for each in hashes})
    arguments = (
        array("bytea", shared_files(records)),
        *_columns([record[: len(COLUMNS)] for record in records], _RECORD_TYPES),
        array("int", slots),
        array("text", parents),
        *_columns(assumed, ("bytea", "text", "text")),
        *_columns(parts, ("text", "int", "int", "int")),
    )
    return list(execute(_APPEND_RECORDS, arguments))


def _columns(rows: Sequence[Sequence[Any]], types: Sequence[str]) -> list[bytes]:
    columns = zip(*rows, strict=True) if rows else [()] * len(types)
    return [array(*each) for each in zip(types, columns, strict=True)]


def _attempt_on_sqlite(
    execute: Execute,
    records: Sequence[Record],
    parts: Sequence[BatchPart],
    parents: Collection[str],
    assumed: Sequence[_Assumed],
) -> Sequence[_Obstacle]:
    obstacles: list[_Obstacle] = []
    if parents:
        marks = ",".join("?" * len(parents))
        erased = f"SELECT 'erased', NULL, id, NULL FROM records WHERE id IN ({marks})"
        obstacles += execute(f"{erased} AND salt IS NULL", tuple(parents))
    for batch_id, start, _, _ in parts:
        if start and not list(execute("SELECT 1 FROM open_batches WHERE id = ?", (batch_id,))):
            obstacles.append(("stalled", None, batch_id, None))
    if assumed:
        values = ",".join([f"({place},?,?,?)" for place in range(len(assumed))])
        query = _FIRSTS.format(values=values, prefix=INDEXED_BYTES["decision_hash"])
        obstacles += execute(query, tuple(chain.from_iterable(assumed)))
    if obstacles:
        return obstacles

    for batch_id, _, stop, total in parts:
        execute("DELETE FROM open_batches WHERE id = ?", (batch_id,))
        if stop < total:
            execute("INSERT INTO open_batches VALUES (?, ?)", (batch_id, stop))
    for statement, parameters in insert_statements(records, "?"):
        execute(statement, parameters)
    return []
