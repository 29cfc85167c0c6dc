"""An estimator's signature: its features' names, types and categories, and its outputs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from whyphi.models.adapters import library_of, source_for
from whyphi.models.adapters.scikit_learn import heads, scales, structure
from whyphi.models.adapters.scikit_learn.dtypes import with_noticed_dtypes
from whyphi.models.adapters.scikit_learn.labels import is_multilabel, output_names
from whyphi.models.adapters.scikit_learn.prediction import held_values, own_names, predict
from whyphi.models.adapters.scikit_learn.structure import (
    ENCODERS,
    VECTORIZERS,
    Use,
    find_uses,
    label_of,
)
from whyphi.models.naming import (
    as_label,
    class_labels,
    feature_names,
    original_names,
    stated_categories,
    text_columns,
    without_spaces,
)
from whyphi.models.source import Hints
from whyphi.schemas.base import Label, Scale
from whyphi.schemas.errors import InvalidInput, ModelRefused, invalid_field
from whyphi.schemas.signature import Feature, Signature, Threshold
from whyphi.tables.dtypes import NARROW_FLOATS, is_whole
from whyphi.tables.rows import Rows

_WHOLE = re.compile(r"-?\d+|True|False")


def signature(fitted: Any, hints: Hints) -> Signature:
    _require_predictor(fitted)
    features = _features(fitted, hints)
    is_classifier = scales.classifies(fitted) and not is_multilabel(fitted)
    draft = Signature(
        features=tuple(features),
        task="classification" if is_classifier else "regression",
        targets=_classes(fitted, hints) if is_classifier else (),
        units=scales.units(fitted),
        precision=_precision(fitted, features),
    )
    if is_classifier:
        return draft
    if is_multilabel(fitted):
        own = output_names(structure.stages(fitted)[-1])
        names = class_labels(None, len(own), hints) if hints.facts.classes else tuple(own)
        return draft.model_copy(update={"targets": names})
    width = _count_outputs(fitted, draft)
    return draft.model_copy(update={"targets": tuple(range(width)) if width > 1 else ()})


def find_threshold(fitted: Any) -> Threshold | None:
    """The cutoff of the threshold classifier whose `predict` is the model's, if there is one."""
    name = structure.kind(fitted)
    if name == "FixedThresholdClassifier":
        value, positive = fitted.threshold, fitted.pos_label
    elif name == "TunedThresholdClassifierCV":
        value, positive = fitted.best_threshold_, fitted._curve_scorer._get_pos_label()
    elif isinstance(fitted, Pipeline):
        return find_threshold(fitted.steps[-1][1])
    elif name == "FrozenEstimator":
        return find_threshold(fitted.estimator)
    elif name.endswith("SearchCV"):
        return find_threshold(fitted.best_estimator_)
    else:
        return None
    by_probability = fitted.response_method != "decision_function"
    scale: Scale = "probability" if by_probability and hasattr(fitted, "predict_proba") else "raw"
    if value == "auto":
        value = 0.5 if scale == "probability" else 0.0
    classes = list(structure.stages(fitted)[-1].classes_)
    if len(classes) != 2 or positive not in (None, *classes) or not np.isfinite(value):
        return None  # its own `predict` fails, or gives one class for every row
    target = 1 if positive is None else classes.index(positive)
    return Threshold(target=target, scale=scale, value=float(value))


def _count_outputs(fitted: Any, draft: Signature) -> int:
    """Regressors have no common attribute for this, so ask about a made-up row."""
    for number in (1.0, 0.0, 1e6, np.nan):
        by_type = {"number": number, "category": 0.0, "text": -1.0}
        row = Rows(np.array([[by_type[feature.type] for feature in draft.features]]), ("text",))
        with suppress(InvalidInput):
            return int(predict(fitted, draft, row, draft.default_scale).shape[1])
    # The preprocessing takes none of these, but the estimator after it may.
    final = structure.stages(fitted)[-1]
    with suppress(ValueError, TypeError, AttributeError):
        return int(np.size(final.predict(np.ones((1, final.n_features_in_)))))
    return 1


def _require_predictor(fitted: Any) -> None:
    stages = structure.stages(fitted)
    if not stages or not hasattr(stages[-1], "predict"):
        raise ModelRefused(
            f"This {type(fitted).__name__} can't predict. Give a whole fitted model, not only "
            "its preprocessing; a search needs `refit`."
        )
    try:
        if structure.kind(stages[-1]):
            check_is_fitted(stages[-1])
    except NotFittedError as error:
        raise ModelRefused(f"This {type(stages[-1]).__name__} has not been fitted.") from error


def _classes(fitted: Any, hints: Hints) -> tuple[Label, ...]:
    classes = structure.stages(fitted)[-1].classes_
    if np.ndim(classes[0]):
        raise ModelRefused("This model predicts several labels at once. Register one for each.")
    return class_labels([as_label(label) for label in classes], len(classes), hints)


def _precision(fitted: Any, features: Sequence[Feature]) -> Literal["float32", "float64"]:
    """Rows in float64 are worked on in less only by a booster, or after a step that casts."""
    if any(feature.dtype in NARROW_FLOATS for feature in features):
        return "float32"
    for part in structure.everything_in(fitted):
        if structure.is_booster(part):
            if source_for(part).signature(part, Hints()).precision == "float32":
                return "float32"
        elif structure.casts_to_float32(part):
            return "float32"
    return "float64"


def _features(fitted: Any, hints: Hints) -> Sequence[Feature]:
    own = own_names(fitted)
    if own and any(library_of(part) == "lightgbm" for part in structure.everything_in(fitted)):
        own = original_names(own, hints, without_spaces)
    names = feature_names(own, _count(fitted, hints), hints)
    stated, text = stated_categories(names, hints), text_columns(names, hints)
    uses = find_uses(fitted, len(names))
    plain = [
        _feature(name, use, stated.get(column), column in text)
        for column, (name, use) in enumerate(zip(names, uses, strict=True))
    ]
    features = with_noticed_dtypes(fitted, plain, hints)
    _refuse_spelled_numbers(fitted, features, uses)
    if _takes_no_gaps(fitted):
        return [feature.model_copy(update={"accepts_missing": False}) for feature in features]
    return features


def _takes_no_gaps(fitted: Any) -> bool:
    """For the usual wide models, this saves a trial of each feature, which costs a whole row."""
    *steps, final = structure.stages(fitted)
    is_dense = structure.kind(final) in (*heads.NETWORKS, *heads.KERNEL_MACHINES)
    only_scales = all(structure.kind(step) in (*structure.SCALERS, "PCA") for step in steps)
    return only_scales and (is_dense or heads.is_linear(final))


def _count(fitted: Any, hints: Hints) -> int:
    stages = structure.stages(fitted)
    if structure.kind(stages[0]) in VECTORIZERS:
        return 1
    stated = len(hints.facts.features or ())
    count = getattr(stages[0], "n_features_in_", None) or stated or hints.n_columns
    if not count:
        raise ModelRefused("The model doesn't say which features it takes. List `features`.")
    return int(count)


def _feature(name: str, use: Use, stated: list[Label] | None, holds_text: bool) -> Feature:
    own = _own_categories(use)
    if stated is not None:
        is_renaming = bool(own) and not set(stated) <= set(own)
        if is_renaming and not set(own) - set(use.markers) <= set(range(len(stated))):
            raise invalid_field(
                "categories",
                f"The model knows {name!r} by {own[:20]}. List those, or one label for each code.",
            )
        categories = own if own and not is_renaming else stated
        is_open = not use.as_number and not is_renaming
    elif own and not (use.as_number and not any(known.is_strict for known in use.vocabularies)):
        categories, is_open = own, not use.as_number
    else:
        # An encoder that saw only gaps in a column of labels has none, and still fails on floats.
        was_text = any(np.asarray(known.values).dtype == object for known in use.vocabularies)
        is_text = use.as_text or ((holds_text or was_text) and not use.as_number)
        return Feature(name=name, type="text" if is_text else "number")
    is_strict = any(known.is_strict for known in use.vocabularies)
    return Feature(
        name=name,
        type="category",
        categories=tuple(categories),
        accepts_unknown=is_open and not is_strict,
    )


def _own_categories(use: Use) -> list[Label]:
    """Readers may know different labels, as the folds of a calibration do."""
    if not use.vocabularies:
        return []
    labels = list(held_values(use))
    for known in use.vocabularies:
        if known.is_strict:
            accepted = {label_of(value) for value in [*known.values, *use.markers]}
            labels = [label for label in labels if label in accepted]
    return labels


def _refuse_spelled_numbers(fitted: Any, features: Sequence[Feature], uses: list[Use]) -> None:
    """A user's step may spell 3 as "3" for an encoder, and would spell our float as "3.0"."""
    handed = {f.name: f for f, use in zip(features, uses, strict=True) if use.by_user_code}
    read_directly = {id(known.values) for use in uses for known in use.vocabularies}
    for encoder in structure.everything_in(fitted):
        if structure.kind(encoder) not in ENCODERS:
            continue
        names = getattr(encoder, "feature_names_in_", [None] * len(encoder.categories_))
        for name, values in zip(names, encoder.categories_, strict=True):
            suspects = [handed[name]] if name in handed else list(handed.values())
            is_spelled = any(isinstance(v, str) and _WHOLE.fullmatch(v) for v in values)
            all_numbers = {(f.type, is_whole(f.dtype)) for f in suspects} == {("number", False)}
            if is_spelled and all_numbers and id(values) not in read_directly:
                raise invalid_field(
                    "categories",
                    f"A step of your own turns {name or 'a column'!r} into text such as "
                    f"{values[0]!r}. State that feature's dtype in `dtypes`, or list its labels.",
                )
