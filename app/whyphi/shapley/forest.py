"""Tree ensembles in one form, whichever library grew them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Flags, Floats, Indices
from whyphi.shapley.compiled import compiled

LEAF = -1

_PAIRS = 256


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
        if not (rows.flags.c_contiguous and rows.flags.writeable):
            rows = rows.copy()
        scores = self.offset[None].repeat(len(rows), axis=0)
        _add_leaves(self, rows, _Pairs(*np.empty((4, _PAIRS), np.uint32)), scores)
        return scores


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


class _Pairs(NamedTuple):
    """Pairs of a tree and a row, on their way down."""

    node: NDArray[np.uint32]
    row: NDArray[np.uint32]
    active: NDArray[np.uint32]  # those not yet at a leaf
    flags: NDArray[np.uint32]


@compiled(_nrt=False)
def _add_leaves(forest: Forest, rows: Floats, pairs: _Pairs, scores: Floats) -> None:
    """Takes many pairs down a level at a time, so that no step waits for the one before."""
    for first_row in range(0, len(rows), _PAIRS):
        block = rows[first_row : first_row + _PAIRS]
        trees_at_once = _PAIRS // len(block)
        for first_tree in range(0, len(forest.roots), trees_at_once):
            roots = forest.roots[first_tree : first_tree + trees_at_once]
            n_active = np.int64(0)
            for tree in range(len(roots)):
                for row in range(len(block)):
                    pair = tree * len(block) + row
                    pairs.node[pair], pairs.row[pair] = roots[tree], row
                    pairs.active[n_active] = pair
                    n_active += forest.left[roots[tree]] != LEAF
            while n_active:
                n_active = _descend(forest, block, pairs, n_active)
            for tree in range(len(roots)):
                leaves = pairs.node[tree * len(block) :]
                for slot in range(forest.value.shape[1]):
                    totals = scores[first_row:, forest.first_output[first_tree + tree] + slot]
                    for row in range(len(block)):
                        totals[row] += forest.value[leaves[row], slot]


@compiled(_nrt=False)
def _descend(forest: Forest, rows: Floats, pairs: _Pairs, n_active: np.int64) -> np.int64:
    """Move the active pairs to a child each, and return how many stay active.

    In one loop, the compiler would make branches that the processor guesses wrong half the time.
    """
    active, flags = pairs.active, pairs.flags
    has_categories = len(forest.category_words) > 0
    for position in range(n_active):
        node = pairs.node[active[position]]
        value = rows[pairs.row[active[position]], np.uint32(forest.column[node])]
        flags[position] = value <= forest.threshold[node]
        if has_categories or np.isnan(value):
            flags[position] = goes_left(forest, node, value)
    for position in range(n_active):
        node = pairs.node[active[position]]
        left, right = forest.left[node], forest.right[node]
        child = np.uint32(right + flags[position] * (left - right))
        pairs.node[active[position]] = child
        flags[position] = forest.left[child] != LEAF
    remaining = np.uint64(0)
    for position in range(n_active):
        active[remaining] = active[position]
        remaining += flags[position]
    return np.int64(remaining)
