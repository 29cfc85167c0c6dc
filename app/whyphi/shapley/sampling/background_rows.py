"""Shapley values from a random draw of reference rows, each of them enumerated."""

from whyphi.shapley.sampling.estimation import Estimator, all_hybrids

ESTIMATOR = Estimator(
    max_players=20,
    bare_cost=all_hybrids,
    least_cost=all_hybrids,
    safe_cost=all_hybrids,
    fewest_per_player=0,
    sample=None,
)
