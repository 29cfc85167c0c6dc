"""Compiles every kernel of the tree method, or loads it from the cache, ahead of its first use."""

import numpy as np

from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.tree import PreparedForest
from whyphi.shapley.tree.leaf import MAX_SLOTS
from whyphi.shapley.tree.pairs import PreparedPairs


def warm_up() -> None:
    """A short chain gets a table. A long one gets patterns, and the walk for its last leaves."""
    for length in (2, MAX_SLOTS + 1):
        node = np.arange(2 * length + 1, dtype=np.int32)
        is_inner = (node % 2 == 0) & (node < 2 * length)
        forest = Forest(
            roots=np.zeros(1, np.int32),
            first_output=np.zeros(1, np.int32),
            left=np.where(is_inner, node + 1, LEAF),
            right=np.where(is_inner, node + 2, LEAF),
            column=node // 2 % length,
            threshold=np.zeros(len(node)),
            missing_left=is_inner,
            category_start=np.zeros(len(node) + 1, np.int32),
            category_words=np.zeros(0, np.uint32),
            value=np.ones((len(node), 1)),
            offset=np.zeros(1),
        )
        rows = np.ones((64, length))
        rows[0] = 0  # with the others it reaches every leaf, so that none is skipped
        forest.scores(rows)
        references = EncodedBackground(rows, np.full(64, 1 / 64), np.arange(length), length)
        PreparedForest(forest, 0, 1.0, references, 0).shapley_values(rows[:1])
        prepared = PreparedForest(forest, 0, 1.0, references, 2**20)
        prepared.shapley_values(rows[:1])
        prepared.shapley_values(rows)
        PreparedPairs(forest, 0, 1.0, references, 2**20).largest(rows, 1)
