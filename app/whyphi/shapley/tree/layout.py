"""The trees of one score, as a single array of nodes in the order that kernels visit them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.tree.splits import Splits, find_splits

NO_PARENT = -1

# A node's first child comes right after it. The players on a path are its *slots*, numbered in
# the order in which they first appear.
_NODE = np.dtype(
    [
        ("value", np.float64),  # 0 at an inner node
        ("split", np.int32),
        ("family", np.uint32),
        ("player", np.uint32),
        ("slot", np.int32),  # of the node's player
        ("second", np.int32),  # the other child, or LEAF
        ("parent", np.int32),
        ("width", np.int32),  # the number of players above the node
        ("widest", np.int32),  # the largest width of a leaf from here down whose value isn't 0
        ("level", np.uint8),  # the ancestors whose second child is still to come
        ("first_is_left", np.bool_),
    ],
    align=True,
)
Nodes = NDArray[Any]

# The smaller child goes first, so every level at least halves the subtree.
MAX_LEVELS = 32


class Problem(NamedTuple):
    """What is explained: one score of a forest."""

    forest: Forest
    score: int
    references: EncodedBackground

    def outputs(self, trees: Integers) -> Integers:
        """The column of `forest.value` that each of these trees adds to the score."""
        return np.subtract(self.score, self.forest.first_output[trees], dtype=np.int64)

    def halves(self) -> list["Problem"]:
        """Each has half of the references, at their old weights, so the values add up."""
        whole, middle = self.references, len(self.references.rows) // 2
        return [
            self._replace(
                references=whole._replace(rows=whole.rows[half], weights=whole.weights[half])
            )
            for half in (slice(middle), slice(middle, None))
        ]

    def tree_sizes(self) -> Integers:
        return np.diff(self.forest.roots, append=len(self.forest.left)).astype(np.int64)


class Layout(NamedTuple):
    nodes: Nodes
    trees: Integers  # their numbers in the forest
    tree_start: Integers  # (trees + 1,)
    splits: Splits
    n_players: int
    depth: int  # of the trees as the forest has them

    def nodes_of(self, trees: Integers) -> Integers:
        is_chosen = np.zeros(len(self.trees), np.bool_)
        is_chosen[trees] = True
        return np.flatnonzero(np.repeat(is_chosen, np.diff(self.tree_start)))

    def widest(self) -> Indices:
        """The most players on one path, for each tree."""
        widest: Indices = self.nodes["widest"][self.tree_start[:-1]]
        return widest

    def leaf_counts(self) -> Integers:
        """The leaves whose value isn't 0, for each tree."""
        so_far = np.append(0, np.cumsum(self.nodes["value"] != 0))
        return np.diff(so_far[self.tree_start])


def lay_out(problem: Problem, trees: Integers) -> Layout:
    """Subtrees of zeros become leaves."""
    forest, _, references = problem
    n_players = int(references.n_players)
    nodes = np.zeros(len(forest.left), _NODE)
    source = np.empty(len(nodes), np.int32)
    tree_start = np.zeros(len(trees) + 1, np.int64)
    scratch = _Scratch(
        queue=np.empty(len(nodes), np.int32),
        size=np.empty(len(nodes), np.int32),
        position=np.empty(len(nodes), np.int32),
        player_in_slot=np.zeros(n_players, np.int64),
    )
    outputs, depth = problem.outputs(trees), 0
    for tree, root in enumerate(forest.roots[trees].tolist()):
        tree_start[tree + 1], levels = _arrange(
            forest, root, outputs[tree], scratch, tree_start[tree], nodes, source
        )
        depth = max(depth, levels)
    nodes, source = nodes[: tree_start[-1]].copy(), source[: tree_start[-1]]
    inner = np.flatnonzero(nodes["second"] != LEAF)
    splits, split_of_node = find_splits(forest, source[inner])
    nodes["split"][inner] = split_of_node
    nodes["family"][inner] = splits.families()[split_of_node]
    nodes["player"][inner] = references.player_of_column[forest.column[source[inner]]]
    _number_slots(nodes, scratch.player_in_slot)
    return Layout(nodes, trees, tree_start, splits, n_players, depth)


class _Scratch(NamedTuple):
    queue: Indices
    size: Indices  # by the forest's node: the nodes that its subtree takes, or 0 if all is zero
    position: Indices
    player_in_slot: Integers


@compiled(_nrt=False)
def _arrange(
    forest: Forest,
    root: int,
    output: int,
    scratch: _Scratch,
    start: int,
    nodes: Nodes,
    source: Indices,
) -> tuple[int, int]:
    """Write a tree from `start` on, with the forest's node for each. Return (end, depth)."""
    queue, size, position = scratch.queue, scratch.size, scratch.position
    values: Floats = forest.value
    queue[0] = root
    done, length, depth, level_end = 0, 1, 0, 1
    while done < length:
        if done == level_end:
            depth, level_end = depth + 1, length
        if forest.left[queue[done]] != LEAF:
            queue[length], queue[length + 1] = forest.left[queue[done]], forest.right[queue[done]]
            length += 2
        done += 1
    for step in range(length - 1, -1, -1):
        old = queue[step]
        position[old] = -1
        if forest.left[old] == LEAF:
            size[old] = values[old, output] != 0
        else:
            left, right = size[forest.left[old]], size[forest.right[old]]
            size[old] = 1 + max(left, 1) + max(right, 1) if left or right else 0
    position[root] = start
    nodes[start].parent = NO_PARENT
    for step in range(length):
        old = queue[step]
        new = position[old]
        if new < 0:
            continue
        node = nodes[new]
        source[new] = old
        if size[old] <= 1:
            node.second = LEAF
            node.value = values[old, output] if size[old] else 0.0
            continue
        left, right = forest.left[old], forest.right[old]
        node.first_is_left = size[left] <= size[right]
        first, second = (left, right) if node.first_is_left else (right, left)
        node.second = new + 1 + max(size[first], 1)
        position[first], position[second] = new + 1, node.second
        nodes[new + 1].parent = nodes[node.second].parent = new
        nodes[new + 1].level, nodes[node.second].level = node.level + 1, node.level
    return start + max(int(size[root]), 1), depth


@compiled(_nrt=False)
def _number_slots(nodes: Nodes, player_in_slot: Integers) -> None:
    """Fill in `slot`, `width` and `widest`."""
    for index in range(len(nodes)):
        node = nodes[index]
        if node.second != LEAF:
            while node.slot < node.width and player_in_slot[node.slot] != node.player:
                node.slot += 1
            player_in_slot[node.slot] = node.player
            nodes[index + 1].width = nodes[node.second].width = max(node.width, node.slot + 1)
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.second != LEAF:
            node.widest = max(nodes[index + 1].widest, nodes[node.second].widest)
        elif node.value != 0:
            node.widest = node.width
