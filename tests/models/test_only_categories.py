"""Models with no numeric feature, for which whole kinds of probe are empty."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.svm import SVR
from xgboost import XGBRegressor

import whyphi
from tests.support.oracle import brute_force
from whyphi.models.package import open_package, pack
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.specs import ModelFacts
from whyphi.tables.table import as_table

MODELS = [
    (make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge()), "linear"),
    (make_pipeline(OrdinalEncoder(), RandomForestRegressor(5, random_state=0)), "tree"),
    (make_pipeline(OneHotEncoder(sparse_output=False), SVR()), "quadrature"),
    (make_pipeline(OrdinalEncoder(), KNeighborsRegressor()), "exact"),
    (HistGradientBoostingRegressor(max_iter=5), "tree"),
    (LGBMRegressor(n_estimators=5, min_data_per_group=5, verbose=-1), "tree"),
    (XGBRegressor(n_estimators=5, enable_categorical=True), "tree"),
]


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("model", "explainer"), MODELS)
def test_it_is_explained_and_packed(model, explainer, width):
    rng = np.random.default_rng(0)
    codes = rng.integers(3, size=(300, width))
    table = pd.DataFrame(np.array(["a", "b", "c"])[codes]).add_prefix("f").astype("category")
    model.fit(table, (codes + 1).prod(axis=1) + rng.normal(0, 0.1, 300))
    result = whyphi.Explainer(model, table[:20]).explain(table[20:21])
    phi, _ = brute_force(model.predict, table[20:21], table[:20])
    assert result.explainer == explainer
    assert result.phi[0] == pytest.approx(phi, abs=result.signature.tolerance * 27)
    packed = open_package(pack(model, as_table(table[:20]), ModelFacts()), ModelPolicy())
    assert packed.signature == result.signature
