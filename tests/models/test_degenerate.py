"""Tables and models at the edge of what their libraries take."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import whyphi
from tests.support.models import assert_explained, fit, numbers, quietly
from whyphi.models.package import open_package, pack
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.tables.parser import RowParser
from whyphi.tables.table import as_table

TABLE, SCORE = numbers()
FRAME = pd.DataFrame(TABLE[:, :3], columns=list("abc"))
NO_LABELS = FRAME.assign(c=pd.Categorical([None] * len(FRAME), ["x"]))


def booster(**options):
    return XGBRegressor(**{"n_estimators": 3, "n_jobs": 1} | options)


def light(**options):
    return LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1, **options)


def one_hot(final):
    encoder = OneHotEncoder(handle_unknown="ignore")
    steps = make_column_transformer((encoder, ["c"]), remainder="passthrough")
    return make_pipeline(steps, final)


CASES = {
    "one feature": (booster(), FRAME[["a"]], "tree"),
    "all constant": (RandomForestRegressor(2), FRAME * 0, "tree"),
    "only flags": (light(), FRAME > 0.5, "tree"),
    "no split": (DecisionTreeRegressor(min_samples_leaf=200), FRAME, "tree"),
    "no split in LightGBM": (light(min_child_samples=200), FRAME, "tree"),
    "no rounds": (booster(n_estimators=0), FRAME, "tree"),
    "no support vectors": (SVR(epsilon=1e3), FRAME, "quadrature"),
    "only gaps": (make_pipeline(SimpleImputer(), Ridge()), FRAME.assign(b=np.nan), "linear"),
    "only gaps for labels": (one_hot(Ridge()), NO_LABELS, "linear"),
    "only gaps for native labels": (HistGradientBoostingRegressor(max_iter=3), NO_LABELS, "tree"),
    "one label": (one_hot(booster()), FRAME.assign(c="x"), "tree"),
    "splines of a constant": (
        make_pipeline(SplineTransformer(), Ridge()),
        FRAME * [1, 0, 1],
        "linear",
    ),
    "odd names": (light(), FRAME.set_axis(["größe in m", "年齢", "50%"], axis=1), "tree"),
    "sparse training rows kept": (
        make_pipeline(
            make_column_transformer(
                (OneHotEncoder(), ["c"]), remainder="passthrough", sparse_threshold=1
            ),
            KNeighborsRegressor(),
        ),
        FRAME,
        "exact",
    ),
}


@pytest.mark.parametrize(("model", "frame", "method"), CASES.values(), ids=CASES)
def test_it_is_explained_and_packed(model, frame, method):
    assert_explained(fit(model, frame, SCORE), frame, method)
    packed = open_package(pack(model, as_table(frame[:1])), ModelPolicy())
    rows = RowParser(packed.signature.features).parse_whole(as_table(frame))
    found = packed.scorers["raw"].predict(rows)[:, 0]
    np.testing.assert_allclose(found, quietly(model.predict, frame), atol=1e-5)


def test_a_black_box_fitted_on_a_sparse_matrix_needs_no_added_trust():
    model = SVR(kernel="poly").fit(sparse.csr_matrix(TABLE[:50]), SCORE[:50])
    packed = open_package(pack(model, as_table(TABLE[:5])), ModelPolicy())
    rows = RowParser(packed.signature.features).parse_whole(as_table(TABLE))
    np.testing.assert_allclose(packed.scorers["raw"].predict(rows)[:, 0], model.predict(TABLE))


def test_a_header_of_numbers_is_not_taken_for_a_row(tmp_path):
    frame = FRAME.set_axis([0.5, 1.5, 2.0], axis=1)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(InvalidInput, match="first row is the model's feature names"):
        whyphi.Explainer(fit(booster(), frame, SCORE), tmp_path / "rows.csv")


def test_a_feature_without_a_name_needs_one():
    frame = FRAME.rename(columns={"a": ""})
    model = fit(Ridge(), frame, SCORE)
    with pytest.raises(InvalidInput, match="has no name"):
        whyphi.Explainer(model, frame)
    result = whyphi.Explainer(model, FRAME, features=list("abc")).explain(FRAME[:3])
    np.testing.assert_allclose(result.prediction, model.predict(frame[:3]))


def test_a_booster_that_knows_one_class_is_refused():
    model = fit(LGBMClassifier(n_estimators=1, verbose=-1), FRAME, np.zeros(len(FRAME), int))
    with pytest.raises(ModelRefused, match="only the class 0"):
        whyphi.Explainer(model, FRAME)
