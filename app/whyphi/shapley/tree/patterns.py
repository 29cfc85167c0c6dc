"""For deep trees: each leaf keeps the distinct patterns of the references, with their weights.

Real rows fail a path in few distinct ways, so that list grows far more slowly than the background.
The same goes for a batch, whose rows share the work of a leaf wherever their patterns agree.

Values are summed by slot, a vector at a time, and handed to a player only when its slot is reused.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.simd import LANES, WORD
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
    count_patterns,
    distinct_values,
    find_distinct,
    leaf_values,
)
from whyphi.shapley.tree.route import Route, branch, find_route

_BYTES_PER_PATTERN = 12
_MIN_SHARED_ROWS = 6  # fewer rows than this rarely agree, and are quicker one by one


class Patterns(NamedTuple):
    """Covers the leaves on the route that have at most MAX_SLOTS players."""

    route: Route
    histogram: Histogram  # the patterns of each step in turn

    @property
    def n_trees(self) -> int:
        return len(self.route.tree_start) - 1


class _Batch(NamedTuple):
    """Working memory for n rows."""

    masks: Masks  # (MAX_LEVELS, n); the patterns at the nodes still to be visited
    distinct: Distinct
    values: Floats  # (n * MAX_VECTORS, LANES), by distinct pattern
    totals: Floats  # (MAX_VECTORS * n, LANES), by slot and then row
    player_in_slot: Masks


def collect(
    layout: Layout, trees: Integers, ranks: Indices, weights: Floats, max_bytes: int
) -> Patterns | None:
    """The patterns of as many of the first trees as fit in `max_bytes`, if any do."""
    route, values = find_route(layout, trees)
    steps, tree_start = route
    route_bytes = steps.itemsize * tree_start + tree_start.itemsize * np.arange(1, len(trees) + 2)
    # By tree: the most patterns that there may be once it is in.
    limits = (max_bytes - route_bytes[1:]) // _BYTES_PER_PATTERN - WORD
    room = min(int(limits.max(initial=0)), len(steps) * len(weights)) + len(weights)
    histogram = Histogram(np.zeros(room, np.uint32), np.empty(room))
    masks = simd.matrix(MAX_LEVELS, len(weights), np.uint32)
    distinct = Distinct.for_rows(len(weights))
    n_trees, count = _collect(route, values, ranks, weights, masks, distinct, limits, histogram)
    if not n_trees:
        return None
    # In place, since a copy would double the peak.
    histogram.patterns.resize(count + WORD, refcheck=False)
    histogram.weights.resize(count, refcheck=False)
    kept = Route(steps[: tree_start[n_trees]].copy(), tree_start[: n_trees + 1].copy())
    return Patterns(kept, histogram)


def add_values(patterns: Patterns, ranks: Indices, phi: Floats) -> None:
    """Add to the (players, n) `phi`."""
    count = ranks.shape[1]
    player_in_slot = np.zeros(MAX_SLOTS, np.uint32)
    if count < _MIN_SHARED_ROWS:
        masks, totals = np.empty(MAX_LEVELS, np.uint32), simd.matrix(MAX_VECTORS, LANES)
        for row in range(count):
            _add_row(CONSTANTS, patterns, ranks, row, masks, totals, player_in_slot, phi)
        return
    batch = _Batch(
        masks=simd.matrix(MAX_LEVELS, count, np.uint32),
        distinct=Distinct.for_rows(count),
        values=simd.matrix(count * MAX_VECTORS, LANES),
        totals=simd.matrix(count * MAX_VECTORS, LANES),
        player_in_slot=player_in_slot,
    )
    _add_batch(CONSTANTS, patterns, ranks, batch, phi)


@compiled(_nrt=False)
def _collect(
    route: Route,
    values: Floats,
    ranks: Indices,
    weights: Floats,
    masks: Masks,
    distinct: Distinct,
    limits: Integers,
    histogram: Histogram,
) -> tuple[int, int]:
    """Return how many trees fitted, and their number of patterns."""
    stop = 0
    for tree in range(len(limits)):
        fitted = stop
        for row in range(len(weights)):
            masks[0, row] = 0
        for index in range(route.tree_start[tree], route.tree_start[tree + 1]):
            step, start = route.steps[index], np.int64(stop)
            if step.slot != LEAF:
                branch(step, ranks, masks)
            elif step.width:
                count = find_distinct(masks[step.level], distinct)
                stop = count_patterns(distinct, count, weights, values[index], histogram, start)
                step.n_patterns = stop - start
            if stop > limits[tree]:
                return tree, fitted
    return len(limits), stop


@compiled(_nrt=False)
def _add_batch(
    constants: Constants, patterns: Patterns, ranks: Indices, batch: _Batch, phi: Floats
) -> None:
    masks, distinct, values, totals, player_in_slot = batch
    (steps, tree_start), histogram = patterns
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
                branch(step, ranks, masks)
                if step.slot < MAX_SLOTS and player_in_slot[step.slot] != step.player:
                    _hand_over(totals, np.int64(step.slot), phi[player_in_slot[step.slot]])
                    player_in_slot[step.slot] = step.player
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
    patterns: Patterns,
    ranks: Indices,
    row: int,
    masks: Masks,
    totals: Floats,
    player_in_slot: Masks,
    phi: Floats,
) -> None:
    """`_add_batch` for one row, without the cost of its loops."""
    (steps, tree_start), histogram = patterns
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
