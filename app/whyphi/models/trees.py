"""Builds a `Forest` from trees as the libraries describe them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whyphi.schemas.errors import ModelRefused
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


def top_down(tree: Tree, n_columns: int) -> Tree:
    """Renumbers the nodes so that children follow their parent, and drops unreachable ones.

    Raises `ModelRefused` unless they form a tree. The libraries follow these indices unchecked.
    """
    size = len(tree.left)
    arrays = (tree.right, tree.column, tree.threshold, tree.missing_left, tree.value)
    if size == 0 or any(len(array) != size for array in arrays):
        raise damaged("a tree's arrays differ in length")
    left, right, nodes = tree.left.tolist(), tree.right.tolist(), [0]
    for node in nodes:
        if left[node] != LEAF:
            if not (0 < left[node] < size and 0 < right[node] < size) or len(nodes) > size:
                raise damaged("a tree's child index is out of range, or forms a loop")
            nodes += left[node], right[node]
    if len(set(nodes)) != len(nodes):
        raise damaged("a tree's node has two parents")
    order = np.array(nodes)
    splits = tree.left[order] != LEAF
    column = tree.column[order]
    if ((column < 0) | (column >= n_columns))[splits].any():
        raise damaged("a tree splits on a feature that the model doesn't have")
    first_child = 2 * np.cumsum(splits) - 1
    sets = tree.left_categories or {}
    return Tree(
        left=np.where(splits, first_child, LEAF),
        right=np.where(splits, first_child + 1, LEAF),
        column=column,
        threshold=tree.threshold[order],
        missing_left=tree.missing_left[order],
        value=tree.value[order],
        left_categories={new: sets[old] for new, old in enumerate(nodes) if old in sets},
        first_output=tree.first_output,
    )


def damaged(fault: str) -> ModelRefused:
    return ModelRefused(f"The model file is damaged: {fault}. Save the model again.")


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
        # Rounding overflows halfway to the float32 that would come after the largest.
        ends = np.clip(np.array([last, following], np.float64), -(2.0**128), 2.0**128)
        midpoint = np.where(last == np.inf, np.inf, ends.mean(axis=0))
        # The midpoint itself rounds to whichever neighbour is even.
        rounds_down = midpoint.astype(np.float32) == last
    return np.where(rounds_down, midpoint, np.nextafter(midpoint, -np.inf))
