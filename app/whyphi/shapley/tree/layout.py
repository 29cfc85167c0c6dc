"""Rearranges trees for the kernels: one array of nodes, with splits that compare integers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, Forest, goes_left, has_categories
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled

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
_ROWS_RANKED_AT_ONCE = 64  # few, so that wide rows stay in the cache from one family to the next


class TreeProblem(NamedTuple):
    """What is explained: one score of a forest, against a background."""

    forest: Forest
    score: int
    references: EncodedBackground

    def outputs(self, trees: Integers) -> Integers:
        """The column of `forest.value` that each of these trees adds to the score."""
        return np.subtract(self.score, self.forest.first_output[trees], dtype=np.int64)

    def halves(self) -> list["TreeProblem"]:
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


class Splits(NamedTuple):
    """The distinct splits, each of which becomes one comparison of integers.

    A *family* is the splits of one column that treat missing values alike, by rising threshold, or
    one set of categories. A row's *rank* in a family is the first split that sends it left. So a
    row goes left exactly when `rank <= split`, missing values and categories included.
    """

    node: Indices  # (splits,); one of the forest's nodes that makes this split
    threshold: Floats  # (splits,); NaN for a set of categories
    family_start: Indices  # (families + 1,)

    @property
    def n_families(self) -> int:
        return len(self.family_start) - 1

    def families(self) -> Indices:
        """The family of each split."""
        return np.repeat(np.arange(self.n_families, dtype=np.int32), np.diff(self.family_start))

    def rank_bytes(self, n_rows: int) -> int:
        return 4 * self.n_families * n_rows

    def ranks(self, forest: Forest, rows: Floats) -> Indices:
        """The ranks (families, n) of rows (n, columns)."""
        shape, fills_vectors = (self.n_families, len(rows)), len(rows) >= simd.LANES
        ranks = simd.matrix(*shape, np.int32) if fills_vectors else np.empty(shape, np.int32)
        _rank(forest, self, rows, np.empty(min(len(rows), _ROWS_RANKED_AT_ONCE)), ranks)
        return ranks


class TreeLayout(NamedTuple):
    """Some trees of a forest, depth first, with the values that they add to one score."""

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


def lay_out(problem: TreeProblem, trees: Integers) -> TreeLayout:
    """Lay out the trees with these numbers. A subtree whose leaves are all 0 becomes one leaf."""
    forest, _, references = problem
    n_players = int(references.n_players)
    nodes = np.zeros(len(forest.left), _NODE)
    source = np.empty(len(nodes), np.int32)
    tree_start = np.zeros(len(trees) + 1, np.int64)
    scratch = np.empty((3, len(nodes)), np.int32)
    outputs, depth = problem.outputs(trees), 0
    for tree, root in enumerate(forest.roots[trees].tolist()):
        tree_start[tree + 1], levels = _arrange(
            forest, root, outputs[tree], scratch, tree_start[tree], nodes, source
        )
        depth = max(depth, levels)
    nodes, source = nodes[: tree_start[-1]].copy(), source[: tree_start[-1]]
    inner = np.flatnonzero(nodes["second"] != LEAF)
    splits, split_of_node = _find_splits(forest, source[inner])
    nodes["split"][inner] = split_of_node
    nodes["family"][inner] = splits.families()[split_of_node]
    nodes["player"][inner] = references.player_of_column[forest.column[source[inner]]]
    _number_slots(nodes, np.zeros(n_players, np.int64))
    return TreeLayout(nodes, trees, tree_start, splits, n_players, depth)


@compiled(_nrt=False)
def _arrange(
    forest: Forest,
    root: int,
    output: int,
    scratch: Indices,
    start: int,
    nodes: Nodes,
    source: Indices,
) -> tuple[int, int]:
    """Write a tree from `start` on, with the forest's node for each. Return (end, depth)."""
    # `size` is the nodes that a subtree takes here, or 0 if all its leaves are worth 0.
    queue, size, position, values = scratch[0], scratch[1], scratch[2], forest.value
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


def _find_splits(forest: Forest, nodes: Indices) -> tuple[Splits, Indices]:
    """The distinct splits of these inner nodes, and which of them each node makes."""
    category_set = _number_category_sets(forest, nodes)
    family = (category_set, forest.missing_left[nodes], forest.column[nodes])
    # No value is at most NaN, so such a threshold sorts first.
    threshold = np.where(category_set > 0, np.nan, forest.threshold[nodes])
    keys = np.array([np.fmax(threshold, -np.inf), ~np.isnan(threshold), *family])
    order = np.lexsort(keys)
    changes = np.ones(keys.shape, np.bool_)
    changes[:, 1:] = keys[:, order[1:]] != keys[:, order[:-1]]
    is_new = changes.any(axis=0)
    split_of_node = np.empty(len(nodes), np.int32)
    split_of_node[order] = np.cumsum(is_new) - 1
    starts_family = np.append(changes[2:, is_new].any(axis=0), True)
    distinct, family_start = order[is_new], np.flatnonzero(starts_family).astype(np.int32)
    return Splits(nodes[distinct], threshold[distinct], family_start), split_of_node


def _number_category_sets(forest: Forest, nodes: Indices) -> Indices:
    """Equal sets get equal numbers, from 1. A node with a threshold gets 0."""
    starts, stops = forest.category_start[nodes], forest.category_start[nodes + 1]
    known: dict[bytes, int] = {}
    numbers = np.zeros(len(nodes), np.int32)
    for position in np.flatnonzero(starts < stops):
        words = forest.category_words[starts[position] : stops[position]].tobytes()
        numbers[position] = known.setdefault(words, len(known) + 1)
    return numbers


@compiled(_nrt=False)
def _rank(forest: Forest, splits: Splits, rows: Floats, values: Floats, ranks: Indices) -> None:
    """A binary search in each family, many rows in step so that none waits for a comparison."""
    for first_row in range(0, len(rows), _ROWS_RANKED_AT_ONCE):
        block = rows[first_row : first_row + _ROWS_RANKED_AT_ONCE]
        for family in range(len(ranks)):
            first, end = splits.family_start[family], splits.family_start[family + 1]
            node, rank = splits.node[first], ranks[family][first_row:]
            column, is_set = np.uint32(forest.column[node]), has_categories(forest, node)
            for row in range(len(block)):
                values[row], rank[row] = block[row, column], first
            candidates = end - first + 1
            while candidates > 1:
                half = candidates >> 1
                thresholds = splits.threshold[half - 1 :]
                for row in range(len(block)):
                    rank[row] += half * (not values[row] <= thresholds[np.uint32(rank[row])])
                candidates -= half
            # Thresholds don't apply to these values, and the whole family treats them alike.
            for row in range(len(block)):
                if is_set or np.isnan(values[row]):
                    rank[row] = first if goes_left(forest, node, values[row]) else end
