"""For shallow trees: each group of leaves keeps its players' values for every cell.

A *group* is neighbouring leaves that depend on few splits. Those splits cut the space of rows into
*cells*: k splits of one family give k + 1 outcomes, which is one digit of the cell's number. A row
then costs one look-up for each group, however large the background is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine
from whyphi.shapley.native.simd import GATHERED, LANES, WORD
from whyphi.shapley.tree.layout import NO_PARENT, Nodes, TreeLayout
from whyphi.shapley.tree.leaf import (
    CONSTANTS,
    MAX_VECTORS,
    Constants,
    Distinct,
    Histogram,
    Index,
    Masks,
    add_by_pattern,
    count_patterns,
    distinct_values,
)

_MAX_PLAYERS = 10  # on one path
_MAX_BYTES_PER_LEAF = 2**14
_GROWTH = 1.25  # in the tables' size, that is accepted in order to cover every tree
# Leaves times cells: a few seconds of building. Every player at least doubles a group's cells, so
# this also keeps its players fewer than the bits in a pattern.
_MAX_WORK = 2**27
# Every pass over some rows reads the tables anew, but the values being summed must stay cached.
_VALUES_PER_PASS, _FEWEST_ROWS_PER_PASS, _MOST_ROWS_PER_PASS = 2**16, 2048, 8192
# Larger groups mean fewer look-ups for a row, but more memory, and more of it out of the cache.
_CELLS_WORTH_MERGING = 256
_GROUPS_AHEAD = 32
_NO_SPLIT = -1


class Tables(NamedTuple):
    """A row's cell is the sum of the strides of the tests that send it right."""

    test_start: Integers  # (groups + 1,)
    family: Masks  # (tests,)
    split: Indices
    stride: Masks
    player_start: Integers  # (groups + 1,)
    players: Masks
    value_start: Integers  # (groups + 1,)
    values: Floats  # for each group, (cells, its players); then a spare vector


class Groups(NamedTuple):
    """Neighbouring leaves that share a table. Each `_start` array is (groups + 1,)."""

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


class BuildBuffers(NamedTuple):
    cell_of_reference: Masks
    occupied: Masks  # the cells that hold some of the background's weight
    cell_weights: Floats  # of those cells
    pattern_of_cell: Masks  # for one leaf, a position in `distinct.patterns`
    distinct: Distinct  # its rows are the occupied cells
    failed: Masks  # (tests, 2); the slots that are failed just below a test, and just above it
    histogram: Histogram
    values: Floats  # by pattern
    sums: Floats  # by cell


def choose_trees(
    layout: TreeLayout,
    max_bytes: int,
    as_stored: Callable[[Groups], Groups] = lambda groups: groups,
    growth: int = 1,
) -> tuple[Integers, Groups]:
    """The trees that are worth tables, as many as fit, and their groups.

    `as_stored` gives groups the players that their tables will have. `growth` allows a leaf more
    bytes than usual.
    """
    widest, leaves = layout.widest(), layout.leaf_counts()
    trees = np.flatnonzero((widest > 0) & (widest <= _MAX_PLAYERS) & (leaves <= 2**_MAX_PLAYERS))
    groups = as_stored(found := _find_groups(layout, trees))

    def by_tree(amounts: Floats | Integers) -> Floats:
        return np.bincount(groups.tree, amounts, len(leaves))[trees].astype(np.float64)

    indices = 3 * 8 + 3 * 4 * np.diff(groups.test_start) + 4 * np.diff(groups.player_start)
    size = by_tree(8 * groups.table_sizes() + indices)
    work = by_tree(groups.cells * np.diff(groups.leaf_start))
    size_per_leaf = size / leaves[trees]
    order = np.argsort(size_per_leaf, kind="stable")
    is_worth_it = size_per_leaf <= growth * _MAX_BYTES_PER_LEAF
    # A few larger trees come too, if that spares every call a second strategy.
    if len(trees) == np.count_nonzero(widest) and size.sum() <= _GROWTH * size[is_worth_it].sum():
        is_worth_it[:] = True
    is_chosen = (
        is_worth_it[order]
        & (np.cumsum(size[order]) <= max_bytes)
        & (np.cumsum(work[order]) <= _MAX_WORK)
    )
    chosen = np.sort(trees[order[is_chosen]])
    return chosen, found if is_chosen.all() else _find_groups(layout, chosen)


def build(layout: TreeLayout, groups: Groups, ranks: Indices, weights: Floats) -> Tables:
    """Tables for these groups, from the background's ranks (families, references) and weights."""
    tables, scratch = allocate(layout, groups, len(weights))
    _fill(CONSTANTS, layout, groups, ranks, weights, scratch, tables)
    return tables


def allocate(layout: TreeLayout, groups: Groups, n_references: int) -> tuple[Tables, BuildBuffers]:
    """Tables of zeros, and the working memory to fill them."""
    tests = layout.nodes[groups.tests]
    value_start = np.append(0, np.cumsum(groups.table_sizes())).astype(np.int64)
    tables = Tables(
        test_start=groups.test_start,
        family=tests["family"].copy(),
        split=tests["split"].copy(),
        stride=np.zeros(len(tests), np.uint32),
        player_start=groups.player_start,
        players=groups.players.astype(np.uint32),
        value_start=value_start,
        values=np.zeros(value_start[-1] + LANES),
    )
    cells = int(groups.cells.max(initial=0))
    scratch = BuildBuffers(
        cell_of_reference=np.empty(n_references, np.uint32),
        occupied=np.empty(cells, np.uint32),
        cell_weights=np.empty(cells),
        pattern_of_cell=np.empty(cells, np.uint32),
        distinct=Distinct.for_rows(cells),
        failed=np.empty((np.diff(groups.test_start).max(initial=0), 2), np.uint32),
        histogram=Histogram(np.zeros(cells + WORD, np.uint32), np.empty(cells)),
        values=simd.matrix(cells * MAX_VECTORS, LANES),
        sums=simd.matrix(cells * MAX_VECTORS, LANES),
    )
    return tables, scratch


def rows_per_pass(n_players: int) -> int:
    """How many rows to look up together: a multiple of WORD."""
    rows = _VALUES_PER_PASS // max(n_players, 1) // WORD * WORD
    return min(max(rows, _FEWEST_ROWS_PER_PASS), _MOST_ROWS_PER_PASS)


def add_values(tables: Tables, ranks: Indices, phi: Floats) -> None:
    """Add the values of rows with these ranks (families, n) to `phi` (players, n)."""
    in_vectors = ranks.shape[1] // LANES * LANES
    if in_vectors:
        cells = simd.matrix(1, rows_per_pass(len(phi)), np.uint32)[0]
        _look_up(tables, ranks, in_vectors, cells, phi)
    if in_vectors < ranks.shape[1]:
        positions = np.empty(len(tables.value_start) - 1, np.uint64)
        _look_up_each(tables, ranks, in_vectors, positions, phi)


@compiled(_nrt=False)
def _look_up_each(
    tables: Tables, ranks: Indices, first: int, positions: NDArray[np.uint64], phi: Floats
) -> None:
    """Find a row's cells a few groups before reading them, so that they are fetched meanwhile."""
    one, n_groups = np.uint64(1), len(positions)
    for row in range(first, ranks.shape[1]):
        rank, own = ranks[:, row], phi[:, row]
        test = slot = np.uint64(0)
        for start in range(0, n_groups + _GROUPS_AHEAD, _GROUPS_AHEAD):
            for group in range(start, min(start + _GROUPS_AHEAD, n_groups)):
                cell = 0
                while test < np.uint64(tables.test_start[group + 1]):
                    cell += tables.stride[test] * (rank[tables.family[test]] > tables.split[test])
                    test += one
                width = tables.player_start[group + 1] - tables.player_start[group]
                position = tables.value_start[group] + cell * width
                for line in range(0, width, LANES):
                    simd.prefetch(tables.values, position + line)
                simd.prefetch(tables.values, position + width - 1)
                positions[group] = position
            for group in range(max(start - _GROUPS_AHEAD, 0), min(start, n_groups)):
                entry = positions[group]
                while slot < np.uint64(tables.player_start[group + 1]):
                    own[tables.players[slot]] += tables.values[entry]
                    slot, entry = slot + one, entry + one


@subroutine(forceinline=True)
def _find_cells(tables: Tables, group: int, ranks: Indices, first: Index, cells: Masks) -> None:
    """The cells of the rows from `first` on."""
    for row in range(len(cells)):
        cells[row] = 0
    for test in range(tables.test_start[group], tables.test_start[group + 1]):
        rank = ranks[tables.family[test]][first:]
        split, stride = tables.split[test], tables.stride[test]
        for row in range(len(cells)):
            cells[row] += stride if rank[row] > split else np.uint32(0)


@compiled(_nrt=False)
def _look_up(tables: Tables, ranks: Indices, stop: int, scratch: Masks, phi: Floats) -> None:
    """The rows up to `stop`, a multiple of LANES."""
    for first in range(0, stop, len(scratch)):
        cells = scratch[: stop - first]
        for group in range(len(tables.test_start) - 1):
            _find_cells(tables, group, ranks, first, cells)
            players = tables.players[tables.player_start[group] : tables.player_start[group + 1]]
            for row in range(len(cells)):
                cells[row] *= len(players)
            following = tables.value_start[group + 1]
            for slot in range(0, len(players), GATHERED):
                values, last = tables.values[tables.value_start[group] + slot :], len(players) - 1
                starts = (
                    players[slot] * phi.shape[1] + first,
                    players[min(slot + 1, last)] * phi.shape[1] + first,
                    players[min(slot + 2, last)] * phi.shape[1] + first,
                    players[min(slot + 3, last)] * phi.shape[1] + first,
                )
                for row in range(0, len(cells), LANES):
                    simd.prefetch(tables.values, following + row)
                    found = simd.gather(values, cells, row)
                    for place in range(GATHERED):
                        if slot + place <= last:
                            simd.add_at(phi, starts[place] + row, found[place])


@compiled(_nrt=False)
def _fill(
    constants: Constants,
    layout: TreeLayout,
    groups: Groups,
    ranks: Indices,
    weights: Floats,
    scratch: BuildBuffers,
    tables: Tables,
) -> None:
    """Treat the cells as the rows of a batch, and as the references too, with their weights."""
    histogram, values, sums, start = scratch.histogram, scratch.values, scratch.sums, np.int64(0)
    for group in range(len(groups.cells)):
        n_cells, n_occupied = weigh_cells(tables, group, ranks, weights, scratch)
        width = tables.player_start[group + 1] - tables.player_start[group]
        parts, pattern_of_cell = (width + LANES - 1) // LANES, scratch.pattern_of_cell[:n_cells]
        for leaf in groups.leaves[groups.leaf_start[group] : groups.leaf_start[group + 1]]:
            count, stop = find_patterns(layout, leaf, tables, group, n_occupied, scratch)
            own = scratch.distinct.patterns[:count]
            distinct_values(constants, histogram, start, stop, np.uint8(width), own, values)
            add_by_pattern(values, pattern_of_cell, parts, sums)
        # A whole vector runs over into the next cell, whose own values then replace that.
        for cell in range(n_cells):
            for part in range(parts):
                position = tables.value_start[group] + cell * width + part * LANES
                simd.store_at(tables.values, position, simd.load(sums, part * n_cells + cell))
                simd.clear(sums, part * n_cells + cell)


@subroutine()
def weigh_cells(
    tables: Tables, group: int, ranks: Indices, weights: Floats, scratch: BuildBuffers
) -> tuple[int, int]:
    """Give a family's tests one stride, and weigh the cells. Count all, and the occupied ones."""
    first = tables.test_start[group]
    stride = cells = 1
    for test in range(first, tables.test_start[group + 1]):
        if test > first and tables.family[test] != tables.family[test - 1]:
            stride = cells
        tables.stride[test] = stride
        cells += stride
    _find_cells(tables, group, ranks, np.int64(0), scratch.cell_of_reference)
    for cell in range(cells):
        scratch.cell_weights[cell] = 0.0
    for reference in range(len(weights)):
        scratch.cell_weights[scratch.cell_of_reference[reference]] += weights[reference]
    n_occupied = 0
    for cell in range(cells):
        weight = scratch.cell_weights[cell]
        scratch.occupied[n_occupied], scratch.cell_weights[n_occupied] = cell, weight
        n_occupied += weight > 0
    return cells, n_occupied


@subroutine()
def find_patterns(
    layout: TreeLayout,
    leaf: int,
    tables: Tables,
    group: int,
    n_occupied: int,
    scratch: BuildBuffers,
) -> tuple[int, int]:
    """Fill in a leaf's `pattern_of_cell`, `distinct` and `histogram`. Count the last two.

    Cells take every subset of the players on the path. So a cell's position in `distinct` is its
    pattern in the leaf's own slots, and `distinct` has the same in the slots of the group.
    """
    first, nodes, distinct = tables.test_start[group], layout.nodes, scratch.distinct
    failed = scratch.failed[: tables.test_start[group + 1] - first]
    family, split, stride = tables.family[first:], tables.split[first:], tables.stride[first:]
    players = tables.players[tables.player_start[group] : tables.player_start[group + 1]]
    for test in range(len(failed)):
        failed[test, 0] = failed[test, 1] = 0
    child = leaf
    while nodes[child].parent != NO_PARENT:
        parent = nodes[child].parent
        node = nodes[parent]
        is_left, bit, child = (child == parent + 1) == node.first_is_left, 1 << node.slot, parent
        for test in range(len(failed)):
            is_beyond = (split[test] == node.split) | ((split[test] > node.split) == is_left)
            failed[test, np.uint8(is_left)] |= bit * (is_beyond & (family[test] == node.family))
        place = 0
        for player in players:
            place += player < node.player
        distinct.patterns[bit] = 1 << place
    count, distinct.patterns[0] = 1 << nodes[leaf].width, 0
    for subset in range(np.uint64(count)):
        rest = simd.without_lowest_bit(subset)
        distinct.patterns[subset] = distinct.patterns[rest] | distinct.patterns[subset ^ rest]

    # Each further outcome of a family copies the cells so far, and adds what it fails.
    cells, size = scratch.pattern_of_cell, np.uint64(1)
    cells[0] = lowest = 0
    for test in range(len(failed)):
        if test == 0 or family[test] != family[test - 1]:
            lowest = failed[test, 0]
        is_last = test + 1 == len(failed) or family[test + 1] != family[test]
        above = failed[test, 1] if is_last else failed[test, 1] | failed[test + 1, 0]
        for cell in range(np.uint64(stride[test])):
            cells[size + cell] = cells[cell] | above
        size += stride[test]
        for cell in range(np.uint64(stride[test] * is_last)):
            cells[cell] |= lowest

    for row in range(n_occupied):
        distinct.of_row[row] = cells[scratch.occupied[row]]
    weights, value = scratch.cell_weights[:n_occupied], nodes[leaf].value
    return count, count_patterns(distinct, count, weights, value, scratch.histogram, np.int64(0))


def _find_groups(layout: TreeLayout, trees: Integers) -> Groups:
    nodes = layout.nodes
    tree_of_node = np.repeat(np.arange(len(layout.trees)), np.diff(layout.tree_start))
    leaves = layout.nodes_of(trees)
    leaves = leaves[nodes["value"][leaves] != 0]
    capacity, above = layout.depth, nodes["parent"][leaves]
    while len(above := above[above != NO_PARENT]):  # at most one test for each ancestor of a leaf
        capacity, above = capacity + len(above), nodes["parent"][above]
    n_splits = len(layout.splits.node)
    cells, group_of_leaf, tests, group_of_test = _group_leaves(
        nodes, leaves, tree_of_node, capacity, n_splits, layout.splits.n_families
    )
    bounds = np.arange(len(cells) + 1)
    leaf_start = np.searchsorted(group_of_leaf, bounds)
    pairs = np.sort(group_of_test * layout.n_players + nodes["player"][tests])
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # several times quicker than `np.unique`
    return Groups(
        tree=tree_of_node[leaves[leaf_start[:-1]]],
        cells=cells,
        leaves=leaves,
        leaf_start=leaf_start,
        tests=tests[np.argsort(group_of_test * n_splits + nodes["split"][tests])],
        test_start=np.searchsorted(group_of_test, bounds),
        players=pairs % layout.n_players,
        player_start=np.searchsorted(pairs // layout.n_players, bounds),
    )


@compiled()
def _group_leaves(
    nodes: Nodes, leaves: Integers, tree_of_node: Integers, size: int, splits: int, families: int
) -> tuple[Floats, Integers, Integers, Integers]:
    """Add leaves to a group until one would make it too large.

    Return each group's number of cells, each leaf's group, the tests, and each test's group.
    """
    cells_of_group, group_of_leaf = np.empty(len(leaves)), np.empty(len(leaves), np.int64)
    tests, group_of_test = np.empty(size, np.int64), np.empty(size, np.int64)
    group_of_split = np.full(splits, -1)  # the last group that tested it
    splits_in_family = np.zeros(families, np.int64)  # for the current group
    tightest = np.full((families, 2), _NO_SPLIT)  # for the current path, a split on each side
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
                tests[new_tests], group_of_test[new_tests] = parent, group
                new_tests += 1
        for test in range(first_test, new_tests):
            family = nodes[tests[test]].family
            tightest[family, 0] = tightest[family, 1] = _NO_SPLIT
        same_tree = tree_of_node[leaves[position]] == tree_of_node[leaves[first_leaf]]
        if position == first_leaf or (same_tree and new_cells <= max(cells, _CELLS_WORTH_MERGING)):
            n_tests, cells = new_tests, new_cells
            group_of_leaf[position], cells_of_group[group] = group, cells
            position += 1
        else:
            for test in range(first_test, new_tests):
                splits_in_family[nodes[tests[test]].family] = 0
            group, first_leaf, first_test, cells = group + 1, position, n_tests, 1.0
    n_groups = group + (len(leaves) > 0)
    return cells_of_group[:n_groups], group_of_leaf, tests[:n_tests], group_of_test[:n_tests]
