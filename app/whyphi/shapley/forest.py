"""Tree ensembles in one form, whichever library grew them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Flags, Floats, Indices
from whyphi.shapley.compiled import compiled

LEAF = -1


class Forest(NamedTuple):
    """The nodes of all trees in flat arrays. The scores are `offset` plus one leaf of each tree.

    A missing value follows `missing_left`. A node with a category set sends the codes in the set
    left and every other value right. Any other node sends `value <= threshold` left, compared in
    float64: converters move thresholds so that this matches their library's own comparison.
    """

    roots: Indices  # (trees,)
    first_output: Indices  # (trees,); a tree adds to `width` scores from this one on
    left: Indices  # (nodes,); LEAF at a leaf, else greater than the node's own index
    right: Indices
    column: Indices
    threshold: Floats
    missing_left: Flags
    category_start: Indices  # (nodes + 1,); a node's set is words[start[node]:start[node + 1]]
    category_words: NDArray[np.uint32]  # bitsets, lowest bit first
    value: Floats  # (nodes, width)
    offset: Floats  # (scores,)

    def scores(self, rows: Floats) -> Floats:
        """(n, columns) to (n, scores)."""
        return _scores(self, np.ascontiguousarray(rows))


@compiled(inline="always")
def goes_left(forest: Forest, node: int, value: float) -> bool:
    if np.isnan(value):
        return bool(forest.missing_left[node])
    start, stop = forest.category_start[node], forest.category_start[node + 1]
    if start == stop:
        return bool(value <= forest.threshold[node])
    if value < 0 or value >= 32 * (stop - start):
        return False
    code = int(value)
    return bool((forest.category_words[start + (code >> 5)] >> (code & 31)) & 1)


@compiled()
def _scores(forest: Forest, rows: Floats) -> Floats:
    scores = np.empty((len(rows), len(forest.offset)))
    for row in range(len(rows)):
        for score in range(len(forest.offset)):
            scores[row, score] = forest.offset[score]
    for tree in range(len(forest.roots)):
        for row in range(len(rows)):
            node = forest.roots[tree]
            while forest.left[node] != LEAF:
                is_left = goes_left(forest, node, rows[row, forest.column[node]])
                node = forest.left[node] if is_left else forest.right[node]
            for slot in range(forest.value.shape[1]):
                scores[row, forest.first_output[tree] + slot] += forest.value[node, slot]
    return scores
