"""One onnxruntime session for a model, fed from typed rows."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from whyphi.models.adapters.onnx.graph import Graph, refuse_outside_references
from whyphi.schemas.errors import ModelRefused, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows, to_cells
from whyphi.tables.spelling import spell

# The runtime reads this as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_BLOCK_ROWS = 8192  # bounds the memory of the hidden layers
_FATAL_ONLY = 4  # errors are raised, so they need no log line
_FLOATS = ("tensor(float)", "tensor(double)", "tensor(float16)")


class Input(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of one row
    columns: range  # the features that fill it


class OnnxModel:
    def __init__(self, data: bytes) -> None:
        self.data = data
        model = onnx.load_model_from_string(data)
        refuse_outside_references(model)
        # The runtime checks the graph, for loops too, before anything here follows its edges.
        self._session = _session(_without_maps(model))
        self.graph = Graph(model.graph)
        self._declared = [each for each in self._session.get_outputs() if each.type in _FLOATS]
        self.outputs = [each.name for each in self._declared]
        if not self.outputs:
            raise ModelRefused(
                "The ONNX model has no floating-point output, and a label has no Shapley values. "
                "Export it with its scores or probabilities."
            )
        self.inputs = _inputs(self._session.get_inputs(), model.graph)
        batch = self._session.get_inputs()[0].shape[0]
        self._fixed_batch = batch if isinstance(batch, int) and batch > 0 else None

    @property
    def declared_width(self) -> int:
        sizes = [
            [size for size in each.shape[1:] if isinstance(size, int)] for each in self._declared
        ]
        return sum(map(math.prod, sizes))

    def run(self, rows: Rows, features: Sequence[Feature]) -> Floats:
        """(n, outputs): the floating-point outputs, side by side."""
        count, size = len(rows.values), self._fixed_batch or _BLOCK_ROWS
        if self._fixed_batch:
            rows = Rows(np.pad(rows.values, [(0, -count % size), (0, 0)], "edge"), rows.unseen)
        feed = {each.name: _tensor(each, rows, features) for each in self.inputs}
        blocks = []
        for start in range(0, count, size):
            block = {name: tensor[start : start + size] for name, tensor in feed.items()}
            length = len(block[self.inputs[0].name])
            outputs = self._session.run(self.outputs, block)
            blocks.append(np.hstack([output.reshape(length, -1) for output in outputs]))
        return np.vstack(blocks, dtype=np.float64)[:count]


def _session(model: Any) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        providers=["CPUExecutionProvider"],
        read_config_from_model=False,
        enable_fallback=False,
    )


def _without_maps(model: Any) -> Any:
    """A copy that gives the matrix which `ZipMap` would turn into a dictionary for each row."""
    plain = onnx.ModelProto()
    plain.CopyFrom(model)
    maps: set[str] = set()
    for node in plain.graph.node:
        if node.op_type == "ZipMap" or (
            node.op_type == "Identity" and maps.intersection(node.input)
        ):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
            maps.update(node.output)
    for value in (*plain.graph.output, *plain.graph.value_info):
        if value.name in maps:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    if maps and not any(each.domain in ("", "ai.onnx") for each in plain.opset_import):
        plain.opset_import.append(onnx.helper.make_opsetid("", 13))
    return plain


def _inputs(declared: list[Any], graph: Any) -> list[Input]:
    types = {each.name: each.type.tensor_type.elem_type for each in graph.input}
    inputs, start = [], 0
    for each in declared:
        shape = tuple(each.shape[1:])
        is_sized = each.shape and all(isinstance(size, int) and size > 0 for size in shape)
        if not types[each.name] or not is_sized:
            raise ModelRefused(
                f"The ONNX input {each.name[:100]!r} must be a tensor with rows along its first "
                "axis, and a fixed size along every other."
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(types[each.name])
        inputs.append(Input(each.name, dtype, shape, range(start, start + math.prod(shape))))
        start = inputs[-1].columns.stop
    return inputs


def _tensor(into: Input, rows: Rows, features: Sequence[Feature]) -> NDArray[Any]:
    columns = slice(into.columns.start, into.columns.stop)
    values = rows.values[:, columns]
    if into.dtype.kind == "O":
        cells = to_cells(Rows(values, rows.unseen), features[columns])
        texts = [["" if cell is None else spell(cell) for cell in row] for row in cells]
        return np.array(texts, object).reshape(-1, *into.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        tensor = values.astype(into.dtype)
    if into.dtype.kind != "f" and (changed := (tensor != values).any(axis=0)).any():
        name = features[columns][changed.argmax()].name
        raise invalid_field(name, f"The model takes only values of type {into.dtype} here.")
    return tensor.reshape(-1, *into.shape)
