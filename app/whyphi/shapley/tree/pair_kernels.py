"""The compiled loops of `pairs`: one leaf's indices, and their sums in each of the strategies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, goes_left
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine
from whyphi.shapley.native.simd import LANES, WORD
from whyphi.shapley.pairs import cube_shares
from whyphi.shapley.tree import tables
from whyphi.shapley.tree.layout import TreeLayout
from whyphi.shapley.tree.leaf import CONSTANTS, MAX_SLOTS, MAX_VECTORS, Histogram, Index, Masks
from whyphi.shapley.tree.patterns import Patterns, branch_row
from whyphi.shapley.tree.walk import Trees

FREE = -1
_SHARES = cube_shares(MAX_SLOTS)
_BITS_OF_BYTE = CONSTANTS.bits_of_byte.copy()
_FROM_X, _FROM_Z = 1, 2


class PairNumbers(NamedTuple):
    """A hash table from the code of a pair to its number."""

    codes: Integers  # FREE in an empty bucket
    numbers: Masks
    n_players: int


@subroutine(forceinline=True)
def find_bucket(table: PairNumbers, one: Index, other: Index) -> tuple[np.uint64, int]:
    """Where the pair of two players is or would go, and its code."""
    code = np.int64(min(one, other) * table.n_players + max(one, other))
    bucket = simd.hash_bits(code, simd.lowest_bit(len(table.codes)))
    while table.codes[bucket] != code and table.codes[bucket] != FREE:
        bucket = (bucket + np.uint64(1)) & np.uint64(len(table.codes) - 1)
    return bucket, code  # type: ignore[return-value]


@subroutine(forceinline=True)
def _add_leaf(
    histogram: Histogram, start: Index, stop: Index, width: Index, own: np.uint32, sums: Floats
) -> np.uint64:
    """Add a leaf's indices for the pattern `own`, and return a bit for each slot that got any.

    `sums` is a square of MAX_SLOTS, in vectors. Two slots' index is the sum of both their cells.
    """
    failures, touched, both_own = simd.count_bits(own), np.uint64(0), 0.0
    for offset in range(start, stop, WORD):
        survivors = simd.disjoint(histogram.patterns, offset, own) & simd.first_bits(stop - offset)
        while survivors:
            index = np.uint64(offset) + simd.lowest_bit(survivors)
            survivors = simd.without_lowest_bit(survivors)
            theirs, weight = np.uint64(histogram.patterns[index]), histogram.weights[index]
            shares = _SHARES[simd.count_bits(theirs), failures]
            both_own += weight * shares[2]
            touched |= theirs | np.uint64(own)
            _add_lines(sums, width, theirs, weight * shares[0] / 2, own, weight * shares[1])
    if both_own != 0:
        _add_lines(sums, width, np.uint64(own), both_own / 2, own, 0.0)
    return touched


@subroutine(forceinline=True)
def _add_lines(
    sums: Floats, width: Index, slots: np.uint64, within: float, others: np.uint32, across: float
) -> None:
    """In the line of each of `slots`, add `within` at those slots and `across` at the others."""
    for part in range((width + LANES - 1) // LANES):
        inner = simd.load(_BITS_OF_BYTE, np.int64(slots) >> LANES * part & 255)
        outer = simd.load(_BITS_OF_BYTE, np.int64(others) >> LANES * part & 255)
        line = simd.add_scaled(simd.add_scaled(simd.zeros(), within, inner), across, outer)
        left = slots
        while left:
            simd.add_to(sums, np.int64(simd.lowest_bit(left)) * MAX_VECTORS + part, line)
            left = simd.without_lowest_bit(left)


@subroutine(forceinline=True)
def _take(sums: Floats, one: np.uint64, other: np.uint64) -> float:
    """The index of two slots, which is then cleared."""
    cells, size = sums.flat, np.uint64(MAX_SLOTS)
    index = cells[one * size + other] + cells[other * size + one]
    cells[one * size + other] = cells[other * size + one] = 0.0
    return float(index)


@compiled(_nrt=False)
def fill_tables(
    layout: TreeLayout,
    groups: tables.Groups,
    ranks: Indices,
    weights: Floats,
    scratch: tables.BuildBuffers,
    by_player: tables.Tables,
    slots: Integers,
    sums: Floats,
    by_pattern: Floats,
    built: tables.Tables,
) -> None:
    """Fill in `built`. `by_player` has the same cells, and `by_pattern` is scratch."""
    distinct, histogram, start = scratch.distinct, scratch.histogram, np.int64(0)
    for group in range(len(groups.cells)):
        n_cells, n_occupied = tables.weigh_cells(by_player, group, ranks, weights, scratch)
        n_slots = groups.player_start[group + 1] - groups.player_start[group]
        first, table = built.player_start[group], built.values[built.value_start[group] :]
        width = built.player_start[group + 1] - first
        for leaf in groups.leaves[groups.leaf_start[group] : groups.leaf_start[group + 1]]:
            count, stop = tables.find_patterns(layout, leaf, by_player, group, n_occupied, scratch)
            for pattern in range(count):
                _add_leaf(histogram, start, stop, n_slots, distinct.patterns[pattern], sums)
                for pair in range(np.uint64(width)):
                    at = np.uint64(first) + np.uint64(pair)
                    one, other = np.uint64(slots[0, at]), np.uint64(slots[1, at])
                    by_pattern[pattern, pair] = _take(sums, one, other)
            for cell in range(n_cells):
                source, target = by_pattern[scratch.pattern_of_cell[cell]], table[cell * width :]
                for pair in range(np.uint64(width)):
                    target[pair] += source[pair]


@compiled(_nrt=False)
def add_patterns(
    patterns: Patterns,
    ranks: Indices,
    table: PairNumbers,
    masks: Masks,
    players: Integers,
    sums: Floats,
    totals: Floats,
) -> None:
    """Add to `totals` (pairs, n). A slot's sums go to their pairs when the slot is reused."""
    for row in range(ranks.shape[1]):
        touched = np.uint64(0)
        for tree in range(len(patterns.tree_start) - 1):
            masks[0] = 0
            for step in patterns.steps[patterns.tree_start[tree] : patterns.tree_start[tree + 1]]:
                slot, width = np.uint64(step.slot), np.int64(step.width)
                if players[slot] != step.player:
                    touched = _flush(sums, touched, slot, players, table, totals[:, row])
                    players[slot] = step.player
                owns = branch_row(step, ranks, row, masks[step.level])
                masks[step.level + 1], masks[step.level] = owns
                for side in range(2):
                    start = np.int64(step.link[side])
                    stop = start + step.n_patterns[side]
                    touched |= _add_leaf(patterns.histogram, start, stop, width, owns[side], sums)
        touched = _flush(sums, touched, np.uint64(0), players, table, totals[:, row])


@subroutine(forceinline=True)
def _flush(
    sums: Floats,
    touched: np.uint64,
    first: np.uint64,
    players: Integers,
    table: PairNumbers,
    totals: Floats,
) -> np.uint64:
    """Move the sums of the touched slots from `first` on to `totals`. Return the slots left."""
    later = touched >> first << first
    while later:
        slot = simd.lowest_bit(later)
        later = simd.without_lowest_bit(later)
        touched ^= np.uint64(1) << slot
        others = touched
        while others:
            other = simd.lowest_bit(others)
            others = simd.without_lowest_bit(others)
            bucket, _ = find_bucket(table, players[slot], players[other])
            totals[table.numbers[bucket]] += _take(sums, slot, other)
    return touched


class WalkState(NamedTuple):
    """A *fork* is a node at which the row and the reference part, on a player still free."""

    side: NDArray[np.int8]  # (players,); 0 if free, else whose value the path has taken
    forks: Integers  # (depth, 2); the player, and the child that the reference takes
    sums: Floats  # (depth + 1, 3); the leaves below each open branch, times their `cube_shares`


@compiled(_nrt=False)
def add_walk(
    trees: Trees,
    references: EncodedBackground,
    rows: Floats,
    table: PairNumbers,
    shares: Floats,
    state: WalkState,
    totals: Floats,
) -> None:
    """Add to `totals` (pairs, n), taking one row and one reference down one tree at a time."""
    forest, (side, forks, sums) = trees.forest, state
    for tree in range(len(trees.roots)):
        for turn in range(len(rows) * len(references.rows)):
            row, reference = divmod(turn, len(references.rows))
            node, depth, n_from_x = np.uint32(trees.roots[tree]), 0, 0
            while True:
                while forest.left[node] != LEAF:
                    column, left, right = forest.column[node], forest.left[node], forest.right[node]
                    own = left if goes_left(forest, node, rows[row, column]) else right
                    theirs = references.rows[reference, column]
                    other = left if goes_left(forest, node, theirs) else right
                    player = references.player_of_column[column]
                    if own != other and not side[player]:
                        forks[depth, 0], forks[depth, 1], side[player] = player, other, _FROM_X
                        depth, n_from_x = depth + 1, n_from_x + 1
                    node = np.uint32(other if side[player] == _FROM_Z else own)
                value = forest.value[node, trees.outputs[tree]] * references.weights[reference]
                for kind in range(3):
                    sums[depth, kind] += value * shares[n_from_x, depth - n_from_x, kind]
                # A finished branch pairs its player with each of those that were fixed above it.
                while depth:
                    player = forks[depth - 1, 0]
                    for above in forks[: depth - 1, 0]:
                        bucket, _ = find_bucket(table, player, above)
                        kind = side[player] + side[above] - 2 * _FROM_X
                        totals[table.numbers[bucket], row] += sums[depth, kind]
                    for kind in range(3):
                        sums[depth - 1, kind] += sums[depth, kind]
                        sums[depth, kind] = 0.0
                    if side[player] == _FROM_X:
                        side[player], n_from_x = _FROM_Z, n_from_x - 1
                        break
                    side[player], depth = 0, depth - 1
                if not depth:
                    break
                node = np.uint32(forks[depth - 1, 1])
