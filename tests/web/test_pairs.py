"""The console's views of pairs: a record's strongest, a model's heat map, and partners' colours."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.console import fresh, session_as
from tests.support.examples import APPLICANT, credit, register
from tests.support.oracle import brute_force_pairs
from tests.web.test_browser import enter, expect_charts, press


def texts(svg):
    return re.findall(r">([^<>]+)</text>", svg)


def test_the_heat_map_and_the_partner_are_those_of_the_definition(any_server):
    (model, rows, _), name = credit(), fresh("pairs")
    rows = rows[:10]
    register(any_server, name, credit()._replace(background=rows))
    indices = [brute_force_pairs(model.decision_function, rows[i : i + 1], rows) for i in range(10)]
    means = np.abs(indices).mean(axis=0)
    first, second = rows.columns[list(np.unravel_index(means.argmax(), means.shape))]
    session, here = session_as(any_server, "investigator"), f"/console/models/{name}/1"
    shown = texts(session.text(f"{here}/pairs.svg"))
    at = shown.index(first)
    assert shown[at + 1] == second
    assert float(shown[at + 2]) == pytest.approx(means.max(), rel=0.03)
    for feature, line in zip(rows, means, strict=True):
        colours = [
            text
            for text in texts(session.text(f"{here}/dependence.svg", feature=feature))
            if "Colour" in text
        ]
        partner = rows.columns[line.argmax()]
        assert colours == [f"Colour: {partner}, its strongest partner"] * bool(line.max() > 1e-9)


def test_an_engineer_finds_a_records_pairs(open_page, any_server):
    issued = any_server.explain("credit", APPLICANT)
    best = any_server.explain("credit", APPLICANT, interactions=1)["interactions"]["pairs"][0]
    with open_page() as page:
        enter(page, any_server)
        page.goto(f"/console/explanations/{issued['id']}")
        press(page, "Find pairs")
        card = page.locator("section", has=page.get_by_role("heading", name="Strongest pairs"))
        expect(card.locator("td").first).to_have_text(" and ".join(best["players"]))
        expect(page.get_by_role("button", name="Find pairs")).to_have_count(0)
        page.goto("/console/models/credit/1")
        expect_charts(page, 4)
