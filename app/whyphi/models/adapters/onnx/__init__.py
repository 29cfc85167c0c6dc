"""ONNX: a file or a `ModelProto`, run by onnxruntime."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from whyphi.models.adapters import objectives
from whyphi.models.adapters.objectives import Objective, per_target
from whyphi.models.adapters.onnx.graph import head_and_link, is_squashed
from whyphi.models.adapters.onnx.runtime import OnnxModel
from whyphi.models.encoders import unchanged
from whyphi.models.links import Link
from whyphi.models.model import Model, Scorer
from whyphi.models.naming import coded_features, feature_names, original_names, stated_categories
from whyphi.models.source import Hints, NoFastPath
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused, TooLarge
from whyphi.schemas.signature import MAX_FEATURES, Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows

_PROBABILITIES = Objective(True, {"probability": "probability"})
_OUTPUT = Objective(False, {"raw": "model output"})


def load(data: bytes) -> OnnxModel:
    try:
        return OnnxModel(data)
    except (ModelRefused, MemoryError):
        raise
    except Exception as error:  # the errors of protobuf and of the runtime share no other base
        raise ModelRefused(
            f"ONNX can't read this file: it is cut short, or not a model ({str(error)[:300]})."
        ) from error


def dump(fitted: Any) -> bytes:
    return fitted.data if isinstance(fitted, OnnxModel) else bytes(fitted.SerializeToString())


def signature(fitted: Any, hints: Hints) -> Signature:
    model = _loaded(fitted)
    features, classes = _features(model, hints), model.graph.classes()
    width = _width(model, features, len(classes or ()))
    last = model.graph.source(model.outputs[0])
    link = last.op_type if last is not None and len(model.outputs) == 1 else None
    if link is not None and classes is None and is_squashed(last):
        if _adds_up(model, features):
            link = "Softmax"
        elif width == 2:  # two classes would be taken for each other's complement
            link = "Sigmoid"
    if link == "Softmax" or (link == "Sigmoid" and width == 1):
        objective = _PROBABILITIES
    elif classes is None and (hints.facts.classes is None or link == "Sigmoid"):
        objective = _OUTPUT
    elif model.graph.gives_probabilities(model.outputs[0]):
        objective = _PROBABILITIES
    else:
        objective = objectives.MARGIN
    if classes is not None and len(classes) != max(width, 2):
        raise ModelRefused(f"The ONNX model gives {width} scores for its {len(classes)} classes.")
    return objective.signature(features, width, hints, classes=classes, precision="float32")


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    outputs = _loaded(fitted).run(rows, signature.features)
    if scale == "probability" and (np.abs(outputs - 0.5) > 0.5 + 1e-4).any():
        raise ModelRefused("The ONNX model's probabilities are not between 0 and 1.")
    return per_target(outputs, len(outputs), signature, scale)


def check(fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
    """An ONNX graph declares its inputs, so there is nothing to check."""


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    model, count = _loaded(fitted), len(signature.features)
    if len(model.inputs) > 1 or len(model.outputs) > 1:
        raise NoFastPath("This ONNX graph has several inputs or outputs.")
    head, link = head_and_link(model.graph, model.outputs[0], count)
    has_one_score = head.scores(np.zeros((1, count))).size == 1
    if signature.task == "classification" and has_one_score:
        link = Link("margin" if link.is_linear else "logistic")
    return {signature.default_scale: Scorer(unchanged(count), head, link)}


# By content, since a `ModelProto` can be edited in place.
_load_once = lru_cache(maxsize=2)(load)


def _loaded(fitted: Any) -> OnnxModel:
    return fitted if isinstance(fitted, OnnxModel) else _load_once(dump(fitted))


def _features(model: OnnxModel, hints: Hints) -> tuple[Feature, ...]:
    count = model.inputs[-1].columns.stop
    if count > MAX_FEATURES:
        raise TooLarge(f"The model takes {count:,} features; the limit is {MAX_FEATURES:,}.")
    is_named = len(model.inputs) == count > 1
    own = original_names([each.name for each in model.inputs], hints, _as_identifier)
    names = feature_names(own if is_named else None, count, hints)
    kinds = [each.dtype.kind for each in model.inputs for _ in each.columns]
    texts = {column for column, kind in enumerate(kinds) if kind == "O"}
    stated, handles_missing = stated_categories(names, hints), model.graph.handles_missing
    features = []
    for column, feature in enumerate(coded_features(names, {}, hints, reads_text=texts)):
        found: dict[str, Any] = {"accepts_missing": handles_missing and kinds[column] == "f"}
        if column in texts:
            found |= {"type": "category" if column in stated else "text", "accepts_unknown": True}
        features.append(feature.model_copy(update=found))
    return tuple(features)


def _as_identifier(column: str) -> str:
    """How skl2onnx names the input for a column."""
    return re.sub(r"^(?=\d)", "_", re.sub(r"[^\w+]", "_", column))


def _adds_up(model: OnnxModel, features: tuple[Feature, ...]) -> bool:
    """Whether the outputs sum to 1. onnxruntime swaps a `TreeEnsemble`'s softmax and logistic."""
    try:
        outputs = model.run(_trial_rows(features, [0.0, 1.0, -1.0, 1e3, -1e3]), features)
    except Exception:  # such as an encoder that refuses these rows
        return False
    return np.allclose(outputs.sum(axis=1), 1, atol=1e-4)


def _trial_rows(features: tuple[Feature, ...], numbers: list[float]) -> Rows:
    labels = {"text": -1.0, "category": 0.0}
    values = [[labels.get(feature.type, number) for feature in features] for number in numbers]
    return Rows(np.array(values), ("",))


def _width(model: OnnxModel, features: tuple[Feature, ...], n_classes: int) -> int:
    """A run is surer than the declared shape, which converters often leave open or get wrong."""
    try:
        return model.run(_trial_rows(features, [0.0]), features).size
    except Exception:  # such as an encoder that refuses the blank row's labels
        return n_classes or model.declared_width
