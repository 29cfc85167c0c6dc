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
    # Leaving rows out costs more accuracy than any estimator wins back, so `sampling`, which
    # covers the fewest, is never best. `kernel` overtakes `permutation` once it covers every row,
    # at 5 evaluations a player, with some to spare where its regression is wide.
    overtakes = (5 + n_players / 64) * n_players * n_references
    needed = max(overtakes, kernel.ESTIMATOR.minimum(n_players, n_references))
    fits = n_players <= kernel.ESTIMATOR.max_players and needed <= max_evaluations
    return "kernel" if fits else "permutation"
