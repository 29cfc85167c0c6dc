"""The estimators by name, and which of them to use."""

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
    # `sampling` covers the fewest rows, so is never best. `kernel` is best wherever it can fit a
    # surrogate for every row, which takes 5 evaluations for each player that differs, and equals
    # `permutation` elsewhere. It is named only if a row in which a fifth of them differ would fit.
    needed = max(n_players * n_references, kernel.ESTIMATOR.minimum(n_players, n_references))
    fits = n_players <= kernel.ESTIMATOR.max_players and needed <= max_evaluations
    return "kernel" if fits else "permutation"
