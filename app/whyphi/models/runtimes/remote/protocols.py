"""The three wire formats. Each sends rows of cells and returns the outputs that came back."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from whyphi.models.runtimes.remote.connection import Connection, Rejected
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.tables.spelling import spell

Cells = list[list[Cell]]

_PROBABILITY_OUTPUTS = ("predict_proba", "probabilities")


class Remote(ABC):
    """A model behind a URL."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @abstractmethod
    def outputs(self, cells: Cells, signature: Signature) -> Any:
        """Raises `LookupError`, `TypeError` or `ValueError` for an answer of another shape."""

    def _post(self, body: dict[str, Any]) -> Any:
        return self.connection.call(self.connection.url, body)


class KServeV1(Remote):
    def outputs(self, cells: Cells, signature: Signature) -> Any:
        return _predictions(self._post({"instances": cells}), signature)


class Mlflow(Remote):
    def outputs(self, cells: Cells, signature: Signature) -> Any:
        names = [feature.name for feature in signature.features]
        if names == [f"x{position}" for position in range(len(names))]:
            return _predictions(self._post({"inputs": cells}), signature)
        frame = {"columns": names, "data": cells}
        return _predictions(self._post({"dataframe_split": frame}), signature)


class OpenInference(Remote):
    def outputs(self, cells: Cells, signature: Signature) -> Any:
        body = self._inputs(cells, signature)
        is_classifier = signature.task == "classification"
        # MLServer lists no outputs by default, and gives labels unless it is asked for this one.
        if is_classifier and not self._declared["outputs"]:
            body["outputs"] = [{"name": _PROBABILITY_OUTPUTS[0]}]
        tensors = self._post(body)["outputs"]
        if is_classifier and len(tensors) > 1:
            tensors = [each for each in tensors if _holds_probabilities(each, signature)]
        if len(tensors) != 1:
            raise Rejected("The model server must give one output, or one of class probabilities.")
        if tensors[0]["shape"][0] != len(cells):
            raise ValueError("another number of rows")
        return np.reshape(tensors[0]["data"], (len(cells), -1))

    @cached_property
    def _declared(self) -> dict[str, list[dict[str, Any]]]:
        """The model's metadata. A server need not have any."""
        url = self.connection.url
        try:
            metadata = self.connection.call(url.copy_with(path=url.path.removesuffix("/infer")))
        except Rejected:
            metadata = {}
        return {side: metadata.get(side) or [] for side in ("inputs", "outputs")}

    def _inputs(self, cells: Cells, signature: Signature) -> dict[str, Any]:
        declared = {each["name"]: each for each in self._declared["inputs"]}
        features = signature.features
        is_numeric = all(feature.type == "number" for feature in features)
        if len(declared) == 1 or (not declared and is_numeric):
            default = {"name": "input-0", "datatype": "FP64"}
            flat = [cell for row in cells for cell in row]
            tensor = _tensor(next(iter(declared.values()), default), flat, len(features))
            return {"inputs": [tensor]}
        columns = dict(zip((each.name for each in features), zip(*cells, strict=True), strict=True))
        declared = declared or {
            each.name: {"name": each.name, "datatype": "BYTES" if _is_text(each) else "FP64"}
            for each in features
        }
        if declared.keys() != columns.keys():
            raise invalid_field("features", f"The model server takes {list(declared)}.")
        tensors = [_tensor(each, list(columns[name]), 1) for name, each in declared.items()]
        return {"inputs": tensors, "parameters": {"content_type": "pd"}}


def _is_text(feature: Feature) -> bool:
    return feature.type == "text" or any(isinstance(label, str) for label in feature.categories)


def _tensor(declared: dict[str, Any], cells: list[Cell], width: int) -> dict[str, Any]:
    name, datatype = declared["name"], declared["datatype"]
    shape = [len(cells) // width, width]
    if width == 1 and len(declared.get("shape", shape)) == 1:
        shape.pop()
    tensor = {"name": name, "datatype": datatype, "shape": shape, "data": cells}
    if datatype == "BYTES":
        texts = [None if cell is None else spell(cell) for cell in cells]
        return tensor | {"data": texts, "parameters": {"content_type": "str"}}
    if not datatype.startswith("FP") and any(isinstance(cell, float) for cell in cells):
        if any(isinstance(cell, float) and not cell.is_integer() for cell in cells):
            raise InvalidInput(f"The model server takes only whole numbers in {name!r}.")
        tensor["data"] = [int(cell) if isinstance(cell, float) else cell for cell in cells]
    if datatype == "BOOL":
        return tensor | {"data": [None if cell is None else bool(cell) for cell in cells]}
    return tensor


def _holds_probabilities(tensor: dict[str, Any], signature: Signature) -> bool:
    has_class_columns = tensor["shape"][1:] == [len(signature.targets)]
    return tensor["name"] in _PROBABILITY_OUTPUTS or has_class_columns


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
}
