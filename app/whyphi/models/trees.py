"""Builds a `Forest` from trees as the libraries describe them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import LEAF, Forest


class Tree(NamedTuple):
    """One tree, routed as `Forest` describes. Node 0 is the root; children follow their parent."""

    left: NDArray[Any]
    right: NDArray[Any]
    column: NDArray[Any]
    threshold: NDArray[Any]
    missing_left: NDArray[Any]
    value: NDArray[Any]  # (nodes,) or (nodes, width), already scaled by the tree's weight
    left_categories: Mapping[int, Iterable[int]] | None = None  # by node
    first_output: int = 0


def build_forest(trees: Sequence[Tree], offset: ArrayLike) -> Forest:
    def joined(arrays: Iterable[NDArray[Any]], dtype: type) -> NDArray[Any]:
        return np.concatenate([np.empty(0, dtype), *arrays]).astype(dtype)

    sizes = np.array([len(tree.left) for tree in trees], dtype=np.int64)
    roots = np.cumsum(sizes) - sizes
    root_of_node = np.repeat(roots, sizes)
    left = joined((tree.left for tree in trees), np.int64)
    right = joined((tree.right for tree in trees), np.int64)
    is_leaf = left == LEAF
    words_by_node = {
        int(root) + node: _bitset(codes)
        for root, tree in zip(roots, trees, strict=True)
        for node, codes in sorted((tree.left_categories or {}).items())
    }
    word_counts = np.zeros(len(left) + 1, np.int32)
    for node, words in words_by_node.items():
        word_counts[node + 1] = len(words)
    values = [np.reshape(tree.value, (len(tree.left), -1)) for tree in trees] or [np.empty((0, 1))]
    return Forest(
        roots=roots.astype(np.int32),
        first_output=np.array([tree.first_output for tree in trees], np.int32),
        left=np.where(is_leaf, LEAF, left + root_of_node).astype(np.int32),
        right=np.where(is_leaf, LEAF, right + root_of_node).astype(np.int32),
        column=np.where(is_leaf, 0, joined((tree.column for tree in trees), np.int32)),
        threshold=joined((tree.threshold for tree in trees), np.float64),
        missing_left=joined((tree.missing_left for tree in trees), np.bool_),
        category_start=np.cumsum(word_counts, dtype=np.int32),
        category_words=joined(words_by_node.values(), np.uint32),
        value=np.ascontiguousarray(np.concatenate(values), dtype=np.float64),
        offset=np.array(offset, dtype=np.float64, ndmin=1),
    )


def _bitset(codes: Iterable[int]) -> NDArray[np.uint32]:
    members = np.fromiter(codes, np.int64)
    bits = np.zeros(32 * (members.max(initial=0) // 32 + 1), np.bool_)
    bits[members] = True
    return np.packbits(bits, bitorder="little").view("<u4")


def float32_threshold(threshold: ArrayLike, *, strict: bool = False) -> Floats:
    """The t for which `x <= t` says the same as `float32(x) <= threshold` (`<`, if strict)."""
    wanted = np.asarray(threshold, dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = wanted.astype(np.float32)
        too_high = nearest >= wanted if strict else nearest > wanted
        last = np.where(too_high, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        following = np.nextafter(last, np.float32(np.inf))
        midpoint = (last.astype(np.float64) + following) / 2
        # The midpoint itself rounds to whichever neighbour is even.
        rounds_down = midpoint.astype(np.float32) == last
    return np.where(rounds_down, midpoint, np.nextafter(midpoint, -np.inf))
