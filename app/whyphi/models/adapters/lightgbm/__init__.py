"""LightGBM: a `Booster`, one of its scikit-learn wrappers, or the text file of either."""

import re
from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np

from whyphi.models.adapters import objectives
from whyphi.models.adapters.lightgbm.document import ZERO, Document, count_rounds
from whyphi.models.adapters.objectives import Objective, per_target
from whyphi.models.dtypes import own_dtypes, rounded, rounding, with_narrow_floats
from whyphi.models.encoders import AsMissing, Replace, Step, Steps
from whyphi.models.model import Model, Scorer
from whyphi.models.naming import (
    as_label,
    coded_features,
    feature_names,
    original_names,
    stated_categories,
    text_columns,
    without_spaces,
)
from whyphi.models.source import Hints, NoFastPath
from whyphi.models.trees import forest_from
from whyphi.schemas.base import Label, Scale
from whyphi.schemas.errors import ModelRefused, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.dtypes import CATEGORICALS
from whyphi.tables.rows import Rows

_OBJECTIVES = {
    "binary": objectives.BINARY,
    "cross_entropy": objectives.BINARY,
    "cross_entropy_lambda": Objective(False, {"raw": "score", "response": "intensity"}),
    "multiclass": objectives.SOFTMAX,
    "multiclassova": objectives.ONE_VS_ALL,
    "poisson": objectives.LOG_VALUE,
    "gamma": objectives.LOG_VALUE,
    "tweedie": objectives.LOG_VALUE,
    "lambdarank": objectives.SCORE,
    "rank_xendcg": objectives.SCORE,
}
_SQUARE_ROOT = Objective(False, {"raw": "square root of the prediction", "response": "prediction"})


def load(data: bytes) -> Any:
    try:
        text = data.decode().replace("\r\n", "\n")
        Document.parse(text).validate()
        # Given these sizes LightGBM parses on threads, where a fault aborts the process.
        return lightgbm.Booster(model_str=re.sub(r"(?m)^tree_sizes=.*\n", "", text))
    except ModelRefused:
        raise
    except (ValueError, LookupError, OverflowError, lightgbm.basic.LightGBMError) as error:
        raise ModelRefused(
            "LightGBM can't read this file: it is damaged, or not a model. Write it with "
            "`Booster.save_model` (for a scikit-learn wrapper, `booster_.save_model`)."
        ) from error


def dump(fitted: Any) -> bytes:
    """Holds the trees up to the best iteration, which are the ones that predict."""
    return bytes(_booster(fitted).model_to_string().encode())


def signature(fitted: Any, hints: Hints) -> Signature:
    document = Document.start_of(_booster(fitted))
    names = feature_names(_own_names(document, hints), document.n_features, hints)
    labels = _labels(_booster(fitted).pandas_categorical or [], document, names, hints)
    features = with_narrow_floats(coded_features(names, labels, hints, accepts_unknown=True), hints)
    classes = fitted.classes_.tolist() if isinstance(fitted, lightgbm.LGBMClassifier) else None
    objective = _objective(document, has_classes=bool(classes or hints.facts.classes))
    return objective.signature(features, document.n_scores, hints, classes=classes)


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    booster = _booster(fitted)
    values = np.where(_is_category(signature) & (rows.values < 0), np.nan, rows.values)
    values = rounded(values, signature.features)
    # The only scale of a plain regressor is its prediction, whatever mode it was trained in.
    is_raw = scale == "raw" and len(signature.units) > 1
    # A wrapper hands its own parameters on, and these change what is predicted.
    parameters = fitted.get_params() if isinstance(fitted, lightgbm.LGBMModel) else {}
    stopping = {key: each for key, each in parameters.items() if key.startswith("pred_early_stop")}
    outputs = booster.predict(values, raw_score=is_raw, **stopping)
    if is_raw and Document.start_of(booster).is_averaged:
        # A random forest's raw score is the sum of its trees, but its link takes their mean.
        outputs = outputs / count_rounds(booster)
    return per_target(outputs, len(values), signature, scale)


def check(fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
    """A LightGBM model records how it reads its input, so there is nothing to check."""


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    document = Document.of(_booster(fitted))
    if document.has_linear_leaves:
        raise NoFastPath("The leaves of this LightGBM model are linear models (`linear_tree`).")
    forest = forest_from(document.trees(), np.zeros(document.n_scores))
    objective = _objective(document, has_classes=signature.task == "classification")
    steps = rounding(signature.features) + _steps(document, signature)
    encoder = Steps(np.arange(document.n_features), steps)
    return objective.scorers(encoder, forest, document.n_scores)


def offset_rule(fitted: Any, signature: Signature) -> tuple[Objective, float]:
    """`predict` takes no `init_score`: it is added to the raw score, and replaces nothing."""
    document = Document.start_of(_booster(fitted))
    return _objective(document, has_classes=signature.task == "classification"), 0.0


def _steps(document: Document, signature: Signature) -> tuple[Step, ...]:
    is_labelled = _is_category(signature)
    is_split_as_category = np.isin(np.arange(document.n_features), document.categorical_columns)
    low, high = np.where(document.zero_as_missing(), [[-ZERO], [ZERO]], np.nan)
    # An unseen label is a missing value. A split on categories already treats the two alike.
    ordered = is_labelled & ~is_split_as_category
    low[ordered], high[ordered] = -np.inf, np.fmax(high[ordered], -1.0)
    codes = is_split_as_category & ~is_labelled
    if not codes.any():
        return () if np.isnan(low).all() else (AsMissing(low, high),)
    # A code is rounded towards 0, so -0.5 is category 0. A missing one is as good as -1.
    low[codes], high[codes] = np.nextafter(-1, 0), 0.0
    gaps = np.where(codes, np.nan, 0.0)
    return (
        Replace(gaps, np.where(codes, -1.0, 0.0)),
        AsMissing(low, high),
        Replace(gaps, np.zeros(document.n_features)),
    )


def _booster(fitted: Any) -> Any:
    if not isinstance(fitted, lightgbm.LGBMModel):
        return fitted
    if not fitted.__sklearn_is_fitted__():
        raise ModelRefused("The model is not fitted. Call `fit` first.")
    return fitted.booster_


def _is_category(signature: Signature) -> Flags:
    return np.array([feature.type == "category" for feature in signature.features])


def _objective(document: Document, *, has_classes: bool) -> Objective:
    name, *options = document.header.get("objective", "custom").split()
    if name == "custom":
        return objectives.MARGIN if has_classes else objectives.SCORE
    if "sqrt" in options:
        return _SQUARE_ROOT
    objective = _OBJECTIVES.get(name, objectives.VALUE)
    slope = float(dict(option.split(":") for option in options).get("sigmoid", 1))
    if objective.link is None or slope == 1:
        return objective
    units = objective.units | objectives.MARGIN.units
    return objective._replace(units=units, link=objective.link._replace(slope=slope))


def _own_names(document: Document, hints: Hints) -> list[str] | None:
    names = document.header["feature_names"].split(" ")
    if names == [f"Column_{column}" for column in range(len(names))]:
        return None
    return original_names(names, hints, without_spaces)


def _labels(
    lists: list[list[Any]], document: Document, names: Sequence[str], hints: Hints
) -> dict[int, list[Label]]:
    """The model lists the labels of each categorical column of its frame, but not which those were.

    They needn't be the ones that it splits as categories: an ordered column is split as a number,
    and a column of codes has no labels.
    """
    if not lists:
        return {}
    lists = [[as_label(item) for item in own] for own in lists]
    stated = stated_categories(names, hints)
    listed = {column for column, labels in stated.items() if labels in lists}
    known = listed | (text_columns(names, hints) - stated.keys())
    native = set(document.categorical_columns)
    framed = {at for at, dtype in enumerate(own_dtypes(names, hints)) if dtype in CATEGORICALS}
    for columns in (
        known,
        known | framed,
        known | (native - stated.keys()),
        known | native | stated.keys(),
    ):
        labels = dict(zip(sorted(columns), lists, strict=False))
        if len(columns) == len(lists) and all(
            document.fits_codes(column, len(own)) for column, own in labels.items()
        ):
            return labels
    starts = [own[:3] for own in lists]
    raise invalid_field(
        "categories",
        f"The model was fitted on {len(lists)} categorical columns, and LightGBM doesn't record "
        f"which. Give each one's labels under its name. They start with {starts}.",
    )
