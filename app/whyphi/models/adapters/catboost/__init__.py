"""CatBoost: any of its fitted estimators, or the .cbm file of one."""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import catboost
import numpy as np
import pandas as pd

from whyphi.models.adapters import objectives
from whyphi.models.adapters.catboost import labels
from whyphi.models.adapters.catboost.document import Document, LabelTable, saved
from whyphi.models.adapters.catboost.hashing import label_key
from whyphi.models.adapters.objectives import Objective, per_target
from whyphi.models.dtypes import rounded, rounding, with_narrow_floats
from whyphi.models.encoders import Encoder, Lookup, Select, Steps, unchanged
from whyphi.models.model import Model, Scorer
from whyphi.models.naming import as_label, coded_features, feature_names, stated_categories
from whyphi.models.source import Hints, NoFastPath
from whyphi.models.trees import forest_from, joined, top_down
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import Forest
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows

_UNCERTAINTY = Objective(False, {"raw": "mean; log of deviation", "response": "mean; variance"})
_OBJECTIVES = {
    "MultiClass": objectives.SOFTMAX,
    "MultiClassOneVsAll": objectives.ONE_VS_ALL,
    "MultiLogloss": objectives.RATE,
    "MultiCrossEntropy": objectives.RATE,
    "Poisson": objectives.LOG_VALUE,
    "Tweedie": objectives.LOG_VALUE,
    "RMSEWithUncertainty": _UNCERTAINTY,
    "Cox": Objective(False, {"raw": "log of hazard ratio"}),
    "SurvivalAft": Objective(False, {"raw": "log of time"}),
}
_PREDICTION_TYPES = {"prediction": "Exponent", "probability": "Probability"}


def load(data: bytes) -> Any:
    try:
        # As a `blob` it would be read in place, and past its end if it is cut short.
        fitted = catboost.CatBoost().load_model(stream=io.BytesIO(data))
        # Converting follows every index that a prediction would.
        with suppress(NoFastPath):
            _forest(fitted)
    except ModelRefused:
        raise
    except (catboost.CatBoostError, ValueError, LookupError) as error:
        raise ModelRefused(
            "CatBoost can't read this file: it is cut short, or not a model. Write it with "
            "`save_model`, in the default format (.cbm)."
        ) from error
    return fitted


def dump(fitted: Any) -> bytes:
    _check_fitted(fitted)
    return saved(fitted, "cbm")


def signature(fitted: Any, hints: Hints) -> Signature:
    _check_fitted(fitted)
    if fitted.get_embedding_feature_indices():
        raise ModelRefused("CatBoost's embedding features are not supported: a cell is one value.")
    own = fitted.feature_names_
    is_named = own != [str(column) for column in range(len(own))]
    features = _features(fitted, feature_names(own if is_named else None, len(own), hints), hints)
    features = with_narrow_floats(features, hints, ["float16"])
    objective = _objective(fitted)
    classes = [as_label(label) for label in fitted.classes_] if objective.is_classifier else None
    blank = Rows(-np.ones((1, len(own))), unseen=("",))
    n_scores = _predict(fitted, features, blank, "RawFormulaVal").size
    return objective.signature(features, n_scores, hints, classes=classes or None)


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    kind = _PREDICTION_TYPES.get(signature.units[scale], "RMSEWithUncertainty")
    outputs = _predict(
        fitted, signature.features, rows, "RawFormulaVal" if scale == "raw" else kind
    )
    return per_target(outputs, len(rows.values), signature, scale)


def check(fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
    """A CatBoost model records how it reads its input, so there is nothing to check."""


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    forest, tables = _forest(fitted)
    encoder = _encoder(signature.features, tables)
    return _objective(fitted).scorers(encoder, forest, len(forest.offset))


def offset_rule(fitted: Any, signature: Signature) -> tuple[Objective, float]:
    """A `baseline` is added to the raw score, bias and all, and replaces nothing."""
    return _objective(fitted), 0.0


def _check_fitted(fitted: Any) -> None:
    if not fitted.is_fitted():
        raise ModelRefused("The model is not fitted. Call `fit` first.")


def _objective(fitted: Any) -> Objective:
    parameters = json.loads(fitted.get_metadata().get("params", "{}"))
    name = parameters.get("loss_function", {}).get("type")
    if name in _OBJECTIVES:
        return _OBJECTIVES[name]
    n_classes = len(fitted.classes_)
    if n_classes > 2:
        return objectives.SOFTMAX
    is_binary = n_classes or name in ("Logloss", "CrossEntropy", "Focal")
    return objectives.BINARY if is_binary else objectives.VALUE


def _features(fitted: Any, names: tuple[str, ...], hints: Hints) -> tuple[Feature, ...]:
    categorical, free_text = fitted.get_cat_feature_indices(), fitted.get_text_feature_indices()
    stated = stated_categories(names, hints)
    features = list(coded_features(names, {}, hints, reads_text={*categorical, *free_text}))
    # A model with text features can't be exported, so what it knows can't be read.
    document = Document.of(fitted) if categorical and not free_text else None
    known = document.known_keys() if document else {}
    for column in (*categorical, *free_text):
        keys = known.get(column, set())
        features[column] = labels.labelled_feature(names[column], stated.get(column), keys)
    unsettled = [column for column in categorical if column in stated and not known.get(column)]
    if unsettled and hints.background is not None:
        features = labels.settled_by_prediction(
            features,
            unsettled,
            document.combined_columns() if document else (),
            RowParser(features).parse_whole(hints.background),
            partial(_predict, fitted, kind="RawFormulaVal"),
        )
    return tuple(features)


def _predict(fitted: Any, features: Sequence[Feature], rows: Rows, kind: str) -> Any:
    categorical, free_text = fitted.get_cat_feature_indices(), fitted.get_text_feature_indices()
    with np.errstate(over="ignore"):
        data = rounded(rows.values, features).astype(np.float32)
    if categorical or free_text:
        columns = dict(enumerate(data.T))
        for column in (*categorical, *free_text):
            listed = labels.listed_texts(features[column])
            texts, positions = labels.distinct_texts(rows.values[:, column], listed, rows)
            columns[column] = pd.Series(np.array(texts, object)[positions], dtype=object)
        data = pd.DataFrame(columns).set_axis(fitted.feature_names_, axis=1)
    return catboost.CatBoost.predict(fitted, data, prediction_type=kind, thread_count=1)


def _forest(fitted: Any) -> tuple[Forest, list[LabelTable]]:
    """The forest reads the features, and after them one column for each table."""
    if fitted.get_text_feature_indices() or fitted.get_embedding_feature_indices():
        raise NoFastPath("This CatBoost model has text features.")
    document, n_features = Document.of(fitted), len(fitted.feature_names_)
    splits, tables = document.splits(n_features)
    trees = top_down(joined(document.trees(splits)), n_features + len(tables))
    return forest_from(trees, document.bias + np.zeros(trees.nodes.value.shape[1])), tables


def _encoder(features: tuple[Feature, ...], tables: list[LabelTable]) -> Encoder:
    known: dict[int, set[int]] = {}
    for table in tables:
        known.setdefault(table.column, set()).update(table.by_key)
    listed = {column: labels.listed_texts(features[column]) for column in known}
    keys = {column: [label_key(text) for text in texts] for column, texts in listed.items()}
    unlisted = [column for column in known if not known[column] <= set(keys[column])]
    keys |= {column: sorted(known[column]) for column in unlisted}
    steps = _lookups(len(features), tables, keys)
    steps = steps._replace(steps=rounding(features) + steps.steps)
    hashed = tuple(
        labels.LabelColumn(column, listed[column], {key: at for at, key in enumerate(keys[column])})
        for column in unlisted
    )
    return labels.Hashing(hashed, steps) if hashed else steps


def _lookups(n_features: int, tables: list[LabelTable], keys: dict[int, list[int]]) -> Steps:
    """`keys` gives, by categorical column, the key of each code."""
    if not tables:
        return unchanged(n_features)
    entries = [
        [table.default] * 2 + [table.by_key.get(key, table.default) for key in keys[table.column]]
        for table in tables
    ]
    sources = np.array([*range(n_features), *(table.column for table in tables)])
    lookup = Lookup.of(np.arange(n_features, len(sources)), entries)
    return Steps(sources, (Select(sources), lookup))
