"""For deep trees: each leaf keeps the distinct patterns of the references, with their weights.

Real rows fail a path in few distinct ways, so that list grows far more slowly than the background.
The same goes for a batch, whose rows share the work of a leaf wherever their patterns agree.

A row on its own goes to every leaf in turn or, if its mixtures with the references reach only a
minority of the leaves, to those alone.

Values are summed by slot, a vector at a time, and only then handed to the slots' players.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine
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
    add_by_pattern,
    count_patterns,
    distinct_values,
    find_distinct,
    leaf_values,
)

_BYTES_PER_PATTERN = 12
_MAX_PATTERNS = 2**31  # so that a link holds their places
_MIN_SHARED_ROWS = 6  # fewer rows than this rarely agree, and are quicker one by one
# Rough times, in the same unit as the other strategies'. Rows share the second, in part.
_PER_LEAF, _PER_LEAF_SHARED, _PER_LEAF_REACHED = 4, 45, 130
# Only some weights are read, too irregularly for the processor to see the next ones coming.
_WEIGHTS_AHEAD, _LEAVES_AHEAD = 4 * WORD, 24

# A *step* is an inner node, in one cache line. Its two children are in the layout's order.
_STEP = np.dtype(
    [
        # For each child, the references that have passed all of this player's conditions so far.
        # Reference i has bit i % 128, which is set if any of those that share it has passed.
        ("passing", np.uint64, (2, 2)),
        ("link", np.uint32, 2),  # a leaf's first pattern, an inner node's step, or else 0
        ("n_patterns", np.uint32, 2),  # 0 unless the child is a leaf that is worth something
        ("split", np.int32),
        ("family", np.uint32),
        ("player", np.uint32),
        ("slot", np.uint8),
        ("width", np.uint8),  # the number of players above its children
        ("level", np.uint8),
        ("first_is_left", np.bool_),
    ],
    align=True,
)
# A child that one row reaches.
_VISIT = np.dtype(
    [
        ("alive", np.uint64, 2),  # the references that have failed no player that the row has
        ("link", np.uint32),
        ("n_patterns", np.uint32),
        ("own", np.uint32),  # the row's pattern
        ("total", np.uint32),  # the one that the leaves from here down add to
    ]
)
# The sum of the leaves below a node whose player is new on its path, and so has the last slot.
_TOTAL = np.dtype([("parent", np.uint32), ("player", np.uint32), ("width", np.uint8)], True)


class Patterns(NamedTuple):
    """Covers the leaves of some trees that have at most MAX_SLOTS players."""

    steps: NDArray[Any]
    tree_start: Integers  # (trees + 1,)
    histogram: Histogram  # the patterns of each leaf in turn
    most_steps: int  # in one tree
    n_leaves: int = 0
    n_reached: int = 0  # how many of those leaves a typical row reaches

    @property
    def n_trees(self) -> int:
        return len(self.tree_start) - 1


class _BatchBuffers(NamedTuple):
    """Working memory for n rows."""

    masks: Masks  # (MAX_LEVELS, n); the patterns at the nodes still to be visited
    distinct: Distinct
    values: Floats  # (n * MAX_VECTORS, LANES), by distinct pattern
    totals: Floats  # (MAX_VECTORS * n, LANES), by slot and then row
    player_in_slot: Masks


def batch_time(n_leaves: int, n_rows: int) -> float:
    """Roughly how long it takes to put rows through every leaf together."""
    return n_leaves * (_PER_LEAF * n_rows + _PER_LEAF_SHARED * sqrt(n_rows))


def collect(
    layout: TreeLayout, trees: Integers, ranks: Indices, weights: Floats, max_bytes: int
) -> Patterns | None:
    """The patterns of as many of the first trees as fit in `max_bytes`, if any do."""
    steps, values, tree_start = _find_steps(layout, trees)
    step_bytes = steps.itemsize * tree_start + tree_start.itemsize * np.arange(1, len(trees) + 2)
    # For each tree, the most patterns that fit beside the steps up to its end.
    limits = np.minimum((max_bytes - step_bytes[1:]) // _BYTES_PER_PATTERN - WORD, _MAX_PATTERNS)
    most = int(np.count_nonzero(values)) * len(weights)
    capacity = min(int(limits.max(initial=0)), most) + 2 * len(weights)
    histogram = Histogram(np.zeros(capacity, np.uint32), np.empty(capacity))
    masks = simd.matrix(MAX_LEVELS, len(weights), np.uint32)
    distinct = Distinct.for_rows(len(weights))
    found = Patterns(steps, tree_start, histogram, int(np.diff(tree_start).max()))
    n_trees, count = _collect(found, values, ranks, weights, masks, distinct, limits)
    if not n_trees:
        return None
    # In place, since a copy would double the peak.
    histogram.patterns.resize(count + WORD, refcheck=False)
    histogram.weights.resize(count, refcheck=False)
    if n_trees < len(trees):
        kept = _blank_steps(tree_start[n_trees])
        kept[:] = steps[: len(kept)]
        found = found._replace(steps=kept, tree_start=tree_start[: n_trees + 1].copy())
    n_reached = _add_reached(found, ranks[:, :1].copy(), np.zeros((layout.n_players, 1)))
    n_leaves = int(np.count_nonzero(found.steps["n_patterns"]))
    return found._replace(n_leaves=n_leaves, n_reached=n_reached)


def add_values(patterns: Patterns, ranks: Indices, phi: Floats) -> None:
    """Add the values of rows with these ranks (families, n) to `phi` (players, n)."""
    count, player_in_slot = ranks.shape[1], np.zeros(MAX_SLOTS, np.uint32)
    is_few, row_time = count < _MIN_SHARED_ROWS, _PER_LEAF_REACHED * patterns.n_reached
    if 2 * patterns.n_reached < patterns.n_leaves and (
        is_few or count * row_time < batch_time(patterns.n_leaves, count)
    ):
        _add_reached(patterns, ranks, phi)
    elif is_few:
        masks, totals = np.empty(MAX_LEVELS, np.uint32), simd.matrix(MAX_VECTORS, LANES)
        for row in range(count):
            _add_row(CONSTANTS, patterns, ranks, row, masks, totals, player_in_slot, phi)
    else:
        buffers = _BatchBuffers(
            masks=simd.matrix(MAX_LEVELS, count, np.uint32),
            distinct=Distinct.for_rows(count),
            values=simd.matrix(count * MAX_VECTORS, LANES),
            totals=simd.matrix(count * MAX_VECTORS, LANES),
            player_in_slot=player_in_slot,
        )
        _add_batch(CONSTANTS, patterns, ranks, buffers, phi)


def _blank_steps(count: int) -> NDArray[Any]:
    """Each starts on a cache line. Across two, a large forest takes three times as long."""
    memory = np.zeros((count + 1) * _STEP.itemsize, np.uint8)
    return np.ndarray(count, _STEP, memory, -memory.ctypes.data % _STEP.itemsize)


def _find_steps(layout: TreeLayout, trees: Integers) -> tuple[NDArray[Any], Floats, Integers]:
    """The steps of these trees, their children's values (steps, 2), and where each tree starts."""
    nodes, inner = layout.nodes, layout.nodes_of(trees)
    inner = inner[nodes["second"][inner] != LEAF]
    inner = inner[nodes["width"][inner + 1] <= MAX_SLOTS]
    steps = _blank_steps(len(inner))
    for name in ("split", "family", "player", "slot", "level", "first_is_left"):
        steps[name] = nodes[name][inner]
    steps["width"] = nodes["width"][inner + 1]
    children = np.column_stack([inner + 1, nodes["second"][inner]])
    step_of_node = np.zeros(len(nodes), np.uint32)
    step_of_node[inner] = np.arange(len(inner))
    steps["link"] = step_of_node[children]
    tree_start = np.append(np.searchsorted(inner, layout.tree_start[trees]), len(inner))
    return steps, nodes["value"][children], tree_start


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
    histogram, stop = patterns.histogram, 0
    for tree in range(len(limits)):
        fitted = stop
        for row in range(len(weights)):
            masks[0, row] = 0
        for index in range(patterns.tree_start[tree], patterns.tree_start[tree + 1]):
            step = patterns.steps[index]
            _branch(step, ranks, masks)
            for side in range(2):
                theirs, value = masks[step.level + 1 - side], values[index, side]
                for first in range(0, len(weights), WORD):
                    passed = simd.disjoint(theirs, first, np.uint32(1 << step.slot))
                    passed &= simd.first_bits(len(weights) - first)
                    step.passing[side, first // WORD % 2] |= passed
                if value != 0:
                    count, start = find_distinct(theirs, distinct), np.int64(stop)
                    stop = count_patterns(distinct, count, weights, value, histogram, start)
                    step.link[side], step.n_patterns[side] = start * (stop > start), stop - start
            if stop > limits[tree]:
                return tree, fitted
    return len(limits), stop


@subroutine()
def _branch(step: Any, ranks: Indices, masks: Masks) -> None:
    """Overwrite a node's patterns with its second child's. Its first child's go a level up."""
    own, above, rank = masks[step.level], masks[step.level + 1], ranks[step.family]
    split, bit = step.split, np.uint32(1 << step.slot)
    if_right = bit if step.first_is_left else np.uint32(0)
    for row in range(len(own)):
        failed = if_right ^ (bit if rank[row] <= split else np.uint32(0))
        above[row] = own[row] | failed
        own[row] |= failed ^ bit


@subroutine(forceinline=True)
def branch_row(step: Any, ranks: Indices, row: int, own: np.uint32) -> tuple[np.uint32, np.uint32]:
    """`_branch` for one row with the pattern `own`. Returns its patterns at the two children."""
    fails_first = (ranks[step.family, np.uint64(row)] <= step.split) != step.first_is_left
    failed = np.uint32(fails_first) << step.slot
    return np.uint32(own | failed), np.uint32(own | failed ^ np.uint32(1) << step.slot)


@compiled(_nrt=False)
def _add_batch(
    constants: Constants, patterns: Patterns, ranks: Indices, buffers: _BatchBuffers, phi: Floats
) -> None:
    """A slot's totals go to its player when the slot is reused."""
    masks, distinct, values, totals, player_in_slot = buffers
    n_rows, histogram = ranks.shape[1], patterns.histogram
    for tree in range(len(patterns.tree_start) - 1):
        for row in range(n_rows):
            masks[0, row] = 0
        for step in patterns.steps[patterns.tree_start[tree] : patterns.tree_start[tree + 1]]:
            _branch(step, ranks, masks)
            if player_in_slot[step.slot] != step.player:
                _flush_slot(totals, np.int64(step.slot), phi[player_in_slot[step.slot]])
                player_in_slot[step.slot] = step.player
            for side in range(2):
                if not step.n_patterns[side]:
                    continue
                start = np.int64(step.link[side])
                stop = start + step.n_patterns[side]
                own = distinct.patterns[: find_distinct(masks[step.level + 1 - side], distinct)]
                distinct_values(constants, histogram, start, stop, step.width, own, values)
                add_by_pattern(values, distinct.of_row, (step.width + LANES - 1) // LANES, totals)
    for slot in range(MAX_SLOTS):
        _flush_slot(totals, slot, phi[player_in_slot[slot]])


@subroutine()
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
    by_slot, histogram, origin = totals.flat, patterns.histogram, np.int64(0)
    for tree in range(len(patterns.tree_start) - 1):
        masks[0] = 0
        for step in patterns.steps[patterns.tree_start[tree] : patterns.tree_start[tree + 1]]:
            slot, owns = step.slot, branch_row(step, ranks, row, masks[step.level])
            masks[step.level + 1], masks[step.level] = owns
            phi[player_in_slot[slot], row] += by_slot[slot]
            by_slot[slot], player_in_slot[slot] = 0.0, step.player
            for side in range(2):
                if step.n_patterns[side]:
                    start, own = np.int64(step.link[side]), owns[side]
                    stop = start + step.n_patterns[side]
                    for first in range(start, stop, WORD):
                        for line in range(0, WORD, LANES):
                            simd.prefetch(histogram.weights, first + _WEIGHTS_AHEAD + line)
                    leaf_values(constants, histogram, start, stop, step.width, own, totals, origin)
    for last in range(MAX_SLOTS):
        phi[player_in_slot[last], row] += by_slot[last]
        by_slot[last] = 0.0


def _add_reached(patterns: Patterns, ranks: Indices, phi: Floats) -> int:
    """Add for each row only the leaves that it reaches, and return how many those were."""
    size = patterns.most_steps + 2
    visits, totals = np.empty(2 * size, _VISIT), np.empty(size, _TOTAL)
    sums = np.empty((size * MAX_VECTORS, LANES))
    return _add_reached_leaves(CONSTANTS, patterns, ranks, visits, totals, sums, phi)


@compiled(_nrt=False)
def _add_reached_leaves(
    constants: Constants,
    patterns: Patterns,
    ranks: Indices,
    visits: NDArray[Any],
    totals: NDArray[Any],
    sums: Floats,
    phi: Floats,
) -> int:
    """List the leaves that a row reaches, add each to its total, and pass the totals upwards."""
    histogram, leaves, n_reached = patterns.histogram, visits[len(totals) :], np.int64(0)
    for turn in range((len(patterns.tree_start) - 1) * ranks.shape[1]):
        tree, row = divmod(turn, ranks.shape[1])
        root = patterns.tree_start[tree]
        n_leaves, n_totals, widest = _reach(patterns.steps, root, ranks, row, visits, totals)
        parts = np.uint64((widest + LANES - 1) // LANES)
        for vector in range(n_totals * parts):
            simd.clear(sums, vector)
        for index in range(n_leaves):
            ahead = leaves[min(index + np.uint64(_LEAVES_AHEAD), n_leaves)].link
            for line in range(0, WORD + 1, 2 * LANES):  # a whole word of patterns is read
                simd.prefetch(histogram.patterns, ahead + line)
            for line in range(0, 3 * WORD // 4, LANES):
                simd.prefetch(histogram.weights, ahead + line)
            leaf = leaves[index]
            start, position = np.int64(leaf.link), np.int64(leaf.total * parts)
            stop = start + leaf.n_patterns
            leaf_values(constants, histogram, start, stop, widest, leaf.own, sums, position)
        for back in range(n_totals - 1, 0, -1):
            total, first = totals[np.uint64(back)], np.uint64(back) * parts
            phi[total.player, row] += sums.flat[np.uint64(first * LANES + total.width - 1)]
            for part in range(parts):
                simd.add_to(sums, total.parent * parts + part, simd.load(sums, first + part))
        n_reached += np.int64(n_leaves)
    return int(n_reached)


@subroutine()
def _reach(
    steps: NDArray[Any],
    root: int,
    ranks: Indices,
    row: int,
    visits: NDArray[Any],
    totals: NDArray[Any],
) -> tuple[np.uint64, np.int64, np.uint8]:
    """Go down a tree level by level. Return the numbers of leaves and totals, and the most slots.

    Inner nodes queue at the start of `visits`, and leaves from `len(totals)` on. Every child is
    written and only some are counted, since the processor would guess a branch wrong too often.
    """
    zero, one, widest = np.uint64(0), np.uint64(1), np.uint8(0)
    first = visits[0]
    first.alive[0] = first.alive[1] = ~zero
    first.link, first.own, first.total, totals[0].width = root, 0, 0, 0
    done, inner_end, leaf_end, n_totals = zero, one, np.uint64(len(totals)), one
    while done < inner_end:
        visit = visits[done]
        step, above, low, high = steps[visit.link], visit.total, visit.alive[0], visit.alive[1]
        is_new = np.uint64(step.width > totals[above].width)
        new, total = totals[n_totals], above + (n_totals - above) * is_new
        new.parent, new.player, new.width = above, step.player, step.width
        done, n_totals, widest = done + one, n_totals + is_new, max(widest, step.width)
        owns = branch_row(step, ranks, row, visit.own)
        for side in range(2):
            own, link, count = owns[side], step.link[side], step.n_patterns[side]
            all_if_passed = (np.uint64(own >> step.slot) & one) - one
            alive_low = low & (step.passing[side, 0] | all_if_passed)
            alive_high = high & (step.passing[side, 1] | all_if_passed)
            is_alive, is_leaf = np.uint64((alive_low | alive_high) != 0), np.uint64(count != 0)
            child = visits[inner_end + (leaf_end - inner_end) * is_leaf]
            child.alive[0], child.alive[1] = alive_low, alive_high
            child.link, child.n_patterns, child.own, child.total = link, count, own, total
            simd.prefetch(steps, link * (one - is_leaf))
            is_next = is_alive & ~is_leaf & np.uint64(link != 0)
            inner_end, leaf_end = inner_end + is_next, leaf_end + (is_alive & is_leaf)
    return leaf_end - np.uint64(len(totals)), np.int64(n_totals), widest
