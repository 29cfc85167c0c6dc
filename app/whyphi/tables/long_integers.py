"""Carries integers beyond 2^53, which a float can't hold, through the float matrix of `Rows`.

The integer is kept in `Rows.unseen`. Its cell holds a stand-in: the nearest float, with its last
bits replaced by the integer's place there. A stand-in is within 2e-8 of the integer's size, which
serves for charts, and is swapped for the integer before a model or a record gets the row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from whyphi.schemas.base import Label
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.spelling import LARGEST_EXACT_INTEGER

_PLACE_MASK = 2**26 - 1  # more than a table has cells


def is_long(value: object) -> bool:
    return type(value) is int and abs(value) > LARGEST_EXACT_INTEGER


def stand_in(integer: Any, place: Any) -> Any:
    """The float that stands for an integer at this place in `unseen`. Both may be arrays."""
    bits = np.asarray(integer, np.float64).view(np.int64)
    return (bits & ~_PLACE_MASK | place + 1).view(np.float64)


def find(values: Floats, unseen: Sequence[Label]) -> tuple[tuple[Integers, ...], Integers]:
    """The index of the cells that are stand-ins, and each one's place in `unseen`."""
    if not unseen:
        return (np.empty(0, np.int64),) * values.ndim, np.empty(0, np.int64)
    index = np.nonzero(np.abs(values) >= LARGEST_EXACT_INTEGER)
    large = values[index]
    places = (large.view(np.int64) & _PLACE_MASK) - 1
    labels = [unseen[place] if 0 <= place < len(unseen) else "" for place in places.tolist()]
    numbers = [0 if isinstance(label, str) else label for label in labels]
    is_found = stand_in(numbers, places) == large
    return tuple(axis[is_found] for axis in index), places[is_found]


def restored(values: Floats, unseen: Sequence[Label], dtype: Any = object) -> Any:
    """An array of `dtype`, with the integers in place of their stand-ins. None if it has none."""
    index, places = find(values, unseen)
    if not len(places):
        return None
    others = values.copy()
    others[index] = 0
    exact = others.astype(dtype)
    exact[index] = [int(unseen[place]) for place in places.tolist()]
    return exact


def nearest(values: Floats, unseen: Sequence[Label]) -> Floats:
    """The values, with each stand-in replaced by the float nearest to its integer."""
    floats: Floats | None = restored(values, unseen, np.float64)
    return values if floats is None else floats
