"""Some of a forest's trees (usually all), each given a strategy within a memory budget."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.tree import patterns, tables, walk
from whyphi.shapley.tree.layout import Layout, Problem, lay_out
from whyphi.shapley.tree.timing import Timing
from whyphi.shapley.tree.wide import wide_leaves

WORKING_BYTES = 64 * 2**20  # for each array that lives only as long as a call
MAX_BLOCK_ROWS = 2**14


class _Part(NamedTuple):
    """Trees of a stand that are read from the forest itself, unless patterns are quicker."""

    trees: Integers
    to_walk: walk.Trees
    timing: Timing


class TreeBatch:
    """Shallow trees get tables and deep ones patterns. Nothing is kept for any that don't fit."""

    def __init__(self, problem: Problem, layout: Layout, budget: int) -> None:
        self._problem = problem
        forest, _, references = problem
        ranks = layout.splits.ranks(forest, references.rows)
        budget -= _size(layout.splits)

        # Most of the budget, since the patterns of trees that are shallow take little room.
        shallow = tables.choose_trees(layout, 3 * budget // 4)
        self.tables = None
        if len(shallow):
            self.tables = tables.build(layout, shallow, ranks, references.weights)

        deep = np.setdiff1d(np.flatnonzero(layout.widest()), shallow)
        self.deep = self._part(layout, deep)
        self.patterns = None
        if self.deep and self.deep.timing.repays_patterns(MAX_BLOCK_ROWS):
            budget -= _size((self.tables, wide_leaves(forest, layout, deep)))
            self.patterns = patterns.collect(layout, deep, ranks, references.weights, budget)
        covered, rest = np.split(deep, [self.patterns.n_trees if self.patterns else 0])
        self._wide = wide_leaves(forest, layout, covered)
        self.rest = self._part(layout, rest)

        self._splits = layout.splits if self.tables or self.patterns else None
        self.nbytes = _size((self._splits, self.tables, self.patterns, self._wide))

    def add_values(self, rows: Floats, phi: Floats) -> None:
        """Add the values of (n, columns) rows to the (players, n) `phi`."""
        problem, rest = self._problem, self._add_prepared(rows, phi)
        # A large batch repays preparing the rest for this call only, as many at a time as fit.
        while rest and rest.timing.repays_collecting(len(rows)):
            layout = lay_out(problem, rest.trees)
            passing = TreeBatch(problem, layout, WORKING_BYTES)
            if passing.nbytes:
                rest = passing._add_prepared(rows, phi)
            elif len(problem.references.rows) > 1:
                # Not even one tree fits. But the values are a sum over the references.
                for half in problem.halves():
                    TreeBatch(half, layout, 0).add_values(rows, phi)
                return
            else:
                break
            del passing  # before the next is made
        if rest:
            walk.add_values(rest.to_walk, problem.references, rows, phi)

    def _add_prepared(self, rows: Floats, phi: Floats) -> _Part | None:
        """Add the trees for which something is kept and is worth using, and return the others."""
        kept = self.patterns if self.deep and self.deep.timing.repays_patterns(len(rows)) else None
        if not (self._splits and (self.tables or kept)):
            return self.deep
        ranks = self._splits.ranks(self._problem.forest, rows)
        if self.tables:
            tables.add_values(self.tables, ranks, phi)
        if not kept:
            return self.deep
        patterns.add_values(kept, ranks, phi)
        if self._wide:
            walk.add_values(self._wide, self._problem.references, rows, phi)
        return self.rest

    def _part(self, layout: Layout, chosen: Integers) -> _Part | None:
        if not len(chosen):
            return None
        (forest, _, references), trees = self._problem, layout.trees[chosen]
        outputs, widest = self._problem.outputs(trees), int(layout.widest()[chosen].max())
        return _Part(
            trees,
            walk.Trees(forest, forest.roots[trees], outputs, layout.depth, widest),
            Timing.of(layout.leaf_counts()[chosen], len(references.rows)),
        )


def _size(kept: object) -> int:
    """The bytes of the arrays in nested tuples."""
    if isinstance(kept, tuple):
        return sum(map(_size, kept))
    return kept.nbytes if isinstance(kept, np.ndarray) else 0
