"""A forest's interaction indices, by each strategy, against their definition."""

import tracemalloc
from functools import partial
from math import factorial

import numpy as np
import pytest

from tests.support.forests import predict, random_forest, random_rows
from tests.support.oracle import brute_force_pairs
from whyphi.models.trees import Tree, build_forest
from whyphi.shapley import tree
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.tree import tables
from whyphi.shapley.tree.pairs import PreparedPairs


def whole(prepared, rows, n_players):
    found = prepared.largest(rows, n_players * (n_players - 1) // 2)
    matrices = 2 * found.matrices(np.zeros((len(rows), n_players)))
    return matrices * (1 - np.eye(n_players))


@pytest.mark.parametrize("strategy", ["tables", "patterns", "walk"])
@pytest.mark.parametrize("seed", range(4))
def test_each_strategy_matches_the_definition(strategy, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    forest, rows = random_forest(rng, 8, 6, 2 + 2 * seed), random_rows(rng, 11, 8)
    background, weights = random_rows(rng, 70, 8), rng.dirichlet(np.ones(70))
    references = EncodedBackground(background, weights, np.array([0, 1, 2, 3, 1, 4, 5, 6]), 7)
    if strategy != "tables":
        monkeypatch.setattr(tables, "_MAX_PLAYERS", 0)
        saving = 1.0 if strategy == "patterns" else -1.0
        monkeypatch.setattr(tree._DeepTrees, "saving", lambda self, n_rows: saving)
    prepared = PreparedPairs(forest, 0, -2.0, references, 2**26)
    assert strategy == "walk" or getattr(prepared._forest.batches[0], strategy)
    found, players = whole(prepared, rows, 7), [[0], [1, 4], [2], [3], [5], [6], [7]]
    for at in (0, 10):
        expected = brute_force_pairs(
            partial(predict, forest), rows[at], background, weights=weights, players=players
        )
        np.testing.assert_allclose(found[at], -2 * expected[..., 0], atol=1e-12)


def chain(columns):
    """Worth 1 if all the columns are positive."""
    node = np.arange(2 * len(columns) + 1)
    is_inner = (node % 2 == 0) & (node < node[-1])
    return Tree(
        left=np.where(is_inner, node + 1, -1),
        right=np.where(is_inner, node + 2, -1),
        column=np.resize(np.repeat(columns, 2), len(node)),
        threshold=np.zeros(len(node)),
        missing_left=is_inner,
        value=(node == node[-1]).astype(float),
    )


@pytest.mark.parametrize("length", [1, 2, 12, 30, 40])
def test_a_long_path(length):
    """The row lacks only the first column, and the background has only that."""
    row = np.where(np.arange(length + 1) > 0, 1.0, -1.0)[None]
    references = EncodedBackground(
        -row.repeat(500, axis=0), np.full(500, 1 / 500), np.arange(length + 1), length + 1
    )
    prepared = PreparedPairs(build_forest([chain(range(length))], 0.0), 0, 1.0, references, 2**26)
    expected = np.zeros((length + 1, length + 1))
    if length > 2:
        expected[1:length, 1:length] = factorial(length - 3) / factorial(length - 1)
    expected[0, 1:length] = expected[1:length, 0] = -1 / max(length - 1, 1)
    np.fill_diagonal(expected, 0)
    np.testing.assert_allclose(whole(prepared, row, length + 1)[0], expected, atol=1e-13)


def test_a_wide_forest_has_no_matrix_and_keeps_to_its_budget():
    rng, width, budget = np.random.default_rng(0), 20_000, 2**19
    forest = build_forest([chain(rng.choice(width, 5, replace=False)) for _ in range(400)], 0.0)
    background, rows = rng.normal(0.5, size=(2, 20, width))
    references = EncodedBackground(background, np.full(20, 1 / 20), np.arange(width), width)
    PreparedPairs(forest, 0, 1.0, references, budget).largest(rows, 3)  # compiles
    tracemalloc.start()
    prepared = PreparedPairs(forest, 0, 1.0, references, budget)
    found = prepared.largest(rows, 3).ranked()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert prepared.nbytes <= budget
    assert peak < 50 * 2**20  # one matrix would take 3 GB
    everything = PreparedPairs(forest, 0, 1.0, references, 2**28).largest(rows, 5000).ranked()
    np.testing.assert_allclose(np.abs(found.values), np.abs(everything.values[:, :3]), atol=1e-12)
    assert found.values.all()
