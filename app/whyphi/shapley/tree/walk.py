"""The bitset walk, which reads the forest as it is and takes paths with any number of players.

One row goes down a tree together with a word of references, a bit for each. A reference drops out
where it and the row have both failed the same player, and a subtree is skipped once none is left.

Leaves add to running totals only: the gain of each reference, and the row's loss. A player is
credited with what those grew by below the edge at which it was first failed.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Flags, Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, Forest, goes_left, which_go_left
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine
from whyphi.shapley.native.simd import WORD
from whyphi.shapley.tree.layout import NO_PARENT, TreeLayout
from whyphi.shapley.tree.leaf import CONSTANTS, MAX_SLOTS, gain_shares

_NODES_AHEAD = 16

# A node at which some references leave the row. The child that the row takes is visited first.
_FORK = np.dtype(
    [
        ("leaving", np.uint64),
        ("total_before", np.float64),  # of their gains, and later of the row's loss
        ("other_child", np.uint32),
        ("player", np.uint32),
        ("stage", np.uint8),
    ],
    align=True,
)
# The stages. If the row had failed the player before, the fork only parts the references.
_REFERENCES_FAIL, _ROW_FAILS, _ROW_HAD_FAILED = range(3)


class Trees(NamedTuple):
    """Some trees of a forest."""

    forest: Forest
    roots: Indices
    outputs: Integers  # for each, its column of `forest.value`
    depth: int  # no path is longer
    widest: int  # or has more players


class _ReferenceWord(NamedTuple):
    """Up to WORD references."""

    columns: Floats  # (columns, WORD)
    weights: Floats
    player_of_column: Integers
    shares: Floats  # `leaf.gain_shares`, for the widest path


class _WalkState(NamedTuple):
    forks: NDArray[Any]  # (depth,)
    row_failed: Flags  # (players,)
    references_failed: NDArray[np.uint64]  # (players,)
    failures: NDArray[np.uint32]  # (WORD,); how many players each reference has failed
    gains: Floats  # (WORD,)


def add_values(trees: Trees, references: EncodedBackground, rows: Floats, phi: Floats) -> None:
    """Add the values of (n, columns) rows to the (players, n) `phi`."""
    state = _WalkState(
        forks=np.empty(trees.depth, _FORK),
        row_failed=np.zeros(len(phi), np.bool_),
        references_failed=np.zeros(len(phi), np.uint64),
        failures=np.zeros(WORD, np.uint32),
        gains=np.zeros(WORD),
    )
    shares = CONSTANTS.shares if trees.widest <= MAX_SLOTS else gain_shares(trees.widest)
    _add_trees(trees, references, shares, simd.matrix(rows.shape[1], WORD), rows, state, phi)


@compiled(_nrt=False)
def _add_trees(
    trees: Trees,
    references: EncodedBackground,
    shares: Floats,
    columns: Floats,
    rows: Floats,
    state: _WalkState,
    phi: Floats,
) -> None:
    for first in range(0, len(references.rows), WORD):
        weights = references.weights[first : first + WORD]
        for reference in range(len(weights)):
            values = references.rows[first + reference]
            for column in range(len(columns)):
                columns[column, reference] = values[column]
        word = _ReferenceWord(columns, weights, references.player_of_column, shares)
        for tree in range(len(trees.roots)):
            root, leaves = np.uint32(trees.roots[tree]), trees.forest.value[:, trees.outputs[tree]]
            for row in range(len(rows)):
                _walk(trees.forest, root, leaves, word, rows[row], state, phi[:, row])


@subroutine(forceinline=True)
def _walk(
    forest: Forest,
    node: np.uint32,
    leaves: Floats,
    word: _ReferenceWord,
    row: Floats,
    state: _WalkState,
    phi: Floats,
) -> None:
    """One tree, one row, and one word of references."""
    forks, row_failed, references_failed, failures, gains = state
    columns, weights, player_of_column, shares = word
    alive = simd.first_bits(len(weights))
    for reference in range(len(weights)):
        gains[reference] = 0.0
    loss, row_failures, depth, one = 0.0, np.uint64(0), np.uint64(0), np.uint64(1)
    while True:
        while forest.left[node] != LEAF:
            # The left child lies next to its sibling, or it and its subtree follow this node.
            _prefetch(forest, forest.right[node])
            _prefetch(forest, np.int32(node + _NODES_AHEAD))
            column = np.uint32(forest.column[node])
            player = np.uint32(player_of_column[column])
            go_left = which_go_left(forest, node, columns[column], alive)
            # All ones or all zeros, since the processor would guess a branch wrong half the time.
            row_left = np.uint64(0) - np.uint64(goes_left(forest, node, row[column]))
            leaving = alive & (go_left ^ row_left) & ~references_failed[player]
            swap = np.uint32(forest.left[node] ^ forest.right[node]) & row_left
            node, other = np.uint32(forest.right[node] ^ swap), np.uint32(forest.left[node] ^ swap)
            if not leaving:
                continue
            if row_failed[player] and leaving == alive:
                node = other
                continue
            fork = forks[depth]
            fork.leaving, fork.other_child, fork.player = leaving, other, player
            depth += one
            if row_failed[player]:
                fork.stage = _ROW_HAD_FAILED
                alive ^= leaving
            else:
                fork.stage, fork.total_before = _REFERENCES_FAIL, _recount(leaving, 1, state)
                references_failed[player] ^= leaving

        value = leaves[node]
        while alive and value != 0:
            reference = simd.lowest_bit(alive)
            alive = simd.without_lowest_bit(alive)
            weighted = value * weights[reference]
            gains[reference] += weighted * shares[row_failures, failures[reference]]
            loss += weighted * shares[failures[reference], row_failures]

        # Close the forks that are done, and take the other child of the next.
        while depth and forks[depth - one].stage == _ROW_FAILS:
            depth, row_failures = depth - one, row_failures - one
            fork = forks[depth]
            phi[fork.player] -= loss - fork.total_before
            row_failed[fork.player] = False
        if not depth:
            return
        fork = forks[depth - one]
        node, alive = fork.other_child, fork.leaving
        if fork.stage == _ROW_HAD_FAILED:
            depth -= one
        else:
            phi[fork.player] += _recount(alive, -1, state) - fork.total_before
            references_failed[fork.player] ^= alive
            fork.stage, fork.total_before = _ROW_FAILS, loss
            row_failed[fork.player], row_failures = True, row_failures + one


@subroutine(forceinline=True)
def _prefetch(forest: Forest, node: np.int32) -> None:
    simd.prefetch(forest.threshold, node)
    simd.prefetch(forest.left, node)
    simd.prefetch(forest.right, node)
    simd.prefetch(forest.column, node)
    simd.prefetch(forest.missing_left, node)
    simd.prefetch(forest.value, node * forest.value.shape[1])


@compiled(_nrt=False, inline="always")
def _recount(references: np.uint64, change: int, state: _WalkState) -> float:
    """Change the failure counts of these references, and return the sum of their gains."""
    total = 0.0
    while references:
        reference = simd.lowest_bit(references)
        references = simd.without_lowest_bit(references)
        state.failures[reference] += change
        total += state.gains[reference]
    return total


def wide_leaves(forest: Forest, layout: TreeLayout, trees: Integers) -> Trees | None:
    """The leaves of these trees that have more players than a pattern has bits, if any do.

    They are walked in a copy of the paths that lead to them, whose other leaves are worth 0.
    """
    chosen = layout.nodes_of(trees)
    leads_to_one = (layout.nodes["widest"] > MAX_SLOTS) & (layout.nodes["second"] != LEAF)
    inner = chosen[leads_to_one[chosen]]
    if not len(inner):
        return None
    kept = np.unique([inner, inner + 1, layout.nodes["second"][inner]])
    nodes, is_inner = layout.nodes[kept], leads_to_one[kept]
    children = np.searchsorted(kept, [kept + 1, nodes["second"]]).astype(np.int32)
    left, right = np.where(nodes["first_is_left"], children, children[::-1])
    source = layout.splits.node[nodes["split"]]
    n_words = np.diff(forest.category_start)[source] * is_inner
    word_start = np.append(0, np.cumsum(n_words)).astype(np.int32)
    moved_by = np.repeat(forest.category_start[source] - word_start[:-1], n_words)
    roots = np.flatnonzero(nodes["parent"] == NO_PARENT).astype(np.int32)
    copy = Forest(
        roots=roots,
        first_output=np.zeros_like(roots),
        left=np.where(is_inner, left, LEAF),
        right=np.where(is_inner, right, LEAF),
        column=forest.column[source],
        threshold=forest.threshold[source],
        missing_left=forest.missing_left[source],
        category_start=word_start,
        category_words=forest.category_words[moved_by + np.arange(word_start[-1])],
        value=np.where(nodes["widest"] > MAX_SLOTS, nodes["value"], 0.0).reshape(-1, 1),
        offset=np.zeros(1),
    )
    outputs = np.zeros(len(roots), np.int64)
    return Trees(copy, roots, outputs, layout.depth, int(nodes["widest"].max()))
