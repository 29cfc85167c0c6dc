"""A JSON integer beyond 64 bits is a float to a model of floats, and refused by one of integers."""

import json

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import LinearRegression

from tests.support.server import ok, problem
from whyphi.http.bodies import read_json
from whyphi.schemas.signature import Feature
from whyphi.tables.parser import RowParser

FRAME = pd.DataFrame({"count": np.arange(20) % 7, "size": np.linspace(0.5, 9, 20)})
MODEL = LinearRegression().fit(FRAME, FRAME.sum(axis=1))
ROW = {"count": 1, "size": 1.5}


@pytest.fixture
def name(server):
    if server.http.get("/models/huge").status_code == 404:
        ok(server.register("huge", skops.io.dumps(MODEL), FRAME), 201)
    return "huge"


@pytest.mark.parametrize("number", [2**64 + 1, -(2**63) - 1])
@pytest.mark.parametrize("padding", [0, 30_000])
def test_a_feature_of_integers_refuses_it(number, padding):
    body = json.dumps({"rows": [[1]] * padding + [[number], [2**64 - 1]]}).encode()
    rows = read_json(body, "rows")[0]["rows"][-2:]
    errors = RowParser([Feature(name="count", type="number", dtype="int64")]).parse(rows).errors
    assert list(errors) == [0]
    assert "doesn't fit in 64 bits" in errors[0].detail


@pytest.mark.parametrize("headers", [{}, {"Prefer": "respond-async"}])
@pytest.mark.parametrize("padding", [0, 3000])
def test_rows_and_backgrounds_that_have_it_are_recorded(server, name, headers, padding):
    large = {**ROW, "size": 10**20}
    rows = [*[ROW] * padding, {"count": 2**64 + 1, "size": "big"}, large]
    body = {
        "model": name,
        "rows": rows,
        "background": {"description": "Large", "rows": [ROW, large]},
    }
    response = server.http.post("/explain/batch", json=body, headers=headers)
    if response.status_code == 202:
        job = ok(server.http.get(f"/jobs/{response.json()['id']}", params={"wait": 30}))
        response = server.http.get(f"/jobs/{job['id']}/result")
    refused, explained = ok(response)["results"][-2:]
    assert "Expected a number" in refused["error"]["detail"]
    assert explained["prediction"] == pytest.approx(MODEL.predict(pd.DataFrame([large]))[0])


def test_it_is_no_label(server, name):
    problem(server.http.post("/explain", json={"model": name, "row": ROW, "target": 2**70}), 422)
    problem(server.http.post("/explain", json={"model": name, "row": ROW, "seed": 2**70}), 422)
    file = skops.io.dumps(MODEL)
    problem(server.register("huge-labels", file, FRAME, categories={"count": [2**70]}), 422)
