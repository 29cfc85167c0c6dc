"""Warnings about rows that are unlike what the model, or the background, has seen."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from whyphi.explain.background import Background
from whyphi.schemas.base import Notice
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Flags
from whyphi.tables import long_integers
from whyphi.tables.rows import Rows

_MAX_NAMES = 10

# A message names features only: the background's extremes are other people's data.
_MESSAGES = {
    "unseen_category": (
        "The model was not trained on this row's category of {names}. "
        "It is explained as the model treats an unknown category."
    ),
    "outside_background_range": (
        "This row lies outside the background's range of {names}. "
        "Check the value and its unit, and that the background suits this row."
    ),
}


class RowNotices:
    """Built once for a background, and safe to share between threads."""

    def __init__(self, background: Background, features: Sequence[Feature]) -> None:
        self._names = tuple(feature.name for feature in features)
        self._is_number = np.array([feature.type == "number" for feature in features])
        # An unseen category has a negative code, so one comparison finds both kinds.
        unbounded = np.array([feature.type != "category" for feature in features])
        self._low = np.where(unbounded, -np.inf, 0.0)
        self._high = np.full(len(features), np.inf)
        # One row is a point to compare with, and has no range.
        if background.source_rows > 1:
            low, high = background.bounds
            self._low = np.where(self._is_number, low, self._low)
            self._high = np.where(self._is_number, high, self._high)

    def __call__(self, rows: Rows) -> dict[int, list[Notice]]:
        """The notices of each row that has any, by the row's place."""
        values = long_integers.nearest(*rows) if rows.unseen else rows.values
        unusual = (values < self._low) | (values > self._high)
        if not np.count_nonzero(unusual):
            return {}
        notices: dict[int, list[Notice]] = {}
        for code, applies in zip(_MESSAGES, (~self._is_number, self._is_number), strict=True):
            self._add(notices, code, unusual & applies)
        return notices

    def _add(self, notices: dict[int, list[Notice]], code: str, flags: Flags) -> None:
        """Rows with the same unusual features share a notice."""
        places, columns = np.nonzero(flags)
        names = [self._names[column] for column in columns.tolist()]
        start = 0
        for place, count in Counter(places.tolist()).items():
            shown = tuple(names[start : start + min(count, _MAX_NAMES)])
            notices.setdefault(place, []).append(_notice(code, shown, count))
            start += count


@lru_cache(maxsize=4096)
def _notice(code: str, shown: tuple[str, ...], count: int) -> Notice:
    names = ", ".join(shown) + (f" and {count - len(shown)} more" if count > len(shown) else "")
    return Notice(code=code, message=_MESSAGES[code].format(names=names))
