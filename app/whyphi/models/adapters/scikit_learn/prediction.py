"""Calls an estimator's own methods."""

import re
import threading
import warnings
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.multiclass import _ovr_decision_function

from whyphi.models.adapters.scikit_learn import structure
from whyphi.models.adapters.scikit_learn.inputs import model_inputs
from whyphi.models.adapters.scikit_learn.uses import Use, find_uses
from whyphi.models.links import Link
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.dtypes import by_kind_of_row
from whyphi.tables.rows import Rows

# Said on every call about ordinary input. An unseen category gets a warning of our own.
_ROUTINE_WARNINGS = re.compile(
    "Found unknown categories in columns|Skipping features without any observed values"
    "|X does not have valid feature names, but LGBM|X has feature names, but"
)
_MARGIN_OPTIONS: dict[str, dict[str, Any]] = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}


class _Prepared(NamedTuple):
    uses: list[Use]
    turn: AbstractContextManager[Any]  # a lock, if the model may not be safe across threads


_PREPARED: dict[tuple[int, int], _Prepared] = {}


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    if not len(rows.values):
        return np.empty((0, len(signature.targets) or 1))
    silence_routine_warnings()
    of_one_kind = partial(_predict, fitted, signature, scale=scale)
    return by_kind_of_row(of_one_kind, rows, signature.features)


def _predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    failures = []
    uses, turn = _prepared(fitted, signature)
    for given in model_inputs(fitted, signature.features, uses, rows):
        try:
            with turn, np.errstate(all="ignore"):
                return outputs(fitted, signature, given, scale)
        except MemoryError:
            raise
        except Exception as error:  # A user's own step may raise anything.
            failures.append(error)
    cause = str(failures[0]).partition("\n")[0][:300]
    raise InvalidInput(
        f"The model raised {type(failures[0]).__name__} on these values: {cause}",
        code="model_rejected_input",
    ) from failures[0]


def _prepared(fitted: Any, signature: Signature) -> _Prepared:
    """Kept for as long as the signature lives, since a black box is called again and again."""
    key = (id(fitted), id(signature))
    if key not in _PREPARED:
        is_safe = all(map(_is_thread_safe, structure.everything_in(fitted)))
        uses = find_uses(fitted, len(signature.features))
        _PREPARED.setdefault(key, _Prepared(uses, nullcontext() if is_safe else threading.Lock()))
        weakref.finalize(signature, _PREPARED.pop, key, None)
    return _PREPARED[key]


def _is_thread_safe(part: Any) -> bool:
    if structure.is_booster(part):
        return getattr(part, "booster", None) != "gblinear"
    return not structure.is_user_code(part)


def silence_routine_warnings() -> None:
    """A standing, narrow filter, since `catch_warnings` is not safe across threads."""
    first = warnings.filters[0] if warnings.filters else None
    if first is None or getattr(first[1], "pattern", None) != _ROUTINE_WARNINGS.pattern:
        warnings.filterwarnings("ignore", _ROUTINE_WARNINGS.pattern, UserWarning, r"sklearn\.")


def is_outlier_detector(estimator: Any) -> bool:
    """By the attributes of scikit-learn's detectors, or of PyOD's."""
    kinds = (("offset_", "score_samples"), ("decision_scores_", "threshold_", "decision_function"))
    return any(all(hasattr(estimator, name) for name in names) for names in kinds)


def outputs(fitted: Any, signature: Signature, given: Any, scale: Scale) -> Floats:
    final = structure.stages(fitted)[-1]
    is_classifier = signature.task == "classification"
    has_link = "response" in signature.units
    if scale == "probability":
        return _matrix(fitted.predict_proba(given))
    if scale == "raw" and structure.is_booster(final) and (is_classifier or has_link):
        scores = _booster_margins(fitted, given)
    elif is_classifier and hasattr(fitted, "decision_function"):
        scores = _decisions(fitted, final, given)
    elif is_classifier:
        return _matrix(np.reshape(fitted.predict(given), (-1, 1)) == np.asarray(fitted.classes_))
    elif is_outlier_detector(final):
        return _matrix(fitted.decision_function(given))
    else:
        scores = _matrix(fitted.predict(given))
        logarithm = np.log1p if structure.has_target_inverse(final, np.expm1) else np.log
        return logarithm(scores) if scale == "raw" and has_link else scores
    return Link("margin").apply(scores) if is_classifier and scores.shape[1] == 1 else scores


def _booster_margins(fitted: Any, given: Any) -> Floats:
    *transformers, booster = structure.stages(fitted)
    for transformer in transformers:
        given = transformer.transform(given)
    library = type(booster).__module__.partition(".")[0]
    margins = _matrix(booster.predict(given, **_MARGIN_OPTIONS[library]))
    if library == "lightgbm" and booster.booster_.dump_model(1)["average_output"]:
        # A random forest's raw score is the sum of its trees, but its link takes their mean.
        return margins / int(booster.best_iteration_ or booster.n_iter_)
    return margins


def _decisions(fitted: Any, final: Any, given: Any) -> Floats:
    scores = _matrix(fitted.decision_function(given))
    if getattr(final, "decision_function_shape", None) == "ovo" and scores.shape[1] > 1:
        # These are scores for pairs of classes. Three classes have three pairs, so a shape
        # check alone would let them pass for scores of classes.
        return _matrix(_ovr_decision_function(scores < 0, -scores, len(final.classes_)))
    return scores


def _matrix(outputs: Any) -> Floats:
    array = np.asarray(outputs.toarray() if sparse.issparse(outputs) else outputs, np.float64)
    return np.ascontiguousarray(array.reshape(len(array), -1))
