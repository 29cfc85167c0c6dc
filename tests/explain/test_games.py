import tracemalloc

import numpy as np
import pytest

from tests.support import heads
from tests.support.forests import random_forest, random_rows
from tests.support.heads import Question, tied_rows
from whyphi.explain.methods.games import GameSolver, count_players_read
from whyphi.models.links import Link
from whyphi.models.model import BlackBox
from whyphi.shapley.forms import Linear
from whyphi.tables.rows import Rows

HEADS = [heads.linear, heads.network, heads.machine, heads.boosted, heads.bagged, heads.black_box]
LINKS = [
    (Link(), 3, 2),
    (Link("margin"), 1, 0),
    (Link("logistic", 2.0), 1, 0),
    (Link("logistic"), 1, 1),
    (Link("softmax"), 3, 1),
    (Link("one_vs_rest", 0.5), 3, 2),
    (Link("sigmoid"), 2, 1),
    (Link("exp", 0.3), 1, 0),
]


def assert_scores_hybrids(question, row, references, coalitions):
    rows, _, players, _ = question.references
    expected = question.predict(np.where(coalitions[:, players], row, rows[references]))
    outputs = question.game(row).evaluate(references, coalitions)
    np.testing.assert_allclose(outputs, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("make", HEADS)
@pytest.mark.parametrize(("link", "n_scores", "target"), LINKS)
def test_hybrids_score_as_the_rows_they_stand_for(make, link, n_scores, target):
    rng = np.random.default_rng(0)
    players = rng.permutation([*range(11), 0, 0, 4, 12])  # player 11 has no column
    background = tied_rows(rng, 6, len(players))
    question = Question(make(rng, len(players), n_scores), background, link, target, None, players)
    # Runs around a word's length, and a long one, in no order. One reference has two.
    references = np.repeat(rng.permutation([*range(6), 0]), [1, 2, 63, 64, 65, 3000, 9])
    coalitions = rng.random((len(references), 13)) < [0, 1, *rng.random(11)]
    for row in (tied_rows(rng, 1, len(players))[0], background[5]):
        assert_scores_hybrids(question, row, references, coalitions)


@pytest.mark.parametrize("n_columns", [1, 5, 12, 30, 150])
@pytest.mark.parametrize("count", [7, 300, 20_000])
def test_forests_route_hybrids_with_gaps_categories_and_any_number_of_players(n_columns, count):
    rng = np.random.default_rng(n_columns)
    question = Question(random_forest(rng, n_columns, 25, 9), random_rows(rng, 3, n_columns))
    coalitions = rng.random((count, n_columns)) < 0.5
    row = random_rows(rng, 1, n_columns)[0]
    assert_scores_hybrids(question, row, np.sort(rng.integers(3, size=count)), coalitions)


@pytest.mark.parametrize("n_columns", [8, 90])
def test_forests_route_many_runs_that_each_fix_other_players(n_columns):
    rng = np.random.default_rng(0)
    question = Question(random_forest(rng, n_columns, 25, 9), random_rows(rng, 150, n_columns))
    references = np.repeat(np.arange(150), rng.choice([1, 3, 40, 513, 700], 150))
    chances = rng.choice([0, 0.5, 0.5, 1], (150, n_columns))[references]
    row = random_rows(rng, 1, n_columns)[0]
    assert_scores_hybrids(question, row, references, rng.random(chances.shape) < chances)


@pytest.mark.parametrize("make", HEADS)
def test_no_hybrids_give_no_outputs(make):
    game = Question(make(np.random.default_rng(0), 3, 1), np.zeros((1, 3))).game(np.ones(3))
    assert game.evaluate(np.empty(0, int), np.empty((0, 3), bool)).shape == (0,)


def test_players_differ_by_true_equality():
    background = np.array([[np.nan, 1.7e9, 0, 5], [1, 1.7e9 + 1, 0, 6]])
    head = heads.black_box(np.random.default_rng(0), 4, 1)
    game = Question(head, background, players=[0, 1, 2, 2]).game(background[0])
    assert game.differs.tolist() == [[False, False, False], [True, True, True]]


def test_a_column_that_is_never_read_never_differs():
    question = Question(Linear(np.array([[1.0], [0.0], [2.0]]), np.zeros(1)), np.zeros((1, 3)))
    assert question.game(np.ones(3)).differs.tolist() == [[True, False, True]]
    assert count_players_read(question.setting) == 2


def test_a_black_box_is_told_the_rows_unseen_labels():
    def length_of_label(rows):
        return np.array([[len(rows.unseen[-1 - int(code)])] for code in rows.values[:, 0]], float)

    setting = Question(heads.linear(np.random.default_rng(0), 1, 1), np.array([[-1.0]])).setting
    scorer = setting.scorer._replace(head=BlackBox(length_of_label, "It reads text."))
    solver = GameSolver(setting._replace(scorer=scorer), None)
    game = solver.game(Rows(np.array([[-2.0]]), ("a", "three")), 5.0)
    assert game.evaluate(np.zeros(2, int), np.array([[False], [True]])).tolist() == [1, 5]


@pytest.mark.parametrize(("n_columns", "count"), [(2, 40_000), (2000, 3000)])
def test_a_black_box_gets_neither_few_rows_at_a_time_nor_many(n_columns, count):
    calls = []

    def predict(rows):
        calls.append(len(rows.values))
        return rows.values[:, :1]

    question = Question(BlackBox(predict, "It counts."), np.zeros((1, n_columns)))
    game = question.game(np.ones(n_columns))
    outputs = game.evaluate(np.zeros(count, int), np.ones((count, n_columns), bool))
    assert outputs.tolist() == [1] * count
    assert 1000 < max(calls) < 20_000


def test_a_large_machine_is_scored_in_little_memory():
    rng = np.random.default_rng(0)
    rows = tied_rows(rng, 5000, 4)
    question = Question(heads.machine(rng, 4, 1, n_vectors=4000), rows[:2])
    game = question.game(rows[2])
    coalitions = rng.random(rows.shape) < 0.5
    game.evaluate(np.zeros(1, int), coalitions[:1])  # compiles
    tracemalloc.start()
    try:
        question.predict(rows)
        game.evaluate(np.zeros(len(rows), int), coalitions)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5000 * 4000 * 8 / 10
