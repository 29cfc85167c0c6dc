"""The Shapley interaction indices of a forest, by the same three strategies as its values.

Only players that meet on a path can interact. Those pairs are numbered, and take the place of the
players in the tables and in the result, so a wide model never has a whole matrix.
"""

import numpy as np

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.native.simd import LANES
from whyphi.shapley.pairs import Pairs, cube_shares, largest
from whyphi.shapley.tree import PreparedForest, Strategies, pair_kernels, tables
from whyphi.shapley.tree.layout import MAX_LEVELS, NO_PARENT, TreeLayout
from whyphi.shapley.tree.leaf import MAX_SLOTS, MAX_VECTORS
from whyphi.shapley.tree.pair_kernels import FREE, PairNumbers
from whyphi.shapley.tree.patterns import Patterns
from whyphi.shapley.tree.walk import Trees

_CELLS_PER_BLOCK = 2**22  # rows times pairs
_TABLE_GROWTH = 4  # how much larger than its table of values a leaf's table of pairs may be


class PreparedPairs:
    """Like `PreparedForest`, for pairs. Safe to use from several threads."""

    def __init__(
        self,
        forest: Forest,
        score: int,
        factor: float,
        references: EncodedBackground,
        memory_budget: int,
    ) -> None:
        self._codes, numbers = _number_pairs(forest, references)
        self._n_players = references.n_players
        own_bytes = self._codes.nbytes + numbers.codes.nbytes + numbers.numbers.nbytes
        strategies = _PairStrategies(self._codes, numbers)
        self._forest = PreparedForest(
            forest, score, factor, references, max(memory_budget - own_bytes, 0), strategies
        )
        self.nbytes = own_bytes + self._forest.nbytes

    def largest(self, rows: Floats, count: int, threads: int = 1) -> Pairs:
        """The `count` largest pairs of each of the encoded rows (n, columns)."""
        step = max(_CELLS_PER_BLOCK // max(len(self._codes), 1), 1)
        blocks = (rows[start : start + step] for start in range(0, len(rows), step))
        values = (self._forest.shapley_values(block, threads) for block in blocks)
        return Pairs.join([largest(self._codes, each, count, self._n_players) for each in values])


def _number_pairs(forest: Forest, references: EncodedBackground) -> tuple[Integers, PairNumbers]:
    """The codes of the pairs that meet on a path, in order, and a table to look them up in."""
    players = np.require(references.player_of_column, np.int64, ["C", "W"])
    scratch, size = np.empty((3, len(forest.left) + 1), np.int64), 1 << 12
    while True:
        table = PairNumbers(np.full(size, FREE), np.zeros(size, np.uint32), references.n_players)
        if _find_pairs(forest, players, scratch, table):
            break
        size *= 4
    is_used = table.codes != FREE
    codes = np.sort(table.codes[is_used])
    table.numbers[is_used] = np.searchsorted(codes, table.codes[is_used])
    return codes, table


@compiled(_nrt=False)
def _find_pairs(forest: Forest, players: Integers, scratch: Integers, table: PairNumbers) -> bool:
    """Put the pairs in the table. Returns false if that would make it more than half full."""
    waiting, widths, path, count = scratch[0], scratch[1], scratch[2], 0
    for root in forest.roots:
        waiting[0], widths[0], depth = root, 0, 1
        while depth:
            depth -= 1
            node, width = waiting[depth], widths[depth]
            if forest.left[node] == LEAF:
                continue
            player, slot = players[forest.column[node]], 0
            while slot < width and path[slot] != player:
                slot += 1
            if slot == width:
                for other in path[:width]:
                    bucket, code = pair_kernels.find_bucket(table, player, other)
                    count += table.codes[bucket] == FREE
                    table.codes[bucket] = code
                    if 2 * count > len(table.codes):
                        return False
                path[width], width = player, width + 1
            waiting[depth], waiting[depth + 1] = forest.left[node], forest.right[node]
            widths[depth] = widths[depth + 1] = width
            depth += 2
    return True


class _PairStrategies(Strategies):
    skips_leaves = False

    def __init__(self, codes: Integers, numbers: PairNumbers) -> None:
        super().__init__(len(codes))
        self._codes, self._numbers = codes, numbers

    def build_tables(
        self, layout: TreeLayout, max_bytes: int, ranks: Indices, weights: Floats
    ) -> tuple[Integers, tables.Tables | None]:
        def with_pairs(groups: tables.Groups) -> tables.Groups:
            return self._group_pairs(layout, groups)[0]

        trees, groups = tables.choose_trees(layout, max_bytes, with_pairs, _TABLE_GROWTH)
        if not len(trees):
            return trees, None
        by_pair, slots = self._group_pairs(layout, groups)
        built, scratch = tables.allocate(layout, by_pair, len(weights))
        by_player = built._replace(
            player_start=groups.player_start, players=groups.players.astype(np.uint32)
        )
        width = int(np.diff(by_pair.player_start).max())
        by_pattern = np.empty((len(scratch.pattern_of_cell), width))
        sums = simd.matrix(MAX_SLOTS * MAX_VECTORS, LANES)
        pair_kernels.fill_tables(
            layout, groups, ranks, weights, scratch, by_player, slots, sums, by_pattern, built
        )
        return trees, built

    def add_patterns(self, kept: Patterns, ranks: Indices, totals: Floats) -> None:
        masks, players = np.empty(MAX_LEVELS, np.uint32), np.zeros(MAX_SLOTS, np.int64)
        sums = simd.matrix(MAX_SLOTS * MAX_VECTORS, LANES)
        pair_kernels.add_patterns(kept, ranks, self._numbers, masks, players, sums, totals)

    def add_walk(
        self, trees: Trees, references: EncodedBackground, rows: Floats, totals: Floats
    ) -> None:
        state = pair_kernels.WalkState(
            side=np.zeros(references.n_players, np.int8),
            forks=np.empty((trees.depth + 1, 2), np.int64),
            sums=np.zeros((trees.depth + 1, 3)),
        )
        shares = cube_shares(min(trees.depth, references.n_players))
        pair_kernels.add_walk(trees, references, rows, self._numbers, shares, state, totals)

    def _group_pairs(
        self, layout: TreeLayout, groups: tables.Groups
    ) -> tuple[tables.Groups, Integers]:
        """The groups, with the pairs that meet on a leaf's path in the place of their players.

        Also returns (2, pairs of all groups): each pair's places among its group's players.
        """
        nodes, n_players = layout.nodes, layout.n_players
        numbers = np.arange(len(groups.cells))
        group_of_player = numbers.repeat(np.diff(groups.player_start))
        group_of_leaf = numbers.repeat(np.diff(groups.leaf_start))
        keys = group_of_player * n_players + groups.players
        # For each leaf, a bit for each of its group's players that is on its path.
        paths = np.zeros(len(groups.leaves), np.int64)
        leaves, above = np.arange(len(paths)), nodes["parent"][groups.leaves]
        while (is_below := above != NO_PARENT).any():
            leaves, above = leaves[is_below], above[is_below]
            group = group_of_leaf[leaves]
            places = np.searchsorted(keys, group * n_players + nodes["player"][above])
            paths[leaves] |= 1 << places - groups.player_start[group]
            above = nodes["parent"][above]
        slots = np.array(np.triu_indices(int(np.diff(groups.player_start).max(initial=0)), 1))
        wanted = (1 << slots).sum(axis=0)
        is_met = np.logical_or.reduceat(paths[:, None] & wanted == wanted, groups.leaf_start[:-1])
        group, pair = is_met.nonzero()
        slots = np.ascontiguousarray(slots[:, pair])
        first, second = groups.players[groups.player_start[group] + slots]
        by_pair = groups._replace(
            players=np.searchsorted(self._codes, first * n_players + second),
            player_start=np.searchsorted(group, np.arange(len(numbers) + 1)),
        )
        return by_pair, slots
