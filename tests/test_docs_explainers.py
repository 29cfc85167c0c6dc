"""The page on choosing an explainer says only what the code does."""

import doctest
import re
from fractions import Fraction
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from tests.support import heads
from whyphi.explain.methods import RECIPES
from whyphi.models.model import BlackBox, Scorer

PAGE = (Path(__file__).parents[1] / "docs" / "explainers.md").read_text(encoding="utf-8")


def table(first_heading):
    """The cells below the headings."""
    lines = re.search(rf"^\| {first_heading} \|.*?\n\n", PAGE, re.M | re.S)[0].strip().splitlines()
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines[2:]]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap")
def test_the_examples_print_what_the_page_shows():
    examples = doctest.DocTestParser().get_doctest(PAGE, {}, "explainers.md", None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert (result.failed, result.attempted) == (0, PAGE.count(">>> "))


def test_every_explainer_is_listed():
    assert sorted(row[0] for row in table("Explainer")) == sorted(RECIPES)


def test_the_default_budgets():
    rng = np.random.default_rng(0)
    kinds = heads.linear, heads.boosted, heads.network, heads.machine, heads.black_box
    models = [*(make(rng, 2, 1) for make in kinds), BlackBox(None, "", is_remote=True)]
    assert [row[1] for row in table("Model")] == [
        f"{Scorer(None, head).traits.default_budget:,}" for head in models
    ]


def test_the_worked_game():
    def worth(members):
        a, b, c = (name in members for name in "abc")
        return 2 * a + b + 3 * a * c

    before_a = [set(order[: order.index("a")]) for order in permutations("abc")]
    total = 0
    for coalition, *cells in table("Coalition"):
        members = set(coalition.split(", ")) - {"none"}
        without, with_a, gain, weight = map(Fraction, cells)
        assert (without, with_a, gain) == (worth(members), worth({*members, "a"}), with_a - without)
        assert weight == Fraction(before_a.count(members), 6)
        total += weight * gain
    assert total == 3.5
