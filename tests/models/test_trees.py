import numpy as np
import pytest

from whyphi.models.trees import Tree, build_forest, float32_threshold, forest_from, joined, top_down
from whyphi.schemas.errors import ModelRefused


@pytest.mark.parametrize("strict", [False, True])
def test_moved_thresholds_compare_as_float32_does(strict):
    rng = np.random.default_rng(0)
    drawn = rng.normal(size=500) * 10.0 ** rng.integers(-20, 20, 500)
    thresholds = np.concatenate([drawn, drawn.astype(np.float32), [0.0, 0.5, -1.0]])
    moved = float32_threshold(thresholds, strict=strict)
    for values in (moved, np.nextafter(moved, np.inf), thresholds):
        narrowed = values.astype(np.float32).astype(np.float64)
        expected = narrowed < thresholds if strict else narrowed <= thresholds
        np.testing.assert_array_equal(values <= moved, expected)


def test_categories_missing_values_and_thresholds_route():
    def stump(column, **split):
        return Tree(
            left=np.array([1, -1, -1]),
            right=np.array([2, -1, -1]),
            column=np.array([column, 0, 0]),
            threshold=np.array([0.5, 0, 0]),
            missing_left=np.array([True, False, False]),
            value=np.array([0.0, 1.0, 2.0]) * 10**column,
            **split,
        )

    forest = build_forest([stump(0), stump(1, left_categories={0: [1, 40]})], offset=100)
    rows = np.array([[0.5, 40], [0.6, 0], [np.nan, np.nan], [0, -1], [0, 64]])
    assert forest.scores(rows)[:, 0].tolist() == [111, 122, 111, 121, 121]


def linked(left, right):
    """Node i splits on column 0 at i, or is a leaf worth i."""
    nodes = np.arange(len(left))
    return Tree(np.array(left), np.array(right), 0 * nodes, 1.0 * nodes, nodes < 0, 1.0 * nodes)


def test_trees_are_renumbered_each_on_its_own():
    shuffled = linked([3, -1, -1, 2, -1, 0], [4, -1, -1, 1, -1, 0])  # nothing leads to node 5
    with_set = shuffled._replace(left_categories={3: [7], 5: [1]})
    forest = forest_from(top_down(joined([shuffled, linked([-1], [-1]), with_set]), 1), 0.0)
    assert forest.left.tolist() == [1, 3, -1, -1, -1, -1, 7, 9, -1, -1, -1]
    assert forest.scores(np.array([[-1.0], [1.0]])).tolist() == [[2 + 1], [4 + 4]]


@pytest.mark.parametrize(
    ("left", "right", "words"),
    [
        ([1, -1, -1], [3, -1, -1], "out of range"),  # the next tree's root
        ([1, -1, -1], [1, -1, -1], "two parents"),
        ([1, 1, -1, -1], [2, 3, -1, -1], "two parents"),  # a loop
    ],
)
def test_links_that_make_no_tree_are_refused(left, right, words):
    with pytest.raises(ModelRefused, match=words):
        top_down(joined([linked(left, right), linked([-1], [-1])]), 1)
