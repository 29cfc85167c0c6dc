import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.forests import predict, random_forest, random_rows, random_tree
from tests.support.oracle import brute_force
from whyphi.models.trees import Tree, build_forest
from whyphi.schemas.errors import ModelRefused
from whyphi.shapley import tree as tree_method
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.tree import PreparedForest, tables

AMPLE = 2**28


def references_of(rows, weights=None, player_of_column=None):
    weights = np.full(len(rows), 1 / len(rows)) if weights is None else weights
    players = np.arange(rows.shape[1]) if player_of_column is None else np.array(player_of_column)
    return EncodedBackground(rows, weights, players, int(players.max()) + 1)


def explain(forest, references, rows, budget=AMPLE):
    return PreparedForest(forest, 0, 1.0, references, budget).shapley_values(rows)


def expected(forest, references, row):
    """(players, scores)"""
    owner = references.player_of_column
    players = [np.flatnonzero(owner == player) for player in range(references.n_players)]
    return brute_force(
        lambda hybrids: predict(forest, hybrids),
        row,
        references.rows,
        weights=references.weights,
        players=players,
    )[0]


def strategies(prepared):
    found = set()
    for batch in prepared.batches:
        used = {"tables": batch.tables, "patterns": batch.patterns, "walk": batch.rest}
        found |= {name for name, is_used in used.items() if is_used}
    return frozenset(found)


def chain(values):
    """Node i sends `column i <= 0.5` to a leaf of values[i]. The last value is for passing all."""
    n_nodes = 2 * len(values) - 1
    index = np.arange(n_nodes)
    is_inner = (index % 2 == 0) & (index < n_nodes - 1)
    return Tree(
        left=np.where(is_inner, index + 1, -1),
        right=np.where(is_inner, index + 2, -1),
        column=index // 2,
        threshold=np.full(n_nodes, 0.5),
        missing_left=np.ones(n_nodes, bool),
        value=np.array(values, float)[index // 2],
    )


def test_every_budget_is_kept_and_matches_brute_force():
    seen = set()
    for seed in range(30):
        rng = np.random.default_rng(seed)
        forest = random_forest(rng, 8, 6, rng.integers(2, 8))
        count = rng.choice([1, 2, 9, 63, 64, 65, 150])
        references = references_of(
            random_rows(rng, count, 8), rng.dirichlet(np.ones(count)), [0, 1, 2, 2, 3, 4, 0, 5]
        )
        rows = random_rows(rng, 60, 8)
        right = [expected(forest, references, row)[:, 0] for row in rows[:3]]
        for budget in [0, *4 ** np.arange(4, 13)]:
            prepared = PreparedForest(forest, 0, 1.0, references, budget)
            assert prepared.nbytes <= budget
            seen.add(strategies(prepared))
            for size in (3, 60):
                phi = prepared.shapley_values(rows[:size])
                np.testing.assert_allclose(phi[:3], right, rtol=0, atol=1e-12)
    assert seen >= {frozenset([name]) for name in ("tables", "patterns", "walk")}
    assert seen >= {frozenset(["tables", "patterns"]), frozenset(["patterns", "walk"])}


@pytest.mark.parametrize("budget", [0, AMPLE])
def test_paths_of_a_dozen_players_match_brute_force(budget):
    rng = np.random.default_rng(0)
    forest = build_forest([chain(rng.normal(size=13)), random_tree(rng, 12, 9)], 0)
    table = (rng.random((50, 12)) < 0.8).astype(float)
    references, rows = references_of(table[:20].copy()), table[20:]
    phi = explain(forest, references, rows, budget)
    for row in (0, 29):
        np.testing.assert_allclose(
            phi[row], expected(forest, references, rows[row])[:, 0], atol=1e-12
        )


@pytest.mark.parametrize("budget", [0, AMPLE])
@pytest.mark.parametrize("length", [17, 31, 32, 33, 64, 65, 200])
def test_long_paths_match_brute_force(length, budget):
    """Each reference differs from the row in few players, and only those need enumerating."""
    rng = np.random.default_rng(length)
    forest = build_forest([chain(rng.normal(size=length + 1))], 0)
    row, background = np.ones(length), np.ones((70, length))
    row[[length // 2, length - 1]] = 0
    right = np.zeros(length)
    for reference in background:
        reference[rng.integers(0, length, rng.integers(0, 3))] = 0
        differing = np.flatnonzero(reference != row)
        if len(differing):
            players = [[column] for column in differing]
            phi, _ = brute_force(
                lambda h: predict(forest, h), row, reference[None], players=players
            )
            right[differing] += phi[:, 0] / len(background)
    for count in (1, 40):
        phi = explain(forest, references_of(background), np.tile(row, (count, 1)), budget)
        np.testing.assert_allclose(phi[-1], right, rtol=0, atol=1e-12)


@pytest.mark.parametrize("count", [1, 63, 65, 128, 129, 300])
def test_skipping_the_leaves_that_a_row_cannot_reach_changes_nothing(count, monkeypatch):
    """Past 128 references, several share each bit that decides what is skipped."""
    monkeypatch.setattr(tables, "_MAX_PLAYERS", 0)
    monkeypatch.setattr(tree_method._DeepTrees, "saving", lambda self, n_rows: 1.0)
    rng = np.random.default_rng(count)
    forest, rows = random_forest(rng, 11, 3, 11), random_rows(rng, 2, 11)
    # All but the last are alike, so that some leaves are reached through that one alone.
    background = random_rows(rng, 2, 11).repeat([count - 1, 1], axis=0)
    references = references_of(background, rng.dirichlet(np.ones(count)))
    prepared = PreparedForest(forest, 0, 1.0, references, AMPLE)
    kept = prepared.batches[0].patterns
    assert 0 < 2 * kept.n_reached < kept.n_leaves
    last = references.weights[-1]
    merged = references_of(background[[0, -1]], np.array([1 - last, last]))
    right = [expected(forest, merged, row)[:, 0] for row in rows]
    np.testing.assert_allclose(prepared.shapley_values(rows), right, rtol=0, atol=1e-12)


def test_all_of_three_hundred_players_share_a_leaf_equally():
    forest = build_forest([chain([0] * 300 + [6])], 0)
    phi = explain(forest, references_of(np.zeros((1, 300))), np.ones((1, 300)))
    np.testing.assert_allclose(phi, 0.02, rtol=1e-12)


@pytest.mark.parametrize("budget", [0, AMPLE])
@pytest.mark.parametrize(("width", "first_outputs"), [(3, [0, 0]), (1, [0, 2, 0, 2]), (2, [0, 1])])
def test_vector_leaves_and_trees_per_class(width, first_outputs, budget):
    rng = np.random.default_rng(width)
    trees = [random_tree(rng, 5, 4, width=width, first_output=first) for first in first_outputs]
    forest = build_forest(trees, [1, 2, 3])
    references, rows = references_of(random_rows(rng, 20, 5)), random_rows(rng, 1, 5)
    right = expected(forest, references, rows[0])
    for score in range(3):
        phi = PreparedForest(forest, score, -2.0, references, budget).shapley_values(rows)
        np.testing.assert_allclose(phi[0], -2 * right[:, score], atol=1e-12)


@pytest.mark.parametrize("trees", [[], [chain([3])], [chain([0, 0, 0])]])
def test_a_constant_forest_explains_nothing(trees):
    prepared = PreparedForest(build_forest(trees, 1), 0, 1.0, references_of(np.eye(2)), AMPLE)
    assert prepared.shapley_values(np.ones((3, 2))).tolist() == [[0, 0]] * 3
    assert prepared.shapley_values(np.ones((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("budget", [0, AMPLE])
@pytest.mark.parametrize("depth", [3, 11])
def test_the_axioms_hold(depth, budget):
    rng = np.random.default_rng(depth)
    trees = [random_tree(rng, 14, depth) for _ in range(3)]
    swap = np.array([1, 0, *range(2, 14)])
    mirrored = [tree._replace(column=swap[tree.column]) for tree in trees]
    table = random_rows(rng, 130, 15)  # no tree reads the last column
    table[:, 1], table[:, 2], table[:, 3] = table[:, 0], 1.0, np.nan
    references, forest = references_of(table[:100].copy()), build_forest(trees + mirrored, 0)
    for rows in (table[100:102], table[100:]):
        phi = explain(forest, references, rows, budget)
        gap = predict(forest, rows)[:, 0] - predict(forest, references.rows).mean()
        np.testing.assert_allclose(phi.sum(axis=1), gap, atol=1e-12)
        np.testing.assert_allclose(phi[:, 0], phi[:, 1], atol=1e-12)
        assert not phi[:, [2, 3, 14]].any()
        parts = [explain(build_forest(half, 0), references, rows) for half in (trees, mirrored)]
        np.testing.assert_allclose(phi, sum(parts), atol=1e-12)


def test_a_row_gets_the_same_values_in_any_batch_and_on_any_thread():
    rng = np.random.default_rng(0)
    forest = build_forest([chain(rng.normal(size=13)), random_tree(rng, 12, 4)], 0)
    prepared = PreparedForest(forest, 0, 1.0, references_of(random_rows(rng, 80, 12)), AMPLE)
    assert strategies(prepared) == {"tables", "patterns"}
    rows = random_rows(rng, 100, 12)
    with ThreadPoolExecutor(3) as pool:
        alone = np.concatenate(list(pool.map(prepared.shapley_values, rows[:, None])))
    order = rng.integers(0, 100, 17_000)
    for threads in (1, 3):
        phi = prepared.shapley_values(rows[order], threads)
        np.testing.assert_allclose(phi, alone[order], rtol=0, atol=1e-12)


def test_a_large_background_with_many_category_sets_equals_its_weighted_distinct_rows():
    rng = np.random.default_rng(0)
    stumps = [
        chain(rng.normal(size=2))._replace(left_categories={0: rng.choice(64, 20)})
        for _ in range(200)
    ]
    forest = build_forest([*stumps, random_tree(rng, 3, 5)], 0)
    distinct, rows = random_rows(rng, 30, 3), random_rows(rng, 1, 3)
    drawn = rng.integers(0, 30, 100_000)
    prepared = PreparedForest(forest, 0, 1.0, references_of(distinct[drawn]), AMPLE)
    assert len(prepared.batches) > 1
    right = expected(forest, references_of(distinct, np.bincount(drawn) / len(drawn)), rows[0])
    np.testing.assert_allclose(prepared.shapley_values(rows)[0], right[:, 0], atol=1e-9)


def with_odd_splits(rng, tree):
    """Some thresholds become NaN, and the others nearly all differ."""
    threshold = tree.threshold + rng.normal(size=len(tree.left))
    return tree._replace(threshold=np.where(rng.random(len(threshold)) < 0.05, np.nan, threshold))


@pytest.mark.parametrize("budget", [0, 2**17, AMPLE])
@pytest.mark.parametrize("working_bytes", [0, 2**13, 2**16])
def test_work_that_is_cut_into_parts_matches_brute_force(working_bytes, budget, monkeypatch):
    """With less and less memory, a batch goes by trees, by references, and then by the walk."""
    monkeypatch.setattr(tree_method, "_WORKING_BYTES", working_bytes)
    monkeypatch.setattr(tree_method, "_MAX_BATCH_NODES", 600)
    rng = np.random.default_rng(0)
    trees = [with_odd_splits(rng, random_tree(rng, 70, depth)) for depth in (3, 9, 9, 2, 9, 9)]
    forest, rows = build_forest(trees, 0), random_rows(rng, 300, 70)
    count = 600 if working_bytes else 9  # 600 of these rows are more than the walk takes at once
    references = references_of(
        random_rows(rng, count, 70), rng.dirichlet(np.ones(count)), np.arange(70) % 5
    )
    prepared = PreparedForest(forest, 0, 1.0, references, budget)
    assert len(prepared.batches) > 1
    assert prepared.nbytes <= budget
    right = expected(forest, references, rows[-1])[:, 0]
    for some in (rows[-1:], rows):
        np.testing.assert_allclose(prepared.shapley_values(some)[-1], right, rtol=0, atol=1e-12)


@pytest.mark.parametrize("budget", [0, 2**20])
def test_what_is_really_kept_fits_the_budget(budget):
    rng = np.random.default_rng(0)
    forest, references = random_forest(rng, 12, 30, 11), references_of(random_rows(rng, 200, 12))
    assert PreparedForest(forest, 0, 1.0, references, AMPLE).nbytes > 2**21
    tracemalloc.start()
    try:
        prepared = PreparedForest(forest, 0, 1.0, references, budget)
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    assert budget // 2 <= prepared.nbytes <= budget
    arrays = snapshot.filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    kept = sum(trace.size for trace in arrays.traces)
    assert prepared.nbytes <= kept <= prepared.nbytes + 64 * len(forest.roots)


def test_long_paths_through_sets_of_categories_equal_those_through_thresholds():
    rng = np.random.default_rng(0)
    plain = [chain(rng.normal(size=length)) for length in (40, 5, 36)]
    sets = [
        tree._replace(
            left_categories={node: [0, 9 * node + 2] for node in range(0, len(tree.left) - 1, 4)}
        )
        for tree in plain
    ]
    table = (rng.random((120, 39)) < 0.95).astype(float)
    references, rows = references_of(table[:100].copy()), table[100:]
    phi, right = (explain(build_forest(trees, 0), references, rows) for trees in (sets, plain))
    assert right[:, 33:].any()
    np.testing.assert_allclose(phi, right, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("n_small", "used"), [(1, {"tables", "patterns"}), (1000, {"tables"})])
def test_a_large_table_is_built_only_beside_many_small_ones(n_small, used):
    rng = np.random.default_rng(0)
    large = chain([0] * 10 + [1])
    forest = build_forest([large, *(chain(rng.normal(size=5)) for _ in range(n_small))], 0)
    table = (rng.random((21, 10)) < 0.9).astype(float)
    references = references_of(table[1:].copy())
    prepared = PreparedForest(forest, 0, 1.0, references, AMPLE)
    assert strategies(prepared) == used
    right = expected(forest, references, table[0])[:, 0]
    np.testing.assert_allclose(prepared.shapley_values(table)[0], right, rtol=0, atol=1e-11)


def test_nodes_with_two_parents_are_refused():
    tree = chain([1, 2, 3])
    forest = build_forest([tree._replace(left=tree.right)], 0)
    with pytest.raises(ModelRefused, match="two parents"):
        explain(forest, references_of(np.eye(2)), np.eye(2))


@pytest.mark.parametrize("n_rows", [0, 1, 3, 127, 128, 600, 1025])
def test_scores_match_a_plain_descent(n_rows):
    rng = np.random.default_rng(n_rows)
    trees = [random_tree(rng, 5, 3, width=2, first_output=tree % 2) for tree in range(300)]
    trees += [with_odd_splits(rng, random_tree(rng, 5, 11, width=2)) for _ in range(10)]
    forest, rows = build_forest(trees, [1, 2, 3]), random_rows(rng, n_rows, 5)
    np.testing.assert_array_equal(forest.scores(rows), predict(forest, rows))


def test_the_warm_up_compiles_every_strategy():
    """In a process of its own, where no other test has compiled anything."""
    script = """
from whyphi.shapley import forest
from whyphi.shapley.tree import layout, patterns, tables, walk, warm_up
warm_up.warm_up()
for kernel in (forest._add_leaves, tables._group_leaves, layout._arrange, patterns._add_row,
        patterns._add_batch, patterns._add_reached_leaves, layout._rank, tables._look_up,
        tables._look_up_each, walk._add_trees):
    assert len(kernel.signatures) == 1, kernel
"""
    subprocess.run([sys.executable, "-c", script], check=True)
