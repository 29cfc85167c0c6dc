"""Values that are known in advance, in process and over HTTP."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import whyphi
from tests.support.server import ok

CORNERS = pd.DataFrame(product([0.0, 1.0], repeat=3), columns=["a", "b", "c"])
TOYS = {
    "interaction": (lambda t: 2 * t.a + 3 * t.b + 4 * t.a * t.b, [4, 5, 0]),
    "shared": (lambda t: 2 * t.a + t.b + 3 * t.a * t.c, [3.5, 1, 1.5]),
}


@pytest.mark.parametrize("toy", TOYS)
def test_toy_functions(any_server, toy):
    function, phi = TOYS[toy]
    tree = DecisionTreeRegressor().fit(CORNERS, function(CORNERS))
    for model in (function, tree):
        result = whyphi.Explainer(model, CORNERS[:1]).explain([1, 1, 1])
        assert result.phi[0] == pytest.approx(phi, abs=1e-12)

    ok(any_server.register(toy, skops.io.dumps(tree), CORNERS[:1]), 201)
    for asked, used in (("auto", "tree"), ("exact", "exact")):
        answer = any_server.explain(toy, [1, 1, 1], explainer=asked)
        assert list(answer["phi"].values()) == pytest.approx(phi, abs=1e-12)
        assert (answer["explainer"]["type"], answer["explainer"]["exact"]) == (used, True)
        assert (answer["base_value"], answer["prediction"]) == (0, sum(phi))


def test_linear_regression_against_its_mean(any_server):
    rng = np.random.default_rng(2)
    rows = rng.normal(0, 1, (800, 4))
    model = LinearRegression().fit(rows, rows @ [3, -2, 1, 0] + rng.normal(0, 0.3, 800))
    phi = pytest.approx([0.7039, 1.0930, -0.3798, -0.0206], abs=5e-5)
    ends = pytest.approx([-0.2102, 1.1863], abs=5e-5)
    importance = pytest.approx([2.7488, 1.6938, 0.7034, 0.0071], abs=5e-5)

    in_process = whyphi.Explainer(model, rows.mean(axis=0))
    table = pd.DataFrame(rows, columns=list("abcd"))
    summary = {"summary": {"method": "mean"}}
    ok(any_server.register("line", skops.io.dumps(model), table, summary), 201)
    for explainer in ("linear", "exact"):
        result = in_process.explain(rows[:120], explainer=explainer)
        assert result.phi[0] == phi
        assert [result.base_value[0], result.prediction[0]] == ends
        assert np.abs(result.phi).mean(axis=0) == importance

        answer = any_server.explain("line", rows[0].tolist(), explainer=explainer)
        assert list(answer["phi"].values()) == phi
        assert [answer["base_value"], answer["prediction"]] == ends
        assert answer["background"]["summary"]["method"] == "mean"
        body = {"model": "line", "rows": rows[:120].tolist(), "explainer": explainer}
        batch = ok(any_server.http.post("/explain/batch", json=body))
        assert list(batch["importance"].values()) == importance
