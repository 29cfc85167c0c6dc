"""Forms and lists over plain HTTP: repeated presses, mistakes, pasted ids and paging."""

import html
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsRegressor

from tests.support.console import Session, csrf_of, fresh, session_as
from tests.support.examples import APPLICANT, Example, credit, grades, neighbours, register
from tests.support.server import ADMIN_KEY, Server, eventually, ok
from tests.web.test_pages import opened, record_behind

ROW = {"value-0": "21000", "value-2": "14000.5", "value-3": "rent"}
AS_JOB = {"Prefer": "respond-async"}


def alert_of(response, status=422):
    assert response.status_code == status, response.text
    found = re.search(r'role="alert".*?>(.*?)</div>', response.text, re.DOTALL)
    return html.unescape(re.sub("<.*?>", "", found[1]))


def links_to_records(page):
    return re.findall(r'class="lead"><a href="/console/explanations/([\w-]+)"', page)


def neighbour(page, which):
    found = re.search(f'rel="{which}" href="([^"#]*)', page)
    return found and html.unescape(found[1])


def finished(server, job):
    return ok(server.http.get(f"/jobs/{job['id']}?wait=60"))


def register_wide(server, width):
    """A black box's name, and a row for it."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(12, width))).add_prefix("f")
    wide = Example(KNeighborsRegressor().fit(table, table.f0), table[:2], table[2:])
    register(server, name := fresh("wide"), wide)
    return name, wide.row(0)


def test_a_double_press_makes_one_record(server):
    name, session = fresh("loans"), Session(server)
    register(server, name, credit())
    path = f"/console/models/{name}/1"

    def form():
        return {**ROW, "page-id": re.search(r'"page-id" value="(\w+)"', session.text(path))[1]}

    first = form()
    with ThreadPoolExecutor(2) as pool:
        presses = pool.map(lambda _: session.post(path, **first).headers["location"], range(2))
    assert len(set(presses)) == 1
    session.post(path, **first | {"value-0": "22000"})
    session.post(path, **form())
    assert len(ok(server.http.get("/explanations", params={"model": name}))["items"]) == 3


def test_exact_values_and_pairs_are_computed_once_and_then_linked(any_server):
    asked = {"explainer": "permutation", "max_evaluations": 2000, "decision_id": fresh("loan")}
    estimate = any_server.explain("neighbours", neighbours().row(0), **asked)
    session, page = Session(any_server), f"/console/explanations/{estimate['id']}"
    any_server.explain(
        "neighbours", neighbours().row(1), derived_from=estimate["id"], explainer="exact"
    )
    assert "Compute exactly" in session.text(page)
    job, _ = (session.post(f"{page}/exactly").headers["location"] for _ in range(2))
    exact = finished(any_server, {"id": job.rpartition("/")[2]})["result"]
    pairs, again = (record_behind(any_server, session.post(f"{page}/pairs")) for _ in range(2))
    assert pairs == again
    assert session.post(f"{page}/pairs").headers["location"].endswith(f"{pairs['id']}#pairs")
    found = any_server.http.get("/explanations", params={"decision_id": asked["decision_id"]})
    assert len(ok(found)["items"]) == 4
    shown = session.text(page)
    assert f'{exact["id"]}">Exact values' in shown
    assert f'{pairs["id"]}#pairs">Pairs' in shown
    assert "Compute exactly" not in shown


def test_what_is_too_large_to_compute_exactly_is_not_offered(any_server):
    name, row = register_wide(any_server, 50)
    record = any_server.explain(name, row, explainer="permutation", max_evaluations=2000)
    session, page = Session(any_server), f"/console/explanations/{record['id']}"
    shown = eventually(lambda: "not ready" not in (text := session.text(page)) and text)
    assert "too large to compute exactly" in shown
    assert "Compute exactly" not in shown
    assert "model evaluations" in alert_of(session.post(f"{page}/exactly"), 413)


def test_two_tabs_can_both_sign_in_and_keep_their_forms(any_server):
    browser, wanted = any_server.client(None), ["/console/jobs", "/console/models"]
    tabs = [csrf_of(browser.get(path, follow_redirects=True)) for path in wanted]
    tokens = []
    for csrf, path in zip(tabs, wanted, strict=True):
        form = {"csrf": csrf, "key": ADMIN_KEY, "next": path}
        page = browser.post("/console/sign-in", data=form, follow_redirects=True)
        assert (page.status_code, page.url.path) == (200, path)
        tokens.append(csrf_of(page))
    assert browser.post("/console/models/credit/1", data={"csrf": tokens[0], **ROW}).is_redirect

    # Another key is another session, which the old one's forms can't use.
    browser.post("/console/sign-in", data={**form, "key": any_server.new_key("explainer")["key"]})
    assert browser.get("/console/audit").status_code == 403
    assert browser.post("/console/sign-out", data={"csrf": tokens[0]}).status_code == 403


def test_the_public_url_decides_links_cookies_and_origins(tmp_path):
    public = "https://whyphi.example.com"
    with Server(tmp_path / "data", public_url="https://WhyPhi.example.com:443/") as server:
        assert ok(server.http.post("/sign-in-links"), 201)["url"].startswith(f"{public}/console/")
        assert server.http.get("/models/?a=1").headers["location"] == "/models?a=1"
        form = server.client(None).get("/console/sign-in")
        cookie, *flags = form.headers["set-cookie"].split("; ")
        assert "Secure" in flags

        def sign_in(origin):
            data = {"csrf": csrf_of(form), "key": ADMIN_KEY}
            headers = {"Cookie": cookie, "Origin": origin}
            return server.client(None).post("/console/sign-in", data=data, headers=headers)

        assert "Secure" in sign_in(public).headers["set-cookie"].split("; ")
        refused = sign_in("https://other.example.com")
        assert (refused.status_code, public in refused.text) == (403, True)


def test_a_pasted_id_is_found_unless_its_spaces_are_another_id(server):
    subject, session = fresh("subject"), Session(server)
    plain = server.explain("credit", APPLICANT, subject_id=subject)["id"]
    spaced = server.explain("credit", APPLICANT, subject_id=f" {subject}")["id"]
    for text, wanted in ((f"{subject} ", plain), (f" {subject}", spaced)):
        found = session.text("/console/records", subject_id=text, version=" 1")
        assert links_to_records(found) == [wanted]
        assert wanted in session.text("/console/compare", a=text, b=text)
        bundle = zipfile.ZipFile(
            BytesIO(session.post("/console/audit/export", subject_id=text).content)
        )
        assert re.findall(f"{plain}|{spaced}", bundle.read("index.html").decode()) == [wanted]
    listed = session.post("/console/audit/export", subject_id=f"{subject} ", preview="1")
    assert links_to_records(session.text(listed.headers["location"])) == [plain]
    erasure = session.post("/console/audit/erase", subject_id=f"{subject} ", confirm="erase")
    assert "with the spaces around it" in alert_of(erasure)
    ok(server.http.get(f"/explanations/{plain}"))


def test_an_id_with_several_meanings_gives_a_choice(server):
    shared, twice, session = fresh("id"), fresh("loan"), Session(server)
    decision = server.explain("credit", APPLICANT, decision_id=shared, subject_id=fresh("a"))["id"]
    subject = server.explain("credit", APPLICANT, decision_id=fresh("b"), subject_id=shared)["id"]
    as_decision, as_subject = session.text("/", q=shared).split(f"<h3>Subject {shared}")
    assert (links_to_records(as_decision), links_to_records(as_subject)) == ([decision], [subject])
    choice = html.unescape(session.text("/console/compare", a=shared, b=decision))
    assert re.findall(rf'compare\?a=([\w-]+)&b={decision}"', choice) == [decision, subject]

    first, _ = (server.explain("credit", APPLICANT, decision_id=twice)["id"] for _ in range(2))
    assert opened(session, twice) == first
    other = server.explain("grades", APPLICANT, decision_id=twice)["id"]
    assert links_to_records(session.text("/", q=twice)) == [first, other]


def test_a_batchs_id_lists_its_first_rows_and_offers_them_all(any_server):
    body = {"model": "credit", "rows": [APPLICANT] * 25}
    batch = ok(any_server.http.post("/explain/batch", json=body))
    ids, session = [each["id"] for each in batch["results"]], Session(any_server)
    page = session.text("/", q=f"{batch['id']} ")
    assert "A batch of 25 rows" in page
    assert links_to_records(page) == ids[:20]
    table = session.get(re.search(r'href="([^"]*\.csv)"', page)[1])
    assert pd.read_csv(BytesIO(table.content))["id"].tolist() == ids
    assert (
        session_as(any_server, "explainer").get("/", params={"q": batch["id"]}).status_code == 404
    )


def test_rows_with_different_predicted_classes_can_be_compared(any_server):
    predicted = grades().model.predict(grades().rows)
    one, other = (
        any_server.explain("grades", grades().row(list(predicted).index(label)), target=label)
        for label in ("good", "bad")
    )
    session, sides = Session(any_server), {"a": one["id"], "b": other["id"]}
    assert "Explain B as the" in session.text("/console/compare", **sides)
    assert "Explain B" not in session_as(any_server, "auditor").text("/console/compare", **sides)
    location = session.post("/console/compare/match", side="b", **sides).headers["location"]
    assert "B \N{MINUS SIGN} A" in session.text(location)
    new = ok(any_server.http.get(f"/explanations/{location.rpartition('b=')[2]}"))
    assert (new["derived_from"], new["values"]) == (other["id"], other["values"])
    assert new["output"] == one["output"]


def test_a_comparison_shows_a_change_that_rounding_would_hide(any_server):
    a, b = (
        any_server.explain("credit", {**APPLICANT, "debt": x})["id"] for x in (852290.25, 852290.4)
    )
    page = Session(any_server).text("/console/compare", a=a, b=b)
    assert {"852290.25", "852290.4"} <= set(re.findall(r">([\d.]+)<", page))


def test_a_buttons_address_opens_its_page(any_server):
    session = Session(any_server)
    record = f"/console/explanations/{any_server.explain('credit', APPLICANT)['id']}"
    for page, button in ((record, "replay"), ("/console/audit", "verify")):
        assert session.get(f"{page}/{button}").headers["location"] == page
    assert session.get(f"{record}/nothing").status_code == 404


def test_a_mistake_stays_in_its_form_and_in_its_words(any_server):
    session = Session(any_server)
    for query, words in [
        ({"tag": "web"}, "Tag: Write it as name:value."),
        ({"version": "live"}, "Version: An alias needs “Model”."),
        (
            {"since": "2026-02-01T00:00", "until": "2026-01-01T00:00"},
            "Before: It must be later than “From”.",
        ),
    ]:
        page = session.get("/console/records", params=query)
        assert alert_of(page) == words
        assert f'value="{[*query.values()][-1]}" aria-invalid' in page.text

    assert alert_of(session.post("/console/audit/export")).startswith("Give a “Decision id”, a")
    nothing = session.post("/console/audit/export", subject_id="nobody")
    assert "nothing to export" in alert_of(nothing, 404)
    assert nothing.text.count('value="nobody"') == 1  # and so not in the form that erases
    assert "Earlier checkpoint: " in alert_of(session.post("/console/audit/verify", checkpoint="x"))

    record = f"/console/explanations/{any_server.explain('credit', APPLICANT)['id']}"
    edited = session.post(f"{record}/edited", **ROW | {"value-0": "12k"})
    assert alert_of(edited).startswith("salary: ")
    assert 'id="what-if" open' in edited.text
    assert 'value="12k"' in edited.text


def test_a_list_has_a_count_and_leads_both_ways(server):
    name, session = fresh("loans"), Session(server)
    register(server, name, credit())
    ok(server.http.post("/explain/batch", json={"model": name, "rows": [APPLICANT] * 5}))
    pages = [session.text("/console/records", model=name, limit=2)]
    while following := neighbour(pages[-1], "next"):
        pages.append(session.text(following))
    spans = [re.search(r"\d to \d of \d records", page)[0] for page in pages]
    assert spans == [f"{span} of 5 records" for span in ("1 to 2", "3 to 4", "5 to 5")]
    page = pages.pop()
    while previous := neighbour(page, "prev"):
        page = session.text(previous)
        assert links_to_records(page) == links_to_records(pages.pop())
    assert not pages
    assert re.search(r"\d acts<", session.text("/console/audit"))


def test_a_batch_job_says_how_many_rows_failed_and_whose_it_is(server):
    key, bad = server.new_key("investigator"), {**APPLICANT, "salary": "plenty"}
    session = Session(server, key["key"])
    register(server, name := fresh("loans"), credit())
    for rows, words in (([bad] * 3, "Every row failed"), ([bad, APPLICANT], "1 row failed")):
        batch = {"model": name, "rows": rows}
        job = ok(server.client(key["key"]).post("/explain/batch", json=batch, headers=AS_JOB), 202)
        job = finished(server, job)
        assert job["rows"] == {"total": len(rows), "recorded": len(rows), "failed": rows.count(bad)}
        assert job["caller"] == {"id": key["id"], "name": "investigator"}
        for page in (session.text("/", q=f"{job['id']} "), session.text("/console/jobs")):
            line = next(part for part in page.split("<tr>") if job["id"] in part)
            assert words in line
            assert "by investigator" in line
            assert "Succeeded" not in line
    assert "2 jobs<" in session.text("/console/jobs", model=name)


def test_a_cancelled_batch_offers_the_rows_that_it_recorded(any_server):
    batch = {"model": "neighbours", "rows": [neighbours().row(0)] * 2000, "explainer": "exact"}
    job = ok(any_server.http.post("/explain/batch", json=batch), 202)
    path = f"/jobs/{job['id']}"
    try:
        eventually(lambda: ok(any_server.http.get(path))["rows"]["recorded"], 120)
    finally:
        recorded = ok(any_server.http.delete(path))["rows"]["recorded"]
    session = Session(any_server)
    assert f"Download the {recorded:,} recorded row" in session.text(f"/console{path}")
    table = session.text(f"/console{path.replace('jobs', 'batches')}.csv")
    assert len(table.splitlines()) == 1 + recorded


def test_only_its_caller_is_offered_to_cancel_a_job_and_that_erases_no_record(any_server):
    name, row = register_wide(any_server, 26)  # minutes of work, so no row is recorded
    session, other = Session(any_server), session_as(any_server, "investigator")
    batch = {"model": name, "rows": [row], "explainer": "exact"}
    job = ok(any_server.http.post("/explain/batch", json=batch), 202)
    path = f"/console/jobs/{job['id']}"
    try:
        assert ">Cancel<" in session.text(path)
        assert ">Cancel<" not in other.text(path)
    finally:
        session.post(f"{path}/cancel")
    assert "Download" not in session.text(path)
    latest = re.search(r'class="lead">(.*?)<', session.text("/console/audit"))[1]
    assert latest == "Job ended before it recorded a row"
