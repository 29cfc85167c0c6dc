from itertools import pairwise

import numpy as np
import pytest

from tests.support import heads
from tests.support.heads import Question, tied_rows
from whyphi.explain.methods import RECIPES
from whyphi.models.links import Link
from whyphi.models.model import BlackBox
from whyphi.shapley import enumeration

HEADS = [heads.linear, heads.network, heads.machine, heads.boosted, heads.bagged, heads.black_box]


def function(predict):
    return BlackBox(lambda rows: predict(*rows.values.T)[:, None], "It is a function.")


@pytest.mark.parametrize(
    ("predict", "phi"),
    [
        (lambda a, b, c: 2 * a + 3 * b + 4 * a * b, [4, 5, 0]),
        (lambda a, b, c: 2 * a + b + 3 * a * c, [3.5, 1, 1.5]),
    ],
)
def test_games_worked_by_hand(predict, phi):
    solution = Question(function(predict), np.zeros((1, 3))).solve("exact", np.ones(3))
    np.testing.assert_allclose(solution.phi, phi, atol=1e-14)
    assert (solution.evaluations, solution.standard_error) == (6, None)


@pytest.mark.parametrize("make", HEADS)
@pytest.mark.parametrize("link", [Link(), Link("softmax")])
@pytest.mark.parametrize("seed", range(4))
def test_matches_brute_force_with_weights_and_groups(make, link, seed):
    rng = np.random.default_rng(seed)
    players = rng.permutation([*range(1 + 3 * seed), 0, seed])
    rows = tied_rows(rng, 6, len(players))
    question = Question(make(rng, len(players), 3), rows[1:], link, 1, rng.random(5), players)
    for row in rows[:2]:
        question.assert_close(question.solve("exact", row).phi, question.truth(row), row)


@pytest.mark.parametrize("seed", range(5))
def test_axioms(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(5, 5))
    rows[:, 1] = rows[:, 0]
    background, row = rows[1:], rows[0]

    def one(a, b, c, d, unused):
        return np.sin(a * b * c) + (a + b) * d

    def other(a, b, c, d, unused):
        return np.maximum(a, c) * np.abs(d)

    first, second, both = (
        Question(function(predict), background).solve("exact", row).phi
        for predict in (one, other, lambda *cells: one(*cells) + 2 * other(*cells))
    )
    assert first.sum() == pytest.approx(one(*row) - one(*background.T).mean(), abs=1e-12)
    assert first[0] == pytest.approx(first[1], abs=1e-12)
    assert first[4] == pytest.approx(0, abs=1e-12)
    np.testing.assert_allclose(both, first + 2 * second, atol=1e-12)


def test_each_distinct_hybrid_is_evaluated_once():
    seen = []

    def predict(rows):
        seen.extend(map(tuple, rows.values))
        return rows.values.prod(axis=1, keepdims=True)

    background = np.array([[1, 1, 1, 1], [2, 1, 1, 1], [3, 3, 1, 1], [4, 4, 4, 4]], float)
    question = Question(BlackBox(predict, "It counts."), background)
    game = question.game(np.ones(4))
    seen.clear()
    solution = enumeration.solve(game)
    assert solution.evaluations == len(seen) == len(set(seen)) == 2 + 14
    assert RECIPES["exact"].cost(question.setting) == 4 * 14


def test_counts_never_overflow():
    assert enumeration.count_evaluations(np.ones((3, 200), bool)) == 3 * (2**200 - 2)


@pytest.mark.parametrize("make", [heads.boosted, heads.network])
def test_blocks_and_single_references_sum_to_the_whole(make):
    rng = np.random.default_rng(0)
    rows = tied_rows(rng, 7, 9)
    question = Question(make(rng, 9, 1), rows, Link("logistic"), 1, rng.random(7))
    game, truth = question.game(rows[3]), question.truth(rows[3])
    count = enumeration.count_evaluations(game.differs)
    edges = [0, *np.unique(rng.integers(1, count, 9)).tolist(), count]
    blocks = sum(enumeration.solve_block(game, start, stop) for start, stop in pairwise(edges))
    question.assert_close(blocks, truth, rows[3])

    order = rng.permutation(7)
    question.assert_close(
        game.weights[order] @ enumeration.reference_values(game, order), truth, rows[3]
    )
    with pytest.raises(ValueError, match="numbered"):
        enumeration.solve_block(game, 0, count + 1)


def test_many_players_take_several_calls():
    """The members of each product share it equally, which gives the truth without enumerating."""
    terms = {(0, 17): 3.0, (1, 5, 16): -2.0, tuple(range(18)): 9.0}

    def predict(*cells):
        return 1e6 + sum(
            size * np.prod([cells[member] for member in members], axis=0)
            for members, size in terms.items()
        )

    expected = np.zeros(18)
    for members, size in terms.items():
        expected[list(members)] += size / len(members)
    solution = Question(function(predict), np.zeros((2, 18))).solve("exact", np.ones(18))
    np.testing.assert_allclose(solution.phi, expected, atol=1e-9)
