"""Finds out whether XGBoost took some number for a missing value, which its trees don't say.

They do show that training had missing values, since only then does a split choose their side.
"""

from collections.abc import Callable

import numpy as np

from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.shapley.arrays import Flags, Floats
from whyphi.shapley.forest import LEAF, Forest

_USUAL_MARKERS = (-999.0, -9999.0, -99999.0, -999999.0)
# A column that held only 1 or nothing is split just beyond these, on whether it is present.
_PRESENCE, _MARGIN = (0.0, 2.0), (5e-7, 2e-5)


def require_marker(
    forest: Forest, background: Floats, predict: Callable[[float], Floats], *, is_nan: bool
) -> None:
    """`predict` scores the background under a marker. `is_nan`: the model itself names none."""
    had_gaps, is_flag = _learned(forest, background.shape[1])
    has_gaps, is_zero = np.isnan(background).any(axis=0), background == 0
    is_sparse = is_flag & is_zero.any(axis=0) & ~has_gaps
    if not has_gaps.any():
        is_sparse |= had_gaps & (is_zero.mean(axis=0) > 0.5)
    if is_sparse.any() and (predict(0.0) != predict(np.nan)).any():
        raise _refusal(
            "The model seems to have been fitted on a sparse matrix, whose zeros XGBoost takes "
            "for missing values. State 0 if it was"
        )
    if is_nan:
        return
    for marker in np.intersect1d(_USUAL_MARKERS, np.fmin.reduce(background)).tolist():
        if (predict(marker) != predict(np.nan)).any():
            raise _refusal(
                f"The background holds {marker:.0f}, and an XGBoost file or Booster doesn't say "
                f"whether that stands for a missing value. State {marker:.0f} if it does"
            )
    if had_gaps.any() and not has_gaps.any():
        raise _refusal(
            "The model was fitted on missing values and the background shows none, so a number "
            "such as -1 may stand for them, which an XGBoost file or Booster doesn't say. State "
            "that number"
        )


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
