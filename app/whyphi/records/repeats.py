"""Marks a model's second and later explanations of one decision as repeats of the first.

`records.appending` finds the first ones, and sees that they still are when these are stored.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from whyphi.records.record import Packed, PayloadReader, Record, hash_payload, pack, unpack
from whyphi.schemas.errors import Unavailable

Repeats = dict[str, Packed]
"""The rows that were marked, as they are now recorded, by their ids."""

Decision = tuple[bytes, str | None]
"""The hash of a decision's id, and the model."""

_SAME_SCORE = 1e-6
_SCORE_DIFFERS = {
    "code": "repeat_score_differs",
    "message": "This decision was explained before, with another score.",
}


class First(NamedTuple):
    """A decision's first explanation."""

    id: str
    payload: bytes


def decisions_of(records: Sequence[Record]) -> dict[int, Decision]:
    """The decision of each record that could be a repeat, by the record's place."""
    return {
        place: (record.decision_hash, record.model)
        for place, record in enumerate(records)
        if record.decision_hash and record.kind == "explanation" and not record.derived_from
    }


def mark_repeats(
    records: Sequence[Record],
    decisions: Mapping[int, Decision],
    stored: Mapping[Decision, First],
    reader: PayloadReader,
) -> tuple[list[Record], Repeats]:
    """The records as they are to be stored, given the first explanations that are `stored`."""
    marked, repeats, firsts = list(records), Repeats(), dict(stored)
    for place, decision in decisions.items():
        record = records[place]
        if decision not in firsts:
            firsts[decision] = First(record.id, record.payload)
            continue
        row = repeats[record.id] = unpack(record.payload)
        first = firsts[decision]
        row.repeat_of = first.id
        # A damaged first record must not fail the commit, which other requests share.
        with suppress(ValueError, LookupError, TypeError, Unavailable):
            if _scores_differ(reader.answer(*first), reader.answer(record.id, record.payload)):
                row.warnings = [*(row.warnings or ()), _SCORE_DIFFERS]
        payload = pack(row)
        payload_hash = hash_payload(record.salt, payload)
        marked[place] = record._replace(payload=payload, payload_hash=payload_hash)
    return marked, repeats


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
