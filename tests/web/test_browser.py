"""The paths of an on-call engineer, a backend's developer and an auditor, in Chromium."""

import json
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.console import DOLLARS, FORMULA, MARKUP, QUOTED, awkward, fresh
from tests.support.examples import APPLICANT, CATALOGUE, credit, neighbours, register
from tests.support.server import ADMIN_KEY, ok


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def enter(page, server, key=ADMIN_KEY):
    page.goto(ok(server.client(key).post("/sign-in-links"), 201)["url"])
    press(page, "Sign in")
    page.get_by_role("searchbox").wait_for()


def find(page, text):
    page.get_by_role("searchbox").fill(text)
    page.get_by_role("searchbox").press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def expect_charts(page, count):
    expect(page.locator(".chart img")).to_have_count(count)
    for image in page.locator(".chart img").all():
        expect(image).to_have_js_property("complete", True)
        drawn = image.evaluate("image => image.naturalWidth")
        assert 0 < drawn < 500 if page.viewport_size["width"] < 500 else drawn > 500


def test_an_engineer_goes_from_an_alert_to_the_cause(open_page, any_server):
    server, name, decision = any_server, fresh("loans"), fresh("loan")
    register(server, name, credit(), reasons=CATALOGUE)
    recent = credit()._replace(background=credit().rows[:40])
    register(server, name, recent, reasons=CATALOGUE)
    issued = server.explain(name, APPLICANT, decision_id=decision, reasons=2)
    with open_page() as page:
        page.goto(f"/?q={decision}")
        sign_in(page, server.new_key("investigator")["key"])
        expect(page.locator("h1")).to_have_text(f"Decision {decision} As issued")
        expect(page.locator(".figures")).to_contain_text(f"{issued['probability']:.1%}")
        expect(page.locator(".figures")).to_contain_text("log-odds")
        expect(page.locator(".reasons li").first).to_contain_text(issued["reasons"][0]["text"])
        expect_charts(page, 1)

        press(page, "Replay")
        expect(page.get_by_role("status")).to_contain_text("The replay matches")

        page.get_by_label("Another version or background").select_option("2/default")
        press(page, "Explain")
        expect(page.locator("h1")).to_have_text(f"Decision {decision} Recomputed")
        expect(page.locator(".sentence")).to_contain_text("version 2")
        derived = ok(server.http.get(f"/explanations/{page.url.rpartition('/')[2]}"))
        assert derived["derived_from"] == issued["id"]

        page.get_by_role("link", name="compare the two").click()
        expect(page.locator("tbody tr")).to_have_count(4)
        expect_charts(page, 1)

        find(page, decision)
        expect(page).to_have_url(f"/console/explanations/{issued['id']}")
        expect(page.locator(".history li")).to_have_count(2)


def test_an_estimate_is_computed_exactly_and_a_long_job_is_cancelled(open_page, any_server):
    server, row = any_server, neighbours().row(0)
    estimate = server.explain("neighbours", row, explainer="permutation", max_evaluations=2000)
    with open_page() as page:
        enter(page, server)
        find(page, estimate["id"])
        expect(page.locator(".sentence")).to_contain_text("estimated from")
        press(page, "Compute exactly")
        expect(page.locator("h1")).to_contain_text("Recomputed")
        expect(page.locator(".sentence")).to_contain_text("exact explainer (by full enumeration)")
        expect(page.get_by_role("button", name="Compute exactly")).to_have_count(0)

        rows = [{**row, "f0": place / 1000} for place in range(2000)]
        request = {"model": "neighbours", "rows": rows, "explainer": "exact"}
        job = ok(server.http.post("/explain/batch", json=request), 202)
        try:
            page.get_by_role("link", name="Jobs").click()
            line = page.locator("tr", has=page.locator(f"a[href$='{job['id']}']"))
            shown = line.locator("progress").get_attribute("value")
            expect(line.locator("progress")).not_to_have_attribute("value", shown)
            expect(line.get_by_role("button", name="Cancel")).to_be_visible()
            line.get_by_role("link").click()
            expect(page.locator("h1")).to_contain_text("Running")
            press(page, "Cancel")
            expect(page.locator("h1")).to_contain_text("Cancelled")
            assert ok(server.http.get(f"/jobs/{job['id']}"))["status"] == "cancelled"
        finally:
            server.http.delete(f"/jobs/{job['id']}")


def test_a_developer_tries_a_row_and_takes_it_to_a_shell(open_page, any_server):
    key = any_server.new_key("explainer")["key"]
    with open_page() as page:
        enter(page, any_server, key)
        page.get_by_role("link", name="Models").click()
        page.get_by_role("link", name="coded", exact=True).click()
        expect_charts(page, 2)  # and none that shows rows
        typical = float(page.get_by_label("debt").input_value())
        assert abs((credit().background.debt < typical).mean() - 0.5) < 0.05

        page.get_by_label("salary").fill("21000")
        page.get_by_label("bonus").fill("")
        page.get_by_label("debt").fill("14000.5")
        page.get_by_label("home").select_option("rent")
        press(page, "Explain")
        expect(page.locator(".reasons")).to_contain_text("Debt too high")
        press(page, "Copy as curl")
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        answer = run_in_shell(page.evaluate("navigator.clipboard.readText()"), key)
        assert answer["derived_from"] == page.url.rpartition("/")[2]
    assert answer["values"] == APPLICANT
    assert answer["phi"] == any_server.explain("coded", APPLICANT)["phi"]


def run_in_shell(command, key, **variables):
    environment = {"PATH": os.environ["PATH"], "WHYPHI_KEY": key, **variables}
    return json.loads(subprocess.check_output(["sh", "-c", command], env=environment))


def test_an_auditor_checks_prints_and_exports(open_page, any_server, tmp_path):
    server, subject = any_server, fresh("customer")
    first, second = (
        server.explain("coded", row, subject_id=subject, decision_id=fresh("loan"), reasons=3)
        for row in (APPLICANT, credit().row(1))
    )
    with open_page() as page:
        page.goto("/")
        sign_in(page, server.new_key("auditor")["key"])
        find(page, subject)
        expect(page.locator("tbody tr")).to_have_count(2)
        page.get_by_role("link", name=first["decision_id"]).click()
        press(page, "Replay")
        expect(page.get_by_role("status")).to_contain_text("The replay matches")
        page.get_by_role("link", name="Report").click()
        expect_charts(page, 1)

        page.goto("/console/audit")
        press(page, "Verify")
        expect(page.get_by_role("status")).to_contain_text("The chain is intact")
        page.get_by_label("Subject id").fill(subject)
        with page.expect_download() as download:
            press(page, "Export")
        with zipfile.ZipFile(download.value.path()) as bundle:
            exported = bundle.read("records.jsonl").decode()
        assert first["id"] in exported
        assert second["id"] in exported

        page.get_by_role("link", name="Records", exact=True).click()
        page.get_by_label("Decision id").fill(second["decision_id"])
        page.get_by_label("From (UTC)").fill("2020-01-01T00:00")
        press(page, "Search")
        expect(page.locator("tbody tr")).to_have_count(1)
        press(page, "Sign out")
        expect(page.get_by_label("API key")).to_be_visible()

        # The report stands alone: with no session, and no address to load anything from.
        page.goto("about:blank")
        page.set_content(server.http.get(f"/explanations/{first['id']}/report").text)
        expect_charts(page, 1)
        expect(page.locator("header")).to_have_css("border-bottom-width", "2px")
        for text in (first["reasons"][0]["text"], first["model"]["sha256"], "They are not causes"):
            expect(page.locator("body")).to_contain_text(text)


@pytest.mark.parametrize("screen", ["laptop", "phone"])
def test_awkward_names_stay_text_and_within_the_screen(open_page, any_server, screen):
    server, name, decision = any_server, fresh("awkward"), fresh(MARKUP + QUOTED) + "w" * 200
    codes = {player: {"code": player, "text": player} for player in awkward().background}
    reasons = {"adverse_class": MARKUP, "codes": codes}
    register(server, name, awkward(), background={"description": QUOTED}, reasons=reasons)
    row = {MARKUP: 2.0, DOLLARS: 2.0, FORMULA: 0.0, QUOTED: DOLLARS}
    issued = server.explain(name, row, decision_id=decision, subject_id=QUOTED, reasons=4)
    record = f"/console/explanations/{issued['id']}"
    with open_page(screen) as page:
        enter(page, server)
        for path, charts in {
            "/": 0,
            "/console/records": 0,
            f"/console/compare?a={issued['id']}&b={issued['id']}": 1,
            f"{record}/report": 1,
            record: 1,
            f"/console/models/{name}/1": 4,
        }.items():
            page.goto(path)
            expect_charts(page, charts)
            expect(page.locator("body")).to_contain_text(MARKUP)
            assert page.locator("body script, img[src=x]").count() == 0
            page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path

        with page.expect_response(lambda response: "feature=%22" in response.url) as chart:
            page.locator("[data-chart]").select_option(QUOTED)
        assert DOLLARS in chart.value.text()
        assert ("narrow" in chart.value.url) == (screen == "phone")

        page.goto(record)
        answer = run_in_shell(page.locator("#curl").text_content(), ADMIN_KEY)
    assert answer["values"] == row


def test_the_manuals_commands_work(open_page, any_server):
    manual = (Path(__file__).parents[2] / "docs" / "console.md").read_text()
    link, importance = (
        run_in_shell(command, ADMIN_KEY, WHYPHI_URL=any_server.url)
        for command in re.findall("```sh\n(.*?)```", manual, re.DOTALL)
    )
    assert set(importance["importance"]) == set(APPLICANT)
    with open_page() as page:
        page.goto(link["url"])
        press(page, "Sign in")
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def test_the_api_docs_need_no_internet(open_page):
    with open_page() as page:
        page.goto("/docs")
        expect(page.get_by_text("/explain/batch", exact=True)).to_be_visible()
