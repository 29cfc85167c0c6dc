"""For deep trees: each leaf keeps the distinct patterns of the references, with their weights.

Real rows fail a path in few distinct ways, so that list grows far more slowly than the background.
The same goes for a batch, whose rows share the work of a leaf wherever their patterns agree.

Values are summed by slot, a vector at a time, and handed to a player only when its slot is reused.
"""

from typing import Any, NamedTuple

import numpy as np

from whyphi.shapley import simd
from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.compiled import compiled
from whyphi.shapley.forest import LEAF
from whyphi.shapley.simd import LANES, WORD
from whyphi.shapley.tree.layout import MAX_LEVELS, Layout
from whyphi.shapley.tree.leaf import (
    CONSTANTS,
    MAX_SLOTS,
    MAX_VECTORS,
    Constants,
    Distinct,
    Histogram,
    Index,
    Masks,
    aligned_vectors,
    count_patterns,
    distinct_values,
    find_distinct,
    leaf_values,
)

_BYTES_PER_PATTERN = 12
_MIN_SHARED_ROWS = 6  # fewer rows than this rarely agree, and are quicker one by one


class Patterns(NamedTuple):
    """Covers the leaves of `trees` that have at most MAX_SLOTS players."""

    trees: Integers
    start: Integers  # into the histogram, for each node of those trees in turn and for the end
    histogram: Histogram


class _Batch(NamedTuple):
    """Working memory for n rows."""

    masks: Masks  # (MAX_LEVELS, n); the patterns at the nodes still to be visited
    distinct: Distinct
    values: Floats  # (n * MAX_VECTORS, LANES), by distinct pattern
    totals: Floats  # (MAX_VECTORS * n, LANES), by slot and then row
    player_in_slot: Masks


def collect(
    layout: Layout, trees: Integers, ranks: Indices, weights: Floats, max_bytes: int
) -> Patterns:
    """The patterns of as many of the first trees as fit in `max_bytes`."""
    n_nodes = int(np.diff(layout.tree_start)[trees].sum())
    most = max(max_bytes, 0) // _BYTES_PER_PATTERN - WORD
    capacity = max(min(most, n_nodes * (len(weights) + 2)), 0)
    room = capacity + len(weights)
    start = np.zeros(n_nodes + 1, np.int64)
    patterns = Patterns(trees, start, Histogram(np.zeros(room, np.uint32), np.empty(room)))
    masks = np.empty((MAX_LEVELS, len(weights)), np.uint32)
    n_trees, n_nodes = _collect(
        layout, ranks, weights, masks, Distinct.for_rows(len(weights)), capacity, patterns
    )
    # In place, since a copy would double the peak.
    patterns.histogram.patterns.resize(start[n_nodes] + WORD, refcheck=False)
    patterns.histogram.weights.resize(start[n_nodes], refcheck=False)
    return Patterns(trees[:n_trees], start[: n_nodes + 1].copy(), patterns.histogram)


def add_values(layout: Layout, patterns: Patterns, ranks: Indices, phi: Floats) -> None:
    """Add to the (players, n) `phi`."""
    count = ranks.shape[1]
    player_in_slot = np.zeros(MAX_SLOTS, np.uint32)
    if count < _MIN_SHARED_ROWS:
        masks, totals = np.empty(MAX_LEVELS, np.uint32), aligned_vectors(MAX_VECTORS)
        for row in range(count):
            _add_row(CONSTANTS, layout, patterns, ranks, row, masks, totals, player_in_slot, phi)
        return
    batch = _Batch(
        masks=np.empty((MAX_LEVELS, count), np.uint32),
        distinct=Distinct.for_rows(count),
        values=aligned_vectors(count * MAX_VECTORS),
        totals=aligned_vectors(count * MAX_VECTORS),
        player_in_slot=player_in_slot,
    )
    _add_batch(CONSTANTS, layout, patterns, ranks, batch, phi)


@compiled(_nrt=False)
def _branch(node: Any, ranks: Indices, masks: Masks) -> None:
    """Replace the patterns at a node by those at its second child, and its first's above them."""
    own, above, rank = masks[node.level], masks[node.level + 1], ranks[node.family]
    split, first_is_left = node.split, node.first_is_left
    bit = np.uint32(1 << node.slot if node.slot < MAX_SLOTS else 0)
    for row in range(len(own)):
        failed = np.uint32(0) if (rank[row] <= split) == first_is_left else bit
        above[row] = own[row] | failed
        own[row] |= failed ^ bit


@compiled(_nrt=False)
def _collect(
    layout: Layout,
    ranks: Indices,
    weights: Floats,
    masks: Masks,
    distinct: Distinct,
    capacity: int,
    patterns: Patterns,
) -> tuple[int, int]:
    """Return how many trees fitted, and their number of nodes."""
    step = 0
    for n_trees in range(len(patterns.trees)):
        tree, first_step = patterns.trees[n_trees], step
        for row in range(len(weights)):
            masks[0, row] = 0
        for node in layout.nodes[layout.tree_start[tree] : layout.tree_start[tree + 1]]:
            stop = patterns.start[step]
            if node.second != LEAF:
                _branch(node, ranks, masks)
            elif 0 < node.widest <= MAX_SLOTS:
                count = find_distinct(masks[node.level], distinct)
                stop = count_patterns(
                    distinct, count, weights, node.value, patterns.histogram, stop
                )
            step += 1
            # Each node and each tree also takes an index, which is smaller than a pattern.
            if stop + step + n_trees >= capacity:
                return n_trees, first_step
            patterns.start[step] = stop
    return len(patterns.trees), step


@compiled(_nrt=False)
def _add_batch(
    constants: Constants,
    layout: Layout,
    patterns: Patterns,
    ranks: Indices,
    batch: _Batch,
    phi: Floats,
) -> None:
    masks, distinct, values, totals, player_in_slot = batch
    n_rows = ranks.shape[1]
    step = 0
    for tree in patterns.trees:
        for row in range(n_rows):
            masks[0, row] = 0
        for node in layout.nodes[layout.tree_start[tree] : layout.tree_start[tree + 1]]:
            start, stop = patterns.start[step], patterns.start[step + 1]
            step += 1
            if node.second != LEAF:
                _branch(node, ranks, masks)
                if node.slot < MAX_SLOTS and player_in_slot[node.slot] != node.player:
                    _hand_over(totals, np.int64(node.slot), phi[player_in_slot[node.slot]])
                    player_in_slot[node.slot] = node.player
            elif start < stop:
                own = distinct.patterns[: find_distinct(masks[node.level], distinct)]
                distinct_values(constants, patterns.histogram, start, stop, node.width, own, values)
                for part in range((node.width + LANES - 1) // LANES):
                    for row in range(n_rows):
                        value = simd.load(values, MAX_VECTORS * distinct.of_row[row] + part)
                        simd.add_to(totals, part * n_rows + row, value)
    for slot in range(MAX_SLOTS):
        _hand_over(totals, slot, phi[player_in_slot[slot]])


@compiled(_nrt=False)
def _hand_over(totals: Floats, slot: Index, phi: Floats) -> None:
    """Move one slot's totals into a player's (n,) values."""
    first, lane = np.uint64(slot // LANES * len(phi)), slot % LANES
    for row in range(len(phi)):
        phi[row] += totals[first + np.uint64(row), lane]
        totals[first + np.uint64(row), lane] = 0.0


@compiled(_nrt=False)
def _add_row(
    constants: Constants,
    layout: Layout,
    patterns: Patterns,
    ranks: Indices,
    row: int,
    masks: Masks,
    totals: Floats,
    player_in_slot: Masks,
    phi: Floats,
) -> None:
    """`_add_batch` for one row, without the cost of its loops."""
    by_slot = totals.flat
    step = 0
    for tree in patterns.trees:
        masks[0] = 0
        for node in layout.nodes[layout.tree_start[tree] : layout.tree_start[tree + 1]]:
            start, stop = patterns.start[step], patterns.start[step + 1]
            step += 1
            own = masks[node.level]
            if start < stop:
                leaf_values(
                    constants, patterns.histogram, start, stop, node.width, own, totals, np.int64(0)
                )
            elif node.second != LEAF and node.slot < MAX_SLOTS:
                fails_first = (ranks[node.family, row] <= node.split) != node.first_is_left
                masks[node.level + 1] = own | fails_first << node.slot
                masks[node.level] = own | (not fails_first) << node.slot
                slot = np.uint32(node.slot)
                phi[player_in_slot[slot], row] += by_slot[slot]
                by_slot[slot], player_in_slot[slot] = 0.0, node.player
    for last in range(MAX_SLOTS):
        phi[player_in_slot[last], row] += by_slot[last]
        by_slot[last] = 0.0
