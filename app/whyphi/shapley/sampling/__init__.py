"""Estimators, which sample coalitions or reference rows and report their error."""

from whyphi.schemas.base import Method
from whyphi.shapley.sampling import kernel, permutation
from whyphi.shapley.sampling.estimation import Estimator

ESTIMATORS: dict[Method, Estimator] = {
    "kernel": kernel.ESTIMATOR,
    "permutation": permutation.ESTIMATOR,
    # Draws reference rows at random, and enumerates each of them.
    "sampling": Estimator(max_players=20),
}


def best_estimator(n_players: int, n_differing: int, n_references: int, budget: int) -> Method:
    """The estimator with the smallest error in this budget, or else the one that needs least.

    `n_differing` is how many players differ between a typical row and a reference row.
    """
    # Leaving a reference row out costs more accuracy than a surrogate wins back. So `kernel` is
    # best if it can afford every row, and `sampling`, which affords the fewest, never is.
    if n_players > kernel.ESTIMATOR.max_players:
        return "permutation"
    every_row = kernel.ESTIMATOR.per_reference(n_differing) * n_references
    needed = max(every_row, kernel.ESTIMATOR.minimum(n_players, n_references))
    return "kernel" if needed <= budget else "permutation"
