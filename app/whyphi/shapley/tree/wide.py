"""Leaves with more players on their path than a pattern has bits, set apart for the walk."""

import numpy as np

from whyphi.shapley.arrays import Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.tree.layout import NO_PARENT, Layout
from whyphi.shapley.tree.leaf import MAX_SLOTS
from whyphi.shapley.tree.walk import Trees


def wide_leaves(forest: Forest, layout: Layout, trees: Integers) -> Trees | None:
    """A copy of the paths to such leaves in these trees, if there are any. The rest is worth 0."""
    chosen = layout.nodes_of(trees)
    leads_to_one = (layout.nodes["widest"] > MAX_SLOTS) & (layout.nodes["second"] != LEAF)
    inner = chosen[leads_to_one[chosen]]
    if not len(inner):
        return None
    kept = np.unique([inner, inner + 1, layout.nodes["second"][inner]])
    nodes, is_inner = layout.nodes[kept], leads_to_one[kept]
    children = np.searchsorted(kept, [kept + 1, nodes["second"]]).astype(np.int32)
    left, right = np.where(nodes["first_is_left"], children, children[::-1])
    source = layout.splits.node[nodes["split"]]
    n_words = np.diff(forest.category_start)[source] * is_inner
    word_start = np.append(0, np.cumsum(n_words)).astype(np.int32)
    moved_by = np.repeat(forest.category_start[source] - word_start[:-1], n_words)
    roots = np.flatnonzero(nodes["parent"] == NO_PARENT).astype(np.int32)
    copy = Forest(
        roots=roots,
        first_output=np.zeros_like(roots),
        left=np.where(is_inner, left, LEAF),
        right=np.where(is_inner, right, LEAF),
        column=forest.column[source],
        threshold=forest.threshold[source],
        missing_left=forest.missing_left[source],
        category_start=word_start,
        category_words=forest.category_words[moved_by + np.arange(word_start[-1])],
        value=np.where(nodes["widest"] > MAX_SLOTS, nodes["value"], 0.0).reshape(-1, 1),
        offset=np.zeros(1),
    )
    outputs = np.zeros(len(roots), np.int64)
    return Trees(copy, roots, outputs, layout.depth, int(nodes["widest"].max()))
