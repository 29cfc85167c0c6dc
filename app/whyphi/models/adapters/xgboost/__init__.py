"""XGBoost: a `Booster`, one of its scikit-learn wrappers, or the JSON or UBJSON file of either."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgboost

from whyphi.models.adapters import objectives
from whyphi.models.adapters.objectives import Objective, per_target
from whyphi.models.adapters.xgboost.document import Document
from whyphi.models.dtypes import rounded, rounding, with_narrow_floats
from whyphi.models.encoders import AsMissing, Replace, Step, Steps
from whyphi.models.formats import REGISTER
from whyphi.models.links import Link
from whyphi.models.model import Head, Model, Scorer
from whyphi.models.naming import coded_features, feature_names, stated_categories
from whyphi.models.source import Hints
from whyphi.models.trees import build_forest, damaged, float32_threshold, forest_from
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput, ModelRefused, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear
from whyphi.tables.rows import Rows

_OBJECTIVES = {
    "binary:logistic": objectives.BINARY,
    "binary:logitraw": objectives.LOG_ODDS,
    "binary:hinge": objectives.MARGIN,
    "multi:softprob": objectives.SOFTMAX,
    "multi:softmax": objectives.SOFTMAX,
    "reg:logistic": objectives.RATE,
    "count:poisson": objectives.LOG_VALUE,
    "reg:gamma": objectives.LOG_VALUE,
    "reg:tweedie": objectives.LOG_VALUE,
    "survival:aft": objectives.LOG_VALUE,
    "survival:cox": objectives.LOG_VALUE._replace(
        units={"raw": "log of hazard ratio", "response": "hazard ratio"}
    ),
    "rank:map": objectives.SCORE,
    "rank:ndcg": objectives.SCORE,
    "rank:pairwise": objectives.SCORE,
}

# XGBoost marks a wrapper's file with the first attribute, which since 2.0 lacks its `missing`.
_WRAPPER, _MISSING = "scikit_learn", "whyphi_missing"

# Only tree boosters predict safely from several threads.
_LINEAR_LOCK = threading.Lock()

_USUAL_MARKERS = (-999.0, -9999.0, -99999.0, -999999.0)
_HIGH_MARKERS = (99.0, 999.0, 9999.0, 99999.0, 999999.0)
_ENOUGH_ROWS = 30
# A column that held only 1 or nothing is split just beyond these, on whether it is present.
_PRESENCE, _MARGIN = (0.0, 2.0), (5e-7, 2e-5)

_JSON_VERSION = re.compile(rb'"version"\s*:\s*\[\s*(\d{1,4})\s*,\s*(\d{1,4})\s*,\s*(\d{1,4})')
_UBJSON_VERSION = re.compile(rb"\x07version\[#L\x00{7}\x03[iU](.)[iU](.)[iU](.)", re.DOTALL)


def check_version(data: bytes) -> None:
    """Refuses a newer XGBoost's file, which can load without an error and predict otherwise.

    For example, 3.2 ignores the weights of a DART model that 3.4 wrote.
    """
    if found := _JSON_VERSION.search(data):
        theirs = [int(each) for each in found.groups()]
    elif found := _UBJSON_VERSION.search(data):
        theirs = [ord(each) for each in found.groups()]
    else:
        return
    if theirs[:2] > [int(each) for each in xgboost.__version__.split(".")[:2]]:
        raise ModelRefused(
            f"The file was saved by XGBoost {'.'.join(map(str, theirs))} and the server has "
            f"{xgboost.__version__}, which may misread it. Upgrade the server's XGBoost, or save "
            f"the model with joblib and run {REGISTER} where it was trained."
        )


def load(data: bytes) -> Any:
    """A wrapper's file gives a wrapper, which stops at the best iteration as a `Booster` won't."""
    try:
        # XGBoost reads on past the end of a cut UBJSON file, and fails by whatever it finds there.
        if not data.rstrip().endswith(b"}"):
            raise ValueError("the document is not closed")
        with xgboost.config_context(verbosity=0):
            booster = xgboost.Booster(model_file=bytearray(data))
            Document.of(booster).validate()
            mark = booster.attr(_WRAPPER)
            if mark is None:
                return booster
            marked = json.loads(mark)
            # The earliest files name the wrapper's class instead.
            is_classifier = (
                "classifier" in marked.get("_estimator_type", marked.get("type", "")).lower()
            )
            kind = xgboost.XGBClassifier if is_classifier else xgboost.XGBRegressor
            wrapper: Any = kind()
            wrapper.missing = _own_missing(booster)
            booster.set_attr(**{_WRAPPER: None})
            wrapper.load_model(booster.save_raw())
            if not 0 <= _rounds(wrapper) <= booster.num_boosted_rounds():
                raise damaged("its best iteration is not one of its iterations")
            return wrapper
    except ModelRefused:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        check_version(data)  # a package's file is not checked beforehand, since it has probes
        raise ModelRefused(
            "XGBoost can't read this file: it is cut short, or not a model. Write it with "
            "`save_model` to a name that ends in .json or .ubj."
        ) from error


def dump(fitted: Any) -> bytes:
    with xgboost.config_context(verbosity=0):
        booster = _booster(fitted).copy()
        marks: dict[str, str | None] = {_WRAPPER: None, _MISSING: None}
        if isinstance(fitted, xgboost.XGBModel):
            kind = "classifier" if isinstance(fitted, xgboost.XGBClassifier) else "regressor"
            marks[_WRAPPER] = json.dumps({"_estimator_type": kind})
        if (missing := _own_missing(fitted)) is not None:
            marks[_MISSING] = repr(missing)
        booster.set_attr(**marks)
        return bytes(booster.save_raw("ubj"))


def signature(fitted: Any, hints: Hints) -> Signature:
    document = Document.start_of(_booster(fitted))
    names = feature_names(document.feature_names, document.n_features, hints)
    labels = document.labels(names, stated_categories(names, hints))
    features = with_narrow_floats(coded_features(names, labels, hints), hints, ["float16"])
    objective = _objective(fitted, document)
    described = objective.signature(features, document.n_scores, hints, precision="float32")
    own, stated = _missing(fitted), hints.facts.missing
    if hints.background is not None and hints.background.container == "sparse":
        if stated not in (None, 0) or not (np.isnan(own) or own == 0):
            message = "XGBoost takes a sparse background's zeros for missing, so this must be 0."
            raise invalid_field("missing", message)
        stated = 0.0
    if stated is not None and not np.isnan(own) and float(stated) != own:
        raise invalid_field("missing", f"The model's own `missing` is {own}.")
    return described.model_copy(update={"missing": stated})


def predict(fitted: Any, signature: Signature, rows: Rows, scale: Scale) -> Floats:
    booster = _booster(fitted)
    missing = _missing(fitted, signature.missing)
    with np.errstate(over="ignore"):
        values = rounded(rows.values, signature.features).astype(np.float32)
    with xgboost.config_context(verbosity=0):
        learner = json.loads(booster.save_config())["learner"]
        # This objective predicts labels. Its wrapper too takes probabilities from the margins.
        gives_labels = learner["objective"]["name"] == "multi:softmax"
        margin = scale == "raw" or gives_labels
        if learner["gradient_booster"]["name"] == "gblinear":
            matrix = xgboost.DMatrix(values, missing=missing)
            with _LINEAR_LOCK:
                outputs = booster.predict(matrix, output_margin=margin, validate_features=False)
        else:
            outputs = booster.inplace_predict(
                values,
                iteration_range=(0, _rounds(fitted)),
                predict_type="margin" if margin else "value",
                missing=missing,
                validate_features=False,
            )
    outputs = per_target(outputs, len(values), signature, scale)
    return Link("softmax").apply(outputs) if gives_labels and scale != "raw" else outputs


def check(fitted: Any, model: Model, hints: Hints, rows: Rows) -> None:
    """Refuses a model that may take a number for a missing value, unless something names it."""
    signature, head = model.signature, model.scorers["raw"].head
    if signature.missing is not None or not np.isnan(_missing(fitted)):
        return

    def under(marker: float) -> Floats:
        return predict(fitted, signature.model_copy(update={"missing": marker}), rows, "raw")

    forest = head if isinstance(head, Forest) else build_forest([], 0.0)
    names = [feature.name for feature in signature.features]
    _require_marker(forest, names, rows.values, under, is_nan=_own_missing(fitted) is not None)


def convert(fitted: Any, signature: Signature) -> dict[Scale, Scorer]:
    document = Document.of(_booster(fitted))
    count = document.n_features
    steps = rounding(signature.features) + _missing_steps(
        _missing(fitted, signature.missing), count
    )
    head: Head
    if document.is_linear:
        weights = document.linear_weights
        head = Linear(weights[:-1], weights[-1] + document.base_margin)
        steps += (Replace(np.full(count, np.nan), np.zeros(count)),)
    else:
        head = forest_from(document.trees(_rounds(fitted)), document.base_margin)
    encoder = Steps(np.arange(count), steps)
    return _objective(fitted, document).scorers(encoder, head, document.n_scores)


def offset_rule(fitted: Any, signature: Signature) -> tuple[Objective, float]:
    """The objective, and the part of the raw score that a `base_margin` replaces: `base_score`."""
    document = Document.start_of(_booster(fitted))
    return _objective(fitted, document), float(document.base_margin[0])


def _booster(fitted: Any) -> Any:
    if not isinstance(fitted, xgboost.XGBModel):
        return fitted
    if not fitted.__sklearn_is_fitted__():
        raise ModelRefused("The model is not fitted. Call `fit` first.")
    return fitted.get_booster()


def _rounds(fitted: Any) -> int:
    """How many boosting rounds predict. 0 stands for all."""
    best = _booster(fitted).attr("best_iteration")
    return int(best) + 1 if best is not None and isinstance(fitted, xgboost.XGBModel) else 0


def _missing(fitted: Any, stated: float | str | None = None) -> float:
    missing = _own_missing(fitted) if stated is None else stated
    return np.nan if missing is None else float(missing)


def _own_missing(fitted: Any) -> float | None:
    """The marker that a wrapper names, or a `Booster` that was read from a wrapper's file."""
    if isinstance(fitted, xgboost.XGBModel):
        missing = fitted.missing
    else:
        missing = fitted.attr(_MISSING) or json.loads(fitted.attr(_WRAPPER) or "{}").get("missing")
    return None if missing is None else float(missing)


def _missing_steps(missing: float, n_features: int) -> tuple[Step, ...]:
    if np.isnan(missing):
        return ()
    # Every value that rounds to the same float32 counts as missing.
    marker = np.full(n_features, missing, np.float32)
    low = np.nextafter(float32_threshold(marker, strict=True), np.inf)
    return (AsMissing(low, float32_threshold(marker)),)


def _objective(fitted: Any, document: Document) -> Objective:
    objective = _OBJECTIVES.get(document.objective, objectives.VALUE)
    is_binary = objective is objectives.BINARY or objective is objectives.RATE
    if is_binary and isinstance(fitted, xgboost.XGBModel):
        is_classifier = isinstance(fitted, xgboost.XGBClassifier)
        objective = objectives.BINARY if is_classifier else objectives.RATE
    if document.n_scores > 1 and objective is not objectives.SOFTMAX:
        # Several labels at once are separate outputs, not classes that exclude each other.
        return objectives.RATE if is_binary else objective._replace(is_classifier=False)
    return objective


def _require_marker(
    forest: Forest,
    names: Sequence[str],
    background: Floats,
    predict: Callable[[float], Floats],
    *,
    is_nan: bool,
) -> None:
    """Raises if training seems to have taken some number for a missing value.

    The trees show that training had missing values, since only then does a split choose their side.
    `predict` scores the background under a marker. `is_nan` says that the model names NaN itself.
    """
    had_gaps, is_flag = _learned(forest, background.shape[1])
    has_gaps, is_zero = np.isnan(background).any(axis=0), background == 0
    # NaN is missing whatever the marker, so one column's NaN says nothing about another column.
    is_unexplained = had_gaps & ~has_gaps
    if has_gaps.any() and len(background) < _ENOUGH_ROWS:
        # So few rows lack a column's gaps by chance, and only a likely marker counts against them.
        is_unexplained &= is_flag
    is_sparse = is_unexplained & np.where(is_flag, is_zero.any(axis=0), is_zero.mean(axis=0) > 0.5)
    if is_sparse.any() and (predict(0.0) != predict(np.nan)).any():
        raise _refusal(
            "The model seems to have been fitted on a sparse matrix, whose zeros XGBoost takes "
            "for missing values. State 0 if it was"
        )
    if is_nan:
        return
    for marker in _suspects(background, had_gaps & has_gaps.any()):
        if (predict(marker) != predict(np.nan)).any():
            raise _refusal(
                f"The background holds {marker:g}, and an XGBoost file or Booster doesn't say "
                f"whether that stands for a missing value. State {marker:g} if it does"
            )
    if is_unexplained.any():
        name = names[int(is_unexplained.argmax())]
        raise _refusal(
            f"The model was fitted on missing values in {name!r} and the "
            "background shows none there, so a number such as -1 may stand for them, which an "
            "XGBoost file or Booster doesn't say. State that number"
        )


def _suspects(background: Floats, had_gaps: Flags) -> list[float]:
    """The usual markers, and in a column that had gaps, 9s on top or a lone negative integer."""
    low, high = np.fmin.reduce(background), np.fmax.reduce(background)
    is_lone = (low < 0) & (low % 1 == 0) & ~((background < 0) & (background > low)).any(axis=0)
    lows = low[np.isin(low, _USUAL_MARKERS) | (had_gaps & is_lone)]
    return sorted({*lows.tolist(), *high[had_gaps & np.isin(high, _HIGH_MARKERS)].tolist()})


def _learned(forest: Forest, n_columns: int) -> tuple[Flags, Flags]:
    """By column: whether training had gaps there, and whether it had nothing else but 1."""
    is_split = (forest.left != LEAF) & (np.diff(forest.category_start) == 0)
    columns, thresholds = forest.column[is_split], forest.threshold[is_split]
    count = np.bincount(columns, minlength=n_columns)
    left = np.bincount(columns, forest.missing_left[is_split], n_columns)
    offset = np.abs(thresholds[:, None] - _PRESENCE).min(axis=1)
    presence = np.bincount(columns, (offset > _MARGIN[0]) & (offset < _MARGIN[1]), n_columns)
    is_flag = (presence == count) & (count > 0)
    # Rounding sends the gaps of a rare split to the other side, even if training had none.
    return is_flag | (np.minimum(left, count - left) >= np.maximum(2, count / 20)), is_flag


def _refusal(advice: str) -> InvalidInput:
    return invalid_field("missing", f'{advice}, or else "nan".')
