"""Tree ensembles in one form, whichever library grew them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Flags, Floats, Indices
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine

LEAF = -1

_FEW = 4  # values, which are quicker to compare one by one than as a word
_PAIRS = 1024
_MIN_SWEPT_ROWS = 128  # fewer don't repay a visit to every node
_MAX_SWEPT_NODES = 255  # so that a byte tells them apart
_HASH_BITS = 11
_SLOTS = 2**_HASH_BITS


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
        """The scores (n, scores) of encoded rows (n, columns)."""
        scores = self.offset[None].repeat(len(rows), axis=0)
        integers = np.empty((6, _SLOTS), np.uint32)
        outcomes = np.empty((_SLOTS + 1, min(len(rows), _PAIRS)), np.uint8)
        for first in range(0, len(rows), _PAIRS):
            block = slice(first, first + _PAIRS)
            _add_leaves(self, rows[block].T.copy(), integers, outcomes, scores[block])
        return scores


@compiled(inline="always")
def has_categories(forest: Forest, node: int | np.uint32) -> bool:
    """Most forests have none, and are spared a read from memory."""
    starts = forest.category_start
    return len(forest.category_words) > 0 and bool(starts[node] != starts[node + 1])


@compiled(inline="always")
def goes_left(forest: Forest, node: int | np.uint32, value: float) -> bool:
    if np.isnan(value):
        return bool(forest.missing_left[node])
    if not has_categories(forest, node):
        return bool(value <= forest.threshold[node])
    start, stop = forest.category_start[node], forest.category_start[node + 1]
    if value < 0 or value >= 32 * (stop - start):
        return False
    code = int(value)
    return bool((forest.category_words[start + (code >> 5)] >> (code & 31)) & 1)


@subroutine(forceinline=True)
def which_go_left(
    forest: Forest, node: int | np.uint32, values: Floats, wanted: np.uint64
) -> np.uint64:
    """Bit i says if values[i] goes left, at least for the bits that are `wanted`."""
    threshold = forest.threshold[node]
    if simd.count_bits(wanted) > _FEW and not (has_categories(forest, node) or np.isnan(threshold)):
        if forest.missing_left[node]:
            return np.uint64(~simd.above(values, threshold))
        return np.uint64(simd.at_most(values, threshold))
    word = np.uint64(0)
    while wanted:
        bit = simd.lowest_bit(wanted)
        wanted = simd.without_lowest_bit(wanted)
        word |= np.uint64(goes_left(forest, node, values[bit])) << bit
    return word


class _Pairs(NamedTuple):
    """Pairs of a tree and a row, on their way down."""

    node: NDArray[np.uint32]
    row: NDArray[np.uint32]
    active: NDArray[np.uint32]  # those not yet at a leaf
    flags: NDArray[np.uint32]


class _Sweep(NamedTuple):
    """Trees repeat each other's splits, so the outcomes are remembered, in slots found by hash."""

    queue: NDArray[np.uint32]  # the top nodes of a tree, level by level
    position: NDArray[np.uint8]  # of each row, in the queue
    node_in_slot: NDArray[np.uint32]
    goes_left: NDArray[np.uint8]  # (slots, rows)


@compiled(_nrt=False)
def _add_leaves(
    forest: Forest,
    columns: Floats,
    integers: NDArray[np.uint32],
    outcomes: NDArray[np.uint8],
    scores: Floats,
) -> None:
    """Takes many pairs down a level at a time, so that no step waits for the one before.

    Working memory comes as plain arrays, since passing named tuples would slow a single row.
    """
    pairs, n_rows = _Pairs(integers[0], integers[1], integers[2], integers[3]), len(scores)
    sweep = _Sweep(integers[4], outcomes[_SLOTS], integers[5], outcomes)
    is_swept, trees_at_once = n_rows >= _MIN_SWEPT_ROWS, _PAIRS // n_rows
    for slot in range(_SLOTS if is_swept else 0):
        sweep.node_in_slot[slot] = len(forest.left)
    for first_tree in range(0, len(forest.roots), trees_at_once):
        roots = forest.roots[first_tree : first_tree + trees_at_once]
        n_active = np.int64(0)
        for tree in range(len(roots)):
            nodes = pairs.node[tree * n_rows : (tree + 1) * n_rows]
            if not is_swept:
                for row in range(n_rows):
                    nodes[row] = roots[tree]
            elif _sweep(forest, roots[tree], columns, sweep, nodes):
                continue
            for row in range(n_rows):
                pair = np.uint64(tree * n_rows + row)
                pairs.row[pair], pairs.active[n_active] = row, pair
                n_active += forest.left[nodes[row]] != LEAF
        while n_active:
            n_active = _descend(forest, columns, pairs, n_active)
        for tree in range(len(roots)):
            leaves = pairs.node[tree * n_rows :]
            for slot in range(forest.value.shape[1]):
                totals = scores[:, forest.first_output[first_tree + tree] + slot]
                for row in range(n_rows):
                    totals[row] += forest.value[leaves[row], slot]


@subroutine()
def _sweep(
    forest: Forest, root: np.int32, columns: Floats, sweep: _Sweep, nodes: NDArray[np.uint32]
) -> bool:
    """Set `nodes` to where the rows leave the top of a tree, and say whether those are all leaves.

    Every row meets every node, but the processor takes dozens of rows in one instruction.
    """
    queue, position = sweep.queue, sweep.position
    for row in range(len(nodes)):
        position[row] = 0
    queue[0], done, length = root, 0, 1
    while done < length:
        node = queue[done]
        if forest.left[node] != LEAF:
            if length == _MAX_SWEPT_NODES:
                break
            is_left = sweep.goes_left[_test_rows(forest, node, columns, sweep)]
            here, to_right = np.uint8(done), np.uint8(length - done)
            for row in range(len(nodes)):
                position[row] += np.uint8(to_right + is_left[row]) * np.uint8(position[row] == here)
            queue[length], queue[length + 1] = forest.right[node], forest.left[node]
            length += 2
        done += 1
    for row in range(len(nodes)):
        nodes[row] = queue[position[row]]
    return done == length


@subroutine(forceinline=True)
def _test_rows(forest: Forest, node: np.uint32, columns: Floats, sweep: _Sweep) -> np.uint64:
    """Return the slot that says which rows go left at a node, after filling it if need be."""
    column, threshold, missing_left = split = _split(forest, node)
    key = np.float64(threshold).view(np.uint64) + np.uint64(2 * column + missing_left)
    slot: np.uint64 = simd.hash_bits(key ^ key >> np.uint64(32), _HASH_BITS)
    known, is_left, values = sweep.node_in_slot[slot], sweep.goes_left[slot], columns[column]
    if has_categories(forest, node):
        sweep.node_in_slot[slot] = len(forest.left)
        for row in range(len(values)):
            is_left[row] = goes_left(forest, node, values[row])
    elif known == len(forest.left) or _split(forest, known) != split:
        sweep.node_in_slot[slot] = node
        for row in range(len(values)):
            is_left[row] = (values[row] <= threshold) | (missing_left & np.isnan(values[row]))
    return slot


@compiled(inline="always")
def _split(forest: Forest, node: np.uint32) -> tuple[int, float, bool]:
    return forest.column[node], forest.threshold[node], forest.missing_left[node]


@subroutine()
def _descend(forest: Forest, columns: Floats, pairs: _Pairs, n_active: np.int64) -> np.int64:
    """Move the active pairs to a child each, and return how many stay active.

    In one loop, the compiler would make branches that the processor guesses wrong half the time.
    """
    active, flags = pairs.active, pairs.flags
    has_categories = len(forest.category_words) > 0
    for position in range(n_active):
        node = pairs.node[active[position]]
        value = columns[np.uint32(forest.column[node]), pairs.row[active[position]]]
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
