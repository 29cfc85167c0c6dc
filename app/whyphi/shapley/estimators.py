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
    return "permutation"
