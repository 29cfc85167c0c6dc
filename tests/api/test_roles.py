"""Every route against every role. The routes come from the served document, so none is missed."""

import re
import uuid

import pytest

from tests.support.examples import APPLICANT
from tests.support.server import ok, problem

ROLES = {"admin", "explainer", "investigator", "auditor"}
EXPLAINING = ROLES - {"auditor"}
INVESTIGATING = ROLES - {"explainer"}
AUDITING = {"admin", "auditor"}
ADMIN = {"admin"}
VERSION = "/models/{name}/versions/{version}"

# Written out here, apart from the source, so that widening a route's access fails a test.
ALLOWED = {
    "GET /healthz": None,
    "GET /readyz": None,
    "POST /explain": EXPLAINING,
    "POST /explain/batch": EXPLAINING,
    "POST /recourse": EXPLAINING,
    "GET /recourse": ROLES,
    "GET /batches/{id}": ROLES,
    "GET /explanations": ROLES,
    "GET /explanations/{id}": ROLES,
    "POST /explanations/{id}/replay": INVESTIGATING,
    "DELETE /explanations/{id}": ADMIN,
    "POST /erasures": ADMIN,
    "DELETE /subjects/{subject_id}": ADMIN,
    "DELETE /decisions/{decision_id}": ADMIN,
    "POST /models": ADMIN,
    "GET /models": ROLES,
    "GET /models/{name}": ROLES,
    "PUT /models/{name}/aliases/{alias}": ADMIN,
    "DELETE /models/{name}/aliases/{alias}": ADMIN,
    "PUT /models/{name}/retention": ADMIN,
    f"GET {VERSION}": ROLES,
    f"DELETE {VERSION}": ADMIN,
    f"POST {VERSION}/backgrounds": ADMIN,
    f"PUT {VERSION}/reasons": ADMIN,
    f"PUT {VERSION}/decision": ADMIN,
    f"GET {VERSION}/importance": ROLES,
    f"GET {VERSION}/document": AUDITING,
    "PUT /models/{name}/description": ADMIN,
    "GET /explanations/{id}/report": ROLES,
    "GET /explanations/{id}/waterfall.svg": ROLES,
    "POST /sign-in-links": ROLES,
    "GET /metrics": ROLES,
    "GET /v1/models/{name}": ROLES,
    "POST /v1/models/{name}:explain": EXPLAINING,
    "POST /models/{name}/summary": INVESTIGATING,
    "POST /models/{name}/compare": INVESTIGATING,
    "POST /models/{name}/backtest": INVESTIGATING,
    "GET /jobs": ROLES,
    "GET /jobs/{id}": ROLES,
    "GET /jobs/{id}/result": ROLES,
    "DELETE /jobs/{id}": ROLES,
    "GET /audit/verify": AUDITING,
    "GET /audit/checkpoint": AUDITING,
    "GET /audit/acts": AUDITING,
    "POST /audit/export": AUDITING,
    "GET /holds": AUDITING,
    "POST /holds": ADMIN,
    "DELETE /holds/{id}": ADMIN,
    "GET /keys": ADMIN,
    "POST /keys": ADMIN,
    "DELETE /keys/{id}": ADMIN,
    "PUT /keys/{id}/rate-limit": ADMIN,
}


def test_every_route_against_every_role(any_server):
    document = ok(any_server.client(None).get("/openapi.json"))
    routes = {f"{verb.upper()} {path}" for path, item in document["paths"].items() for verb in item}
    assert routes == set(ALLOWED)
    strangers = [any_server.client(None), any_server.client("not-a-key")]
    holders = {role: any_server.client_as(role) for role in ROLES}
    for route, allowed in ALLOWED.items():
        verb, path = re.sub(r"\{\w+\}", "nothing", route).split()
        for stranger in strangers:
            status = stranger.request(verb, path).status_code
            assert status == (200 if allowed is None else 401), route
        for role, holder in holders.items():
            status = holder.request(verb, path).status_code
            assert (status == 403) == (role not in (allowed or ROLES)), (route, role)
            assert status in (200, 201, 403, 404, 422), (route, role)


def test_an_explainer_reads_only_its_own_records(server):
    ours, theirs = server.client_as("explainer"), server.client_as("explainer")
    question = {"model": "credit", "subject_id": str(uuid.uuid4())}
    answer = ok(ours.post("/explain", json={**question, "row": APPLICANT}))
    batch = ok(ours.post("/explain/batch", json={"model": "credit", "rows": [APPLICANT]}))
    for path in (f"/explanations/{answer['id']}", f"/batches/{batch['id']}"):
        ok(ours.get(path))
        ok(server.client_as("investigator").get(path))
        problem(theirs.get(path), 404)
    assert len(ok(ours.get("/explanations"))["items"]) == 2
    for query in ({}, question, {"model": "credit"}):
        assert ok(theirs.get("/explanations", params=query))["items"] == []
    derived = {"model": "credit", "row": APPLICANT, "derived_from": answer["id"]}
    problem(theirs.post("/explain", json=derived), 422)


@pytest.mark.parametrize("role", ["admin", "investigator"])
def test_a_key_limited_to_some_models_reaches_no_other(server, role):
    limited = server.client_as(role, models=["coded"])
    subject = str(uuid.uuid4())
    other = server.explain("credit", APPLICANT, subject_id=subject)
    own = ok(limited.post("/explain", json={"model": "coded", "row": APPLICANT}))
    assert [model["name"] for model in ok(limited.get("/models"))["items"]] == ["coded"]
    found = ok(limited.get("/explanations"))["items"]
    assert own["id"] in {record["id"] for record in found}
    assert {record["model"]["name"] for record in found} == {"coded"}
    problem(limited.get(f"/explanations/{other['id']}"), 404)
    problem(limited.post(f"/explanations/{other['id']}/replay"), 404)
    assert limited.post("/audit/export", json={"subject_id": subject}).status_code in (403, 404)
    for refused in (
        limited.post("/explain", json={"model": "credit", "row": APPLICANT}),
        limited.post("/explain/batch", json={"model": "credit", "rows": [APPLICANT]}),
        limited.get("/models/credit"),
        limited.put("/models/credit/aliases/mine", json={"version": 1}),
        limited.post("/keys", json={"name": "wider", "role": "admin"}),
        limited.delete(f"/subjects/{subject}"),
        limited.post("/erasures", json={"subject_id": subject}),
    ):
        problem(refused, 403)


def test_a_key_is_stored_hashed_and_stops_when_revoked(server):
    made = server.new_key("explainer")
    holder = server.client(made["key"])
    ok(holder.get("/models"))
    with server.sql() as store:
        for table in ("keys", "records WHERE kind = 'act'"):
            assert made["key"] not in str(store.exec_driver_sql(f"SELECT * FROM {table}").all())
    ok(server.http.delete(f"/keys/{made['id']}"), 204)
    assert holder.get("/models").headers["www-authenticate"] == "Bearer"
    [listed] = [key for key in ok(server.http.get("/keys"))["items"] if key["id"] == made["id"]]
    assert listed["revoked_at"] is not None
    assert "key" not in listed
