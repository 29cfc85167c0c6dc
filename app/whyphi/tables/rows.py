"""Typed rows: the one form in which data moves through the engine."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.schemas.base import Cell, Label
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables import long_integers
from whyphi.tables.spelling import INFINITIES, LARGEST_EXACT_INTEGER, plain_number

# Up to this many cells, a Python loop beats numpy.
_FEW_CELLS = 200


class Rows(NamedTuple):
    """Rows as one C-contiguous float64 matrix, in which NaN is a missing value.

    A category is its index in `Feature.categories`. Any other label, and all text, is
    `-1 - (its index in unseen)`. Rows that are to be mixed with a background are parsed starting
    from that background's `unseen`, so that equal labels have equal codes. `unseen` also holds
    integers that are too long for a float: see `long_integers`.
    """

    values: Floats  # (n, features)
    unseen: tuple[Label, ...] = ()

    def cut(self, span: slice) -> "Rows":
        return Rows(self.values[span], self.unseen)

    def cell(self, feature: Feature, value: float) -> Cell:
        """The value as its user would write it."""
        if value != value:
            return None
        if feature.type == "number":
            if math.isinf(value):
                return "Infinity" if value > 0 else "-Infinity"
            is_large = abs(value) >= LARGEST_EXACT_INTEGER
            exact = long_integers.restored(np.array([value]), self.unseen) if is_large else None
            return value if exact is None else exact[0]
        return feature.categories[int(value)] if value >= 0 else self.unseen[-1 - int(value)]

    def with_only_used_labels(self, label_columns: list[int], shared: int) -> "Rows":
        """Drops what no cell refers to from `unseen`, apart from its first `shared` entries."""
        values, codes = self.values.copy(), self.values[:, label_columns]
        is_unseen = codes < 0
        places = (-1 - codes[is_unseen]).astype(np.int64)
        index, long_places = long_integers.find(values, self.unseen)
        kept = np.unique(np.concatenate([places, long_places, np.arange(shared)]))
        codes[is_unseen] = -1 - np.searchsorted(kept, places)
        values[:, label_columns] = codes
        values[index] = long_integers.stand_in(values[index], np.searchsorted(kept, long_places))
        return Rows(values, tuple(self.unseen[place] for place in kept))


class ParsedRows(NamedTuple):
    """Rows, of which some may be bad. A bad row keeps its place, with arbitrary values."""

    rows: Rows
    errors: dict[int, InvalidInput]


def find_refused(call: Callable[[Rows], object], rows: Rows) -> dict[int, InvalidInput]:
    """The error of each row on which `call` raises one, found by halving the batch."""
    errors, spans = {}, [(0, len(rows.values))]
    while spans:
        start, stop = spans.pop()
        try:
            call(rows._replace(values=rows.values[start:stop]))
        except InvalidInput as error:
            middle = (start + stop) // 2
            if middle == start:
                errors[start] = error
            else:
                spans += [(start, middle), (middle, stop)]
    return errors


def to_cells(rows: Rows, features: Sequence[Feature]) -> list[list[Cell]]:
    """Each row as its user would write it, with whole numbers as ints and gaps as None."""
    values = rows.values
    if values.size <= _FEW_CELLS:
        return [
            [
                (int(value) if value.is_integer() else value)
                if feature.type == "number" and abs(value) < LARGEST_EXACT_INTEGER
                else _plain(rows.cell(feature, value), feature)
                for feature, value in zip(features, row, strict=True)
            ]
            for row in values.tolist()
        ]
    cells = np.full(values.shape, None, dtype=object)
    is_number = np.array([feature.type == "number" for feature in features]) & ~np.isnan(values)
    whole = is_number & (values == np.rint(values)) & (np.abs(values) <= LARGEST_EXACT_INTEGER)
    fractional = is_number & ~whole
    cells[whole] = values[whole].astype(np.int64)
    cells[fractional] = values[fractional]
    for spelling, infinity in INFINITIES.items():
        cells[values == infinity] = spelling
    index, places = long_integers.find(*rows)
    cells[index] = [int(rows.unseen[place]) for place in places.tolist()]
    for place, feature in enumerate(features):
        if feature.type != "number":
            cells[:, place] = label_array(rows, feature, values[:, place], None)
    result: list[list[Cell]] = cells.tolist()
    return result


def _plain(cell: Cell, feature: Feature) -> Cell:
    return plain_number(cell) if feature.type == "number" and type(cell) is float else cell


def label_array(rows: Rows, feature: Feature, codes: Floats, gap: Cell) -> NDArray[np.object_]:
    """The labels (n,) for one feature's codes (n,), with `gap` for a missing one."""
    # Negative codes read from the end of the table, where the unseen labels are.
    unseen = rows.unseen[::-1] if (codes < 0).any() else ()
    table = np.array([*feature.categories, gap, *unseen], dtype=object)
    return table[np.where(np.isnan(codes), len(feature.categories), codes).astype(np.intp)]
