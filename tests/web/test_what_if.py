"""Editing a record's row and finding plans, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.console import fresh, session_as
from tests.support.examples import APPLICANT, credit, register
from tests.support.server import ok, problem
from tests.web.test_browser import enter, press

RULE = {"adverse_class": "bad", "cutoff": 0.55}


def newest(server, decision):
    return ok(server.http.get("/explanations", params={"decision_id": decision}))["items"][-1]


def test_a_row_is_edited_and_a_plan_is_tried_and_reported(open_page, any_server):
    server, name, decision = any_server, fresh("loans"), fresh("loan")
    rule = {**RULE, "changeable": {"debt": {"direction": "down", "step": 50}}}
    register(server, name, credit(), decision=rule)
    issued = server.explain(name, APPLICANT, decision_id=decision, target="bad")
    here = f"/console/explanations/{issued['id']}"
    with open_page() as page:
        enter(page, server)
        page.goto(here)
        page.get_by_text("What if?").click()
        page.locator("#what-if").get_by_label("debt").fill("2000")
        page.locator("#what-if").get_by_label("home").select_option("own")
        press(page, "Explain the copy")
        expect(page.locator("tbody tr")).to_have_count(4)
        derived, edited = newest(server, decision), {**APPLICANT, "debt": 2000, "home": "own"}
        assert (derived["values"], derived["derived_from"]) == (edited, issued["id"])
        risk = credit().model.predict_proba(credit().frame(edited))[0, 0]
        assert derived["probability"] == pytest.approx(risk)
        before, after = page.locator(".halves section").all()
        expect(before).to_contain_text("adverse", ignore_case=True)
        expect(after).to_contain_text("favourable", ignore_case=True)
        expect(after).to_contain_text(f"{risk:.1%}")

        page.goto(here)
        page.get_by_text("Which features may change").click()
        page.locator("#plans").get_by_label("salary").select_option("up")
        press(page, "Find plans")
        expect(page.locator("#plans")).to_contain_text("neither advice nor a promise")
        [found] = ok(server.http.get("/recourse", params={"explanation": issued["id"]}))["items"]
        to = next(p["changes"]["debt"]["to"] for p in found["plans"] if [*p["changes"]] == ["debt"])
        words = f"debt {to:,} instead of 14,000.5"
        expect(page.locator("#plans li")).to_have_count(len(found["plans"]))
        page.locator("#plans li", has_text=words).get_by_role("button").click()
        expect(page.locator(".halves section").last).to_contain_text("favourable", ignore_case=True)
        assert newest(server, decision)["values"] == {**APPLICANT, "debt": to}

        page.goto(here)
        page.get_by_role("link", name="Report with these plans").click()
        expect(page.locator("body")).to_contain_text(words)
        page.goto(f"/?q={found['id']}")
        press(page, "Replay")
        expect(page.get_by_role("status")).to_contain_text("The replay matches")

    other = server.explain(name, APPLICANT)["id"]
    problem(server.http.get(f"/explanations/{other}/report?recourse={found['id']}"), 404)
    assert words in server.http.get(f"/explanations/{found['id']}/report").text
    seen = session_as(server, "auditor").text(here)
    assert words in seen
    assert "Find plans" not in seen
    assert "Explain the copy" not in seen
