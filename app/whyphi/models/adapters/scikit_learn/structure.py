"""How estimators nest: pipelines, wrappers that only delegate, and ensembles of other models."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.preprocessing import FunctionTransformer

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
SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
_ENSEMBLES = (
    *("VotingClassifier", "VotingRegressor", "StackingClassifier", "StackingRegressor"),
    *("BaggingClassifier", "BaggingRegressor", "AdaBoostClassifier", "AdaBoostRegressor"),
    *("OneVsRestClassifier", "OneVsOneClassifier", "MultiOutputRegressor"),
)


def kind(estimator: Any) -> str:
    """The name of one of scikit-learn's own classes. Empty for a subclass, which may differ."""
    own = type(estimator).__module__.startswith("sklearn.")
    return type(estimator).__name__ if own else ""


def is_booster(estimator: Any) -> bool:
    return type(estimator).__module__.partition(".")[0] in ("xgboost", "lightgbm", "catboost")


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
    if kind(estimator) == "Pipeline":
        return [stage for _, step in estimator.steps for stage in stages(step)]
    if (type(estimator).__module__, type(estimator).__name__) == ("imblearn.pipeline", "Pipeline"):
        # Its samplers take part only in fitting.
        steps = [step for _, step in estimator.steps if not hasattr(step, "fit_resample")]
        return [stage for step in steps for stage in stages(step)]
    return [estimator]


def is_identity(step: Any) -> bool:
    return type(step) is FunctionTransformer and step.func is None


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


def everything_in(estimator: Any) -> Iterator[Any]:
    """Every transformer and model at any depth, apart from the trees of a forest or booster."""
    for stage in stages(estimator):
        yield stage
        inner = [member for member, _ in members(stage)]
        if kind(stage) in ("ColumnTransformer", "FeatureUnion"):
            inner = [part for _, part, _ in branches(stage, 1)]
        for part in inner:
            yield from everything_in(part)


def native_encoder(estimator: Any) -> tuple[Any, list[int]] | None:
    """The OrdinalEncoder inside a tree model with categorical features, and their positions."""
    preprocessor = getattr(estimator, "_preprocessor", None) if kind(estimator) else None
    if preprocessor is None:
        return None
    return preprocessor.transformers_[0][1], np.flatnonzero(estimator.is_categorical_).tolist()
