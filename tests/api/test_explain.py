import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.examples import APPLICANT, credit, grades, neighbours
from tests.support.oracle import brute_force
from tests.support.server import ok, problem
from whyphi.schemas.explanations import Explanation


def post(server, headers=None, **body):
    return server.http.post(
        "/explain", json={"model": "credit", "row": APPLICANT, **body}, headers=headers
    )


def values(answer, key="phi"):
    return list(answer[key].values())


def test_an_explanation_is_right_labelled_and_recorded(server):
    example = credit()
    answer = ok(post(server))
    phi, base = brute_force(
        example.model.decision_function, example.frame(APPLICANT), example.background
    )
    assert values(answer) == pytest.approx(phi, abs=1e-9)
    assert answer["base_value"] == pytest.approx(base, abs=1e-9)
    assert answer["probability"] == pytest.approx(
        example.model.predict_proba(example.frame(APPLICANT))[0, 1]
    )
    assert answer["output"] == {"scale": "raw", "unit": "log-odds", "target": "good"}
    assert answer["explainer"] == {
        "type": "tree",
        "exact": True,
        "evaluations": 0,
        "seed": None,
        "converged": True,
    }
    assert (answer["values"], answer["sampling_error"]) == (APPLICANT, None)
    assert answer["background"]["rows"] == 30
    assert answer.keys() == Explanation.model_fields.keys()
    assert uuid.UUID(answer["id"]).version == 7

    record = ok(server.http.get(f"/explanations/{answer['id']}"))
    assert {key: record[key] for key in answer} == answer
    assert record["request"] == {"model": "credit", "row": APPLICANT}
    assert record["caller"]["role"] == "admin"
    assert record["provenance"]["libraries"]["numpy"] == np.__version__


@pytest.mark.parametrize("target", ["bad", "good"])
def test_a_boosted_probability_is_a_true_shapley_value(any_server, target):
    example = credit()
    phi, _ = brute_force(example.model.predict_proba, example.frame(APPLICANT), example.background)
    answer = ok(post(any_server, scale="probability", target=target))
    assert values(answer) == pytest.approx(phi[:, ["bad", "good"].index(target)], abs=1e-9)
    assert answer["prediction"] == answer["probability"]


def test_each_of_three_classes_can_be_the_target(any_server):
    example = grades()
    phi, _ = brute_force(
        example.model.decision_function, example.frame(APPLICANT), example.background
    )
    for index, target in enumerate(example.model.classes_):
        answer = ok(post(any_server, model="grades", target=target))
        assert values(answer) == pytest.approx(phi[:, index], abs=1e-9)


def test_the_order_and_form_of_a_row_do_not_matter(any_server):
    forms = [APPLICANT, dict(reversed(APPLICANT.items())), list(APPLICANT.values())]
    answers = [ok(post(any_server, row=row)) for row in forms]
    assert answers[0]["phi"] == answers[1]["phi"] == answers[2]["phi"]


def test_an_inline_background_with_weights(server):
    example = credit()
    inline = {"description": "Two others", "rows": [example.row(1), example.row(2)]}
    answer = ok(post(server, background={**inline, "weights": [3, 1]}))
    phi, _ = brute_force(
        example.model.decision_function, example.frame(APPLICANT), example.rows[1:3], weights=[3, 1]
    )
    assert values(answer) == pytest.approx(phi, abs=1e-9)
    assert (answer["background"]["name"], answer["background"]["rows"]) == (None, 2)
    record = ok(server.http.get(f"/explanations/{answer['id']}"))
    assert record["request"]["background"]["rows"] == inline["rows"]


def test_an_estimate_states_its_error_and_repeats_itself(any_server):
    example = neighbours()
    question = {"model": "neighbours", "row": example.row(0), "max_evaluations": 4000}
    first, second = (ok(post(any_server, **question)) for _ in range(2))
    assert not first["explainer"]["exact"]
    assert 0 < first["explainer"]["evaluations"] <= 4000
    assert first["phi"] == second["phi"]
    assert ok(post(any_server, **question, seed=first["explainer"]["seed"]))["phi"] == first["phi"]
    assert ok(post(any_server, **question, seed=1))["phi"] != first["phi"]
    truth, _ = brute_force(example.model.predict, example.rows[:1], example.background)
    assert (np.abs(values(first) - truth) < 5 * np.array(values(first, "sampling_error"))).all()

    unreached = ok(post(any_server, **question, tolerance=1e-9))
    assert not unreached["explainer"]["converged"]
    assert "not_converged" in [warning["code"] for warning in unreached["warnings"]]


def misspelt(old, new):
    return {new if name == old else name: value for name, value in APPLICANT.items()}


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"row": misspelt("salary", "salery")}, "salery", "'salary'"),
        ({"row": {"salary": 1, "bonus": 1, "home": "own"}}, "debt", ""),
        ({"row": {**APPLICANT, "debt": "lots"}}, "debt", "number"),
        ({"row": {**APPLICANT, "debt": [1]}}, "debt", ""),
        ({"row": {**APPLICANT, "home": "rnet"}}, "home", "'rent'"),
        ({"row": [1, 2]}, "row", "4"),
        ({"row": 7}, "row", ""),
        ({"explainr": "tree"}, "explainr", "'explainer'"),
        ({"explainer": "linear"}, "explainer", "tree"),
        ({"explainer": "tree", "scale": "probability"}, "explainer", "exact"),
        ({"explainer": "magic"}, "explainer", "auto"),
        ({"explainer": "permutation", "max_evaluations": 2}, "max_evaluations", "at least"),
        ({"scale": "response"}, "scale", "probability"),
        ({"target": "bda"}, "target", "'bad'"),
        ({"seed": -1}, "seed", ""),
        ({"background": {"rows": [APPLICANT]}}, "background.description", ""),
        ({"expected_prediction": {"value": 1}}, "expected_prediction.scale", ""),
        ({"derived_from": str(uuid.UUID(int=1))}, "derived_from", "no record"),
    ],
)
def test_bad_input_names_its_field(any_server, change, field, words):
    errors = problem(post(any_server, **change), 422)["errors"]
    assert words in {error["field"]: error["message"] for error in errors}[field]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b'{"model": "credit", "row": [NaN, 1, 1, "own"]}', "null"),
        (b'{"model": "credit", "row": {"debt": 1, "debt" : 2}}', "repeats the key 'debt'"),
        (b'{"model": "credit", "row": ' + b"[" * 253 + b"]" * 253 + b"}", "nested"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[]", "body"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_refused(any_server, body, words):
    assert words in problem(any_server.http.post("/explain", content=body), 422)["detail"]


def test_a_huge_body_is_refused(any_server):
    problem(any_server.http.post("/explain", content=b" " * 9 * 2**20), 413)
    problem(any_server.http.post("/explain", content=iter([b" " * 2**20] * 9)), 413)


def test_unknown_names_are_not_found(server):
    assert "'credit'" in problem(post(server, model="credti"), 404, "model_not_found")["detail"]
    problem(post(server, version=99), 404, "version_not_found")
    problem(post(server, background="other"), 404, "background_not_found")
    for path in ("/explanations/nothing", "/models/a%00b", "/nowhere"):
        problem(server.http.get(path), 404)
    problem(server.http.get("/explain"), 405)


def test_a_value_outside_the_background_warns(any_server):
    answer = ok(post(any_server, row={**APPLICANT, "salary": 1e9}))
    assert [warning["code"] for warning in answer["warnings"]] == ["outside_background_range"]


def test_another_prediction_than_expected_is_a_recorded_conflict(server):
    bad = credit().model.predict_proba(credit().frame(APPLICANT))[0, 0]
    expected = {"value": bad, "scale": "probability", "target": "bad"}
    ok(post(server, expected_prediction=expected))
    decision = str(uuid.uuid4())
    response = post(
        server, expected_prediction={**expected, "value": bad * 1.0001}, decision_id=decision
    )
    refused = problem(response, 409, "prediction_mismatch")
    [record] = ok(server.http.get("/explanations", params={"decision_id": decision}))["items"]
    assert (record["id"], record["kind"]) == (refused["record_id"], "mismatch")
    assert record["request"]["row"] == APPLICANT


@pytest.mark.parametrize("explainer", ["tree", "permutation"])
def test_concurrent_repeats_make_one_record(server, explainer):
    key = {"Idempotency-Key": (decision := str(uuid.uuid4()))}
    question = {"decision_id": decision, "explainer": explainer}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: ok(post(server, key, **question)), range(8)))
    assert all(answer == answers[0] for answer in answers)
    assert len(ok(server.http.get("/explanations", params={"decision_id": decision}))["items"]) == 1

    laid_out = json.dumps({**question, "row": APPLICANT, "model": "credit"}, indent=2)
    assert ok(server.http.post("/explain", content=laid_out, headers=key)) == answers[0]
    for other in ({"seed": 1}, {"row": []}, {"target": "none"}):
        problem(post(server, key, **question, **other), 409, "idempotency_key_reused")
    theirs = server.client_as("explainer").post("/explain", content=laid_out, headers=key)
    assert ok(theirs)["id"] != answers[0]["id"]
