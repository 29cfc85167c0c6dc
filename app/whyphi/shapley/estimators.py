"""The estimators by name, and which of them to use."""

import numpy as np

from whyphi.schemas.base import Method
from whyphi.shapley import kernel, permutation, sampling
from whyphi.shapley.estimation import Estimator

ESTIMATORS: dict[Method, Estimator] = {
    "kernel": kernel.ESTIMATOR,
    "permutation": permutation.ESTIMATOR,
    "sampling": sampling.ESTIMATOR,
}


def best_estimator(n_players: int, n_references: int, max_evaluations: int) -> Method:
    """The estimator with the smallest error in this budget, or else the one that needs least."""
    # Leaving rows out costs far more accuracy than any estimator wins back. So `kernel` is best
    # only if it can cover every row, and `sampling`, which covers the fewest, never is.
    every_row = kernel.ESTIMATOR.least_cost(np.array([n_players]))[0] * n_references
    needed = max(every_row, kernel.ESTIMATOR.minimum(n_players, n_references))
    fits = n_players <= kernel.ESTIMATOR.max_players and needed <= max_evaluations
    return "kernel" if fits else "permutation"
