"""The slopes of a network's output with respect to its inputs, at a point or between two.

Between two points each curve is replaced by the straight line through its two values. The slopes
times the change in the inputs then sum to the change in the output. At one point, they are the
gradient.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, exprel, log_expit, log_softmax

from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Activation, activate

Curve = Activation | Literal["exp", "log_logistic"]

# Closer than this, a smooth curve's slope at the midpoint has more correct digits than a quotient.
_NEAR = 1e-5
_CELLS_PER_BLOCK = 1 << 17


class Stage(NamedTuple):
    weights: Floats  # (inputs, outputs)
    bias: Floats  # (outputs,)
    curve: Curve


class Trace(NamedTuple):
    """Each stage's (n, outputs) values, before and after its curve."""

    before: list[Floats]
    after: list[Floats]


class Chain(NamedTuple):
    """A network with its link, ending in one output."""

    stages: tuple[Stage, ...]
    softmax_target: int | None  # if None, the last stage has only one output

    @property
    def rows_per_block(self) -> int:
        width = sum(len(stage.weights) for stage in self.stages)
        return max(_CELLS_PER_BLOCK // width, 32)

    def trace(self, rows: Floats) -> Trace:
        trace = Trace([], [])
        for stage in self.stages:
            trace.before.append(rows @ stage.weights + stage.bias)
            rows = _apply(stage.curve, trace.before[-1])
            trace.after.append(rows)
        return trace

    def slopes(self, one: Trace, other: Trace) -> Floats:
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
