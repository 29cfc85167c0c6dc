"""`POST /recourse` on a real server: its answers, its records and its jobs."""

import asyncio
import json
import zipfile

import pytest

import whyphi
from tests.support.console import fresh
from tests.support.examples import APPLICANT, credit, neighbours, register
from tests.support.server import ADMIN_KEY, ok, problem
from whyphi.audit.bundle_check import verify_bundle
from whyphi.models.policy import ModelPolicy

DEBT = {"debt": {"direction": "down", "step": 50}}
RULE = {"adverse_class": "bad", "cutoff": 0.55, "changeable": DEBT}
ASYNC = {"Prefer": "respond-async"}


def loans(server):
    if server.http.get("/models/recourse").status_code == 404:
        register(server, "recourse", credit(), decision=RULE)
    return "recourse"


def ask(http, headers=None, **body):
    return http.post("/recourse", json=body, headers=headers)


def result_of(server, job):
    assert ok(server.http.get(f"/jobs/{job['id']}?wait=60"))["status"] == "succeeded"
    return ok(server.http.get(f"/jobs/{job['id']}/result"))


def risk(row):
    return credit().model.predict_proba(credit().frame(row))[0, 0]


def test_a_plan_holds_by_the_owners_model_and_one_step_less_does_not(any_server):
    asked = {"model": loans(any_server), "row": APPLICANT}
    answer = ok(ask(any_server.http, **asked))
    [plan] = answer["plans"]
    to = plan["changes"]["debt"]["to"]
    assert plan["changes"] == {"debt": {"from": 14000.5, "to": to}}
    assert (answer["status"], plan["optimal"], to % 50) == ("found", True, 0.5)
    assert answer["probability"] == pytest.approx(risk(APPLICANT))
    assert plan["probability"] == pytest.approx(risk({**APPLICANT, "debt": to}))
    assert plan["probability"] < 0.55 <= risk({**APPLICANT, "debt": to + 50})

    explained = any_server.explain(asked["model"], {**APPLICANT, "debt": to}, target="bad")
    assert explained["outcome"] == "favourable"
    assert plan["prediction"] == pytest.approx(explained["prediction"])
    assert ok(ask(any_server.http, explanation=explained["id"]))["status"] == "already_favourable"

    more = ok(ask(any_server.http, **asked, changeable={"salary": {}, "bonus": {}}))
    assert more["question"]["rule"]["changeable"].keys() == {"debt", "salary", "bonus"}
    assert all("bonus" not in each["changes"] for each in more["plans"])
    frozen = ok(ask(any_server.http, **asked, changeable={"debt": None, "bonus": {}}))
    assert (frozen["status"], frozen["plans"]) == ("none_exists", [])


@pytest.mark.parametrize("headers", [None, ASYNC])
def test_bad_requests_name_their_cause_and_leave_no_record(any_server, headers):
    decision = fresh("bad")
    asked = {"model": loans(any_server), "row": APPLICANT, "decision_id": decision}
    for change, status, words in [
        ({"model": "credit"}, 409, "no decision rule"),
        ({"changeable": {"dept": {}}}, 422, "Did you mean 'debt'"),
        ({"changeable": {"debt": None}}, 422, "No feature may change"),
        ({"changeable": {"debt": {"min": 2, "max": 1}}}, 422, "Min is greater than max"),
        ({"changeable": {"home": {"categories": ["Own"]}}}, 422, "Did you mean 'own'"),
        ({"row": {"debt": 1}}, 422, "lacks this feature"),
        ({"row": None}, 422, "or else `explanation`"),
        ({"max_evaluations": 10**10}, 413, "max_evaluations"),
    ]:
        response = ask(any_server.http, headers, **asked | change)
        assert words in problem(response, status)["detail"]
    assert ok(any_server.http.get(f"/recourse?decision_id={decision}"))["items"] == []


def test_a_key_reaches_only_its_models_and_records(any_server):
    model = loans(any_server)
    explained = any_server.explain(model, APPLICANT)["id"]
    answer = ok(ask(any_server.http, explanation=explained))
    limited = any_server.client_as("investigator", models=["credit"])
    problem(ask(limited, model=model, row=APPLICANT), 403)
    for stranger in (limited, any_server.client_as("explainer")):
        problem(ask(stranger, explanation=explained), 404)
        problem(stranger.get(f"/explanations/{answer['id']}"), 404)
        assert ok(stranger.get("/recourse"))["items"] == []


def test_plans_are_recorded_replayed_exported_and_erased_with_their_record(server, tmp_path):
    name, subject, http = fresh("loans"), fresh("person"), server.http
    register(server, name, credit(), decision=RULE)
    explained = server.explain(name, APPLICANT, subject_id=subject)["id"]
    key = {"Idempotency-Key": fresh("key")}
    first = ask(http, key, explanation=explained)
    assert ask(http, key, explanation=explained).content == first.content
    problem(ask(http, key, explanation=explained, plans=1), 409, "idempotency_key_reused")
    answer = ok(first)
    assert (answer["subject_id"], answer["derived_from"]) == (subject, explained)
    record = ok(http.get(f"/explanations/{answer['id']}"))
    assert record == {**record, **answer, "kind": "recourse"}
    assert ok(http.get("/recourse", params={"explanation": explained}))["items"] == [record]
    assert len(ok(http.get("/explanations", params={"subject_id": subject}))["items"]) == 1

    ok(http.put(f"/models/{name}/versions/1/decision", json={**RULE, "cutoff": 0.999}))
    assert ok(ask(http, explanation=explained))["status"] == "already_favourable"
    assert ok(http.post(f"/explanations/{answer['id']}/replay"))["outcome"] == "match"

    bundle = tmp_path / "bundle.zip"
    scope = {"subject_id": subject, "include_data": True}
    bundle.write_bytes(http.post("/audit/export", json=scope).content)
    public_key = bytes.fromhex(ok(http.get("/audit/checkpoint"))["public_key"])
    checked = verify_bundle(bundle, [public_key], ModelPolicy())
    assert (checked.ok, checked.replayed) == (True, {"match": 3})
    with zipfile.ZipFile(bundle) as archive:
        assert b"instead of 14,000.5" in archive.read("index.html")
    assert ok(http.get("/audit/verify"))["ok"]

    ok(http.post("/erasures", json={"record_id": explained}))
    problem(http.get(f"/explanations/{answer['id']}"), 404, "erased")
    problem(ask(http, explanation=explained), 404, "erased")
    assert ok(http.get("/audit/verify"))["ok"]


def test_features_may_be_named_like_the_records_own_keys(any_server):
    names = {"f0": "derived_from", "f1": "request"}
    table = neighbours().background.rename(columns=names).iloc[:, :2]
    model = type(neighbours().model)(1).fit(table, table.sum(axis=1))
    name, key = fresh("odd"), {"Idempotency-Key": fresh("key")}
    rule = {"adverse_direction": "higher", "cutoff": 0}
    register(any_server, name, neighbours()._replace(model=model, background=table), decision=rule)
    body = {"model": name, "row": [2, 2], "changeable": {each: {} for each in table}}
    first = ask(any_server.http, key, **body, max_evaluations=500)
    assert ok(first)["status"] == "found"
    assert ask(any_server.http, key, **body, max_evaluations=500).content == first.content
    assert ok(any_server.http.get("/audit/verify"))["ok"]


def test_a_large_search_is_a_job_with_the_same_answer(server):
    asked, key = {"model": loans(server), "row": APPLICANT}, {"Idempotency-Key": fresh("key")}
    inline = ok(ask(server.http, **asked))
    job = ok(ask(server.http, key, **asked, max_evaluations=10**7), 202)
    answer = result_of(server, job)
    assert (job["kind"], answer["plans"]) == ("recourse", inline["plans"])
    assert ok(ask(server.http, key, **asked, max_evaluations=10**7)) == answer
    replaying = ok(server.http.post(f"/explanations/{answer['id']}/replay"), 202)
    assert result_of(server, replaying)["outcome"] == "match"


def test_both_clients_and_the_library_agree(any_server):
    model, example = loans(any_server), credit()
    local = whyphi.Explainer(example.model, example.background).recourse(APPLICANT, decision=RULE)

    async def through_a_job():
        async with whyphi.AsyncClient(any_server.url, ADMIN_KEY) as client:
            return await client.recourse(model, APPLICANT, max_evaluations=10**7)

    with whyphi.Client(any_server.url, ADMIN_KEY) as client:
        found = client.recourse(model, example.frame(APPLICANT), changeable=DEBT)
        assert found.plans == local.plans == asyncio.run(through_a_job()).plans
        assert client.record(found.id).plans == found.plans
        assert client.recourses(model=model).items[1].id == found.id
    assert json.loads(found.model_dump_json())["plans"][0]["changes"]["debt"]["from"] == 14000.5


def test_the_owners_code_is_searched_by_calling_it(any_server):
    name, rows = fresh("own"), neighbours().background
    rule = {"adverse_direction": "lower", "cutoff": 1.5}
    with whyphi.Client(any_server.url, ADMIN_KEY) as client:
        client.register(name, lambda t: t.f0 * t.f1, rows, description="Rows", decision=rule)
        row = {**neighbours().row(0), "f0": 0.5, "f1": 0.5}
        changeable = {each: {"step": 0.01, "max": 3} for each in ("f0", "f1", "f2")}
        [plan, *_] = client.recourse(name, row, changeable=changeable).plans
        to = row | {feature: change.to for feature, change in plan.changes.items()}
        assert "f2" not in plan.changes
        assert to["f0"] * to["f1"] == pytest.approx(plan.prediction)
        assert 1.5 < plan.prediction < 1.53
