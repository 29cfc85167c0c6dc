"""Finds out whether XGBoost took some number for a missing value, which its trees don't say.

They do show that training had missing values, since only then does a split choose their side.
"""

from collections.abc import Callable, Sequence

import numpy as np

from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.shapley.arrays import Flags, Floats
from whyphi.shapley.forest import LEAF, Forest

_USUAL_MARKERS = (-999.0, -9999.0, -99999.0, -999999.0)
_HIGH_MARKERS = (99.0, 999.0, 9999.0, 99999.0, 999999.0)
_ENOUGH_ROWS = 30
# A column that held only 1 or nothing is split just beyond these, on whether it is present.
_PRESENCE, _MARGIN = (0.0, 2.0), (5e-7, 2e-5)


def require_marker(
    forest: Forest,
    names: Sequence[str],
    background: Floats,
    predict: Callable[[float], Floats],
    *,
    is_nan: bool,
) -> None:
    """`predict` scores the background under a marker. `is_nan`: the model itself names none."""
    had_gaps, is_flag = _learned(forest, background.shape[1])
    has_gaps, is_zero = np.isnan(background).any(axis=0), background == 0
    # NaN is missing whatever the marker, so one column's NaN says nothing about another column.
    is_unexplained = had_gaps & ~has_gaps
    if has_gaps.any() and len(background) < _ENOUGH_ROWS:
        # So few rows lack a column's gaps by chance, and only a likely marker counts against them.
        is_unexplained &= is_flag
    is_sparse = is_unexplained & np.where(is_flag, is_zero.any(axis=0), is_zero.mean(axis=0) > 0.5)
    if is_sparse.any() and (predict(0.0) != predict(np.nan)).any():
        raise _refusal(
            "The model seems to have been fitted on a sparse matrix, whose zeros XGBoost takes "
            "for missing values. State 0 if it was"
        )
    if is_nan:
        return
    for marker in _suspects(background, had_gaps & has_gaps.any()):
        if (predict(marker) != predict(np.nan)).any():
            raise _refusal(
                f"The background holds {marker:g}, and an XGBoost file or Booster doesn't say "
                f"whether that stands for a missing value. State {marker:g} if it does"
            )
    if is_unexplained.any():
        name = names[int(is_unexplained.argmax())]
        raise _refusal(
            f"The model was fitted on missing values in {name!r} and the "
            "background shows none there, so a number such as -1 may stand for them, which an "
            "XGBoost file or Booster doesn't say. State that number"
        )


def _suspects(background: Floats, had_gaps: Flags) -> list[float]:
    """The usual markers, and in a column that had gaps, 9s on top or a lone negative integer."""
    low, high = np.fmin.reduce(background), np.fmax.reduce(background)
    is_lone = (low < 0) & (low % 1 == 0) & ~((background < 0) & (background > low)).any(axis=0)
    lows = low[np.isin(low, _USUAL_MARKERS) | (had_gaps & is_lone)]
    return sorted({*lows.tolist(), *high[had_gaps & np.isin(high, _HIGH_MARKERS)].tolist()})


def _learned(forest: Forest, n_columns: int) -> tuple[Flags, Flags]:
    """By column: whether training had gaps there, and whether it had nothing else but 1."""
    is_split = (forest.left != LEAF) & (np.diff(forest.category_start) == 0)
    columns, thresholds = forest.column[is_split], forest.threshold[is_split]
    count = np.bincount(columns, minlength=n_columns)
    left = np.bincount(columns, forest.missing_left[is_split], n_columns)
    offset = np.abs(thresholds[:, None] - _PRESENCE).min(axis=1)
    presence = np.bincount(columns, (offset > _MARGIN[0]) & (offset < _MARGIN[1]), n_columns)
    is_flag = (presence == count) & (count > 0)
    # Rounding sends the gaps of a rare split to the other side, even if training had none.
    return is_flag | (np.minimum(left, count - left) >= np.maximum(2, count / 20)), is_flag


def _refusal(advice: str) -> InvalidInput:
    return invalid_field("missing", f'{advice}, or else "nan".')
