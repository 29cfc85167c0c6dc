"""What an estimator takes and gives. What its attributes don't tell, a few predictions do."""

from collections import defaultdict
from typing import Any, Literal

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from whyphi.models.libraries import source_for
from whyphi.models.libraries.scikit_learn import scales, structure
from whyphi.models.libraries.scikit_learn.features import describe_features
from whyphi.models.libraries.scikit_learn.prediction import predict
from whyphi.models.libraries.scikit_learn.uses import Use
from whyphi.models.naming import class_labels
from whyphi.models.source import Hints
from whyphi.schemas.base import Label
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.tables.rows import Rows

_TEXT = ("text",)


def signature(fitted: Any, hints: Hints) -> Signature:
    _require_predictor(fitted)
    features, uses = describe_features(fitted, hints)
    is_classifier = scales.classifies(fitted)
    draft = Signature(
        features=tuple(features),
        task="classification" if is_classifier else "regression",
        targets=_classes(fitted, hints) if is_classifier else (),
        units=scales.units(fitted),
        precision=_precision(fitted),
    )
    for number in (1.0, 0.5, 0.0):
        row = np.array([_plain_value(feature, number) for feature in features])
        if (outputs := _try(fitted, draft, row)) is not None:
            break
    else:
        # No made-up row suits this model, so it is left to refuse real ones itself.
        return draft
    if is_classifier and len(outputs) != len(draft.targets):
        raise ModelRefused(_SEVERAL_LABELS)
    targets = draft.targets or (tuple(range(len(outputs))) if len(outputs) > 1 else ())
    probed = _with_missing_rules(fitted, draft, uses, row)
    return draft.model_copy(update={"targets": targets, "features": probed})


_SEVERAL_LABELS = (
    "This classifier predicts several labels at once. Register one model for each label."
)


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
        raise ModelRefused(_SEVERAL_LABELS)
    own = np.asarray(final.classes_).tolist()
    labels = [label if isinstance(label, Label) else str(label) for label in own]
    if len(labels) < 2:
        raise ModelRefused(f"The model knows only the class {labels[0]!r}. Fit it on two or more.")
    return class_labels(labels, len(labels), hints)


def _precision(fitted: Any) -> Literal["float32", "float64"]:
    """Rows arrive as float64, so only a booster or a step that casts works in less."""
    for part in structure.everything_in(fitted):
        if structure.is_booster(part):
            if source_for(part).signature(part, Hints()).precision == "float32":
                return "float32"
        elif _casts_to_float32(part):
            return "float32"
    return "float64"


def _casts_to_float32(step: Any) -> bool:
    return getattr(step, "dtype", None) in (np.float32, "float32")


def _plain_value(feature: Feature, number: float) -> float:
    return {"number": number, "category": 0.0, "text": -1.0}[feature.type]


def _try(fitted: Any, draft: Signature, row: Floats) -> Floats | None:
    try:
        outputs: Floats = predict(fitted, draft, Rows(row[None], _TEXT), draft.default_scale)[0]
    except InvalidInput:
        return None
    return outputs


def _with_missing_rules(
    fitted: Any, draft: Signature, uses: list[Use], row: Floats
) -> tuple[Feature, ...]:
    """Ask the model itself: first about all the columns that take one route, then about each."""

    def accepts(columns: list[int]) -> bool:
        gaps = row.copy()
        gaps[columns] = np.nan
        outputs = _try(fitted, draft, gaps)
        return outputs is not None and not np.isnan(outputs).any()

    routes = defaultdict(list)
    for column, use in enumerate(uses):
        routes[frozenset(use.readers)].append(column)
    is_bare = len(list(structure.everything_in(fitted))) == 1 and structure.kind(fitted)
    refusing: set[int] = set()
    for columns in routes.values():
        if not accepts(columns):
            # One estimator treats all its columns alike; in a pipeline, selection can differ.
            refusing.update(column for column in columns if is_bare or not accepts([column]))
    return tuple(
        feature.model_copy(update={"accepts_missing": column not in refusing})
        for column, feature in enumerate(draft.features)
    )
