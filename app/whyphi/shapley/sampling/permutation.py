"""Shapley values from random orderings of the players, each walked forwards and backwards.

Every reference row gets its own orderings, so that their errors cancel in the mean.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import Game
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.sampling.allocation import share
from whyphi.shapley.sampling.estimation import Estimator, Sample, all_hybrids, calls, evaluate_pairs
from whyphi.shapley.sampling.variance import Spread


class _GainMoments(NamedTuple):
    """Sums of powers of the gains, taken about each row's first, where they lose no digits."""

    walks: Integers  # (references,)
    origins: Floats  # (references, players)
    powers: Floats  # (4, references, players)


def _walk_cost(sizes: Integers) -> Floats:
    return 2 * (sizes.astype(np.float64) - 1)


def _safe_cost(sizes: Integers) -> Floats:
    """Two walks, and a third for every other row unless enumeration would cost less."""
    walk = _walk_cost(sizes)
    return np.where(3 * walk < all_hybrids(sizes), 2.5 * walk, 2 * walk)


def _sample(
    game: Game, references: Integers, allowances: Integers, generator: np.random.Generator
) -> Sample:
    differs = game.differs[references]
    prices = _walk_cost(differs.sum(axis=1))
    walks, costs = allowances / prices, prices.astype(np.int64)
    counts = share(int(allowances.sum()), walks, np.floor(walks), np.ceil(walks), prices)
    moments = _GainMoments(
        np.zeros_like(counts), np.zeros(differs.shape), np.zeros((4, *differs.shape))
    )
    all_owners = np.repeat(np.arange(len(references)), counts)
    for call in calls(costs[all_owners], differs.shape[1]):
        owners = all_owners[call]
        n_steps = costs[owners] // 2
        orders = np.zeros((len(owners), differs.shape[1]), np.int64)
        coalitions = np.zeros((n_steps.sum(), differs.shape[1]), np.bool_)
        uniforms = generator.random(len(coalitions) + len(owners))
        _draw_walks(differs, owners, uniforms, orders, coalitions)
        inside, outside = evaluate_pairs(game, np.repeat(references[owners], n_steps), coalitions)
        totals = game.prediction - game.reference_outputs[references]
        _add_walks(moments, owners, n_steps, orders, totals, inside - outside)

    mean, second, third, fourth = moments.powers / counts[:, None]
    free = np.maximum(counts[:, None] - 1.0, 1)  # a row's residuals sum to zero
    variance = np.maximum(second - mean**2, 0)
    fourth_moment = np.maximum(fourth - mean * (4 * third - mean * (6 * second - 3 * mean**2)), 0)
    spread = Spread(variance / free, fourth_moment / free**3)
    return Sample(moments.origins + mean, spread, int(counts @ costs))


@compiled(_nrt=False)
def _draw_walks(
    differs: Flags, owners: Integers, uniforms: Floats, orders: Integers, coalitions: Flags
) -> None:
    """Fill in an ordering (walks, players) for each owner, and the coalitions that it passes."""
    n_players = differs.shape[1]
    filled = 0
    for walk in range(len(owners)):
        placed = 0
        for player in range(n_players):
            if differs[owners[walk], player]:
                place = int(uniforms[filled + walk + placed] * (placed + 1))
                orders[walk, placed] = orders[walk, place]
                orders[walk, place] = player
                placed += 1
        for step in range(placed - 1):
            for player in range(n_players if step else 0):
                coalitions[filled, player] = coalitions[filled - 1, player]
            coalitions[filled, orders[walk, step]] = True
            filled += 1


@compiled(_nrt=False)
def _add_walks(
    moments: _GainMoments,
    owners: Integers,
    n_steps: Integers,
    orders: Integers,
    totals: Floats,
    contrasts: Floats,
) -> None:
    """Add in each player's gain, averaged over an ordering and its reverse.

    The reverse passes through the complements of the same coalitions, so that average is half the
    step in the contrast between a coalition and its complement.
    """
    read = 0
    for walk in range(len(owners)):
        owner = owners[walk]
        before = -totals[owner]
        for step in range(n_steps[walk] + 1):
            after = contrasts[read + step] if step < n_steps[walk] else totals[owner]
            player, gain = orders[walk, step], (after - before) / 2
            before = after
            if moments.walks[owner] == 0:
                moments.origins[owner, player] = gain
            power = 1.0
            for index in range(4):
                power *= gain - moments.origins[owner, player]
                moments.powers[index, owner, player] += power
        read += n_steps[walk]
        moments.walks[owner] += 1


ESTIMATOR = Estimator(
    max_players=2000,
    bare_cost=_walk_cost,
    least_cost=lambda sizes: 2 * _walk_cost(sizes),
    safe_cost=_safe_cost,
    fewest_per_player=40,
    sample=_sample,
)
