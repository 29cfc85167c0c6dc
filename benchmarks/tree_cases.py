"""What `benchmarks.trees` explains: the cases that whyphi is tuned on, and other shapes."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import make_regression
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from xgboost import XGBRegressor

from benchmarks.data import as_numbers, load
from benchmarks.tree_models import MODELS, Fitted, fit


class Case(NamedTuple):
    title: str
    fit: Callable[[], Fitted]
    backgrounds: tuple[int, ...] = (100,)
    batches: tuple[int, ...] = (1, 10_000)
    scale: str = "raw"
    target: int | None = None
    peers: tuple[str, ...] = ("shap", "shapiq", "woodelf")
    is_deep: bool = False


def _catboost():
    model = CatBoostRegressor(
        iterations=300, random_seed=0, thread_count=1, verbose=0, allow_writing_files=False
    )
    return fit(model, "concrete")


def _multiclass():
    return fit(LGBMClassifier(random_state=0, n_jobs=1, verbose=-1), "hpc_data")


def _categorical():
    features, target = load("diamonds")
    features = features.astype(dict.fromkeys(["cut", "color", "clarity"], "category"))
    model = LGBMRegressor(n_estimators=200, random_state=0, n_jobs=1, verbose=-1)
    return Fitted(model.fit(features, target), features)


def _pipeline():
    """One encoded column for each feature, since peers can explain only the last step."""
    features, target = load("diamonds")
    encode = make_column_transformer(
        (OrdinalEncoder(), make_column_selector(dtype_exclude="number")),
        remainder=StandardScaler(),
        verbose_feature_names_out=False,
    )
    model = make_pipeline(encode, XGBRegressor(random_state=0, n_jobs=1))
    return Fitted(model.fit(features, target), features)


def _wide():
    """Synthetic, since no table in the collection has 500 columns."""
    features, target = make_regression(2000, 500, n_informative=100, noise=1, random_state=0)
    features = pd.DataFrame(features).add_prefix("x")
    model = XGBRegressor(max_bin=64, random_state=0, n_jobs=1)
    return Fitted(model.fit(features, target), features)


def _million_nodes():
    features, target = load("diamonds")
    features = as_numbers(features)
    return Fitted(RandomForestRegressor(17, random_state=0).fit(features, target), features)


TUNED = {
    "xgboost": Case(
        "XGBoost 300 x depth 6 (lending_club, 22)", MODELS["xgboost"], (100, 1000), target=1
    ),
    "lightgbm": Case("LightGBM 500 x 31 leaves (diamonds, 9)", MODELS["lightgbm"], (100, 1000)),
    "lightgbm-deep": Case(
        "LightGBM 300 x 127 leaves (ames, 73)", MODELS["lightgbm-deep"], (100, 1000), is_deep=True
    ),
    # Class 0 is the only one that Woodelf explains.
    "forest": Case(
        "Random forest, 100 full trees (mlc_churn, 19)",
        MODELS["forest"],
        (100, 1000),
        scale="probability",
        target=0,
        is_deep=True,
    ),
}

UNTUNED = {
    "catboost": Case(
        "CatBoost (concrete)", _catboost, peers=("shap", "shapiq", "woodelf", "catboost")
    ),
    "histogram": Case(
        "Histogram boosting (stackoverflow)",
        lambda: fit(HistGradientBoostingRegressor(random_state=0), "stackoverflow"),
    ),
    "extra-trees": Case(
        "50 full extra trees (concrete)",
        lambda: fit(ExtraTreesRegressor(50, random_state=0), "concrete"),
        is_deep=True,
    ),
    "multiclass": Case("LightGBM with four classes (hpc_data)", _multiclass, target=0),
    "categorical": Case("LightGBM with native categories (diamonds)", _categorical),
    "pipeline": Case("Encoders and XGBoost (diamonds)", _pipeline),
    "500-features": Case("XGBoost on 500 synthetic features", _wide),
    "backgrounds": Case("XGBoost 300 x depth 6", MODELS["xgboost"], (1, 100_000), target=1),
    "past-the-budget": Case(
        "LightGBM 300 x 127 leaves",
        MODELS["lightgbm-deep"],
        (100_000,),
        (1,),
        peers=("shap", "shapiq"),
        is_deep=True,
    ),
    "million-nodes": Case(
        "A forest of a million nodes (diamonds)", _million_nodes, batches=(1, 1000), is_deep=True
    ),
    "batches": Case(
        "XGBoost 300 x depth 6", MODELS["xgboost"], batches=(1, 10, 100, 1000, 100_000), target=1
    ),
}

CASES = TUNED | UNTUNED
