"""The fronts of each kind of model, as functions of the table that the whole model takes.

These are pickled with the model, and run wherever its code runs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


def through_steps(steps: Sequence[Any], absent_is_missing: bool, given: Any) -> Any:
    """A pipeline's first steps. XGBoost takes what a sparse matrix leaves out for missing."""
    for step in steps:
        given = step.transform(given)
    if absent_is_missing and hasattr(given, "tocoo"):
        cells = given.tocoo()
        given = np.full(cells.shape, np.nan)
        given[cells.row, cells.col] = cells.data
    return given


def ebm_terms(ebm: Any, given: Any) -> Any:
    """The scores of an explainable boosting machine's terms, each term's classes side by side."""
    return ebm.eval_terms(given).reshape(np.shape(given)[0], -1)


def design_matrix(results: Any, given: Any) -> Any:
    """What a statsmodels result multiplies its parameters with."""
    matrix = np.asarray(results._transform_predict_exog(given)[0], np.float64)
    if np.isnan(matrix).any():  # one gap blanks its whole row, which would look like a dependency
        raise ValueError("a term of the formula is not a number")
    return matrix


class ScorecardBins:
    """The binning inside an optbinning `Scorecard`, as a pipeline's step."""

    def __init__(self, scorecard: Any) -> None:
        self.scorecard = scorecard
        self.feature_names_in_ = list(scorecard.binning_process_.variable_names)
        self.n_features_in_ = len(self.feature_names_in_)

    def transform(self, given: Any) -> Any:
        card = self.scorecard
        return card._transform(given, None, card._metric_special, card._metric_missing)
