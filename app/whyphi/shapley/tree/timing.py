"""Whether deep trees are quicker with patterns or with the walk."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Integers

# Rough times, of which only the ratios matter. A row and a reference reach about the square root
# of a tree's leaves between them.
_WALK_PER_LEAF_AND_REFERENCE = 14
_PATTERNS_PER_LEAF, _PATTERNS_PER_LEAF_SHARED = 4, 45  # rows share the second, in part
_COLLECTING_PER_LEAF, _COLLECTING_PER_LEAF_AND_REFERENCE = 1000, 6


class Timing(NamedTuple):
    leaves: int
    references: int
    walk_per_row: float

    @staticmethod
    def of(leaf_counts: Integers, references: int) -> "Timing":
        # The first few references cost double, since they share no nodes.
        per_leaf = _WALK_PER_LEAF_AND_REFERENCE * (references + min(references, 6))
        return Timing(
            int(leaf_counts.sum()), references, per_leaf * float(np.sqrt(leaf_counts).sum())
        )

    def repays_patterns(self, n_rows: int) -> bool:
        return self._saving(n_rows) > 0

    def repays_collecting(self, n_rows: int) -> bool:
        """Whether they are quicker even if they are collected for these rows alone."""
        per_leaf = _COLLECTING_PER_LEAF + _COLLECTING_PER_LEAF_AND_REFERENCE * self.references
        return self._saving(n_rows) > self.leaves * per_leaf

    def _saving(self, n_rows: int) -> float:
        per_leaf: float = _PATTERNS_PER_LEAF * n_rows + _PATTERNS_PER_LEAF_SHARED * n_rows**0.5
        return n_rows * self.walk_per_row - self.leaves * per_leaf
