"""Drawing reference rows when the budget can't cover them all, and making up for the rest."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import Game
from whyphi.shapley.spread import Spread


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
    prevalence = _prevalence(game)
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
    prevalence = _prevalence(game)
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
    return phi, influence, spread + _unseen(prevalence, game.differs[drawn.references], values)


def _prevalence(game: Game) -> Floats:
    """The weight (players,) of the rows in which each player differs."""
    return np.asarray(np.einsum("r,rp->p", game.weights, game.differs))


def _unseen(prevalence: Floats, differs: Flags, values: Floats) -> Spread:
    """A player that differs only in rows that were not drawn may be worth as much as any other."""
    typical_square = (values**2).sum() / max(differs.sum(), 1)
    return Spread.of_squares((prevalence**2 * typical_square * ~differs.any(axis=0))[None])
