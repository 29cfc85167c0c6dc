"""Models as notebooks make them, from the bare file and `to_csv` to brute force, over HTTP."""

import numpy as np
import pandas as pd
import pytest
import skops.io
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.ensemble import RandomForestRegressor, StackingRegressor, VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBRegressor

from tests.support.boosters import saved
from tests.support.models import fit, mixed, outcome
from tests.support.oracle import brute_force
from tests.support.server import ok, problem

FRAME, SCORE = mixed(gaps=False)
FRAME = FRAME.rename(columns={"age": "age in years"})
NUMBERS = FRAME.drop(columns="home")
DAYS = NUMBERS.assign(grade=pd.Timestamp("2024-03-01") + pd.to_timedelta(NUMBERS.grade, "D"))


def booster(**options):
    return XGBRegressor(n_estimators=8, n_jobs=1, **options)


def one_hot(columns, final):
    encoder = OneHotEncoder(handle_unknown="ignore")
    steps = make_column_transformer((encoder, columns), remainder=StandardScaler())
    return make_pipeline(steps, final)


CASES = {
    "selector": (one_hot(make_column_selector(dtype_exclude=np.number), Ridge()), FRAME),
    "search": (
        GridSearchCV(booster(), {"max_depth": range(2, 4)}, cv=2, scoring="explained_variance"),
        NUMBERS,
    ),
    "log-target": (
        TransformedTargetRegressor(booster(), func=np.log1p, inverse_func=np.expm1),
        NUMBERS,
    ),
    "numbers-for-names": (booster(), NUMBERS.set_axis([2, 0, 1], axis=1)),
    "spaces-in-names": (
        VotingRegressor([("a", booster()), ("b", LGBMRegressor(n_estimators=5, verbose=-1))]),
        NUMBERS,
    ),
    "dates-as-categories": (one_hot(["grade"], Ridge()), DAYS),
    "float32-beside-categories": (
        one_hot(["home", "grade"], booster()),
        FRAME.astype({"age in years": "float32", "income": "float32"}),
    ),
    "float32-in-a-black-box": (
        make_pipeline(StandardScaler(), StackingRegressor([("a", booster())], booster(), cv=2)),
        NUMBERS.astype("float32"),
    ),
    "integer-categories": (
        CatBoostRegressor(
            iterations=10, cat_features=["home", "grade"], verbose=0, allow_writing_files=False
        ),
        FRAME,
    ),
}


def assert_served(server, name, model, frame, file, **spec):
    version = ok(server.register(name, file, frame[:40].to_csv().encode(), **spec), 201)
    row = {
        str(column): str(cell.date()) if isinstance(cell, pd.Timestamp) else cell
        for column, cell in frame[40:41].to_dict("records")[0].items()
    }
    scale = "response" if name == "log-target" else "raw"
    answer = server.explain(name, row, scale=scale)
    phi, _ = brute_force(model.predict, frame[40:41], frame[:40])
    np.testing.assert_allclose(list(answer["phi"].values()), phi, atol=1e-5)
    return version["backgrounds"][0]["explainers"]["raw"]["explainer"]


@pytest.mark.parametrize("name", CASES)
def test_a_bare_file(any_server, name):
    model, frame = CASES[name]
    fit(model, frame, outcome(SCORE, "positive"))
    file = skops.io.dumps(model)
    if hasattr(model, "save_model"):
        file = saved(model, "model.json" if isinstance(model, XGBRegressor) else "model.cbm")
    explainer = assert_served(any_server, name, model, frame, file)
    assert explainer in (["exact"] if "black-box" in name else ["tree", "linear"])


@pytest.mark.parametrize(("missing", "stated"), [(-999, -999), (np.nan, "nan")])
def test_an_xgboost_file_that_may_take_a_marker_for_missing(any_server, missing, stated):
    frame = NUMBERS.assign(income=NUMBERS.income.where(np.median(SCORE) > SCORE, -999))
    model = fit(booster(missing=missing), frame, SCORE)
    name = f"marker-{stated}"
    refusal = problem(any_server.register(name, saved(model), frame[:40]), 422)
    assert refusal["errors"][0]["field"] == "missing"
    assert assert_served(any_server, name, model, frame, saved(model), missing=stated) == "tree"


def test_a_background_of_codes_for_a_model_of_labels(any_server):
    model = fit(one_hot(["home"], RandomForestRegressor(3)), FRAME, SCORE)
    codes = FRAME.assign(home=FRAME.home.factorize()[0])
    refusal = problem(any_server.register("codes", skops.io.dumps(model), codes), 422)
    assert "none that the model knows" in refusal["detail"]


def test_a_row_of_gaps_keeps_its_place_in_a_batch(any_server):
    model = fit(booster(), NUMBERS, SCORE)
    ok(any_server.register("gaps", saved(model), NUMBERS[:40]), 201)
    rows = NUMBERS[:4].reindex([0, -1, 1, -2, -3, 2, 3, -4])
    answer = any_server.http.post(
        "/explain/batch?model=gaps",
        content=rows.to_csv(index=False),
        headers={"content-type": "text/csv", "accept": "application/json"},
    )
    results, is_empty = ok(answer)["results"], rows.isna().all(axis=1).tolist()
    assert [each.get("error", {}).get("code") == "empty_row" for each in results] == is_empty
    predictions = [each["prediction"] for each in results if "error" not in each]
    np.testing.assert_allclose(predictions, model.predict(NUMBERS[:4]), atol=1e-5)
