"""What an estimator takes and gives."""

from contextlib import suppress
from typing import Any, Literal

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from whyphi.models.adapters import source_for
from whyphi.models.adapters.categories import as_label
from whyphi.models.adapters.scikit_learn import scales, structure
from whyphi.models.adapters.scikit_learn.features import describe_features
from whyphi.models.adapters.scikit_learn.prediction import predict
from whyphi.models.naming import class_labels
from whyphi.models.source import Hints
from whyphi.schemas.base import Label
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.schemas.signature import Feature, Signature
from whyphi.tables.dtypes import NARROW_FLOATS
from whyphi.tables.rows import Rows


def signature(fitted: Any, hints: Hints) -> Signature:
    _require_predictor(fitted)
    features = describe_features(fitted, hints)
    is_classifier = scales.classifies(fitted)
    draft = Signature(
        features=tuple(features),
        task="classification" if is_classifier else "regression",
        targets=_classes(fitted, hints) if is_classifier else (),
        units=scales.units(fitted),
        precision=_precision(fitted, features),
    )
    if is_classifier:
        return draft
    width = _count_outputs(fitted, draft)
    return draft.model_copy(update={"targets": tuple(range(width)) if width > 1 else ()})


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
    final = structure.stages(fitted)[-1]
    binarizer = getattr(final, "label_binarizer_", None) or getattr(final, "_label_binarizer", None)
    if np.ndim(final.classes_[0]) or "multilabel" in getattr(binarizer, "y_type_", ""):
        raise ModelRefused("This model predicts several labels at once. Register one for each.")
    labels = [as_label(label) for label in final.classes_]
    return class_labels(labels, len(labels), hints)


def _precision(fitted: Any, features: list[Feature]) -> Literal["float32", "float64"]:
    """Rows in float64 are worked on in less only by a booster, or after a step that casts."""
    if any(feature.dtype in NARROW_FLOATS for feature in features):
        return "float32"
    for part in structure.everything_in(fitted):
        if structure.is_booster(part):
            if source_for(part).signature(part, Hints()).precision == "float32":
                return "float32"
        elif _casts_to_float32(part):
            return "float32"
    return "float64"


def _casts_to_float32(step: Any) -> bool:
    return getattr(step, "dtype", None) in (np.float32, "float32")
