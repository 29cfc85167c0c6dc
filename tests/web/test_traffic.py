"""The timeline of a model's traffic, and the way from a finding to its records."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.console import MARKUP, Session, awkward, fresh, session_as
from tests.support.examples import credit, register
from tests.support.incident import RULE, decide, incident
from tests.support.server import ok
from tests.web.test_browser import enter, expect_charts, press

NOON = datetime(2020, 5, 4, 12, tzinfo=UTC)


@pytest.mark.parametrize("screen", ["laptop", "phone"])
def test_a_models_page_leads_from_what_moved_to_a_record(open_page, any_server, screen):
    name, _, broken = incident(any_server)
    with open_page(screen) as page:
        enter(page, any_server, any_server.new_key("investigator", models=[name])["key"])
        page.goto(f"/console/models/{name}/1")
        expect(page.locator(".headline")).to_contain_text("salary is missing in 67% of rows")
        expect(page.locator(".timeline a")).to_have_count(4 * 2)
        page.get_by_text("Importance and dependence in the current period").click()
        page.wait_for_url("**#charts")
        expect_charts(page, 2)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        page.get_by_role("row", name="salary Shifted").get_by_role("link").click()
        expect(page.locator("h1")).to_have_text(f"{name} 40 decisions")
        gaps = {each["decision_id"] for row, each in enumerate(broken) if row % 3}
        assert set(page.locator("td.lead a").all_inner_texts()) == gaps
        page.locator("td.lead a").first.click()
        expect(page.locator("main")).to_contain_text("This row has no value for salary")

        page.goto(f"/console/traffic/{name}?view=alert")
        page.get_by_text("Choose any two periods").click()
        page.get_by_label("Baseline from").fill("2020-01-01T00:00")
        page.get_by_label("Baseline before").fill("2020-01-02T00:00")
        press(page, "Compare")
        expect(page.locator(".headline")).to_contain_text("the baseline has 0 decisions")


def test_periods_are_by_the_time_of_the_decision_and_of_one_version(server):
    name, rows, session = fresh("loans"), credit().rows, Session(server)
    path = f"/console/traffic/{name}"
    register(server, name, credit())
    assert "No decision has been recorded yet" in session.text(path)
    register(server, name, credit())
    for hours, count, version in [(-2, 40, 1), (-1, 60, 2), (-1, 20, 1), (0, 5, 2), (10**6, 1, 2)]:
        ok(decide(server, name, rows[:count], NOON + timedelta(hours=hours), version=version))
    page = session.text(path)
    # The last hour has too few decisions to stand alone.
    assert "Current: 2020-05-04 11:00 to 13:00" in page
    assert "Baseline: 2020-05-04 10:00 to 11:00" in page
    assert "leaves out 20 decisions" in page
    assert "versions 1 and 2" in page
    assert "11:00 to 12:00: 80<" in page
    link = html.unescape(re.search(r'href="([^"]*)">65<', page)[1])
    first, second = session.text(link), session.text(f"{link}&page=2")
    found = re.findall(r"/console/explanations/([\w-]+)", first + second)
    assert len(set(found)) == len(found) == 65
    assert "low 5, high 80" in page
    assert "Next page" in first
    assert "Next page" not in second

    assert "Current: " in session.text(path, version=" 2 ")
    assert 'value="channel:none"' in session.text(path, tag="channel:none")
    for query in ({"since": "2020-01-01"}, {"tag": "web"}, {"until": "0001-01-01T00:00+10:00"}):
        assert session.get(path, params=query).status_code == 422
    other = session_as(server, "auditor", models=["credit"])
    for part in ("", "/records", "/bars.svg", "/dependence.svg"):
        assert other.get(path + part).status_code == 403


def test_one_decision_of_another_scale_does_not_take_over_the_timeline(any_server):
    name, rows = fresh("loans"), credit().rows
    register(any_server, name, credit())
    ok(decide(any_server, name, rows[:40], NOON))
    ok(decide(any_server, name, rows[:1], NOON + timedelta(hours=1), scale="probability"))
    assert "<p>Mean log-odds" in Session(any_server).text(f"/console/traffic/{name}")


def test_a_large_backtests_page_lists_who_would_flip(any_server):
    name, http = fresh("loans"), any_server.http
    for cutoff in (0.5, 0.6):
        register(any_server, name, credit(), decision=RULE | {"cutoff": cutoff})
    rows = credit().rows.sample(1001, replace=True, random_state=0)
    issued = ok(decide(any_server, name, rows, NOON, version=1))["results"]
    job = ok(http.post(f"/models/{name}/backtest", json={"cohort": {}, "version": 2}), 202)
    assert ok(http.get(f"/jobs/{job['id']}?wait=60"))["result"] is None  # it is too large
    page = Session(any_server).text("/", q=job["id"])
    flips = [each["id"] for each in issued if 0.5 <= each["decision_score"] < 0.6]
    assert flips
    assert re.findall(r"/console/explanations/([\w-]+)", page) == flips
    assert f"{len(flips)} to favourable" in page
    assert "tag good" not in page


def test_a_chart_of_a_sample_says_so_and_names_stay_text(any_server):
    name, session = fresh("awkward"), Session(any_server)
    register(any_server, name, awkward())
    rows = awkward().rows.sample(520, replace=True, random_state=0)
    ok(decide(any_server, name, rows[:260], NOON))
    ok(decide(any_server, name, rows[260:].assign(**{MARKUP: 9.0}), NOON + timedelta(hours=1)))
    path = f"/console/traffic/{name}"
    page = session.text(path)
    link = html.unescape(re.search(r'href="([^"]*)">Records', page.partition("What moved")[2])[1])
    assert "value=9" in link
    assert "260 decisions" in (listed := session.text(link))
    assert "<script>alert" not in page + listed
    assert "Rows: all 520 decisions" in session.text(f"{path}/bars.svg")
    assert "a sample of 500, from all 520" in session.text(f"{path}/dependence.svg", feature=MARKUP)
    assert session.get(f"{path}/dependence.svg?feature=none").status_code == 404
