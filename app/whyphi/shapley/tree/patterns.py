"""For deep trees: each leaf keeps the distinct patterns of the references, with their weights.

Real rows fail a path in few distinct ways, so that list grows far more slowly than the background.
The same goes for a batch, whose rows share the work of a leaf wherever their patterns agree.

Values are summed by slot, a vector at a time, and handed to a player only when its slot is reused.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.simd import LANES, WORD
from whyphi.shapley.tree.layout import MAX_LEVELS, TreeLayout
from whyphi.shapley.tree.leaf import (
    CONSTANTS,
    MAX_SLOTS,
    MAX_VECTORS,
    Constants,
    Distinct,
    Histogram,
    Index,
    Masks,
    count_patterns,
    distinct_values,
    find_distinct,
    leaf_values,
)

_BYTES_PER_PATTERN = 12
_MIN_SHARED_ROWS = 6  # fewer rows than this rarely agree, and are quicker one by one
# A *step* is the fields of a layout's node that a row needs.
_STEP = np.dtype(
    [
        ("split", np.int32),
        ("family", np.uint32),
        ("player", np.uint32),
        ("n_patterns", np.uint32),  # that are kept for this leaf
        ("slot", np.int8),  # LEAF at a leaf, and MAX_SLOTS for all that a pattern has no bit for
        ("width", np.uint8),  # of a leaf; 0 if it is worth 0 or has over MAX_SLOTS players
        ("level", np.uint8),
        ("first_is_left", np.bool_),
    ],
    align=True,
)


class Patterns(NamedTuple):
    """Covers the leaves of some trees that have at most MAX_SLOTS players."""

    steps: NDArray[Any]
    tree_start: Integers  # (trees + 1,)
    histogram: Histogram  # the patterns of each step in turn

    @property
    def n_trees(self) -> int:
        return len(self.tree_start) - 1


class _RowBuffers(NamedTuple):
    """Working memory for n rows."""

    masks: Masks  # (MAX_LEVELS, n); the patterns at the nodes still to be visited
    distinct: Distinct
    values: Floats  # (n * MAX_VECTORS, LANES), by distinct pattern
    totals: Floats  # (MAX_VECTORS * n, LANES), by slot and then row
    player_in_slot: Masks


def collect(
    layout: TreeLayout, trees: Integers, ranks: Indices, weights: Floats, max_bytes: int
) -> Patterns | None:
    """The patterns of as many of the first trees as fit in `max_bytes`, if any do."""
    steps, values = _find_steps(layout, trees)
    tree_start = np.append(0, np.cumsum(np.diff(layout.tree_start)[trees]))
    step_bytes = steps.itemsize * tree_start + tree_start.itemsize * np.arange(1, len(trees) + 2)
    # For each tree, the most patterns that fit beside the steps up to its end.
    limits = (max_bytes - step_bytes[1:]) // _BYTES_PER_PATTERN - WORD
    capacity = min(int(limits.max(initial=0)), len(steps) * len(weights)) + len(weights)
    histogram = Histogram(np.zeros(capacity, np.uint32), np.empty(capacity))
    masks = simd.matrix(MAX_LEVELS, len(weights), np.uint32)
    distinct = Distinct.for_rows(len(weights))
    found = Patterns(steps, tree_start, histogram)
    n_trees, count = _collect(found, values, ranks, weights, masks, distinct, limits)
    if not n_trees:
        return None
    # In place, since a copy would double the peak.
    histogram.patterns.resize(count + WORD, refcheck=False)
    histogram.weights.resize(count, refcheck=False)
    steps, tree_start = steps[: tree_start[n_trees]].copy(), tree_start[: n_trees + 1].copy()
    return Patterns(steps, tree_start, histogram)


def add_values(patterns: Patterns, ranks: Indices, phi: Floats) -> None:
    """Add the values of rows with these ranks (families, n) to `phi` (players, n)."""
    count = ranks.shape[1]
    player_in_slot = np.zeros(MAX_SLOTS, np.uint32)
    if count < _MIN_SHARED_ROWS:
        masks, totals = np.empty(MAX_LEVELS, np.uint32), simd.matrix(MAX_VECTORS, LANES)
        for row in range(count):
            _add_row(CONSTANTS, patterns, ranks, row, masks, totals, player_in_slot, phi)
        return
    buffers = _RowBuffers(
        masks=simd.matrix(MAX_LEVELS, count, np.uint32),
        distinct=Distinct.for_rows(count),
        values=simd.matrix(count * MAX_VECTORS, LANES),
        totals=simd.matrix(count * MAX_VECTORS, LANES),
        player_in_slot=player_in_slot,
    )
    _add_batch(CONSTANTS, patterns, ranks, buffers, phi)


@compiled(_nrt=False)
def _collect(
    patterns: Patterns,
    values: Floats,
    ranks: Indices,
    weights: Floats,
    masks: Masks,
    distinct: Distinct,
    limits: Integers,
) -> tuple[int, int]:
    """Fill in `patterns`. Return how many trees fitted, and their number of patterns."""
    (steps, tree_start, histogram), stop = patterns, 0
    for tree in range(len(limits)):
        fitted = stop
        for row in range(len(weights)):
            masks[0, row] = 0
        for index in range(tree_start[tree], tree_start[tree + 1]):
            step, start = steps[index], np.int64(stop)
            if step.slot != LEAF:
                _branch(step, ranks, masks)
            elif step.width:
                count = find_distinct(masks[step.level], distinct)
                stop = count_patterns(distinct, count, weights, values[index], histogram, start)
                step.n_patterns = stop - start
            if stop > limits[tree]:
                return tree, fitted
    return len(limits), stop


@compiled(_nrt=False)
def _add_batch(
    constants: Constants, patterns: Patterns, ranks: Indices, buffers: _RowBuffers, phi: Floats
) -> None:
    masks, distinct, values, totals, player_in_slot = buffers
    steps, tree_start, histogram = patterns
    n_rows, stop = ranks.shape[1], np.int64(0)
    for tree in range(len(tree_start) - 1):
        for row in range(n_rows):
            masks[0, row] = 0
        for step in steps[tree_start[tree] : tree_start[tree + 1]]:
            if step.n_patterns:
                start, stop = stop, stop + step.n_patterns
                own = distinct.patterns[: find_distinct(masks[step.level], distinct)]
                distinct_values(constants, histogram, start, stop, step.width, own, values)
                for part in range((step.width + LANES - 1) // LANES):
                    for row in range(n_rows):
                        value = simd.load(values, MAX_VECTORS * distinct.of_row[row] + part)
                        simd.add_to(totals, part * n_rows + row, value)
            elif step.slot != LEAF:
                _branch(step, ranks, masks)
                if step.slot < MAX_SLOTS and player_in_slot[step.slot] != step.player:
                    _flush_slot(totals, np.int64(step.slot), phi[player_in_slot[step.slot]])
                    player_in_slot[step.slot] = step.player
    for slot in range(MAX_SLOTS):
        _flush_slot(totals, slot, phi[player_in_slot[slot]])


@compiled(_nrt=False)
def _flush_slot(totals: Floats, slot: Index, phi: Floats) -> None:
    """Move one slot's totals into a player's (n,) values."""
    first, lane = np.uint64(slot // LANES * len(phi)), slot % LANES
    for row in range(len(phi)):
        phi[row] += totals[first + np.uint64(row), lane]
        totals[first + np.uint64(row), lane] = 0.0


@compiled(_nrt=False)
def _add_row(
    constants: Constants,
    patterns: Patterns,
    ranks: Indices,
    row: int,
    masks: Masks,
    totals: Floats,
    player_in_slot: Masks,
    phi: Floats,
) -> None:
    """`_add_batch` for one row, without the cost of its loops."""
    steps, tree_start, histogram = patterns
    by_slot, stop = totals.flat, np.int64(0)
    for tree in range(len(tree_start) - 1):
        masks[0] = 0
        for step in steps[tree_start[tree] : tree_start[tree + 1]]:
            own = masks[step.level]
            if step.n_patterns:
                start, stop = stop, stop + step.n_patterns
                leaf_values(constants, histogram, start, stop, step.width, own, totals, np.int64(0))
            elif LEAF < step.slot < MAX_SLOTS:
                slot = np.uint8(step.slot)
                fails_first = (ranks[step.family, row] <= step.split) != step.first_is_left
                masks[step.level + 1] = own | fails_first << slot
                masks[step.level] = own | (not fails_first) << slot
                phi[player_in_slot[slot], row] += by_slot[slot]
                by_slot[slot], player_in_slot[slot] = 0.0, step.player
    for last in range(MAX_SLOTS):
        phi[player_in_slot[last], row] += by_slot[last]
        by_slot[last] = 0.0


def _find_steps(layout: TreeLayout, trees: Integers) -> tuple[NDArray[Any], Floats]:
    """A step for each node of these trees, and the value of each."""
    nodes = layout.nodes[layout.nodes_of(trees)]
    steps = np.zeros(len(nodes), _STEP)
    for name in ("split", "family", "player", "level", "first_is_left"):
        steps[name] = nodes[name]
    is_leaf = nodes["second"] == LEAF
    steps["slot"] = np.where(is_leaf, LEAF, np.minimum(nodes["slot"], MAX_SLOTS))
    steps["width"] = np.where(is_leaf & (nodes["widest"] <= MAX_SLOTS), nodes["widest"], 0)
    return steps, nodes["value"].copy()


@compiled(_nrt=False)
def _branch(step: Any, ranks: Indices, masks: Masks) -> None:
    """Overwrite a node's patterns with its second child's. Its first child's go a level up."""
    own, above, rank = masks[step.level], masks[step.level + 1], ranks[step.family]
    split, bit = step.split, np.uint32(1 << step.slot)
    if_right = bit if step.first_is_left else np.uint32(0)
    for row in range(len(own)):
        failed = if_right ^ (bit if rank[row] <= split else np.uint32(0))
        above[row] = own[row] | failed
        own[row] |= failed ^ bit
