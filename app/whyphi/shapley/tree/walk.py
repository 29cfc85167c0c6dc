"""The bitset walk, which needs no preparation and takes paths with any number of players.

One row goes down a tree together with a word of references, a bit for each. A reference drops out
where it and the row have both failed the same player, and a subtree is skipped once none is left.

Leaves add to running totals only: the gain of each reference, and the row's loss. A player is
credited with what those grew by below the edge at which it was first failed.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley import simd
from whyphi.shapley.arrays import Flags, Floats, Indices, Integers
from whyphi.shapley.compiled import compiled
from whyphi.shapley.forest import LEAF
from whyphi.shapley.simd import WORD
from whyphi.shapley.tree.layout import Layout, Nodes

# A node at which the row and the references part, and what to undo on leaving its current child.
_FORK = np.dtype(
    [
        ("alive", np.uint64),
        ("go_first", np.uint64),  # the references that go to the first child
        ("failed_before", np.uint64),
        ("newly_failed", np.uint64),
        ("total_before", np.float64),
        ("node", np.int32),
        ("children_entered", np.uint8),
        ("row_goes_first", np.bool_),
        ("row_newly_failed", np.bool_),
    ],
    align=True,
)


class Background(NamedTuple):
    ranks: Indices  # (families, references)
    weights: Floats  # (references,)
    shares: Floats  # `leaf.gain_shares`, for the widest path


class _State(NamedTuple):
    forks: NDArray[Any]  # (depth,)
    row_failed: Flags  # (players,)
    references_failed: NDArray[np.uint64]  # (players,)
    failures: NDArray[np.uint32]  # (WORD,); how many players each reference has failed
    gains: Floats  # (WORD,)


def add_values(
    layout: Layout,
    trees: Integers,
    min_width: int,
    background: Background,
    ranks: Indices,
    phi: Floats,
) -> None:
    """Add the leaves with at least `min_width` players to the (players, n) `phi`."""
    state = _State(
        forks=np.empty(layout.depth, _FORK),
        row_failed=np.zeros(layout.n_players, np.bool_),
        references_failed=np.zeros(layout.n_players, np.uint64),
        failures=np.zeros(WORD, np.uint32),
        gains=np.zeros(WORD),
    )
    _add_trees(layout, trees, min_width, background, ranks, state, phi)


@compiled(_nrt=False)
def _add_trees(
    layout: Layout,
    trees: Integers,
    min_width: int,
    background: Background,
    ranks: Indices,
    state: _State,
    phi: Floats,
) -> None:
    for tree in trees:
        root = layout.tree_start[tree]
        for offset in range(0, len(background.weights), WORD):
            for row in range(ranks.shape[1]):
                _walk(layout.nodes, root, min_width, background, offset, ranks, row, state, phi)


@compiled(_nrt=False, forceinline=True)
def _walk(
    nodes: Nodes,
    index: int,
    min_width: int,
    background: Background,
    offset: int,
    ranks: Indices,
    row: int,
    state: _State,
    phi: Floats,
) -> None:
    """One tree, one row, and the word of references from `offset` on."""
    forks, row_failed, references_failed, failures, gains = state
    weights, shares = background.weights[offset:], background.shares
    alive = simd.first_bits(len(weights))
    for reference in range(min(len(weights), WORD)):
        gains[reference] = 0.0
    loss, row_failures, depth = 0.0, np.uint64(0), 0
    while True:
        node = nodes[index]
        if not alive or node.widest < min_width:
            pass
        elif node.second == LEAF:
            while alive:
                reference = simd.lowest_bit(alive)
                alive = simd.without_lowest_bit(alive)
                value = node.value * weights[reference]
                gains[reference] += value * shares[row_failures, failures[reference]]
                loss += value * shares[failures[reference], row_failures]
        else:
            go_left = simd.at_most(background.ranks[node.family], offset, node.split)
            go_first = go_left if node.first_is_left else ~go_left
            row_goes_first = (ranks[node.family, row] <= node.split) == node.first_is_left
            if not alive & (~go_first if row_goes_first else go_first):
                index = index + 1 if row_goes_first else node.second
                continue
            fork = forks[depth]
            fork.node, fork.alive, fork.children_entered = index, alive, 0
            fork.go_first, fork.row_goes_first = go_first, row_goes_first
            fork.failed_before = references_failed[node.player]
            depth += 1

        # Leave the children that are done, up to a fork that has one left.
        while depth:
            fork = forks[depth - 1]
            player = nodes[fork.node].player
            if fork.children_entered:
                total = _recount(fork.newly_failed, -1, state)
                if fork.row_newly_failed:
                    total, row_failed[player] = -loss, False
                    row_failures -= np.uint64(1)
                phi[player, row] += total - fork.total_before
                references_failed[player] = fork.failed_before
            if fork.children_entered < 2:
                break
            depth -= 1
        if not depth:
            return

        fork = forks[depth - 1]
        player, is_first = nodes[fork.node].player, fork.children_entered == 0
        index = fork.node + 1 if is_first else nodes[fork.node].second
        fork.children_entered += 1
        references_failed[player] |= ~fork.go_first if is_first else fork.go_first
        fork.row_newly_failed = fork.row_goes_first != is_first and not row_failed[player]
        row_failed[player] |= fork.row_newly_failed
        alive = fork.alive & ~references_failed[player] if row_failed[player] else fork.alive
        fork.newly_failed = alive & references_failed[player] & ~fork.failed_before
        fork.total_before = _recount(fork.newly_failed, 1, state)
        if fork.row_newly_failed:
            fork.total_before = -loss
            row_failures += np.uint64(1)


@compiled(_nrt=False, inline="always")
def _recount(references: np.uint64, change: int, state: _State) -> float:
    """Change the failure counts of these references, and return the sum of their gains."""
    total = 0.0
    while references:
        reference = simd.lowest_bit(references)
        references = simd.without_lowest_bit(references)
        state.failures[reference] += change
        total += state.gains[reference]
    return total
