"""The wire formats. Each sends rows of cells and returns the outputs that came back."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson

from whyphi.models.runtimes.remote.connection import Connection, Rejected
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.schemas.specs import RemoteSpec
from whyphi.tables.spelling import spell

Cells = list[list[Cell]]

_PROBABILITY_OUTPUTS = ("predict_proba", "probabilities")
_UNNAMED_OUTPUT = "*"
# Triton and TF Serving refuse `null` and strings among numbers. They read these, which aren't JSON.
_BARE_WORDS: dict[Cell, orjson.Fragment] = {
    None: orjson.Fragment("NaN"),
    "Infinity": orjson.Fragment("Infinity"),
    "-Infinity": orjson.Fragment("-Infinity"),
}


class Remote(ABC):
    """A model behind a URL."""

    url_ending = ""  # where the protocol needs it to find the model's metadata

    def __init__(self, spec: RemoteSpec, connection: Connection) -> None:
        if not connection.url.path.endswith(self.url_ending):
            raise invalid_field("remote.url", f"Give the URL that ends in {self.url_ending}.")
        self.spec, self.connection = spec, connection

    @abstractmethod
    def outputs(self, cells: Cells, signature: Signature) -> Any:
        """Ask the server for these rows' outputs.

        Raises `LookupError`, `TypeError` or `ValueError` for an answer of another shape.
        """

    def variants(self, signature: Signature) -> list["Remote"]:
        """The ways of calling the model that its spec leaves open, in the order to try them."""
        return [self]

    @property
    def max_batch_size(self) -> int | None:
        return self.spec.max_batch_size

    def _with(self, **choices: str | None) -> "Remote":
        return type(self)(self.spec.model_copy(update=choices), self.connection)

    def _post(self, body: dict[str, Any]) -> Any:
        return self.connection.call(self.connection.url, body)

    def _get(self, ending: str) -> dict[str, Any]:
        """The JSON object at the model's URL with another ending. Empty if the server has none."""
        url = self.connection.url
        try:
            found = self.connection.call(
                url.copy_with(path=url.path.removesuffix(self.url_ending) + ending)
            )
        except Rejected:
            return {}
        return found if isinstance(found, dict) else {}


class KServeV1(Remote):
    def variants(self, signature: Signature) -> list[Remote]:
        if self.spec.layout or not _has_names(signature):
            return [self]
        return [self._with(layout=layout) for layout in ("matrix", "columns", "records")]

    def outputs(self, cells: Cells, signature: Signature) -> Any:
        instances: list[Any] = cells
        if self.spec.layout == "columns":
            # KServe makes a frame of each instance and joins them, so one holds all the rows.
            instances = [_columns(cells, signature)]
        elif self.spec.layout == "records":
            names = _names(signature)
            instances = [dict(zip(names, row, strict=True)) for row in cells]
        return _predictions(self._post({"instances": instances}), signature)


class Mlflow(Remote):
    def outputs(self, cells: Cells, signature: Signature) -> Any:
        if not _has_names(signature):
            return _predictions(self._post({"inputs": cells}), signature)
        frame = {"columns": _names(signature), "data": cells}
        return _predictions(self._post({"dataframe_split": frame}), signature)


class _Input(NamedTuple):
    """A tensor that a model takes."""

    name: str
    datatype: str  # as the Open Inference Protocol spells it
    is_vector: bool = False


class OpenInference(Remote):
    url_ending = "/infer"

    def variants(self, signature: Signature) -> list[Remote]:
        layouts, outputs = [self.spec.layout], [self.spec.output]
        is_open = not self.spec.layout and not self._metadata.get("inputs")
        if is_open and _is_numeric(signature) and _has_names(signature):
            layouts = ["matrix", "columns"]
        if not self.spec.output and self._requested_output(signature):
            outputs = [_PROBABILITY_OUTPUTS[0], _UNNAMED_OUTPUT]  # MLServer's way, then KServe's
        return [self._with(layout=one, output=other) for other in outputs for one in layouts]

    @cached_property
    def max_batch_size(self) -> int | None:
        # Triton's 0 means that the model has no batch dimension of Triton's making.
        limits = (self.spec.max_batch_size, self._triton_config.get("max_batch_size"))
        return min((each for each in limits if isinstance(each, int) and each > 0), default=None)

    def outputs(self, cells: Cells, signature: Signature) -> Any:
        inputs = self._inputs(signature)
        tensors = []
        for each, shape, data in _tensors(inputs, cells, signature, bool(self._triton_config)):
            tensor = {"name": each.name, "datatype": each.datatype, "shape": shape, "data": data}
            is_text = each.datatype == "BYTES"
            tensors.append(tensor | {"parameters": {"content_type": "str"}} if is_text else tensor)
        body: dict[str, Any] = {"inputs": tensors}
        if len(inputs) > 1 or self._is_frame(signature):
            body["parameters"] = {"content_type": "pd"}
        if requested := self._requested_output(signature):
            body["outputs"] = [{"name": requested}]
        answers = {
            each["name"]: np.reshape(each["data"], each["shape"])
            for each in self._post(body)["outputs"]
        }
        answer = _chosen_output(answers, signature)
        return answer.reshape(len(answer), -1)

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        return self._get("")

    @cached_property
    def _triton_config(self) -> dict[str, Any]:
        """Only Triton has this route, and its models always list their inputs."""
        config = self._get("/config") if self._metadata.get("inputs") else {}
        return config if "max_batch_size" in config else {}

    def _requested_output(self, signature: Signature) -> str | None:
        if self.spec.output:
            return None if self.spec.output == _UNNAMED_OUTPUT else self.spec.output
        # MLServer lists no outputs by default, and gives labels unless it is asked for this one.
        is_needed = signature.task == "classification" and not self._metadata.get("outputs")
        return _PROBABILITY_OUTPUTS[0] if is_needed else None

    def _is_frame(self, signature: Signature) -> bool:
        """Whether a model that lists no inputs gets a tensor for each column."""
        if self._metadata.get("inputs"):
            return False
        return self.spec.layout == "columns" if self.spec.layout else not _is_numeric(signature)

    def _inputs(self, signature: Signature) -> list[_Input]:
        if self._is_frame(signature):
            return [
                _Input(each.name, "BYTES" if _is_text(each) else "FP64")
                for each in signature.features
            ]
        return [
            _Input(each["name"], each["datatype"], is_vector=len(each.get("shape", ())) == 1)
            for each in self._metadata.get("inputs") or ()
        ] or [_Input("input-0", "FP64")]


class TensorFlowServing(Remote):
    url_ending = ":predict"

    def outputs(self, cells: Cells, signature: Signature) -> Any:
        inputs = {
            each.name: np.array(data, object).reshape(shape).tolist()
            for each, shape, data in _tensors(self._inputs, cells, signature, has_bare_words=True)
        }
        answers = self._post({"inputs": inputs})["outputs"]
        if not isinstance(answers, dict):  # a model's only output comes without its name
            return answers
        if not self.spec.output:
            return _chosen_output({name: np.array(answers[name]) for name in answers}, signature)
        if self.spec.output not in answers:
            raise invalid_field("remote.output", f"The model's outputs are {list(answers)}.")
        return answers[self.spec.output]

    @cached_property
    def _inputs(self) -> list[_Input]:
        try:
            signatures = self._get("/metadata")["metadata"]["signature_def"]["signature_def"]
            tensors = signatures["serving_default"]["inputs"]
        except KeyError:
            raise Rejected(
                "The model server's /metadata describes no signature `serving_default`."
            ) from None
        datatypes = {"DT_FLOAT": "FP32", "DT_DOUBLE": "FP64", "DT_STRING": "BYTES"}
        return [
            _Input(
                name,
                datatypes.get(each["dtype"], each["dtype"].removeprefix("DT_")),
                is_vector=len(each["tensor_shape"].get("dim", ())) < 2,
            )
            for name, each in tensors.items()
        ]


def _names(signature: Signature) -> list[str]:
    return [feature.name for feature in signature.features]


def _has_names(signature: Signature) -> bool:
    return _names(signature) != [f"x{position}" for position in range(len(signature.features))]


def _is_numeric(signature: Signature) -> bool:
    return all(feature.type == "number" for feature in signature.features)


def _is_text(feature: Feature) -> bool:
    return feature.type == "text" or any(isinstance(label, str) for label in feature.categories)


def _columns(cells: Cells, signature: Signature) -> dict[str, list[Cell]]:
    return dict(zip(_names(signature), map(list, zip(*cells, strict=True)), strict=True))


def _tensors(
    inputs: list[_Input], cells: Cells, signature: Signature, has_bare_words: bool
) -> list[tuple[_Input, list[int], list[Any]]]:
    """Each input, its shape and its flat data. One input takes all columns; several, one each."""
    if len(inputs) == 1:
        width = len(signature.features)
        flat = {inputs[0].name: [cell for row in cells for cell in row]}
    else:
        width, flat = 1, _columns(cells, signature)
    if flat.keys() != {each.name for each in inputs}:
        raise invalid_field("features", f"The model server takes {[each.name for each in inputs]}.")
    return [
        (
            each,
            [len(cells)] if each.is_vector and width == 1 else [len(cells), width],
            _typed(flat[each.name], each, has_bare_words),
        )
        for each in inputs
    ]


def _typed(cells: list[Cell], tensor: _Input, has_bare_words: bool) -> list[Any]:
    if tensor.datatype == "BYTES":
        return [None if cell is None else spell(cell) for cell in cells]
    if tensor.datatype.startswith("FP"):
        return [_BARE_WORDS.get(cell, cell) for cell in cells] if has_bare_words else cells
    if any(isinstance(cell, float) and not cell.is_integer() for cell in cells):
        raise InvalidInput(f"The model server takes only whole numbers in {tensor.name!r}.")
    if tensor.datatype == "BOOL":
        return [None if cell is None else bool(cell) for cell in cells]
    return [int(cell) if isinstance(cell, float) else cell for cell in cells]


def _chosen_output(answers: dict[str, Any], signature: Signature) -> Any:
    """The only one of these arrays, or the only one that can hold the classes' probabilities."""
    names = list(answers)
    if len(names) > 1 and signature.task == "classification":
        by_class = (len(signature.targets),)
        names = [n for n in names if n in _PROBABILITY_OUTPUTS or answers[n].shape[1:] == by_class]
    if len(names) != 1:
        raise Rejected(
            f"The model server gives {len(answers)} outputs. Name one in `remote.output`."
        )
    return answers[names[0]]


def _predictions(answer: Any, signature: Signature) -> Any:
    predictions = answer["predictions"]
    if not isinstance(predictions[0], dict):
        return predictions
    # Records name their columns. If by the classes, those decide the order.
    classes = [spell(label) for label in signature.targets]
    keys = classes if set(classes) == predictions[0].keys() else list(predictions[0])
    return np.reshape([[each[key] for key in keys] for each in predictions], (len(predictions), -1))


PROTOCOLS: dict[str, type[Remote]] = {
    "kserve_v1": KServeV1,
    "oip_v2": OpenInference,
    "mlflow": Mlflow,
    "tf_serving": TensorFlowServing,
}
