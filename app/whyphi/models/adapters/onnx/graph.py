"""Reads and checks an ONNX graph, without running it."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper, numpy_helper

from whyphi.schemas.base import Label
from whyphi.schemas.errors import ModelRefused

_BUILT_IN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_NORMALISING = {"Softmax", "Sigmoid", "Normalizer", "Exp", "Div"}
_COPYING = {"Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Dropout", "ZipMap"}
_DENSE = {"MatMul", "Gemm"}
_LOGARITHMS = {"Log", "LogSoftmax"}
# By the number that `TreeEnsemble` gives each. The other operators give the name.
_POST_TRANSFORMS = (b"NONE", b"SOFTMAX", b"LOGISTIC", b"SOFTMAX_ZERO", b"PROBIT")
_HANDLING_GAPS = ("Imputer", "IsNaN", "TreeEnsemble")


def refuse_outside_references(model: Any) -> None:
    """A model may use nothing but its own bytes and the runtime's own operators."""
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
