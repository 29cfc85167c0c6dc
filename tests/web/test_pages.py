"""What the pages and the report say."""

import base64
import csv
import io
import re
import uuid

import pytest

from tests.support.console import FORMULA, Session, awkward, fresh, session_as
from tests.support.examples import APPLICANT, credit, register
from tests.support.server import ok, problem
from whyphi.plots.wording import cell


def opened(session, text):
    response = session.get("/", params={"q": text})
    assert response.status_code == 303, response.text
    return response.headers["location"].removeprefix("/console/explanations/")


def record_behind(server, response):
    assert response.status_code == 303, response.text
    return ok(server.http.get(response.headers["location"].removeprefix("/console")))


def test_any_id_opens_the_decision_as_issued(server):
    decision, subject = str(uuid.uuid4()), fresh("subject")
    ids = {"decision_id": decision, "subject_id": subject}
    wrong = {"value": 99, "scale": "raw"}
    question = {"model": "credit", "row": APPLICANT, "expected_prediction": wrong}
    problem(server.http.post("/explain", json={**question, "decision_id": decision}), 409)
    issued = server.explain("credit", APPLICANT, **ids)
    derived = server.explain("credit", APPLICANT, derived_from=issued["id"])
    session = Session(server)
    for text in (decision, f" {subject}\n", issued["id"].upper()):
        assert opened(session, text) == issued["id"]
    assert opened(session, derived["id"]) == derived["id"]
    for page in ("", "/report", "/waterfall.svg"):
        warning = "not the decision as issued"
        assert warning in session.text(f"/console/explanations/{derived['id']}{page}")
        assert warning not in session.text(f"/console/explanations/{issued['id']}{page}")


def test_a_refused_request_has_a_page_that_says_so(any_server):
    wrong = {"value": 99, "scale": "raw"}
    question = {"model": "credit", "row": APPLICANT, "expected_prediction": wrong}
    refused = problem(any_server.http.post("/explain", json=question), 409)["record_id"]
    session = Session(any_server)
    for page in (
        session.text("/", q=refused),
        any_server.http.get(f"/explanations/{refused}/report").text,
    ):
        assert "No explanation was given" in page
        assert "not the expected 99" in page
    problem(any_server.http.get(f"/explanations/{refused}/waterfall.svg"), 409, "not_explained")
    assert session.get("/console/compare", params={"a": refused, "b": refused}).status_code == 409


def test_an_erased_record_has_a_page_that_says_so(any_server):
    subject = fresh("subject")
    erased = any_server.explain("credit", APPLICANT, subject_id=subject)["id"]
    ok(any_server.http.delete(f"/subjects/{subject}"))
    response = Session(any_server).get("/", params={"q": erased}, follow_redirects=True)
    assert (response.status_code, "This record was erased" in response.text) == (404, True)
    for view in ("report", "waterfall.svg"):
        problem(any_server.http.get(f"/explanations/{erased}/{view}"), 404, "erased")


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/?q=%00", 404),
        ("/?q=" + "x" * 501, 404),
        ("/console/explanations/%00", 404),
        ("/console/jobs/%00", 404),
        ("/console/jobs?cursor=%00", 422),
        ("/console/records?since=yesterday", 422),
        ("/console/models/credit/9", 404),
        ("/console/models/credit/1/importance?target=ugly", 422),
        ("/console/models/credit/1/dependence.svg?feature=height", 404),
        ("/console/nowhere", 404),
    ],
)
def test_bad_input_gets_a_page(server, path, status):
    response = Session(server).get(path)
    assert response.status_code == status
    assert response.headers["content-type"].startswith("text/html")


def test_a_bad_row_comes_back_to_its_form(any_server):
    form = {"value-0": "plenty", "value-2": "1234.5", "value-3": "rent"}
    response = Session(any_server).post("/console/models/credit/1", **form)
    assert response.status_code == 422
    assert re.search(r'role="alert".*><p>salary: ', response.text)
    assert 'name="value-2" value="1234.5"' in response.text


def _middling(rows):
    """Eleven rows, of which the sixth has every median."""
    rows = rows[:11].assign(home="rent", bonus=1500.0)
    return rows.assign(salary=sorted(rows.salary), debt=sorted(rows.debt))


@pytest.mark.parametrize(
    ("rows", "is_anonymous"),
    [
        (credit().background[:1], False),
        (credit().background[:5], False),
        (_middling(credit().background), False),
        (credit().background[:29], True),
    ],
    ids=["one", "few", "coincidence", "many"],
)
def test_typical_values_never_give_a_background_row_away(any_server, rows, is_anonymous):
    name, key = fresh("typical"), any_server.new_key("explainer")["key"]
    register(any_server, name, credit()._replace(background=rows))
    record = ok(any_server.client(key).post("/explain", json={"model": name, "row": APPLICANT}))
    page, debt = f"/console/explanations/{record['id']}", float(rows.debt.median())
    explainer, investigator = Session(any_server, key), session_as(any_server, "investigator")
    for path in (page, f"{page}/waterfall.svg"):
        assert cell(debt) in investigator.text(path)
        assert (cell(debt) in explainer.text(path)) == is_anonymous

    # These are handed on, or lead to a new record, so the role makes no difference.
    report = investigator.text(f"{page}/report")
    charts = [base64.b64decode(chart).decode() for chart in re.findall('base64,([^"]+)', report)]
    svg = any_server.http.get(f"/explanations/{record['id']}/waterfall.svg").text
    model_page = investigator.text(f"/console/models/{name}/1")
    for text in (report, *charts, svg, model_page):
        assert (cell(debt) in text) == is_anonymous
    assert (f'value="{debt}"' in model_page) == is_anonymous


def test_a_record_is_revisited_with_its_own_target_and_inline_background(any_server):
    inline = {"description": "A neighbour", "rows": [credit().row(0), credit().row(1)]}
    asked = {"explainer": "sampling", "max_evaluations": 500, "seed": 1, "scale": "probability"}
    first = any_server.explain("grades", APPLICANT, background=inline, target="fair", **asked)
    session, page = Session(any_server), f"/console/explanations/{first['id']}"
    assert "sent with the request" in session.text(page)

    job = session.post(f"{page}/exactly").headers["location"]
    ok(any_server.http.get(f"{job.removeprefix('/console')}?wait=60"))
    exact = record_behind(any_server, session.get(job))
    other = record_behind(any_server, session.post(f"{page}/against", against="1/default"))
    assert exact["explainer"]["exact"]
    assert (exact["background"], other["background"]["name"]) == (first["background"], "default")
    for record in (exact, other):
        assert (record["derived_from"], record["output"]) == (first["id"], first["output"])


def test_different_outputs_are_never_subtracted(any_server):
    raw, chance = (any_server.explain("credit", APPLICANT, scale=s) for s in ("raw", "probability"))
    session, pair = Session(any_server), {"a": raw["id"], "b": chance["id"]}
    page = session.text("/console/compare", **pair)
    assert "explain different outputs" in page
    assert "\N{MINUS SIGN} A" not in page
    assert session.get("/console/compare.svg", params=pair).status_code == 422


def test_a_batch_downloads_without_formulas(any_server):
    name = fresh("awkward")
    register(any_server, name, awkward())
    batch = {"model": name, "rows": [awkward().row(0)], "decision_id": [FORMULA]}
    sent = any_server.http.post("/explain/batch", json=batch, headers={"Prefer": "respond-async"})
    job = ok(any_server.http.get(f"{sent.headers['location']}?wait=60"))
    session = Session(any_server)
    [link] = re.findall(r'href="(\S+\.csv)"', session.text(f"/console/jobs/{job['id']}"))
    cells = [cell for line in csv.reader(io.StringIO(session.text(link))) for cell in line]
    assert sum(FORMULA in cell for cell in cells) >= 2
    assert not [cell for cell in cells if cell.startswith("=")]
