import uuid

import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import Ridge

from tests.support.examples import APPLICANT, credit
from tests.support.server import ok, problem

PATH = "/v1/models/credit:explain"


def test_instances_are_explained_as_rows_are(any_server):
    instances = [APPLICANT, {**APPLICANT, "debt": "much"}, [*credit().row(0).values()]]
    answer = ok(any_server.http.post(PATH, json={"instances": instances, "scale": "probability"}))
    for index, row in ((0, APPLICANT), (2, credit().row(0))):
        alone = any_server.explain("credit", row, scale="probability")
        explanation = answer["explanations"][index]
        assert explanation["phi"] == pytest.approx(alone["phi"])
        assert ok(any_server.http.get(f"/explanations/{explanation['id']}"))["values"] == row
        truth = credit().model.predict_proba(credit().frame(row))[0, 1]
        assert answer["predictions"][index] == pytest.approx(truth)
    assert answer["predictions"][1] is None
    assert "debt" in answer["explanations"][1]["error"]["detail"]
    assert answer["output"] == alone["output"]
    assert answer["background"] == alone["background"]


COLUMNS = {name: [value, value] for name, value in APPLICANT.items()}


@pytest.mark.parametrize(
    "rows", [{"inputs": [APPLICANT] * 2}, {"inputs": COLUMNS}, {"instances": [COLUMNS]}]
)
def test_inputs_columns_and_parameters(any_server, rows):
    parameters = {"scale": "probability", "content_type": "pd"}
    answer = ok(any_server.http.post(PATH, json={**rows, "parameters": parameters}))
    alone = any_server.explain("credit", APPLICANT, scale="probability")
    assert [each["phi"] for each in answer["explanations"]] == [pytest.approx(alone["phi"])] * 2


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "instances"),
        ({"instances": [APPLICANT], "inputs": [APPLICANT]}, "instances"),
        ({"inputs": {**COLUMNS, "debt": [1]}}, "inputs"),
        ({"inputs": {"debt": []}}, "inputs"),
        ({"instances": [COLUMNS, APPLICANT]}, "instances"),
        ({"inputs": COLUMNS, "parameters": {"scal": "raw"}}, "parameters.scal"),
        ({"inputs": COLUMNS, "parameters": {"scale": "raw"}, "scale": "raw"}, "parameters.scale"),
        ({"inputs": COLUMNS, "parameters": {"scale": "cubits"}}, "scale"),
    ],
)
def test_an_unclear_body_is_refused(any_server, body, field):
    [error] = problem(any_server.http.post(PATH, json=body), 422)["errors"]
    assert error["field"] == field


def test_readiness(any_server):
    name = f"m{uuid.uuid4().hex}"
    path = f"/v1/models/{name}"
    problem(any_server.http.get(path), 404)
    rows = pd.DataFrame({"x": [0.5, 1.5, 4.0]})
    ok(any_server.register(name, skops.io.dumps(Ridge().fit(rows, rows.x)), rows), 201)
    assert ok(any_server.http.get(path)) == {"name": name, "ready": True}
    problem(any_server.client_as("explainer", models=["grades"]).get(path), 403)
    assert any_server.http.delete(f"/models/{name}/aliases/default").is_success
    problem(any_server.http.get(path), 503, "version_not_found")


def test_a_repeat_gets_the_first_answer(any_server):
    request = {"json": {"instances": [APPLICANT]}, "headers": {"Idempotency-Key": uuid.uuid4().hex}}
    assert ok(any_server.http.post(PATH, **request)) == ok(any_server.http.post(PATH, **request))


def test_refusals(any_server):
    body = {"instances": [APPLICANT]}
    problem(any_server.client(None).post(PATH, json=body), 401)
    problem(any_server.client_as("explainer", models=["grades"]).post(PATH, json=body), 403)
    problem(any_server.http.post("/v1/models/absent:explain", json=body), 404)
    problem(any_server.http.post(PATH, json={**body, "decision_id": ["a", "b"]}), 422)
    [error] = problem(any_server.http.post(PATH, json={"instances": []}), 422)["errors"]
    assert error["field"] == "instances"


def test_too_many_instances_become_a_job(any_server):
    response = any_server.http.post(PATH, json={"instances": [APPLICANT] * 20_001})
    job = ok(response, 202)
    assert response.headers["location"].endswith(f"/jobs/{job['id']}")
    assert any_server.http.delete(f"/jobs/{job['id']}").is_success
