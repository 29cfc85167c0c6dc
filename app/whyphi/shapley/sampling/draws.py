"""Drawing reference rows when the budget can't cover them all, and making up for the rest."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import Game
from whyphi.shapley.sampling.variance import Spread


class Draw(NamedTuple):
    references: Integers  # (drawn,)
    chances: Floats  # (drawn,), the probability that each had of being drawn
    priorities: Floats  # (drawn,), what the chances were proportional to, before the cap at 1


def priorities(game: Game, costs: Floats) -> Floats:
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


def draw(chances: Floats, costs: Floats, generator: np.random.Generator) -> Integers:
    """Take each row with its chance, at a cost of at most `chances @ costs + costs.max()`.

    The rows lie end to end in order of cost, each as long as its chance, under a comb with teeth
    one apart. Equal costs are shuffled.
    """
    order = generator.permutation(np.flatnonzero(chances < 1))
    order = order[np.argsort(costs[order], kind="stable")]
    teeth_passed = np.floor(generator.random() + np.cumsum(chances[order]))
    taken = chances >= 1
    taken[order] = np.diff(teeth_passed, prepend=0) > 0
    return np.flatnonzero(taken)


def extend(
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
