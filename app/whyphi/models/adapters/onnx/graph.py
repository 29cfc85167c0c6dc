"""Reads an ONNX graph without running it: checks it, and turns a dense network into arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from whyphi.models.links import Link
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Label
from whyphi.schemas.errors import ModelRefused
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import Activation, Layer, Linear, Network

_BUILT_IN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_NORMALISING = {"Softmax", "Sigmoid", "Normalizer", "Exp", "Div"}
_COPYING = {"Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Dropout", "ZipMap"}
_DENSE = {"MatMul", "Gemm"}
_LOGARITHMS = {"Log", "LogSoftmax"}
# By the number that `TreeEnsemble` gives each. The other operators give the name.
_POST_TRANSFORMS = (b"NONE", b"SOFTMAX", b"LOGISTIC", b"SOFTMAX_ZERO", b"PROBIT")
_HANDLING_GAPS = ("Imputer", "IsNaN", "TreeEnsemble")

_ACTIVATIONS: dict[str, Activation] = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "logistic"}
_TRANSFORMS = {b"NONE": Link(), b"SOFTMAX": Link("softmax"), b"LOGISTIC": Link("sigmoid")}


def refuse_outside_references(model: Any) -> None:
    """Refuse a graph that refers to external data, or to operators that are not built in."""
    domains = _BUILT_IN_DOMAINS | {function.domain for function in model.functions}
    for part in _parts(model):
        is_external = isinstance(part, onnx.TensorProto) and (
            part.external_data or part.data_location == onnx.TensorProto.EXTERNAL
        )
        is_node = isinstance(part, onnx.NodeProto)
        if is_external or (is_node and part.op_type == "EPContext"):
            raise ModelRefused(
                "The ONNX model refers to external data, which the server never reads. Save it as "
                "one file: `onnx.save(onnx.load(path), path)`, or `external_data=False` in PyTorch."
            )
        if is_node and part.domain not in domains:
            raise ModelRefused(
                f"The ONNX model needs the custom operator {part.op_type[:100]!r}, and the server "
                "loads no operator libraries. Export it with standard operators."
            )


def _parts(message: Any) -> Iterator[Any]:
    """The message and all within it: tensors also sit in attributes, subgraphs and functions."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):
                for item in value:
                    yield from _parts(item)
            elif message.HasField(field.name):
                yield from _parts(value)


def attributes(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class Graph:
    def __init__(self, graph: Any) -> None:
        self.proto = graph
        self.producers = {name: node for node in graph.node for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}

    def constant(self, name: str) -> Any:
        """The array of this name, or None if it depends on the input."""
        node = self.producers.get(name)
        if node is None:
            tensor = self._initializers.get(name)
            return None if tensor is None else numpy_helper.to_array(tensor)
        if node.op_type == "Constant" and "value" in attributes(node):
            return numpy_helper.to_array(attributes(node)["value"])
        if node.op_type in ("Identity", "Transpose"):
            array = self.constant(node.input[0])
            if array is not None and node.op_type == "Transpose":
                return array.transpose(attributes(node).get("perm"))
            return array
        return None

    def source(self, name: str) -> Any:
        """The node that computes a value, past any that only copy or reshape it."""
        node = self.producers.get(name)
        while node is not None and _only_copies(node):
            node = self.producers.get(node.input[0])
        return node

    def classes(self) -> list[Label] | None:
        """The labels that a converter from scikit-learn, XGBoost or LightGBM left in the graph."""
        for node in reversed(self.proto.node):
            found: Any = None
            if node.op_type == "ZipMap" or node.op_type.endswith("Classifier"):
                lists = (
                    v for name, v in attributes(node).items() if name.startswith("classlabels")
                )
                found = next(lists, None)
            elif node.op_type == "ArrayFeatureExtractor":
                index = self.source(node.input[1])
                if index is not None and index.op_type == "ArgMax":
                    table = self.constant(node.input[0])
                    found = None if table is None else table.ravel().tolist()
            if found:
                return [each.decode() if isinstance(each, bytes) else each for each in found]
        return None

    def gives_probabilities(self, output: str) -> bool:
        """Whether a classifier's scores are normalised after its last estimator or dense layer."""
        pending, seen = [output], set()
        while pending:
            node = self.producers.get(name := pending.pop())
            if node is None or name in seen or node.op_type in _DENSE | _LOGARITHMS:
                continue
            seen.add(name)
            if node.op_type in _NORMALISING:
                return True
            if not node.op_type.endswith(("Classifier", "Regressor", "TreeEnsemble")):
                pending += node.input
            elif is_squashed(node) or _is_vote(node) or "prob_a" in attributes(node):
                return True
        return False

    @property
    def handles_missing(self) -> bool:
        """Other operators give NaN for NaN, or whatever their processor's instructions do."""
        return any(node.op_type.startswith(_HANDLING_GAPS) for node in self.proto.node)


def is_squashed(node: Any) -> bool:
    """Whether an estimator's `post_transform` turns its scores into probabilities.

    onnxruntime skips that for a lone score, unless the estimator is a classifier.
    """
    settings = attributes(node)
    width = settings.get("n_targets", settings.get("targets", 1))
    is_applied = width > 1 or node.op_type.endswith("Classifier")
    return is_applied and _post_transform(node) not in (b"NONE", b"PROBIT")


def _post_transform(node: Any) -> bytes:
    given = attributes(node).get("post_transform", 0)
    return given if isinstance(given, bytes) else _POST_TRANSFORMS[given]


def _is_vote(node: Any) -> bool:
    """Whether the leaves of a tree ensemble hold shares of the classes."""
    settings = attributes(node)
    if _post_transform(node) != b"NONE":
        return False
    if "leaf_weights" in settings:
        weights = numpy_helper.to_array(settings["leaf_weights"])
        return bool(((weights >= 0) & (weights <= 1)).all())
    return bool(min(settings.get("class_weights", [-1])) >= 0)


def _only_copies(node: Any) -> bool:
    if node.op_type == "Cast":
        return attributes(node)["to"] in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
    return node.op_type in _COPYING


def head_and_link(graph: Graph, output: str, n_features: int) -> tuple[Linear | Network, Link]:
    """Convert the nodes that lead to `output` into a head and its link."""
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
        """Append a node. `operands` are its inputs, with None for the chain's own value."""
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
