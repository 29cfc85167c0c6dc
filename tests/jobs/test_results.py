"""A job gives what the same request gets inline, and is recorded like it."""

import io
import uuid

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import LogisticRegression

from tests.jobs.support import ASYNC, finish, start
from tests.support.examples import APPLICANT, credit, grades, neighbours
from tests.support.server import ok, problem
from whyphi.schemas.jobs import Job


def without_ids(answer):
    assert answer["decided_at"] == answer["created_at"]
    return {k: v for k, v in answer.items() if k not in ("id", "created_at", "decided_at")}


def test_a_job_gives_the_inline_answer_and_records_it_once(server):
    decision = str(uuid.uuid4())
    body = {"model": "grades", "row": APPLICANT, "reasons": 2, "decision_id": decision}
    response = server.http.post("/explain", json=body, headers={"Prefer": "wait=1, respond-async"})
    accepted = ok(response, 202)
    assert response.headers["location"] == f"/jobs/{accepted['id']}"
    assert (accepted["status"], accepted["result"], accepted["error"]) == ("queued", None, None)
    job = finish(server.http, accepted)
    assert Job(**job).progress.done == job["progress"]["total"] > 0
    [record] = ok(server.http.get("/explanations", params={"decision_id": decision}))["items"]
    assert job["result"].items() <= record.items()
    assert record["request"] == body
    assert ok(server.http.get(f"/jobs/{job['id']}/result")) == job["result"]
    inline = ok(server.http.post("/explain", json=body))
    assert without_ids(inline) == without_ids(job["result"]) | {"repeat_of": record["id"]}


def test_a_batch_of_few_rows_but_many_cells_is_a_job(any_server):
    rows = pd.DataFrame(np.random.default_rng(0).integers(2, size=(4001, 500))).add_prefix("x")
    model = LogisticRegression().fit(rows[:50], rows.x0[:50])
    ok(any_server.register("many-cells", skops.io.dumps(model), rows[:10]), 201)
    job = ok(
        any_server.http.post("/explain/batch?model=many-cells", content=rows.to_parquet()), 202
    )
    ok(any_server.http.delete(f"/jobs/{job['id']}"))


def test_a_batch_job_equals_the_inline_batch_in_every_format(server):
    rows = [credit().row(index % 300) for index in range(2103)]
    rows[1], rows[2050] = {**APPLICANT, "home": "tent"}, "nonsense"
    body = {"model": "coded", "rows": rows, "reasons": 2, "decision_id": list(range(len(rows)))}
    inline = ok(server.http.post("/explain/batch", json=body))
    job = finish(server.http, start(server.http, body))
    assert job["result"] is None
    assert job["progress"] == {"done": 2103, "total": 2103, "unit": "rows", "seconds_left": None}
    result = ok(server.http.get(f"/jobs/{job['id']}/result"))
    assert result["importance"] == pytest.approx(inline["importance"])
    for ours, theirs in zip(result["results"], inline["results"], strict=True):
        assert ours["decision_id"] == theirs["decision_id"]
        assert ours.get("error", {}).get("detail") == theirs.get("error", {}).get("detail")
        assert ours.get("phi") == pytest.approx(theirs.get("phi"), abs=1e-12)
    bad = ok(server.http.get(f"/explanations/{result['results'][2050]['error']['record_id']}"))
    assert bad["request"]["row"] == "nonsense"
    file = server.http.get(f"/jobs/{job['id']}/result", headers={"Accept": "application/parquet"})
    table = pd.read_parquet(io.BytesIO(file.content))
    assert table.phi_debt[2102] == result["results"][2102]["phi"]["debt"]


def test_enumeration_in_blocks_equals_enumeration_inline(any_server):
    rows = [neighbours().row(0), {}, neighbours().background.iloc[0].to_dict()]
    body = {"model": "neighbours", "explainer": "exact", "rows": rows}
    body["background"] = {"description": "Some", "rows": neighbours().rows[1:31].values.tolist()}
    inline = ok(any_server.http.post("/explain/batch", json=body))
    job = finish(any_server.http, start(any_server.http, body))
    assert job["progress"]["total"] == inline["explainer"]["evaluations"] == 2 * 30 * (2**12 - 2)
    for ours, theirs in zip(job["result"]["results"], inline["results"], strict=True):
        assert ours.get("phi") == pytest.approx(theirs.get("phi"), abs=1e-12)
        assert ours.get("evaluations") == theirs.get("evaluations")
    path = f"/explanations/{job['result']['results'][2]['id']}/replay"
    replay = finish(any_server.http, ok(any_server.http.post(path, headers=ASYNC), 202))
    assert (replay["kind"], replay["progress"]["total"]) == ("replay", 30 * (2**12 - 2))
    assert replay["result"] == {
        "outcome": "match",
        "max_difference": 0,
        "cause": None,
        "within_errors": False,
    }


def test_a_sampled_job_draws_what_the_inline_call_draws(any_server):
    body = {"model": "neighbours", "row": neighbours().row(0), "max_evaluations": 3000}
    job = finish(any_server.http, start(any_server.http, body))
    assert without_ids(job["result"]) == without_ids(any_server.explain(**body))


def test_another_prediction_than_expected_is_a_recorded_failure(any_server):
    http, key = any_server.http, {"Idempotency-Key": str(uuid.uuid4())}
    body = {"model": "credit", "row": APPLICANT}
    body["expected_prediction"] = {"value": 99, "scale": "raw"}
    job = finish(http, start(http, body, key), "failed")
    assert job["error"]["code"] == "prediction_mismatch"
    assert ok(http.get(f"/explanations/{job['error']['record_id']}"))["kind"] == "mismatch"
    assert problem(http.get(f"/jobs/{job['id']}/result"), 409) == job["error"]
    assert problem(http.post("/explain", json=body, headers=key), 409) == job["error"]


def test_a_derived_job_is_filed_under_its_parents_ids(any_server):
    parent = any_server.explain("grades", grades().row(0), subject_id="deriving", decision_id=8)
    body = {"model": "grades", "row": APPLICANT, "derived_from": parent["id"]}
    result = finish(any_server.http, start(any_server.http, body))["result"]
    tags = [result[key] for key in ("subject_id", "decision_id", "derived_from")]
    assert tags == ["deriving", "8", parent["id"]]


def test_bad_input_is_refused_before_it_is_a_job(any_server):
    http = any_server.client_as("explainer")
    body = {"model": "credit", "row": {**APPLICANT, "home": "tent"}}
    problem(http.post("/explain", json=body, headers=ASYNC), 422, "unknown_category")
    file = credit().rows.sample(2500, replace=True).to_csv(index=False).encode() + b"1,2,3,\xff\n"
    response = http.post("/explain/batch?model=credit", content=file, headers=ASYNC)
    problem(response, 422, "invalid_file")
    assert ok(http.get("/jobs"))["items"] == []


@pytest.mark.parametrize("classes", [2, 3])
def test_split_enumeration_serves_a_mirrored_class_and_the_reasons_own_question(
    any_server, classes
):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(301, 12))).add_prefix("x")
    model = LogisticRegression().fit(table, pd.qcut(table.sum(axis=1), classes, labels=False))
    codes = {name: {"code": name, "text": name} for name in table}
    name, reasons = f"logistic-{classes}", {"adverse_class": 1, "codes": codes}
    ok(any_server.register(name, skops.io.dumps(model), table[1:], reasons=reasons), 201)
    body = {"model": name, "row": table.iloc[0].to_dict(), "target": 0, "reasons": 3}
    body |= {"explainer": "exact", "scale": "probability", "max_evaluations": 10**7}
    job, inline = finish(any_server.http, start(any_server.http, body)), any_server.explain(**body)
    assert job["progress"]["total"] == (classes - 1) * 300 * (2**12 - 2)
    assert job["result"]["phi"] == pytest.approx(inline["phi"], abs=1e-12)
    pushes = [{each["code"]: each["phi"] for each in a["reasons"]} for a in (job["result"], inline)]
    assert pushes[0] == pytest.approx(pushes[1], abs=1e-12)
