"""Interventional TreeSHAP: exact Shapley values of a forest against a background.

`leaf` has the formula. Three strategies apply it: `tables` for shallow trees, `patterns` for deep
ones, and `walk`, which keeps nothing, for the rest. This module chooses between them.
docs/tree-algorithm.md is an introduction.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from whyphi.schemas.errors import ModelRefused
from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native import simd
from whyphi.shapley.tree import patterns, tables, walk
from whyphi.shapley.tree.layout import TreeLayout, TreeProblem, lay_out

_MAX_BATCH_NODES = 2**19  # which bounds the memory that preparing takes
_MIN_ROWS_PER_THREAD = 128
_WORKING_BYTES = 64 * 2**20  # for each array that lives only as long as a call
_MAX_BLOCK_ROWS = 2**14

# Rough times, of which only the ratios matter.
_WALK_PER_LEAF_AND_REFERENCE = 14
_COLLECTING_PER_LEAF, _COLLECTING_PER_LEAF_AND_REFERENCE = 1000, 6


class Strategies:
    """The three strategies, for Shapley values. `pairs` overrides them to sum pairs instead."""

    skips_leaves = True  # whether patterns can skip leaves as the walk does, and so always beat it

    def __init__(self, width: int) -> None:
        self.width = width  # the numbers that a row gets

    def build_tables(
        self, layout: TreeLayout, max_bytes: int, ranks: Indices, weights: Floats
    ) -> tuple[Integers, tables.Tables | None]:
        """The trees that get tables, and those tables."""
        trees, groups = tables.choose_trees(layout, max_bytes)
        return trees, tables.build(layout, groups, ranks, weights) if len(trees) else None

    def add_patterns(self, kept: patterns.Patterns, ranks: Indices, totals: Floats) -> None:
        patterns.add_values(kept, ranks, totals)

    def add_walk(
        self, trees: walk.Trees, references: EncodedBackground, rows: Floats, totals: Floats
    ) -> None:
        walk.add_values(trees, references, rows, totals)


class PreparedForest:
    """Explains `factor` times one score of a forest. Safe to use from several threads.

    What it keeps fits `memory_budget` bytes, apart from a few numbers for each tree.
    """

    def __init__(
        self,
        forest: Forest,
        score: int,
        factor: float,
        references: EncodedBackground,
        memory_budget: int,
        strategies: Strategies | None = None,
    ) -> None:
        _check_links(forest)
        strategies = strategies or Strategies(int(references.n_players))
        references = references._replace(
            rows=np.require(references.rows, np.float64, ["C", "W"]),
            weights=np.require(references.weights, np.float64, ["C", "W"]),
            n_players=int(references.n_players),
            player_of_column=np.require(references.player_of_column, np.int64, ["C", "W"]),
        )
        problem = TreeProblem(forest, score, references)
        outputs, sizes = problem.outputs(np.arange(len(forest.roots))), problem.tree_sizes()
        trees = np.flatnonzero((outputs >= 0) & (outputs < forest.value.shape[1]))
        self.batches: list[TreeBatch] = []
        self.nbytes, nodes_left, rank_bytes = 0, int(sizes[trees].sum()), 0
        for layout in _divide(problem, trees):
            nodes = int(sizes[layout.trees].sum())
            share = (memory_budget - self.nbytes) * nodes // nodes_left
            self.batches.append(TreeBatch(problem, layout, share, strategies))
            self.nbytes, nodes_left = self.nbytes + self.batches[-1].nbytes, nodes_left - nodes
            rank_bytes = max(rank_bytes, layout.splits.rank_bytes(1))
        self._factor, self._width = factor, strategies.width
        # Rows share more of the work of a deep tree in larger blocks.
        has_deep_trees = any(batch.deep for batch in self.batches)
        most = _MAX_BLOCK_ROWS if has_deep_trees else tables.rows_per_pass(self._width)
        self._block_rows = min(most, _WORKING_BYTES // (8 * self._width + rank_bytes + 1) + 1)

    def shapley_values(self, rows: Floats, threads: int = 1) -> Floats:
        """The values (n, players) of encoded rows (n, columns), on up to `threads` threads."""
        if not (rows.flags.c_contiguous and rows.flags.writeable):
            rows = rows.copy()
        if len(rows) < simd.LANES:
            return np.ascontiguousarray(self._solve(rows, np.zeros((self._width, len(rows)))))
        # As few blocks as keep the threads busy, of about equal size and in whole cache lines.
        threads = max(1, min(threads, len(rows) // _MIN_ROWS_PER_THREAD))
        n_blocks = threads * -(-len(rows) // (threads * self._block_rows))
        size = 2 * simd.LANES * -(-len(rows) // (2 * simd.LANES * n_blocks))
        phi = np.empty((len(rows), self._width))

        def solve_block(start: int) -> None:
            block = rows[start : start + size]
            phi[start : start + size] = self._solve(block, simd.matrix(self._width, len(block)))

        with ThreadPoolExecutor(threads) as pool:  # which starts no thread until it is used
            list((pool.map if threads > 1 else map)(solve_block, range(0, len(rows), size)))
        return phi

    def _solve(self, rows: Floats, by_player: Floats) -> Floats:
        """Sum into the zeros `by_player` (players, n), and return the values (n, players)."""
        for batch in self.batches:
            batch.add_values(rows, by_player)
        # Adding 0 mends the -0.0 that a negative factor makes.
        return by_player.T if self._factor == 1 else by_player.T * self._factor + 0.0


def _check_links(forest: Forest) -> None:
    is_inner = forest.left != LEAF
    links = np.concatenate([forest.roots, forest.left[is_inner], forest.right[is_inner]])
    if np.bincount(links).max(initial=0) > 1:
        raise ModelRefused("The model is not a set of trees: a node has two parents.")


def _divide(problem: TreeProblem, trees: Integers) -> Iterator[TreeLayout]:
    """Halve the trees until each part can be prepared within the working memory."""
    if len(trees) == 1 or 0 < problem.tree_sizes()[trees].sum() <= _MAX_BATCH_NODES:
        layout, rows = lay_out(problem, trees), problem.references.rows
        # Every set of categories is a family, so ranks can outgrow the background many times.
        limit = max(_WORKING_BYTES, rows.nbytes)
        if len(trees) == 1 or layout.splits.rank_bytes(len(rows)) <= limit:
            yield layout
            return
    if len(trees):
        for half in np.array_split(trees, 2):
            yield from _divide(problem, half)


class _DeepTrees(NamedTuple):
    """Trees without tables, and the times that decide between patterns and the walk for them."""

    trees: Integers
    to_walk: walk.Trees
    n_leaves: int
    walk_time: float  # for each row
    collecting_time: int

    def saving(self, n_rows: int) -> float:
        """The time that patterns, once collected, save over the walk. It may be negative."""
        return n_rows * self.walk_time - patterns.batch_time(self.n_leaves, n_rows)


class TreeBatch:
    """Trees that are prepared together: all of a forest's, unless it is very large.

    Within `budget` bytes, shallow trees get tables and deep ones patterns. The rest are walked.
    """

    def __init__(
        self, problem: TreeProblem, layout: TreeLayout, budget: int, strategies: Strategies
    ) -> None:
        self._problem, self._strategies = problem, strategies
        forest, _, references = problem
        ranks = layout.splits.ranks(forest, references.rows)
        budget -= _size(layout.splits)

        # Most of the budget, since the patterns of trees that are shallow take little room.
        shallow, self.tables = strategies.build_tables(
            layout, 3 * budget // 4, ranks, references.weights
        )

        deep = np.setdiff1d(np.flatnonzero(layout.widest()), shallow)
        self.deep = self._deep_trees(layout, deep)
        self.patterns = None
        if self.deep and self.deep.saving(_MAX_BLOCK_ROWS) > 0:
            budget -= _size((self.tables, walk.wide_leaves(forest, layout, deep)))
            self.patterns = patterns.collect(layout, deep, ranks, references.weights, budget)
        covered, rest = np.split(deep, [self.patterns.n_trees if self.patterns else 0])
        self._wide = walk.wide_leaves(forest, layout, covered)
        self.rest = self._deep_trees(layout, rest)

        self._splits = layout.splits if self.tables or self.patterns else None
        self.nbytes = _size((self._splits, self.tables, self.patterns, self._wide))

    def add_values(self, rows: Floats, phi: Floats) -> None:
        """Add the values of (n, columns) rows to the (players, n) `phi`."""
        problem, rest = self._problem, self._add_prepared(rows, phi)
        # With many rows it pays to prepare the rest just for this call, as many at a time as fit.
        while rest and rest.saving(len(rows)) > rest.collecting_time:
            layout = lay_out(problem, rest.trees)
            temporary = TreeBatch(problem, layout, _WORKING_BYTES, self._strategies)
            if temporary.nbytes:
                rest = temporary._add_prepared(rows, phi)
            elif len(problem.references.rows) > 1:
                # Not even one tree fits. But the values are a sum over the references.
                for half in problem.halves():
                    TreeBatch(half, layout, 0, self._strategies).add_values(rows, phi)
                return
            else:
                break
            del temporary  # before the next is made
        if rest:
            self._strategies.add_walk(rest.to_walk, problem.references, rows, phi)

    def _add_prepared(self, rows: Floats, phi: Floats) -> _DeepTrees | None:
        """Add the trees for which something is kept and is worth using, and return the others."""
        pays = self._strategies.skips_leaves or (self.deep and self.deep.saving(len(rows)) > 0)
        kept = self.patterns if pays else None
        if not (self._splits and (self.tables or kept)):
            return self.deep
        ranks = self._splits.ranks(self._problem.forest, rows)
        if self.tables:
            tables.add_values(self.tables, ranks, phi)
        if not kept:
            return self.deep
        self._strategies.add_patterns(kept, ranks, phi)
        if self._wide:
            self._strategies.add_walk(self._wide, self._problem.references, rows, phi)
        return self.rest

    def _deep_trees(self, layout: TreeLayout, chosen: Integers) -> _DeepTrees | None:
        if not len(chosen):
            return None
        (forest, _, references), trees = self._problem, layout.trees[chosen]
        outputs, widest = self._problem.outputs(trees), int(layout.widest()[chosen].max())
        leaf_counts, count = layout.leaf_counts()[chosen], len(references.rows)
        # A row and a reference reach about the square root of a tree's leaves between them. The
        # first few references cost double, since they share no nodes.
        visits, n_leaves = float(np.sqrt(leaf_counts).sum()), int(leaf_counts.sum())
        return _DeepTrees(
            trees,
            walk.Trees(forest, forest.roots[trees], outputs, layout.depth, widest),
            n_leaves,
            _WALK_PER_LEAF_AND_REFERENCE * (count + min(count, 6)) * visits,
            n_leaves * (_COLLECTING_PER_LEAF + _COLLECTING_PER_LEAF_AND_REFERENCE * count),
        )


def _size(kept: object) -> int:
    """The bytes of the arrays in nested tuples."""
    if isinstance(kept, tuple):
        return sum(map(_size, kept))
    return kept.nbytes if isinstance(kept, np.ndarray) else 0
