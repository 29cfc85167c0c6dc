"""Some of a forest's trees (usually all), each given a strategy within a memory budget."""

import numpy as np

from whyphi.shapley.arrays import Floats, Indices, Integers
from whyphi.shapley.forest import Forest
from whyphi.shapley.game import References
from whyphi.shapley.tree import patterns, tables, walk
from whyphi.shapley.tree.layout import Layout
from whyphi.shapley.tree.leaf import MAX_SLOTS, gain_shares
from whyphi.shapley.tree.splits import Splits

WORKING_BYTES = 64 * 2**20  # for each array that lives only as long as a call

# Rough times, of which only the ratios matter. A row and a reference reach about the square root
# of a tree's leaves between them.
_WALK_PER_LEAF, _WALK_PER_LEAF_AND_REFERENCE = 80, 14
_PATTERNS_PER_LEAF, _PATTERNS_PER_LEAF_SHARED = 4, 45  # rows share the second, in part
_COLLECTING_PER_LEAF_AND_REFERENCE = 6


class Stand:
    def __init__(
        self, forest: Forest, layout: Layout, splits: Splits, references: References, budget: int
    ) -> None:
        self.splits = splits
        self._forest = forest
        self._rows = np.require(references.rows, np.float64, ["C", "W"])
        self._weights = np.require(references.weights, np.float64, ["C", "W"])
        ranks = splits.ranks(forest, self._rows)
        widest, leaves = layout.widest(), layout.leaf_counts()
        self._shares = gain_shares(int(widest.max(initial=0)))
        self.nbytes = _size(splits) + _size(layout) + self._shares.nbytes

        # Most of the budget, since the patterns of trees that are shallow take little room.
        shallow = tables.choose_trees(layout, 3 * (budget - self.nbytes) // 4)
        self.tables = tables.build(layout, shallow, ranks, self._weights) if len(shallow) else None
        self.nbytes += _size(self.tables)
        self.deep = np.setdiff1d(np.flatnonzero(widest), shallow)
        self._wide = np.flatnonzero(widest > MAX_SLOTS)

        self._layout = layout if len(self.deep) else None
        if self._layout is None:
            self.nbytes -= _size(layout)
        keep_ranks = len(self.deep) and ranks.nbytes <= (budget - self.nbytes) // 2
        self._ranks = ranks if keep_ranks else None
        self.nbytes += _size(self._ranks)

        self._leaves = int(leaves[self.deep].sum())
        self._walk_time = float(np.sqrt(leaves[self.deep]).sum()) * (
            _WALK_PER_LEAF + _WALK_PER_LEAF_AND_REFERENCE * len(self._weights)
        )
        self.patterns = None
        if self._walk_time > self._leaves * _PATTERNS_PER_LEAF:
            kept = patterns.collect(layout, self.deep, ranks, self._weights, budget - self.nbytes)
            self.patterns = kept if len(kept.trees) else None
            self.nbytes += _size(self.patterns)

    def add_values(self, rows: Floats, phi: Floats) -> None:
        """Add the values of (n, columns) rows to the (players, n) `phi`."""
        ranks = self.splits.ranks(self._forest, rows)
        if self.tables is not None:
            tables.add_values(self.tables, ranks, phi)
        if self._layout is not None:
            self._add_deep_trees(self._layout, ranks, phi)

    def _add_deep_trees(self, layout: Layout, ranks: Indices, phi: Floats) -> None:
        count, rest = ranks.shape[1], self.deep
        per_leaf = _PATTERNS_PER_LEAF + _PATTERNS_PER_LEAF_SHARED / count**0.5
        saving = self._walk_time - self._leaves * per_leaf
        if self.patterns is not None and saving > 0:
            patterns.add_values(layout, self.patterns, ranks, phi)
            rest = rest[len(self.patterns.trees) :]
        if not len(rest) and not len(self._wide):
            return

        theirs = self.splits.ranks(self._forest, self._rows) if self._ranks is None else self._ranks
        # A large batch repays collecting the patterns that were not kept, a few trees at a time.
        if count * saving > self._leaves * len(self._weights) * _COLLECTING_PER_LEAF_AND_REFERENCE:
            while len(rest):
                passing = patterns.collect(layout, rest, theirs, self._weights, WORKING_BYTES)
                if not len(passing.trees):
                    break
                patterns.add_values(layout, passing, ranks, phi)
                rest = rest[len(passing.trees) :]

        background = walk.Background(theirs, self._weights, self._shares)
        wide: Integers = self._wide[self._wide < rest[0]] if len(rest) else self._wide
        for trees, min_width in ((rest, 1), (wide, MAX_SLOTS + 1)):
            if len(trees):
                walk.add_values(layout, trees, min_width, background, ranks, phi)


def _size(kept: object) -> int:
    """The bytes of the arrays in nested tuples."""
    if isinstance(kept, tuple):
        return sum(map(_size, kept))
    return kept.nbytes if isinstance(kept, np.ndarray) else 0
