"""Typed rows: the one form in which data moves through the engine."""

from typing import NamedTuple

from whyphi.schemas.base import Cell, Label
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats


class Rows(NamedTuple):
    """Rows as one C-contiguous float64 matrix, in which NaN is a missing value.

    A category is its index in `Feature.categories`. Any other label, and all text, is
    `-1 - (its index in unseen)`. Rows that are to be mixed with a background are parsed starting
    from that background's `unseen`, so that equal labels have equal codes.
    """

    values: Floats  # (n, features)
    unseen: tuple[Label, ...] = ()

    def cell(self, feature: Feature, value: float) -> Cell:
        """The value as its user would write it."""
        if value != value:
            return None
        if feature.type == "number":
            return value
        return feature.categories[int(value)] if value >= 0 else self.unseen[-1 - int(value)]


class ParsedRows(NamedTuple):
    """Rows, of which some may be bad. A bad row keeps its place, with arbitrary values."""

    rows: Rows
    errors: dict[int, InvalidInput]
