"""Exact values of a forest whose columns each depend on several players.

A *cube* is a set of hybrids: those of some background rows (a word, with a bit for each) that take
some players from x and some others from z. The hybrids that a split sends one way are a few
disjoint cubes, and two cubes intersect in a cube. So each node gets a list of the cubes that reach
it, made from its parent's list and its parent's split, and each cube at a leaf adds to the values
by the usual formula (see `tree.leaf`). With one player to a column this is interventional TreeSHAP.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import LEAF, Forest, which_go_left
from whyphi.shapley.mixtures.design import MAX_BITS
from whyphi.shapley.mixtures.table import Mixtures, cell
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.simd import LANES, WORD
from whyphi.shapley.pairs import cube_shares
from whyphi.shapley.tree.leaf import CONSTANTS, gain_shares

Words = NDArray[np.uint64]

# A cube is three words. The players on a path are numbered as they are met, and get a bit each.
_ROWS, _FROM_X, _FROM_Z = range(3)
_CAPACITIES = (1 << 15, 1 << 18, 1 << 21)  # cubes on one path; a row starts over if it needs more
_SHARES, _PAIR_SHARES = gain_shares(WORD), cube_shares(WORD)


class _Block(NamedTuple):
    """Up to WORD background rows."""

    values: Floats  # (patterns of all columns, WORD)
    first_pattern: Integers  # (columns,); a column's first line in `values`
    byte_weights: Floats  # (8, 256); the total weight of the rows in each byte of a word


class _Scratch(NamedTuple):
    cubes: Words  # (capacity, 3); the lists of the nodes on the path, one after another
    waiting: Integers  # (nodes, 5); a node, its list's start and end, the first free cube, players
    split: Words  # (cubes of one split, 4); the last word is a pattern, or the rows that go left
    goes_left: Words  # (patterns,)
    path: Integers  # (WORD + MAX_BITS,); the players met


def forest_values(
    forest: Forest, score: int, mixtures: Mixtures, weights: Floats, pairs: Floats | None = None
) -> Floats | None:
    """The (players,) values of one score. None if a path has too many players or cubes.

    `pairs` (players, players), if it is given, is filled with the interaction indices.
    """
    pairs = np.empty((0, 0)) if pairs is None else pairs
    design = mixtures.design
    counts = 1 << design.sizes.astype(np.int64)
    block = _Block(
        simd.matrix(int(counts.sum()), WORD), counts.cumsum() - counts, np.zeros((8, 256))
    )
    for capacity in _CAPACITIES:
        scratch = _Scratch(
            cubes=np.empty((capacity, 3), np.uint64),
            waiting=np.empty((len(forest.left) + 1, 5), np.int64),
            split=np.empty((3 ** design.players.shape[1], 4), np.uint64),
            goes_left=np.empty(1 << MAX_BITS, np.uint64),
            path=np.zeros(WORD + MAX_BITS, np.int64),
        )
        phi = np.zeros(design.coalitions.shape[1])
        pairs[:] = 0.0
        if _add_trees(
            forest, score, mixtures, weights, block, scratch, CONSTANTS.bits_of_byte, phi, pairs
        ):
            pairs += pairs.T.copy()
            return phi
    return None


@compiled()
def _add_trees(
    forest: Forest,
    score: int,
    mixtures: Mixtures,
    weights: Floats,
    block: _Block,
    scratch: _Scratch,
    bits_of_byte: Floats,
    phi: Floats,
    pairs: Floats,
) -> bool:
    sums = np.zeros((1, LANES))
    for first in range(0, len(weights), WORD):
        count = min(WORD, len(weights) - first)
        _fill(block, mixtures, weights, first, count)
        for tree, root in enumerate(forest.roots):
            output = score - forest.first_output[tree]
            if 0 <= output < forest.value.shape[1] and not _walk(
                forest,
                root,
                output,
                mixtures,
                block,
                count,
                scratch,
                bits_of_byte,
                sums,
                phi,
                pairs,
            ):
                return False
    return True


@compiled(_nrt=False)
def _fill(block: _Block, mixtures: Mixtures, weights: Floats, first: int, count: int) -> None:
    for column, size in enumerate(mixtures.design.sizes):
        for pattern in range(1 << size):
            line = block.first_pattern[column] + pattern
            for row in range(count):
                block.values[line, row] = cell(mixtures, column, pattern, first + row)
    for row in range(count):
        totals, bit = block.byte_weights[row >> 3], 1 << (row & 7)
        for lower in range(bit):
            totals[bit + lower] = totals[lower] + weights[first + row]


@compiled(_nrt=False)
def _walk(
    forest: Forest,
    root: int,
    output: int,
    mixtures: Mixtures,
    block: _Block,
    count: int,
    scratch: _Scratch,
    bits_of_byte: Floats,
    sums: Floats,
    phi: Floats,
    pairs: Floats,
) -> bool:
    """One tree and one block, depth first. Returns false if it runs out of room."""
    cubes, waiting, split, _, path = scratch
    everyone = simd.first_bits(count)
    cubes[0, _ROWS], cubes[0, _FROM_X], cubes[0, _FROM_Z] = everyone, 0, 0
    node, start, end, free, n_players, depth = int(np.int64(root)), 0, 1, 1, 0, 0
    while True:
        if forest.left[node] == LEAF:
            value = forest.value[node, output]
            _credit(cubes[start:end], value, block, path[:n_players], bits_of_byte, sums, phi)
            if len(pairs):
                _credit_pairs(cubes[start:end], value, block, path, pairs)
            if depth == 0:
                return True
            depth -= 1
            node, start, end = waiting[depth, 0], waiting[depth, 1], waiting[depth, 2]
            free, n_players = waiting[depth, 3], waiting[depth, 4]
            continue
        n_split, n_players = _split_cubes(
            forest, node, mixtures, block, everyone, scratch, n_players
        )
        most = (end - start) * n_split
        if n_players > WORD or free + 2 * most >= len(cubes):
            return False
        right_end, left_end = _intersect(cubes, start, end, split[:n_split], free, free + most)
        if left_end == free + most:
            node, start, end, free = forest.right[node], free, right_end, right_end
            continue
        if right_end > free:
            waiting[depth, 0], waiting[depth, 1] = forest.right[node], free
            waiting[depth, 2], waiting[depth, 3], waiting[depth, 4] = (
                right_end,
                right_end,
                n_players,
            )
            depth += 1
        node, start, end, free = forest.left[node], free + most, left_end, left_end


@compiled(_nrt=False, forceinline=True)
def _split_cubes(
    forest: Forest,
    node: int,
    mixtures: Mixtures,
    block: _Block,
    everyone: np.uint64,
    scratch: _Scratch,
    n_players: int,
) -> tuple[int, int]:
    """Part all hybrids into cubes in which each background row goes one way at this node.

    Returns how many cubes that takes, and how many players the path has with this node's.
    """
    _, _, split, lefts, path = scratch
    column = forest.column[node]
    size = mixtures.design.sizes[column]
    for pattern in range(1 << size):
        values = block.values[block.first_pattern[column] + pattern]
        lefts[pattern] = which_go_left(forest, node, values, ~np.uint64(0))
    split[0, _ROWS], split[0, _FROM_X], split[0, _FROM_Z], split[0, 3] = everyone, 0, 0, 0
    n_split = 1
    for place in range(size - 1, -1, -1):
        player, number = mixtures.design.players[column, place], n_players
        for met in range(n_players):
            number = met if path[met] == player else number
        path[number], n_players = player, max(n_players, number + 1)
        bit, half = np.uint64(1) << np.uint64(number & WORD - 1), 1 << place
        for index in range(n_split):
            rows, from_x, from_z = split[index, _ROWS], split[index, _FROM_X], split[index, _FROM_Z]
            first, swayed = np.int64(split[index, 3]), np.uint64(0)
            for pattern in range(first, first + half):
                swayed |= lefts[pattern] ^ lefts[pattern + half]
            swayed &= rows
            if swayed:
                # The rows for which this player can matter get a cube for each of its sides.
                split[index, _ROWS], at = rows ^ swayed, index if swayed == rows else n_split + 1
                split[n_split, _ROWS], split[n_split, _FROM_X] = swayed, from_x | bit
                split[n_split, _FROM_Z], split[n_split, 3] = from_z, first + half
                split[at, _ROWS], split[at, _FROM_X] = swayed, from_x
                split[at, _FROM_Z], split[at, 3] = from_z | bit, first
                n_split += 1 + (swayed != rows)
    for index in range(n_split):
        split[index, 3] = lefts[split[index, 3]]
    return n_split, n_players


@compiled(_nrt=False, forceinline=True)
def _intersect(
    cubes: Words, start: int, end: int, split: Words, right_start: int, left_start: int
) -> tuple[int, int]:
    """Write the lists of a node's right and left child, and return where they end.

    Every intersection is written and only the empty ones are overwritten, since the processor
    could not foresee a branch here.
    """
    right, left = np.uint64(right_start), np.uint64(left_start)
    for part in range(len(split)):
        own_rows, own_x, own_z = split[part, _ROWS], split[part, _FROM_X], split[part, _FROM_Z]
        lefts = split[part, 3]
        for index in range(np.uint64(start), np.uint64(end)):
            from_x, from_z = cubes[index, _FROM_X] | own_x, cubes[index, _FROM_Z] | own_z
            rows = cubes[index, _ROWS] & own_rows & np.uint64(0) - np.uint64(from_x & from_z == 0)
            cubes[right, _ROWS] = rows & ~lefts
            cubes[right, _FROM_X], cubes[right, _FROM_Z] = from_x, from_z
            right += np.uint64(rows & ~lefts != 0)
            cubes[left, _ROWS] = rows & lefts
            cubes[left, _FROM_X], cubes[left, _FROM_Z] = from_x, from_z
            left += np.uint64(rows & lefts != 0)
    return int(np.int64(right)), int(np.int64(left))


@compiled(_nrt=False, forceinline=True)
def _credit(
    cubes: Words,
    value: float,
    block: _Block,
    path: Integers,
    bits_of_byte: Floats,
    sums: Floats,
    phi: Floats,
) -> None:
    """Add a leaf's cubes to phi, for LANES of the path's players at a time."""
    byte = np.uint64(255)
    for first in range(0, len(path), LANES):
        gains, losses = simd.zeros(), simd.zeros()
        for index in range(len(cubes)):
            rows, from_x, from_z = cubes[index, _ROWS], cubes[index, _FROM_X], cubes[index, _FROM_Z]
            weight = _weigh(block, rows)
            n_x, n_z = simd.count_bits(from_x), simd.count_bits(from_z)
            gainers = simd.load(bits_of_byte, from_x >> np.uint64(first) & byte)
            losers = simd.load(bits_of_byte, from_z >> np.uint64(first) & byte)
            gains = simd.add_scaled(gains, weight * _SHARES[n_z, n_x], gainers)
            losses = simd.add_scaled(losses, weight * _SHARES[n_x, n_z], losers)
        simd.clear(sums, 0)
        simd.add_to(sums, 0, simd.add_scaled(gains, -1.0, losses))
        for lane in range(min(LANES, len(path) - first)):
            phi[path[first + lane]] += value * sums[0, lane]


@compiled(_nrt=False)
def _credit_pairs(cubes: Words, value: float, block: _Block, path: Integers, pairs: Floats) -> None:
    """Add a leaf's cubes to one of the two cells of each pair."""
    for index in range(len(cubes)):
        from_x, from_z = cubes[index, _FROM_X], cubes[index, _FROM_Z]
        shares = _PAIR_SHARES[simd.count_bits(from_x), simd.count_bits(from_z)]
        amount, left = value * _weigh(block, cubes[index, _ROWS]), from_x | from_z
        while left:
            one = simd.lowest_bit(left)
            left = others = simd.without_lowest_bit(left)
            while others:
                other = simd.lowest_bit(others)
                others = simd.without_lowest_bit(others)
                kind = (from_z >> one & np.uint64(1)) + (from_z >> other & np.uint64(1))
                pairs[path[one], path[other]] += amount * shares[kind]


@compiled(_nrt=False, forceinline=True)
def _weigh(block: _Block, rows: np.uint64) -> float:
    weight = 0.0
    for place in range(8):
        weight += block.byte_weights[place, rows >> np.uint64(8 * place) & np.uint64(255)]
    return weight
