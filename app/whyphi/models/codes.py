"""Decides whether a CSV background's digits, such as 02139, are numbers or text to a model.

A CSV file has no types, and a function or a remote model doesn't say which it takes. Given the
wrong one, an encoder fails or matches nothing, so the model is asked with both.
"""

import re
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from whyphi.models.adapters.categories import background_places
from whyphi.models.source import Hints
from whyphi.schemas.errors import RemoteTimeout, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.columns import Written
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows

# Spellings that a number would lose: 02139, +1, 1E5, and more digits than a float holds.
_CODE = r"^ *([+-]?0\d[\d.]*|\+\d+|\d+[eE]\d+|\d{16,}) *$"
_ROWS = 256
_MOST_MIXED = 4  # up to this many columns of codes, every mix of text and numbers is tried
_MOST_PLAIN = 32


class _Trial(NamedTuple):
    texts: frozenset[int]  # the model's columns that were sent as text
    outputs: Floats
    noticed: frozenset[int]  # the columns whose values changed the output


def with_text_codes(
    hints: Hints,
    signature_for: Callable[[Hints], Signature],
    predict: Callable[[Signature, Rows], Floats],
) -> Hints:
    """The hints, in which each column of digits that the model reads as text counts as text."""
    table = hints.background
    if table is None or not any(isinstance(column, Written) for column in table.data):
        return hints
    features = signature_for(hints).features
    places = background_places([feature.name for feature in features], hints)
    written = {
        column: cells
        for column, place in places.items()
        if features[column].type == "number"
        and features[column].name not in hints.facts.dtypes
        and isinstance(cells := table.data[place], Written)
    }
    codes = [column for column, cells in written.items() if _has_codes(cells)]
    plain = [c for c in written if c not in codes and hints.dtypes[places[c]] == "int64"]

    def as_text(columns: frozenset[int]) -> Hints:
        own = {places[column] for column in columns}
        dtypes = [None if place in own else dtype for place, dtype in enumerate(hints.dtypes)]
        return hints._replace(text_columns=hints.text_columns | own, dtypes=dtypes)

    def attempt(texts: frozenset[int], watched: list[int]) -> _Trial | None:
        try:
            signature = signature_for(as_text(texts))
            values, unseen = RowParser(signature.features).parse_whole(table)
            values = values[:: -(-len(values) // _ROWS)].copy()
            outputs = predict(signature, Rows(values, unseen))
            noticed = set()
            for column in watched:
                moved = values.copy()
                moved[:, column] = np.random.default_rng(0).permutation(values[:, column])
                if not _agree(predict(signature, Rows(moved, unseen)), outputs):
                    noticed.add(column)
        except (MemoryError, RemoteTimeout):
            raise
        except Exception:  # each model refuses the wrong type in its own way
            return None
        return _Trial(texts, outputs, frozenset(noticed)) if np.isfinite(outputs).all() else None

    texts: frozenset[int] = frozenset()
    if codes:
        sizes = range(len(codes) + 1) if len(codes) <= _MOST_MIXED else (0, len(codes))
        mixes = [frozenset(mix) for size in sizes for mix in combinations(codes, size)]
        trials = [trial for mix in mixes if (trial := attempt(mix, codes))]
        texts = _best(trials, [each.name for each in features]) if trials else frozenset(codes)
    # Codes such as 10001 look like any number, and show only by how the model takes them.
    for column in plain[:_MOST_PLAIN]:
        number = attempt(texts, [column])
        if number is None or not number.noticed:
            text = attempt(texts | {column}, [column])
            if text and (text.noticed or number is None):
                texts = text.texts
    return as_text(texts)


def _has_codes(cells: Written) -> bool:
    return any(re.match(_CODE, text) for text in cells.texts.unique().to_pylist())


def _agree(one: Floats, other: Floats) -> bool:
    return bool(np.abs(one - other).max() <= 1e-6 * np.abs(other).max())


def _best(trials: list[_Trial], names: list[str]) -> frozenset[int]:
    """The reading in which the model notices most columns. A column that it ignores stays text."""
    most = max(len(trial.noticed) for trial in trials)
    best = [trial for trial in trials if len(trial.noticed) == most]
    for other in best[1:]:
        if not _agree(other.outputs, best[0].outputs):
            name = names[min(other.texts ^ best[0].texts)]
            raise invalid_field(
                f"dtypes.{name}",
                f"The CSV background has codes such as 02139, +1 or 1E5 in {name!r}, and the model "
                "answers differently to them as text and as numbers. State which it takes: "
                '"str", "int64" or "float64".',
            )
    return min(best, key=lambda t: len(t.texts & t.noticed) - len(t.texts - t.noticed)).texts
