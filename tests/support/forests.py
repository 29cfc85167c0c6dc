"""Random forests with every kind of split, and a slow, plain way to predict with them."""

import numpy as np

from whyphi.models.trees import Tree, build_forest


def random_tree(rng, n_columns, depth, *, width=1, first_output=0, split_chance=0.85):
    nodes, left_categories = [], {}

    def grow(level):
        node = len(nodes)
        nodes.append([-1, -1])
        if level < depth and rng.random() < split_chance:
            if rng.random() < 0.2:
                left_categories[node] = rng.choice([0, 1, 2, 3, 4, 40], rng.integers(1, 4)).tolist()
            nodes[node] = [grow(level + 1), grow(level + 1)]
        return node

    grow(0)
    left, right = np.array(nodes).T
    return Tree(
        left=left,
        right=right,
        column=rng.integers(0, n_columns, len(nodes)),
        threshold=rng.choice([-np.inf, 0, 0.5, 1, 2, 2.5, 3, np.inf], len(nodes)),
        missing_left=rng.random(len(nodes)) < 0.5,
        value=rng.normal(size=(len(nodes), width)),
        left_categories=left_categories,
        first_output=first_output,
    )


def random_forest(rng, n_columns, n_trees, depth):
    return build_forest([random_tree(rng, n_columns, depth) for _ in range(n_trees)], rng.normal())


def random_rows(rng, n_rows, n_columns):
    """Values that often tie with each other and with the thresholds."""
    values = np.array([0, 1, 2, 3, 4, 0.5, 2.75, 40, 64, -1, np.nan, np.inf, -np.inf])
    chances = np.array([4] * 5 + [1] * 8)
    return rng.choice(values, (n_rows, n_columns), p=chances / chances.sum())


def predict(forest, rows):
    """What `Forest` says its scores are, without a compiled kernel."""
    scores = np.tile(forest.offset, (len(rows), 1))
    bits = np.unpackbits(forest.category_words.view(np.uint8), bitorder="little")

    def descend(node, members, first):
        if forest.left[node] == -1:
            scores[members, first : first + forest.value.shape[1]] += forest.value[node]
            return
        values = rows[members, forest.column[node]]
        start, stop = 32 * forest.category_start[node : node + 2]
        is_left = values <= forest.threshold[node]
        if start < stop:
            is_left = np.isin(np.floor(values), np.flatnonzero(bits[start:stop]))
        is_left = np.where(np.isnan(values), forest.missing_left[node], is_left)
        descend(forest.left[node], members[is_left], first)
        descend(forest.right[node], members[~is_left], first)

    for root, first in zip(forest.roots, forest.first_output, strict=True):
        descend(root, np.arange(len(rows)), first)
    return scores
