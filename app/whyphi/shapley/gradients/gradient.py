"""Expected gradients: the mean of (x - z) times the gradient at a point between z and x.

These are not Shapley values, and they add up only in expectation. The paths from all reference
rows are laid end to end, each as long as its weight. A round cuts that line into equal pieces and
draws one point in each. Rounds are independent, so their scatter gives the standard error.
"""

import numpy as np

from whyphi.shapley.arrays import Floats
from whyphi.shapley.game import Budget, EncodedBackground, Solution
from whyphi.shapley.gradients.slopes import Chain
from whyphi.shapley.sampling.variance import Spread

FEWEST_ROUNDS = 32
_LARGEST_ROUND = 512  # points


def solve(chain: Chain, references: EncodedBackground, row: Floats, budget: Budget) -> Solution:
    """Needs a budget of at least `FEWEST_ROUNDS` evaluations."""
    generator = np.random.default_rng(budget.seed)
    size = min(budget.max_evaluations // FEWEST_ROUNDS, _LARGEST_ROUND)
    ends = np.cumsum(references.weights)
    mean, squares, fourth_powers = np.zeros((3, references.n_players))
    can_matter = np.zeros(references.n_players, np.bool_)
    columns = (references.rows != row).any(axis=0) & chain.stages[0].weights.any(axis=1)
    can_matter[references.player_of_column[columns]] = True
    next_check, n_rounds = FEWEST_ROUNDS, budget.max_evaluations // size
    for count in range(1, n_rounds + 1):
        places = (np.arange(size) + generator.random(size)) / size * ends[-1]
        deviation = _round(chain, references, row, ends, places) - mean
        mean += deviation / count
        square = deviation**2 * (1 - 1 / count)
        squares += square
        fourth_powers += square**2
        # Looking after every round would stop on a lucky dip, and so understate the error.
        if count in (next_check, n_rounds):
            scale = 1 / (count * (count - 1))
            error = Spread(squares * scale, fourth_powers * scale**2).standard_error(can_matter)
            if budget.tolerance is not None and error.max() <= budget.tolerance:
                break
            next_check *= 2
    converged = budget.tolerance is None or bool(error.max() <= budget.tolerance)
    return Solution(mean, error, count * size, converged)


def _round(
    chain: Chain, references: EncodedBackground, row: Floats, ends: Floats, places: Floats
) -> Floats:
    rows, weights, player_of_column, n_players = references
    by_column, step = np.zeros(len(row)), chain.rows_per_block
    for start in range(0, len(places), step):
        block = places[start : start + step]
        chosen = np.searchsorted(ends, block)
        distances = row - rows[chosen]
        points = row - distances * ((ends[chosen] - block) / weights[chosen])[:, None]
        trace = chain.trace(points)
        by_column += (chain.slopes(trace, trace) * distances).sum(axis=0)
    return np.bincount(player_of_column, by_column, n_players) / len(places)
