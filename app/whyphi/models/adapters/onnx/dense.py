"""Turns a chain of dense layers, as PyTorch, Keras and skl2onnx write them, into arrays."""

from typing import Any

import numpy as np

from whyphi.models.adapters.onnx.graph import Graph, attributes
from whyphi.models.links import Link
from whyphi.models.source import NoFastPath
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Activation, Layer, Linear, Network

_ACTIVATIONS: dict[str, Activation] = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "logistic"}
_TRANSFORMS = {b"NONE": Link(), b"SOFTMAX": Link("softmax"), b"LOGISTIC": Link("sigmoid")}


def head_and_link(graph: Graph, output: str, n_features: int) -> tuple[Linear | Network, Link]:
    """The link gives the graph's own output, column for column."""
    link, output = _link(graph, output)
    chain = _Chain(n_features)
    for node in _path(graph, output):
        try:
            chain.add(node, [graph.constant(name) for name in node.input])
        except (ValueError, TypeError, LookupError):  # its operands have other shapes
            raise _unconverted(node) from None
    last = chain.layer("identity")
    head = Network((*chain.layers, last)) if chain.layers else Linear(last.weights, last.bias)
    return head, link


def _link(graph: Graph, output: str) -> tuple[Link, str]:
    """The link at the end of the graph, and the name of the scores that go into it."""
    node = graph.source(output)
    kind = None if node is None else node.op_type
    if kind == "Softmax":
        return Link("softmax"), node.input[0]
    if kind == "Sigmoid":
        return Link("sigmoid"), node.input[0]
    if kind in ("LinearClassifier", "LinearRegressor"):
        return _TRANSFORMS.get(attributes(node).get("post_transform", b"NONE"), Link()), output
    if kind in ("Concat", "Normalizer"):
        link, scores = _link(graph, node.input[-1])
        if link.kind == "sigmoid":  # [1 - p, p], or each class's p over their sum
            return Link("logistic" if kind == "Concat" else "one_vs_rest"), scores
        if link.kind == "softmax" and kind == "Normalizer":
            return link, scores
    return Link(), output


def _path(graph: Graph, output: str) -> list[Any]:
    """The nodes from the input to `output`, if each has only constants for its other operands."""
    nodes = []
    while (node := graph.source(output)) is not None:
        varying = [name for name in node.input if name and graph.constant(name) is None]
        if len(varying) != 1:
            raise _unconverted(node)
        nodes.append(node)
        output = varying[0]
    return nodes[::-1]


def _unconverted(node: Any) -> NoFastPath:
    return NoFastPath(
        f"This ONNX graph is more than a chain of dense layers: it uses {node.op_type[:100]}."
    )


class _Chain:
    """Gathers affine steps into one layer, until an activation ends it."""

    def __init__(self, width: int) -> None:
        self.layers: list[Layer] = []
        self._restart(width)

    def _restart(self, width: int) -> None:
        self._weights: Floats = np.ones(width)  # a vector stands for a diagonal matrix
        self._bias: Floats = np.zeros(width)

    def layer(self, activation: Activation) -> Layer:
        weights = np.diag(self._weights) if self._weights.ndim == 1 else self._weights
        return Layer(np.ascontiguousarray(weights), self._bias, activation)

    def add(self, node: Any, operands: list[Any]) -> None:
        """`operands` has None in the place of the value that flows through."""
        kind, settings = node.op_type, attributes(node)
        if kind in _ACTIVATIONS:
            self.layers.append(self.layer(_ACTIVATIONS[kind]))
            self._restart(len(self._bias))
        elif kind in ("Add", "Sub", "Mul", "Div"):
            self._arithmetic(kind, *operands)
        elif kind == "Scaler":
            self._scale(1.0, np.negative(settings.get("offset", 0.0)))
            self._scale(settings.get("scale", 1.0), 0.0)
        elif kind == "BatchNormalization":
            gain, shift, mean, variance = np.array(operands[1:], np.float64)
            factor = gain / np.sqrt(variance + settings.get("epsilon", 1e-5))
            self._scale(factor, shift - mean * factor)
        elif kind in ("MatMul", "Gemm") and operands[0] is None:
            self._multiply(operands[1].T if settings.get("transB") else operands[1])
            bias = next((each for each in operands[2:] if each is not None), 0.0)
            self._scale(settings.get("alpha", 1.0), settings.get("beta", 1.0) * bias)
        elif kind in ("LinearRegressor", "LinearClassifier"):
            self._multiply(np.reshape(settings["coefficients"], (-1, len(self._bias))).T)
            self._scale(1.0, settings.get("intercepts", 0.0))
        else:
            raise _unconverted(node)

    def _arithmetic(self, kind: str, first: Any, second: Any) -> None:
        constant = np.asarray(second if first is None else first, np.float64)
        if kind == "Add":
            self._scale(1.0, constant)
        elif kind == "Sub":
            sign = 1.0 if first is None else -1.0
            self._scale(sign, -sign * constant)
        elif kind == "Mul":
            self._scale(constant, 0.0)
        elif first is None:
            self._scale(1 / constant, 0.0)
        else:
            raise ValueError("dividing by the input is not affine")

    def _scale(self, factor: Any, shift: Any) -> None:
        factor, shift = (
            np.broadcast_to(np.ravel(each), self._bias.shape) for each in (factor, shift)
        )
        self._weights, self._bias = self._weights * factor, self._bias * factor + shift

    def _multiply(self, matrix: Any) -> None:
        matrix = matrix.reshape(len(self._bias), -1)
        is_diagonal = self._weights.ndim == 1
        self._weights = self._weights[:, None] * matrix if is_diagonal else self._weights @ matrix
        self._bias = self._bias @ matrix
