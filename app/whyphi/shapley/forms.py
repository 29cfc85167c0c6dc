"""Models that are a few dense arrays. Each maps (n, columns) rows to (n, scores)."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from whyphi.shapley.arrays import Floats
from whyphi.shapley.native.compiled import compiled

Activation = Literal["identity", "relu", "tanh", "logistic"]

_CELLS_PER_BLOCK = 1 << 18  # of a hidden layer, or of similarities


class Linear(NamedTuple):
    coefficients: Floats  # (columns, scores)
    intercept: Floats  # (scores,)

    def scores(self, rows: Floats) -> Floats:
        return rows @ self.coefficients + self.intercept


class Layer(NamedTuple):
    weights: Floats  # (inputs, outputs)
    bias: Floats  # (outputs,)
    activation: Activation

    # The activation in two steps, so that a kernel can rectify the sums as it makes them.

    @property
    def floor(self) -> float:
        return 0.0 if self.activation == "relu" else -np.inf

    def bend(self, floored: Floats) -> Floats:
        return floored if self.activation == "relu" else activate(self.activation, floored)


class Network(NamedTuple):
    """A dense network, up to but not including its output link."""

    layers: tuple[Layer, ...]

    def scores(self, rows: Floats) -> Floats:
        width = max((len(layer.bias) for layer in self.layers), default=1)
        return _in_blocks(self._block_scores, rows, width)

    def _block_scores(self, rows: Floats) -> Floats:
        for layer in self.layers:
            rows = np.ascontiguousarray(rows @ layer.weights, np.float64)
            _shift(rows, layer.bias.astype(np.float64), layer.floor)
            layer.bend(rows)
        return rows


class RbfMachine(NamedTuple):
    """intercept + the sum over support vectors of coefficient * exp(-gamma * squared distance)."""

    support: Floats  # (vectors, columns)
    coefficients: Floats  # (vectors, scores)
    intercept: Floats  # (scores,)
    gamma: float

    def scores(self, rows: Floats) -> Floats:
        return _in_blocks(self._block_scores, rows, len(self.support))

    def _block_scores(self, rows: Floats) -> Floats:
        similarity: Floats = np.exp(-self.gamma * cdist(rows, self.support, "sqeuclidean"))
        return similarity @ self.coefficients + self.intercept


def activate(activation: Activation, values: Floats) -> Floats:
    """Apply the activation in place."""
    if activation == "relu":
        np.maximum(values, 0.0, out=values)
    elif activation == "tanh":
        np.tanh(values, out=values)
    elif activation == "logistic":
        expit(values, out=values)
    return values


@compiled(_nrt=False)
def _shift(sums: Floats, bias: Floats, floor: float) -> None:
    for row in range(len(sums)):
        for unit in range(len(bias)):
            value = sums[row, unit] + bias[unit]
            sums[row, unit] = floor if value < floor else value


def _in_blocks(scores: Callable[[Floats], Floats], rows: Floats, width: int) -> Floats:
    """Bounds the memory of a function that holds `width` numbers for each row."""
    step = max(_CELLS_PER_BLOCK // max(width, 1), 32)
    if len(rows) <= step:
        return scores(rows)
    starts = range(0, len(rows), step)
    return np.concatenate([scores(rows[start : start + step]) for start in starts])
