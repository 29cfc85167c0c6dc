"""Importance over a background, against the definition."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from tests.support.console import fresh
from tests.support.examples import Example, credit, neighbours, register
from tests.support.oracle import brute_force
from tests.support.server import ok, problem


def importance(server, name, **query):
    return server.http.get(f"/models/{name}/versions/default/importance", params=query)


def mean_size(predict, rows, weights=None):
    phi = [
        brute_force(predict, rows[i : i + 1], rows, weights=weights)[0] for i in range(len(rows))
    ]
    return dict(zip(rows, np.average(np.abs(phi), axis=0, weights=weights), strict=True))


def test_a_small_background_is_used_whole_with_its_weights(any_server):
    name, model = fresh("weighted"), credit().model
    rows = credit().background.iloc[[*range(11), 0, 0]]
    weights = np.arange(1.0, 14)
    weighted = credit()._replace(background=rows.assign(weight=weights))
    register(any_server, name, weighted, background={"description": "A", "weight_column": "weight"})
    found = ok(importance(any_server, name, scale="probability", target="bad"))
    expected = mean_size(lambda table: model.predict_proba(table)[:, 0], rows, weights)
    assert found["importance"] == pytest.approx(expected, abs=1e-9)
    assert list(found["importance"]) == sorted(expected, key=expected.get, reverse=True)
    assert (found["rows"]["count"], found["rows"]["sampled"]) == (13, False)
    assert (found["output"]["target"], found["importance_error"]) == ("bad", None)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_large_background_is_sampled_with_honest_errors(any_server, is_weighted):
    rng, name = np.random.default_rng(0), fresh("large")
    table = pd.DataFrame(rng.exponential(size=(1500, 100))).add_prefix("x")
    model = LinearRegression().fit(table, table @ rng.uniform(1, 2, 100))
    weights = table.x0**2 if is_weighted else np.ones(len(table))
    example = Example(model, table.assign(weight=weights), table)
    register(any_server, name, example, background={"description": "A", "weight_column": "weight"})
    found = ok(importance(any_server, name))
    assert found["rows"] == {
        "count": 1000,
        "sampled": True,
        "description": "1,000 drawn from the background's 1,500 rows",
    }
    phi = model.coef_ * (table - np.average(table, axis=0, weights=weights))
    truth = pd.Series(np.average(phi.abs(), axis=0, weights=weights), table.columns)
    scores = (pd.Series(found["importance"]) - truth) / pd.Series(found["importance_error"])
    assert 0.8 < np.sqrt((scores**2).mean()) < 1.2


def test_sampled_values_have_errors_that_cover_the_exact_ones(any_server):
    with ThreadPoolExecutor(3) as pool:
        found, *others = pool.map(lambda _: ok(importance(any_server, "neighbours")), range(3))
    assert others == [found, found]
    assert (found["explainer"]["exact"], found["rows"]["sampled"]) == (False, False)
    rows = neighbours().background
    exact = {"model": "neighbours", "explainer": "exact", "rows": rows.to_numpy().tolist()}
    answer = any_server.http.post("/explain/batch", json=exact, headers={"Prefer": "respond-async"})
    truth = ok(any_server.http.get(f"{answer.headers['location']}?wait=60"))["result"]["importance"]
    for player, error in found["importance_error"].items():
        assert abs(found["importance"][player] - truth[player]) < 4 * error < truth[player]


def test_many_classes_default_to_the_adverse_one(any_server):
    default, other = (ok(importance(any_server, "grades", **q)) for q in ({}, {"target": "fair"}))
    assert (default["output"]["target"], other["output"]["target"]) == ("bad", "fair")
    assert default["importance"] != other["importance"]


def test_what_has_no_importance_is_refused(any_server):
    name = fresh("mean")
    summary = {"description": "The average applicant", "summary": {"method": "mean"}}
    register(any_server, name, credit(), background=summary)
    problem(importance(any_server, name), 422, "background_too_small")
    problem(importance(any_server, "credit", background="other"), 404, "background_not_found")
    ok(importance(any_server, "credit"))  # and now it is remembered
    limited = any_server.client_as("auditor", models=["coded"])
    problem(limited.get("/models/credit/versions/1/importance"), 403)
