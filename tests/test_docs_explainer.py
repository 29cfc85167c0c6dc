"""The reference for `Explainer` says what the code does, and the manual's links lead somewhere."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np

from whyphi import Explainer

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "explainer.md").read_text(encoding="utf-8")


def tables():
    """For each table, the names in its first column."""
    return [
        re.findall(r"`(\w+)", " ".join(line.split("|")[1] for line in table.splitlines()))
        for table in re.findall(r"(?:^\|.*\n)+", PAGE, re.M)
    ]


def test_the_examples_print_what_the_page_shows():
    examples = doctest.DocTestParser().get_doctest(PAGE, {}, "explainer.md", None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert (result.failed, result.attempted) == (0, PAGE.count(">>> "))


def test_the_tables_name_the_real_arguments_and_members():
    arguments, members, options, results = tables()
    explainer = Explainer(lambda rows: rows.sum(axis=1), np.eye(2))
    assert set(arguments) == set(inspect.signature(Explainer).parameters)
    assert set(members) == {name for name in dir(explainer) if not name.startswith("_")}
    assert set(options) == set(inspect.signature(explainer.explain).parameters)
    assert set(results) <= set(dir(explainer.explain([1, 1])))


def test_links_between_pages_lead_to_a_file_and_a_heading():
    broken = []
    for page in DOCS.rglob("*.md"):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
