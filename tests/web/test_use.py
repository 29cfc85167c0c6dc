"""Long names, a phone's width and the keyboard alone, in Chromium."""

import zipfile
from datetime import UTC, datetime, timedelta
from functools import cache
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support.console import Session, fresh
from tests.support.examples import Example, register
from tests.support.incident import decide
from tests.support.server import ADMIN_KEY, ok
from tests.web.test_browser import enter, expect_charts, press

SHORT, LONG = (
    f"average_balance_of_all_revolving_accounts_{months}_months_before_application_x"
    for months in ("03", "12")
)
ROW = {SHORT: 2852290.25, LONG: 912345.75, "owner": True, "region": "north", "plan": 2}
# The numbers that a page draws on more than one line.
_SPLIT_NUMBERS = r"""() => {
  const split = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    if (walker.currentNode.parentElement.closest("code, pre")) continue;
    for (const found of walker.currentNode.data.matchAll(/(?<![\w-])\d[\d,.]*\d(?![\w-])/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, found.index);
      range.setEnd(walker.currentNode, found.index + found[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) split.push(found[0]);
    }
  }
  return split;
}"""
# The cells in which a long name gets only a few letters to a line.
_SQUEEZED_NAMES = """name => [...document.querySelectorAll("td")]
  .filter((cell) => cell.innerText.startsWith(name) && cell.offsetWidth < 90).length"""


@cache
def accounts():
    """Two names that differ only in the middle, a boolean, and categories that may be new."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.gamma(2, 1e6, 120).round(2) for name in (SHORT, LONG)})
    table["owner"] = rng.random(120) < 0.5
    table["region"], table["plan"] = rng.choice(["north", "south"], 120), rng.choice([1, 2], 120)
    encoder = OneHotEncoder(handle_unknown="ignore")
    model = make_pipeline(
        make_column_transformer((encoder, ["region", "plan"]), remainder="passthrough"),
        GradientBoostingClassifier(n_estimators=10, random_state=0),
    )
    model.fit(table, np.where(table[SHORT] / table[LONG] + table.owner > 1.5, "bad", "good"))
    return Example(model, table[:30], table[30:])


@pytest.fixture
def name(any_server):
    rule = {"adverse_class": "bad", "cutoff": 0.5, "changeable": {SHORT: {}}}
    name = fresh("unsecured-lending-in-northern-europe-challenger")
    register(any_server, name, accounts(), decision=rule, note="Retrained on 2026")
    return name


def test_a_row_is_explained_as_its_form_shows_it(open_page, any_server, name):
    with open_page() as page:
        enter(page, any_server)
        page.goto(f"/console/models/{name}/1")
        charts, row = page.locator("#charts"), page.locator("#row")
        row.get_by_label("region").fill("west")
        row.get_by_label("plan").fill("7")
        row.get_by_label("owner").select_option("False")
        charts.get_by_label("Class").select_option("bad")
        press(page, "Show")
        expect(charts.locator("img[src*='target=bad']")).to_have_count(4)
        charts.get_by_label("Scale").select_option("probability")
        row.get_by_role("button").dblclick()
        page.wait_for_url("**/explanations/*")
    [record] = ok(any_server.http.get("/explanations", params={"model": name}))["items"]
    assert (record["output"]["scale"], record["output"]["target"]) == ("probability", "bad")
    assert [record["values"][key] for key in ("region", "plan", "owner")] == ["west", 7, 0]


def test_a_version_shows_its_note_and_booleans_stay_booleans(any_server, name):
    version, session = ok(any_server.http.get(f"/models/{name}/versions/1")), Session(any_server)
    assert (version["note"], version["booleans"]) == ("Retrained on 2026", ["owner"])
    path = f"/console/models/{name}/1"
    listed = session.text(path).partition("<h2>Backgrounds")[2]
    for text in ("used by default", version["note"], version["source"], version["sha256"]):
        assert text in listed
    assert ">False<" in session.text(f"{path}/dependence.svg", feature="owner")
    record = f"/console/explanations/{any_server.explain(name, ROW)['id']}"
    assert ">True (typical: " in session.text(f"{record}/waterfall.svg")
    table = session.text(f"{path}/importance").partition("<table>")[2]
    assert SHORT in table
    assert LONG in table


def test_plans_and_a_bundles_page_say_what_the_record_does(any_server, name):
    row, decision, http = {**ROW, SHORT: 1e6, LONG: 1e6}, fresh("loan"), any_server.http
    issued, _ = (any_server.explain(name, row, decision_id=decision) for _ in range(2))
    asked = {"explanation": issued["id"], "changeable": {SHORT: None, "owner": {}}}
    plans = ok(http.post("/recourse", json=asked))
    with zipfile.ZipFile(
        BytesIO(http.post("/audit/export", json={"decision_id": decision}).content)
    ) as bundle:
        page = bundle.read("index.html").decode()
    session = Session(any_server)
    for text in (page, *(session.text("/", q=each["id"]) for each in (issued, plans))):
        assert "owner False instead of True" in text
    assert page.count("Outcome: adverse") == 2
    assert page.count(f"It repeats {issued['id']}, and is not the decision as issued") == 1


def test_no_page_splits_a_number_or_outgrows_the_screen(open_page, any_server, name):
    now, rows = datetime.now(UTC), accounts().rows
    ok(decide(any_server, name, rows[:45], now - timedelta(hours=1)))
    ok(decide(any_server, name, rows[45:].assign(**{SHORT: 2852290.25}), now))
    one = any_server.explain(name, ROW, interactions=3, explainer="sampling", max_evaluations=300)
    other = any_server.explain(name, accounts().row(0))
    plans = ok(any_server.http.post("/recourse", json={"explanation": one["id"]}))
    record = f"/console/explanations/{one['id']}"
    ok(any_server.http.put(f"/models/{name}/aliases/{SHORT[:60]}", json={"version": 1}))
    asked = {"cohort": {}, "version": 1}
    backtest = ok(any_server.http.post(f"/models/{name}/backtest", json=asked), 202)
    ok(any_server.http.get(f"/jobs/{backtest['id']}?wait=60"))
    with open_page() as page:
        enter(page, any_server)
        for path in (
            record,
            f"{record}/report?recourse={plans['id']}",
            f"/console/explanations/{plans['id']}",
            f"/console/compare?a={one['id']}&b={other['id']}",
            f"/console/models/{name}/1/document",
            f"/console/traffic/{name}",
            f"/console/traffic/{name}/records?player={SHORT}",
            "/console/models",
            "/console/jobs",
            f"/console/jobs/{backtest['id']}",
            "/console/audit",
        ):
            page.goto(path)
            page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
            for width in (320, 660, 1280):  # a printed page is about 660 wide
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate(_SPLIT_NUMBERS) == [], (path, width)
                fits = page.evaluate("document.documentElement.scrollWidth <= innerWidth")
                assert fits, (path, width)
                assert not page.evaluate(_SQUEEZED_NAMES, SHORT), (path, width)


def tab_to(page, target):
    """Press Tab until the element has the focus."""
    expect(target).to_be_visible()
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reached {target}")


def test_the_keyboard_alone_leads_from_an_id_through_a_mistake_to_a_comparison(
    open_page, any_server, name
):
    any_server.explain(name, ROW, decision_id=(decision := fresh("loan")))
    with open_page("phone") as watched:
        page = watched.context.new_page()  # a watched page would report the 422
        page.goto("/")
        for field, text in (("key", ADMIN_KEY), ("q", decision)):
            expect(page.locator(f"[name={field}]")).to_be_focused()
            page.keyboard.type(f"{text}\n")
        tab_to(page, page.get_by_role("link", name="Skip to the content"))
        page.keyboard.press("Enter")
        tab_to(page, page.locator("#what-if summary"))
        page.keyboard.type("\n")
        field = page.locator("#what-if").get_by_label(SHORT)
        tab_to(page, field)
        page.keyboard.type("12k\n")
        expect(page.get_by_role("alert")).to_be_focused()
        expect(page.get_by_role("alert")).to_be_in_viewport()
        page.keyboard.press("Tab")
        expect(field).to_be_focused()
        page.keyboard.type("12000\n")
        expect(page.locator("h1")).to_have_text("Compare two explanations")
        expect_charts(page, 1)
