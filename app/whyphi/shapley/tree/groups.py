"""Gathers neighbouring leaves into groups that depend on few splits.

The splits of a group cut the space of rows into *cells*. Its k splits of one family give k + 1
outcomes, which is one digit of the cell's number.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.tree.layout import NO_PARENT, Layout

# Larger groups mean fewer look-ups for a row, but more memory, and more of it out of the cache.
_CELLS_WORTH_MERGING = 256
_NO_SPLIT = -1


class Groups(NamedTuple):
    """Each `_start` array has an entry for each group, and one for the end."""

    tree: Integers
    cells: Floats  # may be past the range of an integer
    leaves: Integers
    leaf_start: Integers
    tests: Integers  # a node for each distinct split, in the order of the splits
    test_start: Integers
    players: Integers
    player_start: Integers

    def table_sizes(self) -> Floats:
        return self.cells * np.diff(self.player_start)


class _Found(NamedTuple):
    group_of_leaf: Integers
    cells: Floats
    tests: Integers
    group_of_test: Integers


class _Scratch(NamedTuple):
    group_of_split: Integers  # the last group that tested it
    splits_in_family: Integers  # for the current group
    tightest: Integers  # (families, 2); for the current path, a split on each side or _NO_SPLIT


def find_groups(layout: Layout, trees: Integers) -> Groups:
    nodes = layout.nodes
    tree_of_node = np.repeat(np.arange(len(layout.trees)), np.diff(layout.tree_start))
    leaves = layout.nodes_of(trees)
    leaves = leaves[nodes["value"][leaves] != 0]
    capacity = _total_depth(layout, leaves) + layout.depth
    found = _Found(
        group_of_leaf=np.empty(len(leaves), np.int64),
        cells=np.empty(len(leaves)),
        tests=np.empty(capacity, np.int64),
        group_of_test=np.empty(capacity, np.int64),
    )
    n_splits, n_families = (int(nodes[name].max(initial=0)) + 1 for name in ("split", "family"))
    scratch = _Scratch(
        np.full(n_splits, -1), np.zeros(n_families, np.int64), np.full((n_families, 2), _NO_SPLIT)
    )
    n_groups, n_tests = _fill(layout, leaves, tree_of_node, scratch, found)
    tests, group_of_test = found.tests[:n_tests], found.group_of_test[:n_tests]
    bounds = np.arange(n_groups + 1)
    leaf_start = np.searchsorted(found.group_of_leaf, bounds)
    pairs = np.unique(group_of_test * layout.n_players + nodes["player"][tests])
    return Groups(
        tree=tree_of_node[leaves[leaf_start[:-1]]],
        cells=found.cells[:n_groups],
        leaves=leaves,
        leaf_start=leaf_start,
        tests=tests[np.lexsort((nodes["split"][tests], group_of_test))],
        test_start=np.searchsorted(group_of_test, bounds),
        players=pairs % layout.n_players,
        player_start=np.searchsorted(pairs // layout.n_players, bounds),
    )


def _total_depth(layout: Layout, leaves: Integers) -> int:
    total, above = 0, layout.nodes["parent"][leaves]
    while len(above := above[above != NO_PARENT]):
        total += len(above)
        above = layout.nodes["parent"][above]
    return total


@compiled(_nrt=False)
def _fill(
    layout: Layout, leaves: Integers, tree_of_node: Integers, scratch: _Scratch, found: _Found
) -> tuple[int, int]:
    """Add leaves to a group until one would make it too large. Return (groups, tests)."""
    nodes, (group_of_split, splits_in_family, tightest) = layout.nodes, scratch
    group = position = first_leaf = first_test = n_tests = 0
    cells = 1.0
    while position < len(leaves):
        new_tests, new_cells = n_tests, cells
        child = leaves[position]
        while nodes[child].parent != NO_PARENT:
            parent = nodes[child].parent
            node = nodes[parent]
            is_left = (child == parent + 1) == node.first_is_left
            child = parent
            # A condition that a lower one implies needs no test.
            bound = tightest[node.family, int(is_left)]
            if bound != _NO_SPLIT and (bound <= node.split) == is_left:
                continue
            tightest[node.family, int(is_left)] = node.split
            if group_of_split[node.split] != group:
                group_of_split[node.split] = group
                splits_in_family[node.family] += 1
                count = splits_in_family[node.family]
                new_cells = new_cells * (count + 1) / count
                found.tests[new_tests], found.group_of_test[new_tests] = parent, group
                new_tests += 1
        for test in range(first_test, new_tests):
            family = nodes[found.tests[test]].family
            tightest[family, 0] = tightest[family, 1] = _NO_SPLIT
        same_tree = tree_of_node[leaves[position]] == tree_of_node[leaves[first_leaf]]
        if position == first_leaf or (same_tree and new_cells <= max(cells, _CELLS_WORTH_MERGING)):
            n_tests, cells = new_tests, new_cells
            found.group_of_leaf[position], found.cells[group] = group, cells
            position += 1
        else:
            for test in range(first_test, new_tests):
                splits_in_family[nodes[found.tests[test]].family] = 0
            group, first_leaf, first_test, cells = group + 1, position, n_tests, 1.0
    return group + (len(leaves) > 0), n_tests
