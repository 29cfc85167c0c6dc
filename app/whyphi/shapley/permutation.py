"""Shapley values from random orderings of the players, each walked forwards and backwards.

Every reference row gets its own orderings, so that their errors cancel in the mean.
"""

import numpy as np

from whyphi.shapley.allocation import share
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.estimation import Estimator, Sample, calls, evaluate_pairs
from whyphi.shapley.game import Game
from whyphi.shapley.spread import Spread


def _walk_cost(sizes: Integers) -> Floats:
    return 2 * (sizes.astype(np.float64) - 1)


def _walk(game: Game, references: Integers, generator: np.random.Generator) -> Floats:
    """Each player's gain (n, players) in one ordering per row, averaged with its reverse."""
    differs = game.differs[references]
    sizes = differs.sum(axis=1)
    order = np.argsort(generator.random(differs.shape) + ~differs, axis=1)  # dummies come last
    places = np.argsort(order, axis=1).astype(np.int32)
    steps = np.arange(differs.shape[1] + 1, dtype=np.int32)
    walks, lengths = np.nonzero((steps > 0) & (steps < sizes[:, None]))
    # The reverse ordering passes through the complements of the same coalitions.
    total = (game.prediction - game.reference_outputs[references])[:, None]
    path = np.where(steps == 0, -total, total)
    inside, outside = evaluate_pairs(game, references[walks], places[walks] < steps[lengths, None])
    path[walks, lengths] = inside - outside
    return np.take_along_axis(np.diff(path, axis=1) / 2, places, axis=1)


def _sample(
    game: Game, references: Integers, allowances: Integers, generator: np.random.Generator
) -> Sample:
    n_players = game.differs.shape[1]
    costs = _walk_cost(game.differs[references].sum(axis=1)).astype(np.int64)
    walks = allowances / costs
    counts = share(int(allowances.sum()), walks, np.floor(walks), np.ceil(walks), costs)
    owners = np.repeat(np.arange(len(references)), counts)
    # Sums of powers are taken about each row's first walk, where they lose no digits.
    origins = np.zeros((len(references), n_players))
    powers = np.zeros((4, *origins.shape))
    for call in calls(costs[owners], n_players):
        gains = _walk(game, references[owners[call]], generator)
        rows, starts = np.unique(owners[call], return_index=True)
        is_new = rows > (owners[call.start - 1] if call.start else -1)
        origins[rows[is_new]] = gains[starts[is_new]]
        gains -= origins[owners[call]]
        squares = gains * gains
        terms = np.stack([gains, squares, squares * gains, squares * squares])
        powers[:, rows] += np.add.reduceat(terms, starts, axis=1)
    n = counts[:, None].astype(np.float64)
    mean, second, third, fourth = powers / n
    free = np.maximum(n - 1, 1)  # a row's residuals sum to zero
    variance = np.maximum(second - mean**2, 0) / free
    kurtosis = np.maximum(fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4, 0)
    spread = Spread(variance, kurtosis / free**3)
    return Sample(origins + mean, spread, int(counts @ costs))


ESTIMATOR = Estimator(
    max_players=2000,
    bare_cost=_walk_cost,
    least_cost=lambda sizes: 2 * _walk_cost(sizes),
    fewest_references=24,
    fewest_per_player=32,
    sample=_sample,
)
