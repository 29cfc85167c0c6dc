"""Marks a model's second and later explanations of one decision as repeats of the first.

This happens inside the transaction that stores them. The store has one writer at a time, so
exactly one record is the first, whichever replica, batch or job it came from.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson
from sqlalchemy import Connection, select

from whyphi.records.record import Record, answer_text, hash_payload, insert_records
from whyphi.store import tables

Repeats = dict[str, Any]
"""The answers that were marked, as they are now recorded, by their ids."""

_Decision = tuple[bytes, str | None]  # the hash of its id, and the model

_SAME_SCORE = 1e-6
_SCORE_DIFFERS = {
    "code": "repeat_score_differs",
    "message": "This decision was explained before, with another score.",
}

# Adding nothing to a column keeps the planner from preferring that column's own index. A join
# would be planned without statistics, and PostgreSQL then walks the whole table.
_FIRST_POSITION = """(
    SELECT position FROM records
    WHERE substr(decision_hash, 1, {prefix}) = substr(wanted.hash, 1, {prefix})
    AND decision_hash = wanted.hash AND records.model || '' = wanted.model
    AND kind = 'explanation' AND derived_from IS NULL
    ORDER BY {order} LIMIT 1
)"""


def insert_marking_repeats(connection: Connection, records: Sequence[Record]) -> Repeats:
    """Store records, of which there are at most a few thousand, and return the repeats."""
    decisions = {
        place: (record.decision_hash, record.model)
        for place, record in enumerate(records)
        if record.decision_hash and record.kind == "explanation" and not record.derived_from
    }
    firsts = _first_records(connection, set(decisions.values())) if decisions else {}
    stored, repeats = list(records), Repeats()
    for place, decision in decisions.items():
        record = records[place]
        if decision not in firsts:
            firsts[decision] = record.id, record.payload
            continue
        text = answer_text(record.payload)
        answer = repeats[record.id] = orjson.loads(text)
        answer["repeat_of"], first = firsts[decision]
        # A damaged first record must not fail the commit, which other requests share.
        with suppress(ValueError, LookupError, TypeError):
            if _scores_differ(orjson.loads(answer_text(first)), answer):
                answer["warnings"].append(_SCORE_DIFFERS)
        payload = record.payload.replace(text, orjson.dumps(answer), 1)
        payload_hash = hash_payload(record.salt, payload)
        stored[place] = record._replace(payload=payload, payload_hash=payload_hash)
    insert_records(connection, stored)
    return repeats


def _first_records(
    connection: Connection, decisions: Collection[_Decision]
) -> dict[_Decision, tuple[str, bytes]]:
    """The id and the payload of each decision's first explanation, where it has one."""
    is_sqlite = connection.dialect.name == "sqlite"
    first = _FIRST_POSITION.format(
        prefix=tables.INDEXED_BYTES["decision_hash"],
        order="position" if is_sqlite else "position + 0",  # SQLite's index is in that order
    )
    values = ",".join(["(?,?)" if is_sqlite else "(%s,%s)"] * len(decisions))
    statement = f"WITH wanted (hash, model) AS (VALUES {values}) SELECT {first} FROM wanted"
    found = connection.exec_driver_sql(statement, tuple(chain.from_iterable(decisions)))
    if not (positions := [position for (position,) in found if position is not None]):
        return {}
    columns = tables.records.c
    query = select(*columns["decision_hash", "model", "id", "payload"])
    rows = connection.execute(query.where(columns.position.in_(positions)))
    return {(row.decision_hash, row.model): (row.id, row.payload) for row in rows}


def _scores_differ(first: dict[str, Any], again: dict[str, Any]) -> bool:
    if first["output"] == again["output"]:
        key = "prediction"
    elif first["output"]["target"] == again["output"]["target"] and (
        None not in (first["probability"], again["probability"])
    ):
        key = "probability"
    else:  # the two have no number in common, so go by what the score depends on
        return any(first[key] != again[key] for key in ("model", "values"))
    return not math.isclose(first[key], again[key], rel_tol=_SAME_SCORE, abs_tol=1e-12)
