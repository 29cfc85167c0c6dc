"""Sessions, links, forged requests and roles."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from tests.support.console import Session, csrf_of, follow_link, fresh, session_as
from tests.support.examples import APPLICANT
from tests.support.server import ADMIN_KEY, ok, problem
from whyphi.api.app import create_app
from whyphi.service.access.keys import hash_key

COOKIE = "whyphi_session"
EVERYONE = {"admin", "explainer", "investigator", "auditor"}
EXPLAINERS, INVESTIGATORS = EVERYONE - {"auditor"}, EVERYONE - {"explainer"}
AUDITORS = {"admin", "auditor"}
RECORD, VERSION = "/console/explanations/{id}", "/console/models/{name}/{version}"

OPEN = {"GET /console/sign-in", "POST /console/sign-in", "GET /console/link"}
ROLES = {
    "GET /": EVERYONE,
    "GET /console/records": EVERYONE,
    f"GET {RECORD}": EVERYONE,
    f"GET {RECORD}/waterfall.svg": EVERYONE,
    f"GET {RECORD}/report": EVERYONE,
    f"POST {RECORD}/replay": INVESTIGATORS,
    f"POST {RECORD}/exactly": EXPLAINERS,
    f"POST {RECORD}/pairs": EXPLAINERS,
    f"POST {RECORD}/against": EXPLAINERS,
    "GET /console/compare": EVERYONE,
    "POST /console/compare/match": EXPLAINERS,
    "GET /console/compare.svg": EVERYONE,
    "GET /console/models": EVERYONE,
    f"GET {VERSION}": EVERYONE,
    f"POST {VERSION}": EXPLAINERS,
    f"GET {VERSION}/importance": EVERYONE,
    f"GET {VERSION}/bars.svg": EVERYONE,
    f"GET {VERSION}/document": AUDITORS,
    f"GET {VERSION}/pairs": EVERYONE,
    f"GET {VERSION}/pairs.svg": EVERYONE,
    f"GET {VERSION}/beeswarm.svg": INVESTIGATORS,
    f"GET {VERSION}/dependence.svg": INVESTIGATORS,
    "GET /console/traffic/{name}": INVESTIGATORS,
    "GET /console/traffic/{name}/records": INVESTIGATORS,
    "GET /console/traffic/{name}/bars.svg": INVESTIGATORS,
    "GET /console/traffic/{name}/dependence.svg": INVESTIGATORS,
    "GET /console/jobs": EVERYONE,
    "GET /console/jobs/{id}": EVERYONE,
    "GET /console/batches/{id}.csv": EVERYONE,
    "POST /console/jobs/{id}/cancel": EXPLAINERS,
    "GET /console/audit": AUDITORS,
    "POST /console/audit/verify": AUDITORS,
    "POST /console/audit/export": AUDITORS,
    "POST /console/audit/erase": {"admin"},
    "POST /console/sign-out": EVERYONE,  # last, since it ends the session
}


def visit(session, route, record_id="none", job_id="none"):
    """With every field that any page wants."""
    method, path = route.split()
    is_of_job = path.startswith(("/console/jobs/", "/console/batches/"))
    path = path.format(id=job_id if is_of_job else record_id, name="credit", version=1)
    if method == "GET":
        return session.get(path, params={"a": record_id, "b": record_id, "feature": "debt"})
    fields = {
        "against": "1/default",
        "decision_id": "access",
        "value-3": "rent",
        "confirm": "erase",
        **dict.fromkeys("ab", record_id),
    }
    return session.post(path, **fields)


def is_sent_to_sign_in(response):
    return response.status_code == 303 and "/console/sign-in" in response.headers["location"]


def test_the_table_of_roles_has_every_page_and_openapi_has_none():
    app = create_app()
    ours = {
        f"{min(route.methods)} {route.path}"
        for route in app.routes
        if getattr(getattr(route, "endpoint", None), "__module__", "").startswith("whyphi.web")
    }
    what_if = (f"POST {RECORD}/{name}" for name in ("edited", "plans", "planned"))
    assert ours == {*ROLES, *OPEN, *what_if, "GET /console{rest:path}"}
    assert not [path for path in app.openapi()["paths"] if path == "/" or "console" in path]


@pytest.mark.parametrize("role", sorted(EVERYONE))
def test_roles_on_the_forms_that_need_a_decision_rule(any_server, role):
    """They name no record here, so a role that may use them gets as far as a 404."""
    session = Session(any_server, any_server.new_key(role)["key"])
    for name in ("edited", "plans", "planned"):
        status = session.post(f"/console/explanations/nothing/{name}").status_code
        assert status == (404 if role in EXPLAINERS else 403), name


@pytest.mark.parametrize("role", sorted(EVERYONE))
def test_roles_on_every_page(any_server, role):
    key = any_server.new_key(role)["key"]
    owner = any_server.client(key if role in EXPLAINERS else ADMIN_KEY)
    question = {"model": "credit", "row": APPLICANT, "decision_id": "access"}
    record = ok(owner.post("/explain", json=question))
    batch = {"model": "credit", "rows": [APPLICANT]}
    job = ok(owner.post("/explain/batch", json=batch, headers={"Prefer": "respond-async"}), 202)
    assert ok(owner.get(f"/jobs/{job['id']}?wait=60"))["status"] == "succeeded"
    session = Session(any_server, key)
    for route, roles in ROLES.items():
        response = visit(session, route, record["id"], job["id"])
        assert response.status_code in ((200, 303) if role in roles else (403,)), route
        assert is_sent_to_sign_in(response) == route.endswith("sign-out"), route
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert response.headers["cache-control"] == "no-store"


def test_no_page_opens_without_a_session(any_server):
    session = Session(any_server)
    token = session.http.cookies[COOKIE]
    session.post("/console/sign-out")
    for cookie in ("", token, ADMIN_KEY, hash_key(ADMIN_KEY)):
        session.http.headers["Cookie"] = f"{COOKIE}={cookie}"
        for route in ROLES:
            assert is_sent_to_sign_in(visit(session, route)), route


def test_a_session_is_no_key_to_the_api(any_server):
    problem(Session(any_server).get("/models"), 401)


@pytest.mark.parametrize("limits", [{"role": "explainer"}, {"role": "admin", "models": ["coded"]}])
def test_what_a_key_may_not_read_is_on_no_page(any_server, limits):
    decision = fresh("hidden")
    record = any_server.explain("credit", APPLICANT, decision_id=decision)
    session = session_as(any_server, **limits)
    for route in ROLES:
        if RECORD in route or "compare" in route:
            assert visit(session, route, record["id"]).status_code in (403, 404), route
        if VERSION in route and "models" in limits:
            assert visit(session, route).status_code == 403, route
    for query in (decision, record["id"]):
        assert session.get("/", params={"q": query}).status_code == 404
    assert decision not in session.text("/") + session.text("/console/records")


def test_forged_forms_are_refused(any_server):
    session, other = Session(any_server), Session(any_server)
    tokens = session.csrf, csrf_of(session.get("/console/sign-in"))
    for route in ["POST /console/sign-in", *(each for each in ROLES if each.startswith("POST"))]:
        own = tokens[route.endswith("sign-in")]
        for token, site in (("", None), ("é", None), (other.csrf, None), (own, "same-site")):
            session.csrf = token
            session.http.headers.pop("Sec-Fetch-Site", None)
            session.http.headers.update({"Sec-Fetch-Site": site} if site else {})
            response = visit(session, route)
            assert (response.status_code, "forged_request" in response.text) == (403, True), route


def test_the_cookie_is_new_private_and_not_stored(server):
    browser = server.client(None)
    form = {"csrf": csrf_of(browser.get("/console/sign-in")), "key": ADMIN_KEY}
    before = browser.cookies["whyphi_sign_in"]
    flags = set(browser.post("/console/sign-in", data=form).headers["set-cookie"].split("; ")[1:])
    assert flags == {"HttpOnly", "Path=/", "SameSite=lax"}
    assert browser.cookies[COOKIE] != before
    with server.sql() as connection:
        stored = str(connection.execute(text("SELECT * FROM sessions")).all())
    assert hash_key(browser.cookies[COOKIE]) in stored
    assert browser.cookies[COOKIE] not in stored


def test_behind_tls_the_cookie_is_secure(any_server):
    tls = {"X-Forwarded-Proto": "https"}
    url = ok(any_server.http.post("/sign-in-links", headers=tls), 201)["url"]
    assert url.startswith("https://")
    response = any_server.client(None).get(url.replace("https", "http", 1), headers=tls)
    assert "Secure" in response.headers["set-cookie"].split("; ")


def test_a_wrong_key_is_refused_and_not_repeated(any_server):
    response = Session(any_server).sign_in(key="wp_mistyped")
    assert response.status_code == 401
    assert "unknown or revoked" in response.text
    assert "wp_mistyped" not in response.text


@pytest.mark.parametrize(
    "elsewhere", ["//a.invalid", "/\\a.invalid", "https://a.invalid", "/?\r\n"]
)
def test_signing_in_leads_only_to_the_console(any_server, elsewhere):
    response = Session(any_server).sign_in(key=ADMIN_KEY, next=elsewhere)
    assert response.headers["location"] == "/"


def test_a_link_signs_in_once_with_its_makers_role(server):
    link = ok(server.client_as("explainer").post("/sign-in-links"), 201)
    assert datetime.fromisoformat(link["expires_at"]) <= datetime.now(UTC) + timedelta(minutes=15)
    token = re.search("token=(.*)", link["url"])[1]
    assert is_sent_to_sign_in(server.client(None).get("/", headers={"Cookie": f"{COOKIE}={token}"}))
    preview = server.client(None)
    assert preview.get(link["url"]).status_code == 200
    assert is_sent_to_sign_in(preview.get("/"))
    browsers = [server.client(None) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda each: follow_link(each, link["url"]).status_code, browsers))
    assert sorted(statuses) == [303, 401, 401, 401]
    winner = browsers[statuses.index(303)]
    assert (winner.get("/").status_code, winner.get("/console/audit").status_code) == (200, 403)


@pytest.mark.parametrize("ending", ["revoked", "expired", "clock stepped back"])
def test_sessions_and_links_end(server, ending):
    key = server.new_key("auditor")
    session = Session(server, key["key"])
    link = ok(server.client(key["key"]).post("/sign-in-links"), 201)
    if ending == "revoked":
        ok(server.http.delete(f"/keys/{key['id']}"), 204)
    else:
        shift = timedelta(seconds=-1) if ending == "expired" else timedelta(hours=13)
        past = (datetime.now(UTC) + shift).isoformat(timespec="seconds")
        with server.sql() as connection:
            aging = text("UPDATE sessions SET expires_at = :past WHERE key_sha256 = :key")
            connection.execute(aging, {"past": past, "key": hash_key(key["key"])})
    assert is_sent_to_sign_in(session.get("/"))
    assert follow_link(server.client(None), link["url"]).status_code == 401
