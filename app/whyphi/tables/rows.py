"""Typed rows: the one form in which data moves through the engine."""

from typing import NamedTuple

import numpy as np

from whyphi.schemas.base import Cell, Label
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables import long_integers
from whyphi.tables.spelling import LARGEST_EXACT_INTEGER


class Rows(NamedTuple):
    """Rows as one C-contiguous float64 matrix, in which NaN is a missing value.

    A category is its index in `Feature.categories`. Any other label, and all text, is
    `-1 - (its index in unseen)`. Rows that are to be mixed with a background are parsed starting
    from that background's `unseen`, so that equal labels have equal codes. `unseen` also holds
    integers that are too long for a float: see `long_integers`.
    """

    values: Floats  # (n, features)
    unseen: tuple[Label, ...] = ()

    def cell(self, feature: Feature, value: float) -> Cell:
        """The value as its user would write it."""
        if value != value:
            return None
        if feature.type == "number":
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
