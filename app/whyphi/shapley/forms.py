"""Models that are a few dense arrays. Each maps (n, columns) rows to (n, scores)."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from whyphi.shapley.arrays import Floats

Activation = Literal["identity", "relu", "tanh", "logistic"]


class Linear(NamedTuple):
    coefficients: Floats  # (columns, scores)
    intercept: Floats  # (scores,)

    def scores(self, rows: Floats) -> Floats:
        return rows @ self.coefficients + self.intercept


class Layer(NamedTuple):
    weights: Floats  # (inputs, outputs)
    bias: Floats  # (outputs,)
    activation: Activation


class Network(NamedTuple):
    """A dense network, up to but not including its output link."""

    layers: tuple[Layer, ...]

    def scores(self, rows: Floats) -> Floats:
        for layer in self.layers:
            rows = activate(layer.activation, rows @ layer.weights + layer.bias)
        return rows


class RbfMachine(NamedTuple):
    """intercept + the sum over support vectors of coefficient * exp(-gamma * squared distance)."""

    support: Floats  # (vectors, columns)
    coefficients: Floats  # (vectors, scores)
    intercept: Floats  # (scores,)
    gamma: float

    def scores(self, rows: Floats) -> Floats:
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
