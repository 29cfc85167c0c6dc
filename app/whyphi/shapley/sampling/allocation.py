"""Spreads a budget over the reference rows, and extrapolates from those drawn to the rest."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import Game
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.sampling.variance import Spread

# Leaving a row out costs more accuracy than sampling it lightly. So a row gets more than its least
# cost only once its chance of being drawn, before the cap at 1, is above this.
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


class Draw(NamedTuple):
    references: Integers  # (drawn,)
    chances: Floats  # (drawn,), the probability that each had of being drawn
    priorities: Floats  # (drawn,), what the chances were proportional to, before the cap at 1


def allocate(
    game: Game, costs: Costs, total: int, generator: np.random.Generator
) -> tuple[Draw, Integers]:
    """The rows to take, which is all if the total covers them, and the allowance of each."""
    if costs.least.sum() <= total:
        floors = costs.least
        drawn = Draw(np.arange(len(floors)), np.ones_like(floors), game.weights)
    else:
        priorities = _priorities(game, costs.least)
        chances = _chances(priorities, costs, total)
        floors = np.where(chances < _UNLIKELY, costs.bare, costs.least)
        chosen = _draw(chances, floors, generator)
        drawn = Draw(chosen, chances[chosen], priorities[chosen])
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


def _priorities(game: Game, costs: Floats) -> Floats:
    """How much each reference row deserves to be drawn, given its cost. All are positive.

    A draw by weight alone would often miss the few rows with an unusual output, and the few in
    which some player differs. Their absence would show neither in the value nor in its error.
    """
    weights = game.weights
    distance = np.abs(game.reference_outputs - weights @ game.reference_outputs)
    prevalence = _weigh(game.weights, game)
    scarcity = np.divide(1, prevalence, out=np.zeros_like(prevalence), where=prevalence > 0)
    rarity = np.einsum("rp,p->r", game.differs, scarcity)
    parts = (weights * distance, weights * rarity, np.ones_like(weights))
    mixture = weights + sum(0.5 * part / part.sum() for part in parts if part.any())
    return np.asarray(mixture / np.sqrt(np.maximum(costs, 1)))


def _draw(chances: Floats, costs: Floats, generator: np.random.Generator) -> Integers:
    """Take each row with its chance, at a cost of at most `chances @ costs + costs.max()`.

    This is systematic sampling, with the rows in order of cost and equal costs shuffled.
    """
    order = generator.permutation(np.flatnonzero(chances < 1))
    order = order[np.argsort(costs[order], kind="stable")]
    marks_passed = np.floor(generator.random() + np.cumsum(chances[order]))
    taken = chances >= 1
    taken[order] = np.diff(marks_passed, prepend=0) > 0
    return np.flatnonzero(taken)


def extrapolate(
    game: Game, drawn: Draw, values: Floats, uncertain: Floats
) -> tuple[Floats, Floats, Spread]:
    """Estimate the mean over all rows from the values (drawn, players) of the drawn ones.

    The values are regressed on the reference's output, which is known for every row, and read
    off at its true mean. The slopes sum to -1, so the estimate adds up exactly. Returns it, the
    weight (drawn,) that each row has in it, and its spread over draws, in which each row's
    squared residual counts by its `uncertain` share.
    """
    expanded = game.weights[drawn.references] / drawn.chances
    trust = (game.weights[drawn.references] / drawn.priorities) ** 2
    trust /= trust.sum()
    outputs = game.reference_outputs - game.weights @ game.reference_outputs
    centred = outputs[drawn.references] - trust @ outputs[drawn.references]
    # Where the drawn outputs hardly vary, the slopes fall back to an even split.
    damping = 0.1 * (game.weights @ outputs**2) / len(expanded)
    scatter = (trust @ centred**2 + damping) or 1.0
    prevalence = _weigh(game.weights, game)
    even_split = -prevalence / prevalence.sum()
    slopes = ((trust * centred) @ values + damping * even_split) / scatter

    missing_weight = 1 - expanded.sum()
    missing_output = -(trust @ outputs[drawn.references]) - expanded @ centred
    level = trust @ values
    phi = expanded @ values + missing_weight * level + missing_output * slopes

    influence = expanded + trust * (missing_weight + missing_output * centred / scatter)
    leverage = np.minimum(trust * (1 + centred**2 / scatter), 0.9)
    residuals = values - level - np.outer(centred, slopes)
    scale = influence * np.sqrt(uncertain) / (1 - leverage)
    spread = Spread.of_squares((scale[:, None] * residuals) ** 2)
    shortfall = _least_variance(game, drawn.references, residuals) - spread.variance
    return phi, influence, spread + Spread.of_squares(np.maximum(shortfall, 0)[None])


def _weigh(weights: Floats, game: Game) -> Floats:
    """For each player, the sum of the weights of the rows in which it differs."""
    # Unlike a matrix product, this makes no copy of the flags as floats.
    return np.asarray(np.einsum("r,rp->p", weights, game.differs))


def _least_variance(game: Game, references: Integers, residuals: Floats) -> Floats:
    """What the rows left out would add (players,), were they like the drawn ones.

    It matters where the draw can't speak for them: if nearly every drawn row was certain, or if a
    player differs in none. Such a player may be worth as much as any other.
    """
    differs = game.differs[references]
    left_out = game.weights.copy()
    left_out[references] = 0
    squares, counts = (residuals**2).sum(axis=0), differs.sum(axis=0)
    alike = _weigh(left_out**2, game) * squares / np.maximum(counts, 1)
    unseen = _weigh(left_out, game) ** 2 * squares.sum() / max(counts.sum(), 1)
    return np.asarray(np.where(counts > 0, alike, unseen))
