"""Any callable that maps n rows to n outputs, or to (n, k)."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyphi.models.model import Scorer
from whyphi.models.naming import class_labels, feature_names
from whyphi.models.source import Hints, NoFastPath
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused, did_you_mean, invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.frames import to_frame
from whyphi.tables.rows import Rows
from whyphi.tables.table import is_pandas


class Function:
    """A callable that gets its rows in the form that the background came in."""

    def __init__(self, call: Callable[[Any], Any], hints: Hints) -> None:
        if not callable(call):
            raise ModelRefused(
                f"A {type(call).__name__} is not a model. Pass a fitted model, or a function of "
                "rows."
            )
        self._call = call
        self._takes_frame = hints.columns is not None
        self._lock = threading.Lock()  # nothing says that a user's function is safe in threads

    def __call__(self, rows: Rows, features: tuple[Feature, ...]) -> Any:
        if self._takes_frame:
            argument = to_frame(rows, features)
        elif all(feature.type == "number" for feature in features):
            argument = rows.values.copy()
        else:
            argument = to_frame(rows, features).to_numpy(copy=True)
        with self._lock:
            return self._call(argument)


def signature(fitted: Function, hints: Hints) -> Signature:
    """Only a call can tell how many outputs there are: `with_outputs` adds them."""
    stated, categories = hints.facts.features, hints.facts.categories
    names = feature_names(None, len(stated) if stated else hints.n_columns or 0, hints)
    for name in categories.keys() - set(names):
        raise invalid_field("categories", f"No feature is {name!r}.{did_you_mean(name, names)}")
    texts = {
        name for place, name in enumerate(hints.columns or names) if place in hints.text_columns
    }
    features = tuple(
        Feature(name=name, type="category", categories=tuple(categories[name]))
        if name in categories
        else Feature(name=name, type="text" if name in texts else "number")
        for name in names
    )
    if hints.facts.classes is None:
        return Signature(
            features=features, task="regression", targets=(), units={"raw": "model output"}
        )
    classes = class_labels(None, len(hints.facts.classes), hints)
    return Signature(
        features=features,
        task="classification",
        targets=classes,
        units={"probability": "probability"},
    )


def with_outputs(fitted: Function, signature: Signature, rows: Rows) -> Signature:
    """The signature, completed from what the function returns for some rows."""
    answer = fitted(rows, signature.features)
    outputs = _as_matrix(answer, len(rows.values))
    learned: dict[str, Any] = {"precision": "float32" if outputs.dtype == np.float32 else "float64"}
    width, n_classes = outputs.shape[1], len(signature.targets)
    if signature.task == "classification":
        fits = width == n_classes or (width, n_classes) == (1, 2)
        adds_up = width == 1 or not (np.abs(outputs.sum(axis=1) - 1) > 1e-3).any()
        if not fits or not adds_up or (np.abs(outputs - 0.5) > 0.5 + 1e-6).any():
            raise invalid_field(
                "classes",
                f"The function must return the probabilities of these {n_classes} classes. "
                "Leave `classes` out to explain any other output.",
            )
    elif width > 1:
        names = [str(name) for name in answer.columns] if is_pandas(answer, "DataFrame") else []
        learned["targets"] = tuple(names if len(set(names)) == width else range(width))
    return signature.model_copy(update=learned)


def predict(fitted: Function, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    outputs = _as_matrix(fitted(rows, signature.features), len(rows.values)).astype(np.float64)
    if signature.task == "classification" and outputs.shape[1] == 1:
        return np.hstack([1 - outputs, outputs])
    return outputs


def convert(fitted: Function, signature: Signature) -> dict[Scale, Scorer]:
    raise NoFastPath("The model is a function, which can only be called.")


def _as_matrix(answer: Any, n_rows: int) -> NDArray[Any]:
    outputs = np.asarray(answer)
    if outputs.dtype == object:  # arithmetic on an array that also holds text leaves it so
        outputs = np.array(outputs.tolist())
    if outputs.dtype.kind not in "fiub":
        raise ModelRefused("The function must return numbers, such as probabilities, not labels.")
    if outputs.ndim not in (1, 2) or len(outputs) != n_rows or not outputs.size:
        raise ModelRefused(
            f"For {n_rows} rows the function returned shape {outputs.shape}. It must return "
            f"({n_rows},), or ({n_rows}, outputs)."
        )
    return outputs.reshape(n_rows, -1)
