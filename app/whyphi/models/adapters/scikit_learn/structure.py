"""How estimators nest, and what a model does first with each raw column.

Pipelines, wrappers and ensembles are opened into their stages. The first stage that reads a column
tells that column's type: an encoder makes it a category, and a scaler a number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.preprocessing import FunctionTransformer

from whyphi.models.adapters import source_for
from whyphi.models.adapters.front_calls import ScorecardBins
from whyphi.models.naming import as_label
from whyphi.models.source import Hints
from whyphi.schemas.base import Label, Scale

# Each only passes its input to the estimator in this attribute.
_WRAPPERS = {
    "GridSearchCV": "best_estimator_",
    "RandomizedSearchCV": "best_estimator_",
    "HalvingGridSearchCV": "best_estimator_",
    "HalvingRandomSearchCV": "best_estimator_",
    "FrozenEstimator": "estimator",
    "FixedThresholdClassifier": "estimator_",
    "TunedThresholdClassifierCV": "estimator_",
    "SelfTrainingClassifier": "estimator_",
    "RANSACRegressor": "estimator_",
}
# imbalanced-learn's ensembles sample their rows in another way, and predict as these do.
_RESAMPLING = {
    "BalancedRandomForestClassifier": "RandomForestClassifier",
    "BalancedBaggingClassifier": "BaggingClassifier",
    "EasyEnsembleClassifier": "BaggingClassifier",
    "RUSBoostClassifier": "AdaBoostClassifier",
}
SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
_ENSEMBLES = (
    *("VotingClassifier", "VotingRegressor", "StackingClassifier", "StackingRegressor"),
    *("BaggingClassifier", "BaggingRegressor", "AdaBoostClassifier", "AdaBoostRegressor"),
    *("OneVsRestClassifier", "OneVsOneClassifier", "MultiOutputRegressor"),
    "MultiOutputClassifier",
)

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
VECTORIZERS = ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer")

# The raw column at each position of a step's input, or None where that column is derived.
Positions = list[int | None]


def kind(estimator: Any) -> str:
    """The name of one of scikit-learn's own classes. Empty for a subclass, which may differ."""
    module, name = type(estimator).__module__, type(estimator).__name__
    if module.startswith("imblearn."):
        return _RESAMPLING.get(name, "")
    return name if module.startswith("sklearn.") else ""


def is_booster(estimator: Any) -> bool:
    return type(estimator).__module__.partition(".")[0] in ("xgboost", "lightgbm", "catboost")


def is_ebm(estimator: Any) -> bool:
    """Whether it is one of InterpretML's explainable boosting machines."""
    return type(estimator).__module__.startswith("interpret.") and hasattr(estimator, "eval_terms")


def unwrapped(estimator: Any) -> Any:
    while (name := kind(estimator)) in _WRAPPERS:
        inner = getattr(estimator, _WRAPPERS[name], None)
        if inner is None:
            # A fixed threshold around a model that was fitted beforehand needs no fit of its own.
            return estimator.estimator if name == "FixedThresholdClassifier" else estimator
        estimator = inner
    return estimator


def stages(estimator: Any) -> list[Any]:
    """What data passes through, in order, with nested pipelines and wrappers opened."""
    estimator = unwrapped(estimator)
    if estimator is None or isinstance(estimator, str):
        return []
    origin = (type(estimator).__module__.partition(".")[0], type(estimator).__name__)
    if origin == ("optbinning", "Scorecard") and hasattr(estimator, "estimator_"):
        return [ScorecardBins(estimator), *stages(estimator.estimator_)]
    if origin in (("sklearn", "Pipeline"), ("feature_engine", "Pipeline")):
        return [stage for _, step in estimator.steps for stage in stages(step)]
    if origin == ("imblearn", "Pipeline"):
        # Its samplers take part only in fitting.
        steps = [step for _, step in estimator.steps if not hasattr(step, "fit_resample")]
        return [stage for step in steps for stage in stages(step)]
    return [estimator]


def is_identity(step: Any) -> bool:
    return type(step) is FunctionTransformer and step.func is None


def casts_to_float32(step: Any) -> bool:
    return getattr(step, "dtype", None) in (np.float32, "float32")


def is_user_code(step: Any) -> bool:
    if kind(step) == "FunctionTransformer":
        return not (step.func is None or isinstance(step.func, np.ufunc))
    return not (kind(step) or is_booster(step))


def has_target_inverse(regressor: Any, function: np.ufunc) -> bool:
    is_transformed = kind(regressor) == "TransformedTargetRegressor"
    return is_transformed and getattr(regressor.transformer_, "inverse_func", None) is function


def has_user_code(estimator: Any) -> bool:
    return any(map(is_user_code, everything_in(estimator)))


def branches(step: Any, width: int) -> Iterator[tuple[str, Any, Sequence[int]]]:
    """The name, transformer and input positions of each part of a ColumnTransformer or union."""
    if kind(step) == "FeatureUnion":
        parts = [(name, part, range(width)) for name, part in step.transformer_list]
    else:
        inputs = step._transformer_to_input_indices
        parts = [(name, part, inputs[name]) for name, part, _ in step.transformers_]
    for name, part, positions in parts:
        if len(positions) and not (isinstance(part, str) and part == "drop"):
            yield name, part, positions


def members(estimator: Any) -> list[tuple[Any, Sequence[int] | None]]:
    """The models inside an ensemble, each with the columns that it reads (None for all)."""
    name = kind(estimator)
    if name == "CalibratedClassifierCV":
        return [(fold.estimator, None) for fold in estimator.calibrated_classifiers_]
    if name == "TransformedTargetRegressor":
        return [(estimator.regressor_, None)]
    if name not in _ENSEMBLES:
        return []
    subsets = getattr(estimator, "estimators_features_", [None] * len(estimator.estimators_))
    return list(zip(estimator.estimators_, subsets, strict=True))


def members_know_all_classes(ensemble: Any) -> bool:
    return all(len(member.classes_) == len(ensemble.classes_) for member, _ in members(ensemble))


def margin_scale(classifier: Any) -> Scale:
    """The scale of a classifier's scores before any link. A forest has only its probability."""
    has_margin = is_booster(stages(classifier)[-1]) or hasattr(classifier, "decision_function")
    return "raw" if has_margin else "probability"


def everything_in(estimator: Any) -> Iterator[Any]:
    """Every transformer and model at any depth, apart from the trees of a forest or booster."""
    for stage in stages(estimator):
        yield stage
        inner = [member for member, _ in members(stage)]
        if kind(stage) in ("ColumnTransformer", "FeatureUnion"):
            inner = [part for _, part, _ in branches(stage, 1)]
        for part in inner:
            yield from everything_in(part)


def named_steps(estimator: Any) -> Iterator[tuple[str, Any]]:
    """The parts of pipelines, ColumnTransformers and unions, each before the parts inside it."""
    estimator = unwrapped(estimator)
    for attribute in ("steps", "transformers_", "transformer_list"):
        if type(estimator).__module__.startswith(("sklearn.", "imblearn.")):
            for name, step, *_ in getattr(estimator, attribute, ()):
                yield name, step
                yield from named_steps(step)


def native_encoder(estimator: Any) -> tuple[Any, list[int]] | None:
    """The OrdinalEncoder inside a tree model with categorical features, and their positions."""
    preprocessor = getattr(estimator, "_preprocessor", None) if kind(estimator) else None
    if preprocessor is None:
        return None
    return preprocessor.transformers_[0][1], np.flatnonzero(estimator.is_categorical_).tolist()


class Vocabulary(NamedTuple):
    """The values that one reader of a column knows, as it holds them."""

    values: Sequence[Any]
    is_strict: bool  # it raises on any other


@dataclass
class Use:
    """Everything that reads one raw column."""

    vocabularies: list[Vocabulary] = field(default_factory=list)
    markers: list[Any] = field(default_factory=list)  # what imputers take for a missing value
    as_number: bool = False
    as_text: bool = False
    by_user_code: bool = False
    by_booster: bool = False  # as a native category, which needs pandas' categorical dtype
    # The columns that enter the same first numeric step, which casts them all to one dtype.
    peers: Positions = field(default_factory=list)
    by_ufunc: bool = False


def label_of(value: Any) -> Label | None:
    """A value that a library holds, as it is written on the wire. None if it is missing."""
    if pd.isna(value):
        return None
    label = as_label(value)
    return int(label) if isinstance(label, float) and label.is_integer() else label


def find_uses(fitted: Any, count: int) -> list[Use]:
    uses = [Use() for _ in range(count)]
    _follow(fitted, list(range(count)), uses)
    return uses


def _follow(estimator: Any, positions: Positions, uses: list[Use]) -> Positions:
    """Record the uses, and return the output's raw columns (empty if there are none)."""
    for stage in stages(estimator):
        if all(position is None for position in positions):
            return []
        positions = _follow_stage(stage, positions, uses)
    return positions


def _follow_stage(stage: Any, positions: Positions, uses: list[Use]) -> Positions:
    name = kind(stage)
    if is_identity(stage):
        return positions
    if name in ("ColumnTransformer", "FeatureUnion"):
        return _follow_branches(stage, positions, uses)
    if inner := members(stage):
        for member, subset in inner:
            _follow(member, positions if subset is None else [positions[i] for i in subset], uses)
        return []
    read = {index: uses[raw] for index, raw in enumerate(positions) if raw is not None}
    if name in ("SimpleImputer", "MissingIndicator"):
        return _follow_imputer(stage, positions, read)
    if is_booster(stage):
        _read_by_booster(stage, read)
    elif is_user_code(stage):
        for use in read.values():
            use.by_user_code = True
    else:
        vocabularies = _vocabularies(stage)
        for index, use in read.items():
            if index in vocabularies:
                use.vocabularies.append(vocabularies[index])
            elif name in VECTORIZERS:
                use.as_text = True
            elif not name.startswith("Dummy"):
                use.by_ufunc |= name == "FunctionTransformer" and not use.as_number
                use.as_number, use.peers = True, use.peers or positions
    return []


def _follow_branches(stage: Any, positions: Positions, uses: list[Use]) -> Positions:
    outputs: Positions = []
    for name, part, inputs in branches(stage, len(positions)):
        raw = _follow(part, [positions[index] for index in inputs], uses)
        if kind(stage) == "ColumnTransformer":
            place = stage.output_indices_[name]
            outputs += raw or [None] * (place.stop - place.start)
    return outputs


def _follow_imputer(imputer: Any, positions: Positions, read: dict[int, Use]) -> Positions:
    for use in read.values():
        use.markers.append(imputer.missing_values)
        use.peers = use.peers or positions
    if kind(imputer) == "MissingIndicator":
        return []
    kept = np.flatnonzero(pd.notna(imputer.statistics_))
    indicators = len(imputer.indicator_.features_) if imputer.add_indicator else 0
    return [*(positions[index] for index in kept), *[None] * indicators]


def _vocabularies(stage: Any) -> dict[int, Vocabulary]:
    if kind(stage) in ENCODERS:
        encoder, indices = stage, list(range(len(stage.categories_)))
    elif native := native_encoder(stage):
        encoder, indices = native
    else:
        return {}
    is_strict = getattr(encoder, "handle_unknown", None) == "error"
    return {
        index: Vocabulary(values, is_strict)
        for index, values in zip(indices, encoder.categories_, strict=True)
    }


def _read_by_booster(booster: Any, read: dict[int, Use]) -> None:
    features = source_for(booster).signature(booster, Hints()).features
    for index, use in read.items():
        feature = features[index]
        use.as_number |= feature.type == "number"
        use.as_text |= feature.type == "text"
        if feature.type == "category":
            use.vocabularies.append(Vocabulary(feature.categories, not feature.accepts_unknown))
            use.by_booster = True
