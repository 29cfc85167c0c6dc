"""Calls an estimator's own methods, on the kind of frame or array that it was fitted on."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from traceback import walk_tb
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import parallel_config
from scipy import sparse
from sklearn.ensemble._iforest import _average_path_length
from sklearn.utils.multiclass import _ovr_decision_function

from whyphi.models.adapters.scikit_learn import labels, structure
from whyphi.models.adapters.scikit_learn.structure import VECTORIZERS, Use, find_uses, label_of
from whyphi.models.links import Link
from whyphi.models.source import quietly
from whyphi.schemas.base import Label, Scale
from whyphi.schemas.errors import InvalidInput, model_rejected
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.containers import in_container
from whyphi.tables.dtypes import NARROW_FLOATS, as_array, by_kind_of_row, cast, cast_numbers
from whyphi.tables.rows import Rows

_MARGIN_OPTIONS: dict[str, dict[str, Any]] = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}


class _Prepared(NamedTuple):
    uses: list[Use]
    lock: AbstractContextManager[Any]  # a real one if the model may not be safe across threads
    has_pool: bool


_PREPARED: dict[tuple[int, int], _Prepared] = {}


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    if not len(rows.values):
        return np.empty((0, signature.n_outputs))
    return feed(fitted, signature, rows, partial(outputs, fitted, signature, scale=scale))


def feed(fitted: Any, signature: Signature, rows: Rows, call: Callable[[Any], Floats]) -> Floats:
    """Call a function on the rows, put in the form that the estimator was fitted on."""
    of_one_kind = partial(_feed, fitted, signature, call=call)
    return by_kind_of_row(of_one_kind, rows, signature.features)


def _feed(fitted: Any, signature: Signature, rows: Rows, call: Callable[[Any], Floats]) -> Floats:
    failures = []
    uses, lock, has_pool = _prepared(fitted, signature)
    forms = _frames_and_arrays(fitted, signature.features, uses, rows)
    # The forms are offered in turn, and the background's kind of table comes first.
    if (own := in_container(forms[0], signature)) is not forms[0]:
        forms.insert(0, own)
    for given in forms:
        try:
            with lock, quietly(), parallel_config("sequential") if has_pool else nullcontext():
                return call(given)
        except MemoryError:
            raise
        except Exception as error:  # A user's own step may raise anything.
            failures.append(error)
    if isinstance(failures[0], InvalidInput):
        raise failures[0]
    raise model_rejected(failures[0], _step_at_fault(fitted, failures[0])) from failures[0]


def _step_at_fault(fitted: Any, error: Exception) -> str:
    """The innermost named step that the error passed through, as the subject of a sentence."""
    names = {id(step): name for name, step in structure.named_steps(fitted)}
    owners = [id(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__)]
    found = [names[owner] for owner in owners if owner in names]
    return f"The model's step {found[-1]!r}" if found else "The model"


def _prepared(fitted: Any, signature: Signature) -> _Prepared:
    """Kept for as long as the signature lives, since a black box is called again and again."""
    key = (id(fitted), id(signature))
    if key not in _PREPARED:
        parts = list(structure.everything_in(fitted))
        lock = nullcontext() if all(map(_is_thread_safe, parts)) else threading.Lock()
        uses = find_uses(fitted, len(signature.features))
        _PREPARED.setdefault(key, _Prepared(uses, lock, any(map(_starts_processes, parts))))
        weakref.finalize(signature, _PREPARED.pop, key, None)
    return _PREPARED[key]


def _is_thread_safe(part: Any) -> bool:
    if structure.is_booster(part):
        return getattr(part, "booster", None) != "gblinear"
    return not structure.is_user_code(part)


def _starts_processes(part: Any) -> bool:
    """Such a pool costs more than a batch does, and `quietly` doesn't reach into its workers."""
    has_parts = structure.kind(part) in ("ColumnTransformer", "FeatureUnion") or structure.members(
        part
    )
    return bool(has_parts) and getattr(part, "n_jobs", None) not in (None, 1)


def is_outlier_detector(estimator: Any) -> bool:
    """Whether it has the attributes of a scikit-learn or PyOD outlier detector."""
    kinds = (("offset_", "score_samples"), ("decision_scores_", "threshold_", "decision_function"))
    return any(all(hasattr(estimator, name) for name in names) for names in kinds)


def outputs(fitted: Any, signature: Signature, given: Any, scale: Scale) -> Floats:
    final = structure.stages(fitted)[-1]
    is_classifier = signature.task == "classification"
    is_before_link = scale == "raw" and "response" in signature.units
    if not is_classifier and labels.is_multilabel(final):
        return _label_outputs(final, _last_input(fitted, given), scale)
    if scale == "probability":
        return _matrix(fitted.predict_proba(given))
    if scale == "path_length":
        typical = _average_path_length([final._max_samples])
        return _matrix(-np.log2(-final.score_samples(_last_input(fitted, given))) * typical)
    if structure.kind(final) == "CalibratedClassifierCV":
        given = _last_input(fitted, given)
        return _matrix(np.mean([_margins(fold, given) for fold, _ in structure.members(final)], 0))
    if is_classifier and scale == "raw" and structure.margin_scale(fitted) == "raw":
        return _margins(fitted, given)
    if is_classifier:
        return _matrix(np.reshape(fitted.predict(given), (-1, 1)) == np.asarray(fitted.classes_))
    if is_before_link and structure.is_booster(final):
        return _booster_margins(fitted, given)
    if is_outlier_detector(final):
        return _matrix(fitted.decision_function(given))
    scores = _matrix(fitted.predict(given))
    logarithm = np.log1p if structure.has_target_inverse(final, np.expm1) else np.log
    return logarithm(scores) if is_before_link else scores


def _last_input(fitted: Any, given: Any) -> Any:
    """What the model's last stage gets."""
    for transformer in structure.stages(fitted)[:-1]:
        given = transformer.transform(given)
    return given


def _margins(classifier: Any, given: Any) -> Floats:
    """A classifier's (n, classes) scores on its `margin_scale`."""
    final = structure.stages(classifier)[-1]
    if structure.margin_scale(classifier) == "probability":
        return _matrix(classifier.predict_proba(given))
    if structure.is_booster(final):
        scores = _booster_margins(classifier, given)
    else:
        scores = _decisions(classifier, final, given)
    return Link("margin").apply(scores) if scores.shape[1] == 1 else scores


def _label_outputs(classifier: Any, given: Any, scale: Scale) -> Floats:
    """A multi-label classifier's outputs, in the order of `labels.outputs_of`."""
    wanted = labels.outputs_of(classifier)
    if scale == "probability":
        found = classifier.predict_proba(given)
        if isinstance(found, list):
            found = np.column_stack([found[label][:, place] for label, place in wanted])
    elif labels.has_member_margins(classifier):
        found = np.column_stack([_margins(each, given)[:, 1] for each in classifier.estimators_])
    elif hasattr(classifier, "decision_function"):
        found = classifier.decision_function(given)
    else:
        picked, classes = classifier.predict(given), labels.classes_by_label(classifier)
        found = np.column_stack([picked[:, label] == classes[label][at] for label, at in wanted])
    return _matrix(found)


def _booster_margins(fitted: Any, given: Any) -> Floats:
    booster, given = structure.stages(fitted)[-1], _last_input(fitted, given)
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


def own_names(fitted: Any) -> list[str] | None:
    first = structure.stages(fitted)[0]
    names = getattr(first, "feature_names_in_", None)
    # LightGBM makes these up for an array.
    if names is None or all(name == f"Column_{index}" for index, name in enumerate(names)):
        return None
    # An ensemble may have copied the names from LightGBM, which writes `a b` as `a_b`.
    theirs = [own for member, _ in structure.members(first) if (own := own_names(member))]
    spellings = [[str(name) for name in names], *(own for own in theirs if len(own) == len(names))]
    return max(spellings, key=lambda spelling: "".join(spelling).count(" "))


def held_values(use: Use) -> dict[Label, Any]:
    """Each label that the model knows for a column, and the value that it holds for it."""
    held = [value for vocabulary in use.vocabularies for value in vocabulary.values] + use.markers
    return {label: value for value in held if (label := label_of(value)) is not None}


def category_values(feature: Feature, use: Use) -> list[Any]:
    """What the model is given for each category: its own value, or the code it was trained on."""
    held = held_values(use)
    if not use.vocabularies and not use.as_number:
        return list(feature.categories)
    if use.vocabularies and all(label in held for label in feature.categories):
        return [held[label] for label in feature.categories]
    return list(range(len(feature.categories)))


def missing_value(use: Use) -> Any:
    """None where training data had None for a gap, which scikit-learn tells apart from NaN."""
    gaps = [value for known in use.vocabularies for value in known.values if pd.isna(value)]
    if gaps and not any(isinstance(gap, float | np.floating) for gap in gaps):
        return gaps[0]
    return None if any(marker is None for marker in use.markers) else np.nan


def _frames_and_arrays(
    fitted: Any, features: Sequence[Feature], uses: Sequence[Use], rows: Rows
) -> list[Any]:
    """One form, unless the first step is a user's and doesn't say what it takes."""
    first = structure.stages(fitted)[0]
    names = own_names(fitted)
    is_numeric = all(feature.type == "number" for feature in features)
    dtypes = {feature.dtype for feature in features}

    def frame() -> Any:
        if is_numeric and len(dtypes) == 1 and dtypes <= {None, *NARROW_FLOATS}:
            return pd.DataFrame(as_array(rows, features), copy=False)
        columns = zip(features, uses, rows.values.T, strict=True)
        return pd.DataFrame(dict(enumerate(_column(*column, rows) for column in columns)))

    if structure.kind(first) in VECTORIZERS and not is_numeric:
        return [frame()[0]]
    forms = []
    says_nothing = names is None and not hasattr(first, "n_features_in_")
    if names or says_nothing:
        forms.append(frame().set_axis(names or [feature.name for feature in features], axis=1))
    if not names:
        # Columns of different dtypes can only have come in a frame, named by their positions.
        if len(dtypes) > 1:
            forms.append(frame())
        forms.append(as_array(rows, features) if is_numeric else frame().to_numpy(object))
    return forms


def _column(feature: Feature, use: Use, values: Floats, rows: Rows) -> Any:
    if feature.type == "number":
        return cast_numbers(values, feature, rows.unseen)
    known = category_values(feature, use)
    # An unseen label's code is negative, so it counts from the end.
    pool = np.fromiter([*known, missing_value(use), *reversed(rows.unseen)], dtype=object)
    cells = pool[np.nan_to_num(values, nan=len(known)).astype(np.int64)]
    if use.by_booster:
        labels = dict.fromkeys([*use.vocabularies[-1].values, *cells[~np.isnan(values)]])
        return pd.Categorical(cells, categories=list(labels))
    column = pd.Series(cells, dtype=np.float64 if use.as_number else object)
    return cast(column, feature)
