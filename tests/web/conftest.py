import shutil
from contextlib import contextmanager

import pytest

_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
_WIDTHS = {"laptop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 740}}


# Playwright keeps an event loop running while it is open, which other modules' tests can't share.
@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if path is None:
        pytest.skip("There is no chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser, any_server):
    """A page that fails its test on any error, dialog or request that would leave the server."""

    @contextmanager
    def watched(screen="laptop"):
        complaints = []
        context = browser.new_context(
            base_url=any_server.url,
            viewport=_WIDTHS[screen],
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.set_default_timeout(60_000)

        def stop(route):
            complaints.append(f"A request left for {route.request.url}")
            route.abort()

        def note(message):
            if message.type in ("error", "warning"):
                complaints.append(f"{message.text} ({message.location['url']})")

        context.route(lambda url: not url.startswith(f"{any_server.url}/"), stop)
        page = context.new_page()
        page.on("console", note)
        page.on("pageerror", complaints.append)
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        try:
            yield page
        finally:
            context.close()
        assert complaints == []

    return watched
