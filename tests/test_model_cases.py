"""Ordinary models and requests for which other tools return wrong numbers, or none."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import whyphi
from tests.support.models import (
    LABELS,
    assert_explained,
    assert_matches,
    fit,
    mixed,
    needs_version,
    numbers,
    outcome,
)


def forest():
    return RandomForestRegressor(5, random_state=0)


def one_hot_pipeline(final, sparse_threshold=0):
    steps = make_column_transformer(
        (OneHotEncoder(), LABELS), remainder="passthrough", sparse_threshold=sparse_threshold
    )
    return make_pipeline(steps, final)


def test_histogram_booster_on_its_own_training_rows():
    table, score = numbers(rows=600)
    model = fit(HistGradientBoostingRegressor(max_iter=20), table, score)
    assert_explained(model, table, "tree", rows=table[20:40])


def test_forest_on_data_rounded_to_one_decimal():
    table, score = numbers(rows=600)
    table = table.round(1)
    assert_explained(fit(forest(), table, score), table, "tree", rows=table[20:40])


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: HistGradientBoostingRegressor(max_iter=10, **options),
        pytest.param(DecisionTreeRegressor, marks=needs_version("1.10")),
        pytest.param(
            lambda **options: RandomForestRegressor(5, **options), marks=needs_version("1.10")
        ),
    ],
)
def test_a_native_category_that_is_not_the_first_column(make):
    frame, score = mixed(rows=600)
    frame = frame.astype({"home": "category", "grade": "category"})
    model = fit(make(categorical_features="from_dtype", random_state=0), frame, score)
    explainer = assert_explained(model, frame, "tree")

    # One row alone holds one category, so codes rebuilt from it would all be 0.
    batch = explainer.explain(frame[20:30]).phi
    for index in range(10):
        alone = frame[20:30].iloc[[index]].astype(object).astype({"home": "category"})
        np.testing.assert_allclose(explainer.explain(alone).phi[0], batch[index], atol=1e-12)


def test_three_class_gradient_boosting():
    table, score = numbers()
    model = fit(GradientBoostingClassifier(n_estimators=5), table, outcome(score, "multiclass"))
    explainer = assert_explained(model, table, "tree")
    assert explainer.explain(table[:50]).target == list(model.predict(table[:50]))


def test_a_sparse_one_hot_encoder_feeding_xgboost():
    frame, score = mixed(gaps=False)
    frame["income"] = frame.income.where(frame.income > 15, 0.0)
    model = fit(one_hot_pipeline(XGBRegressor(n_estimators=10), 1), frame, score)
    dense = model[-1].predict(model[0].transform(frame).toarray())
    assert np.abs(dense - model.predict(frame)).max() > 0.1
    assert_explained(model, frame, "tree")


def test_a_pipeline_with_a_string_column():
    frame, score = mixed(gaps=False)
    model = fit(one_hot_pipeline(LogisticRegression()), frame, outcome(score, "binary"))
    assert assert_explained(model, frame, "linear").players == tuple(frame)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_a_calibrated_classifier(method):
    table, score = numbers()
    model = CalibratedClassifierCV(RandomForestClassifier(3, random_state=0), method=method, cv=2)
    assert_explained(fit(model, table, outcome(score, "binary")), table, "exact")


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_the_probability_of_a_boosted_classifier(kind):
    table, score = numbers()
    model = fit(HistGradientBoostingClassifier(max_iter=15), table, outcome(score, kind))
    explainer = whyphi.Explainer(model, table[:30])
    result = assert_matches(
        explainer, table[:30], table[30:35], model.predict_proba, scale="probability"
    )
    assert result.explainer == "exact"


def test_a_raw_column_is_one_player_and_not_the_sum_of_its_one_hot_columns():
    frame, score = mixed(gaps=False)
    model = fit(one_hot_pipeline(forest()), frame, score)
    whole = assert_explained(model, frame, "tree").explain(frame[20:40]).phi[:, 1]
    encoded = model[0].transform(frame)
    summed = whyphi.Explainer(model[-1], encoded[:20]).explain(encoded[20:40]).phi[:, :5].sum(1)
    assert np.abs(whole - summed).max() > 1e-3


def test_columns_in_another_order():
    table, score = numbers()
    frame = pd.DataFrame(table, columns=list("abcd"))
    model = fit(forest(), frame, score)
    explainer = whyphi.Explainer(model, frame[:20][list("cdab")])
    rows = frame[20:23][list("dbca")]
    assert assert_matches(explainer, frame[:20], rows, model.predict).explainer == "tree"


def test_a_background_of_500_rows_is_used_whole():
    table, score = numbers(rows=600)
    model = fit(forest(), table, score)
    explainer = whyphi.Explainer(model, table[:500])
    assert assert_matches(explainer, table[:500], table[500:503], model.predict).explainer == "tree"


@pytest.mark.parametrize("method", ["kernel", "permutation"])
def test_no_term_of_a_sampled_sum_comes_out_as_zero(method):
    table = np.random.default_rng(0).normal(size=(31, 12))
    explainer = whyphi.Explainer(lambda rows: np.sum(np.asarray(rows), axis=1), table[1:])
    result = explainer.explain(table[:1], explainer=method, max_evaluations=6000)
    assert not result.stats[0].exact
    np.testing.assert_allclose(result.phi[0], table[0] - table[1:].mean(axis=0), atol=1e-6)


def test_one_explainer_from_several_threads():
    frame, score = mixed(gaps=False)
    model = fit(one_hot_pipeline(KNeighborsRegressor()), frame, score)
    explainer = whyphi.Explainer(model, frame[:20])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: explainer.explain(frame[row : row + 1]), range(20, 28)))
    checked = assert_matches(explainer, frame[:20], frame[20:28], model.predict)
    np.testing.assert_allclose([result.phi[0] for result in results], checked.phi, atol=1e-12)


def test_the_same_sampled_call_twice():
    table = np.random.default_rng(0).normal(size=(31, 12))
    first, second = (
        whyphi.Explainer(lambda rows: np.tanh(np.asarray(rows)).prod(axis=1), table[1:]).explain(
            table[:1], explainer="permutation", max_evaluations=3000
        )
        for _ in range(2)
    )
    assert first.stats[0].standard_error.max() > 0
    np.testing.assert_array_equal(first.phi, second.phi)
