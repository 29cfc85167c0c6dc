"""Spending a budget: which reference rows to take, and how many evaluations to give each."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import Game
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.sampling import draws

# Leaving a row out costs more accuracy than sampling it lightly, so a heavy row is given more
# than its least only once it is this many times past being certain to be drawn.
_BREADTH_FIRST = 8
# Below this chance of being drawn, the scatter between rows holds nearly all of a row's own
# variance, so that needs no evaluations of its own.
_UNLIKELY = 0.15
_LEAST_CLAIM = 1e-200  # dividing by a smaller one might overflow
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Costs(NamedTuple):
    """Evaluations (references,) for each row's game."""

    bare: Floats  # for an estimate
    least: Floats  # for an estimate and its variance
    most: Floats  # for enumeration


def allocate(
    game: Game, costs: Costs, total: int, generator: np.random.Generator
) -> tuple[draws.Draw, Integers]:
    """The rows to take, which is all if the total covers them, and the allowance of each."""
    if costs.least.sum() <= total:
        floors = costs.least
        drawn = draws.Draw(np.arange(len(floors)), np.ones_like(floors), game.weights)
    else:
        priorities = draws.priorities(game, costs.least)
        chances = _chances(priorities, costs, total)
        floors = np.where(chances < _UNLIKELY, costs.bare, costs.least)
        chosen = draws.draw(chances, floors, generator)
        drawn = draws.Draw(chosen, chances[chosen], priorities[chosen])
    chosen = drawn.references
    claims = game.weights[chosen] / drawn.chances * costs.least[chosen]
    return drawn, share(total, claims, floors[chosen], costs.most[chosen])


def share(
    total: int, claims: Floats, least: Floats, most: Floats, prices: Floats | None = None
) -> Integers:
    """Whole counts in proportion to the claims and within their bounds, that the total can buy."""
    counts = np.empty(len(claims), np.int64)
    _share(total, claims, least, most, np.ones(len(claims)) if prices is None else prices, counts)
    return counts


@compiled(_nrt=False)
def _share(
    total: int, claims: Floats, least: Floats, most: Floats, prices: Floats, counts: Integers
) -> None:
    """Bisect for the largest multiple of the claims that is affordable, to a thousandth."""
    low, high = 0.5, total + 1.0
    for claim in claims:
        if claim > _LEAST_CLAIM:
            low, high = min(low, 0.5 / claim), max(high, (total + 1) / claim)
    while True:
        is_last = not high > 1.001 * low
        level, cost = low if is_last else np.sqrt(low) * np.sqrt(high), 0.0
        for index in range(len(claims)):
            # Equal claims round up at different levels, so that little of the total is left over.
            offset = index * _GOLDEN_RATIO
            count = np.floor(level * claims[index] + (offset - np.floor(offset)))
            count = min(max(count, least[index]), most[index])
            cost += count * prices[index]
            if is_last:  # until then, it may be too large for an integer
                counts[index] = count
        if is_last:
            return
        low, high = (level, high) if cost <= total else (low, level)


def _chances(priorities: Floats, costs: Costs, total: int) -> Floats:
    """The largest chances at which no draw can cost more than the total."""
    room = total - costs.least.max()
    low, high = room / (costs.least @ priorities), 1 / priorities.min()
    level = _largest_level(priorities, costs, room, low, high)
    return np.where(costs.least > 0, np.minimum(level * priorities, 1), 1)


@compiled(_nrt=False)
def _largest_level(priorities: Floats, costs: Costs, room: float, low: float, high: float) -> float:
    """Bisect for the largest multiple of the priorities whose expected cost fits the room."""
    while high > 1.001 * low:
        level, cost = np.sqrt(low) * np.sqrt(high), 0.0
        for row in range(len(priorities)):
            wanted = level * priorities[row]
            ceiling = costs.most[row] / max(costs.least[row], 1.0)
            depth = min(max(wanted / _BREADTH_FIRST, 1.0), ceiling)
            floor = costs.bare[row] if wanted < _UNLIKELY else costs.least[row]
            cost += floor * min(wanted, 1.0) * depth
        low, high = (level, high) if cost <= room else (low, level)
    return low
