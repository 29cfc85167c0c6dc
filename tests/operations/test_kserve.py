import uuid

import pytest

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
