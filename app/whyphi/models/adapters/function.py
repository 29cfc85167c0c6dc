"""Any callable, such as a PyTorch module, that maps n rows to n outputs, or to (n, k)."""

import copy
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyphi.models.dtypes import with_dtypes
from whyphi.models.model import Model, Scorer
from whyphi.models.naming import class_labels, feature_names, stated_categories, text_columns
from whyphi.models.source import Hints, NoFastPath
from whyphi.models.verify.input_checks import check_as_given
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused, invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.containers import in_container
from whyphi.tables.dtypes import NARROW_FLOATS, as_array, by_kind_of_row
from whyphi.tables.frames import to_frame
from whyphi.tables.rows import Rows
from whyphi.tables.table import is_pandas


class Function:
    """A callable that gets its rows in the form that the background came in."""

    def __init__(self, model: Callable[[Any], Any], takes_frame: bool, names: dict[str, Any]):
        self.model, self._takes_frame, self._names = model, takes_frame, names
        self._call = partial(_on_tensor, model) if _is_torch_module(model) else model
        self._lock = threading.Lock()  # nothing says that a user's function is safe in threads

    def parts(self) -> dict[str, Any]:
        """The constructor's arguments. Packages store them under these names."""
        return {"model": self.model, "takes_frame": self._takes_frame, "names": self._names}

    def __call__(self, argument: Any) -> Any:
        with self._lock:
            return self._call(argument)

    def argument(self, rows: Rows, signature: Signature) -> Any:
        return in_container(self._frame_or_array(rows, signature.features), signature)

    def _frame_or_array(self, rows: Rows, features: tuple[Feature, ...]) -> Any:
        if self._takes_frame:
            frame = to_frame(rows, features)
            return frame.rename(columns=self._names) if self._names else frame
        if all(feature.type == "number" for feature in features):
            return as_array(rows, features)
        return to_frame(rows, features).to_numpy(copy=True)


def wrap(call: Any, hints: Hints) -> Function:
    if not callable(call):
        raise ModelRefused(
            f"A {type(call).__name__} is not a model. Pass a fitted model, or a function of rows."
        )
    if _is_torch_module(call):
        call = copy.deepcopy(call).cpu().eval()
    given = hints.background and hints.background.original
    is_frame = is_pandas(given, "DataFrame")
    # A frame's columns may be named by numbers, and a feature only by text.
    own: Any = getattr(given, "columns", ())
    names = {str(name): name for name in own if not isinstance(name, str)}
    if is_frame and hints.columns is None and not hints.facts.features:
        names = {f"x{place}": name for place, name in enumerate(own)}
    return Function(call, is_frame or hints.columns is not None, names)


def _is_torch_module(call: Any) -> bool:
    return "torch" in sys.modules and isinstance(call, sys.modules["torch"].nn.Module)


def _on_tensor(module: Any, rows: Any) -> Any:
    """Call a PyTorch module on one (rows, features) tensor, of the dtype of its weights."""
    torch = sys.modules["torch"]
    dtype = next(module.parameters(), torch.empty(0)).dtype
    with torch.no_grad():
        return module(torch.tensor(np.asarray(rows, np.float64), dtype=dtype)).numpy()


def signature(fitted: Function, hints: Hints) -> Signature:
    """The function's features. `with_outputs` adds its outputs, which only a call can tell."""
    names = feature_names(None, len(hints.facts.features or ()) or hints.n_columns or 0, hints)
    stated, texts = stated_categories(names, hints), text_columns(names, hints)
    plain = [
        Feature(name=name, type="category", categories=tuple(stated[column]))
        if column in stated
        else Feature(name=name, type="text" if column in texts else "number")
        for column, name in enumerate(names)
    ]
    features = tuple(with_dtypes(plain, hints))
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
    answer = fitted(fitted.argument(rows, signature))
    outputs = _as_matrix(answer, len(rows.values))
    dtypes = {outputs.dtype.name, *(feature.dtype for feature in signature.features)}
    learned: dict[str, Any] = {
        "precision": "float64" if dtypes.isdisjoint(NARROW_FLOATS) else "float32"
    }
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
    def of_one_kind(rows: Rows) -> Floats:
        return _predict_given(fitted, signature, fitted.argument(rows, signature))

    return by_kind_of_row(of_one_kind, rows, signature.features)


def _predict_given(fitted: Function, signature: Signature, given: Any) -> Floats:
    """From a frame or an array, as the function's owner would pass it."""
    n_rows = given.shape[0]
    outputs = _as_matrix(fitted(given), n_rows).astype(np.float64)
    if signature.task == "classification" and outputs.shape[1] == 1:
        return np.hstack([1 - outputs, outputs])
    return outputs


def check(fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
    check_as_given(model, hints, partial(_predict_given, fitted, model.signature))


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
