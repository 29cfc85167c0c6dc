"""The form that explains a row, typed into key by key in Chromium."""

from playwright.sync_api import expect

from tests.support.console import fresh
from tests.support.examples import credit, register
from tests.web.test_browser import enter, press


def test_text_that_is_no_number_is_refused_and_kept(open_page, any_server):
    name = fresh("typed")
    register(any_server, name, credit())
    with open_page() as watched:
        page = watched.context.new_page()  # a watched page would report each 422
        enter(page, any_server)
        page.goto(f"/console/models/{name}/1")
        bonus = page.get_by_role("textbox", name="bonus")
        for text in ("52,57", "12k", "abc", "1_000"):
            bonus.clear()
            bonus.press_sequentially(text)
            press(page, "Explain")
            expect(page.get_by_role("alert")).to_contain_text(f"not text: '{text}'")
            expect(bonus).to_have_value(text)
