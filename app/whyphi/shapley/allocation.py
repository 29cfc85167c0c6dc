"""Spending a budget: which reference rows to take, and how many evaluations to give each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from whyphi.shapley import draws
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import Game

# Leaving a row out costs more accuracy than sampling it lightly, so a heavy row is given more
# than its least only once it is this many times past being certain to be drawn.
_BREADTH_FIRST = 8
# Below this chance of being drawn, the scatter between rows holds nearly all of a row's own
# variance, so that needs no evaluations of its own.
_UNLIKELY = 0.15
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
        floors = _floors(chances, costs)
        chosen = draws.draw(chances, floors, generator)
        drawn = draws.Draw(chosen, chances[chosen], priorities[chosen])
    chosen = drawn.references
    claims = game.weights[chosen] / drawn.chances * costs.least[chosen]
    return drawn, share(total, claims, floors[chosen], costs.most[chosen])


def share(
    total: int, claims: Floats, least: Floats, most: Floats, prices: Integers | int = 1
) -> Integers:
    """Whole counts in proportion to the claims and within their bounds, that the total can buy."""
    # Equal claims round up at different levels, so that little of the total is left over.
    offsets = np.arange(len(claims)) * _GOLDEN_RATIO % 1

    def counts(level: float) -> Floats:
        return np.minimum(np.maximum(np.floor(level * claims + offsets), least), most)

    low, high = 0.5 / claims.max(initial=1), (total + 1) / claims.min(initial=1, where=claims > 0)
    level = _largest(lambda level: (counts(level) * prices).sum(), total, low, high)
    return counts(level).astype(np.int64)


def _floors(chances: Floats, costs: Costs) -> Floats:
    return np.where(chances < _UNLIKELY, costs.bare, costs.least)


def _chances(priorities: Floats, costs: Costs, total: int) -> Floats:
    """The largest chances at which no draw can cost more than the total."""
    ceilings = costs.most / np.maximum(costs.least, 1)

    def expected_cost(level: float) -> float:
        wanted = level * priorities
        depth = np.clip(wanted / _BREADTH_FIRST, 1, ceilings)
        return float(_floors(wanted, costs) @ (np.minimum(wanted, 1) * depth))

    room = total - costs.least.max()
    level = _largest(expected_cost, room, room / (costs.least @ priorities), 1 / priorities.min())
    return np.where(costs.least > 0, np.minimum(level * priorities, 1), 1)


def _largest(cost: Callable[[float], float], limit: float, low: float, high: float) -> float:
    """The largest level, to a thousandth, at which a rising cost is within the limit."""
    while high > 1.001 * low:
        middle = float(np.sqrt(low) * np.sqrt(high))
        low, high = (middle, high) if cost(middle) <= limit else (low, middle)
    return low
