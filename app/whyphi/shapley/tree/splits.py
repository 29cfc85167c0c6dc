"""Turns every kind of split into one comparison of integers.

The distinct splits are numbered family by family. Within a family, a value that one split sends
left is sent left by all later ones too. A row's *rank* in a family is the first split that sends it
left, so a row goes left exactly when `rank <= split`, missing values and categories included.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Indices
from whyphi.shapley.forest import Forest, goes_left, has_categories
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled

_ROWS_PER_PASS = 64  # few, so that wide rows stay in the cache from one family to the next


class Splits(NamedTuple):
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
        """(n, columns) to (families, n)."""
        ranks: Indices = simd.matrix(self.n_families, len(rows), np.int32)
        _rank(forest, self, rows, np.empty(min(len(rows), _ROWS_PER_PASS)), ranks)
        return ranks


def find_splits(forest: Forest, nodes: Indices) -> tuple[Splits, Indices]:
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
    for first_row in range(0, len(rows), _ROWS_PER_PASS):
        block = rows[first_row : first_row + _ROWS_PER_PASS]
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
            # No threshold has passed these, and the whole family treats them alike.
            for row in range(len(block)):
                if is_set or np.isnan(values[row]):
                    rank[row] = first if goes_left(forest, node, values[row]) else end
