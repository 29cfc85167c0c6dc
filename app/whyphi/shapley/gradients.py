"""DeepLIFT and expected gradients, which approximate Shapley values from a network's slopes.

Between two points each curve is replaced by the straight line through its two values. The slopes
times the change in the inputs then sum to the change in the output. At one point, they are the
gradient.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, exprel, log_expit, log_softmax

from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Activation, activate
from whyphi.shapley.game import Budget, EncodedBackground, Solution
from whyphi.shapley.sampling.variance import Spread

Curve = Activation | Literal["exp", "log_logistic"]

# Closer than this, a smooth curve's slope at the midpoint has more correct digits than a quotient.
_NEAR = 1e-5
_CELLS_PER_BLOCK = 1 << 17
FEWEST_ROUNDS = 32
_LARGEST_ROUND = 512  # points


class Stage(NamedTuple):
    weights: Floats  # (inputs, outputs)
    bias: Floats  # (outputs,)
    curve: Curve


class Activations(NamedTuple):
    """Each stage's (n, outputs) values, before and after its curve."""

    before: list[Floats]
    after: list[Floats]


class LinkedNetwork(NamedTuple):
    """A network with its link, ending in one output."""

    stages: tuple[Stage, ...]
    softmax_target: int | None  # if None, the last stage has only one output

    @property
    def rows_per_block(self) -> int:
        width = sum(len(stage.weights) for stage in self.stages)
        return max(_CELLS_PER_BLOCK // width, 32)

    def forward(self, rows: Floats) -> Activations:
        values = Activations([], [])
        for stage in self.stages:
            values.before.append(rows @ stage.weights + stage.bias)
            rows = _apply(stage.curve, values.before[-1])
            values.after.append(rows)
        return values

    def slopes(self, one: Activations, other: Activations) -> Floats:
        """(n, inputs), between the n points of `one` and the n points, or the one, of `other`."""
        slopes = np.ones_like(one.after[-1])
        if self.softmax_target is not None:
            slopes = _softmax_slopes(one.after[-1], other.after[-1], self.softmax_target)
        for index, (weights, _, curve) in reversed(list(enumerate(self.stages))):
            if one is other:
                slopes *= _derivative(curve, one.before[index])
            else:
                rise = one.after[index] - other.after[index]
                slopes *= _secant(curve, one.before[index], other.before[index], rise)
            slopes = slopes @ weights.T
        return slopes


def _apply(curve: Curve, values: Floats) -> Floats:
    if curve == "exp":
        return np.exp(values)
    if curve == "log_logistic":
        return np.asarray(log_expit(values))
    return activate(curve, values.copy())


def _derivative(curve: Curve, values: Floats) -> Floats:
    if curve == "relu":
        return (values > 0).astype(np.float64)
    if curve == "tanh":
        return np.asarray(1 - np.tanh(values) ** 2)
    if curve == "logistic":
        return np.asarray(expit(values) * expit(-values))
    if curve == "log_logistic":
        return np.asarray(expit(-values))
    return np.exp(values) if curve == "exp" else np.ones_like(values)


def _secant(curve: Curve, one: Floats, other: Floats, rise: Floats) -> Floats:
    run = one - other
    is_apart = np.abs(run) > (0 if curve == "relu" else _NEAR)
    return np.divide(rise, run, out=_derivative(curve, (one + other) / 2), where=is_apart)


def _softmax_slopes(one: Floats, other: Floats, target: int) -> Floats:
    """The softmax's gradient, with each probability replaced by its logarithmic mean L.

    The change in p_k is L_k times the change in log p_k, and those changes sum to 0, so these
    slopes add up exactly. For two classes they are those of the sigmoid.
    """
    first, second = log_softmax(one, axis=1), log_softmax(other, axis=1)
    means = np.exp(np.maximum(first, second)) * exprel(-np.abs(first - second))
    slopes: Floats = -means / means.sum(axis=1, keepdims=True)
    slopes[:, target] += 1
    slopes *= means[:, [target]]
    return slopes


def deep_lift(network: LinkedNetwork, references: EncodedBackground, row: Floats) -> Solution:
    """DeepLIFT's rescale rule for one row (columns,), averaged over the reference rows.

    The values add up, but each unit's change is shared in proportion, however its inputs interact.
    """
    rows, weights, player_of_column, n_players = references
    own, step = network.forward(row[None]), network.rows_per_block
    by_column = np.zeros(len(row))
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        slopes = network.slopes(network.forward(rows[block]), own)
        by_column += weights[block] @ (slopes * (row - rows[block]))
    phi = np.bincount(player_of_column, by_column, n_players)
    return Solution(np.asarray(phi, np.float64), evaluations=len(rows))


def expected_gradients(
    network: LinkedNetwork, references: EncodedBackground, row: Floats, budget: Budget
) -> Solution:
    """The mean of (x - z) times the gradient between z and x. It adds up only in expectation.

    The paths from all reference rows are laid end to end, each as long as its weight. A round cuts
    that line into equal pieces and draws one point in each. Rounds are independent, so their
    scatter gives the standard error. The budget must allow `FEWEST_ROUNDS` evaluations.
    """
    generator = np.random.default_rng(budget.seed)
    size = min(budget.max_evaluations // FEWEST_ROUNDS, _LARGEST_ROUND)
    ends = np.cumsum(references.weights)
    mean, squares, fourth_powers = np.zeros((3, references.n_players))
    can_matter = np.zeros(references.n_players, np.bool_)
    columns = (references.rows != row).any(axis=0) & network.stages[0].weights.any(axis=1)
    can_matter[references.player_of_column[columns]] = True
    next_check, n_rounds = FEWEST_ROUNDS, budget.max_evaluations // size
    for count in range(1, n_rounds + 1):
        places = (np.arange(size) + generator.random(size)) / size * ends[-1]
        deviation = _round(network, references, row, ends, places) - mean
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
    network: LinkedNetwork, references: EncodedBackground, row: Floats, ends: Floats, places: Floats
) -> Floats:
    rows, weights, player_of_column, n_players = references
    by_column, step = np.zeros(len(row)), network.rows_per_block
    for start in range(0, len(places), step):
        block = places[start : start + step]
        chosen = np.searchsorted(ends, block)
        distances = row - rows[chosen]
        points = row - distances * ((ends[chosen] - block) / weights[chosen])[:, None]
        values = network.forward(points)
        by_column += (network.slopes(values, values) * distances).sum(axis=0)
    return np.bincount(player_of_column, by_column, n_players) / len(places)
