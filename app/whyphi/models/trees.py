"""Builds a `Forest` from trees as the libraries describe them."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whyphi.schemas.errors import ModelRefused
from whyphi.shapley.arrays import Floats, Integers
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


class Trees(NamedTuple):
    """Many trees end to end, since numpy is far quicker on them all than on each in turn."""

    # Each tree numbers its children from 0, but `left_categories` counts through all the trees.
    nodes: Tree  # with (nodes, width) values
    sizes: Integers
    first_outputs: Integers

    @property
    def roots(self) -> Integers:
        return np.cumsum(self.sizes) - self.sizes


def build_forest(trees: Sequence[Tree], offset: ArrayLike) -> Forest:
    return forest_from(joined(trees), offset)


def joined(trees: Sequence[Tree]) -> Trees:
    def of_all(field: str, dtype: type) -> NDArray[Any]:
        arrays = (getattr(tree, field) for tree in trees)
        return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype, casting="unsafe")

    sizes = np.array([len(tree.left) for tree in trees], np.int64)
    values = [tree.value.reshape(len(tree.left), -1) for tree in trees] or [np.empty((0, 1))]
    nodes = Tree(
        left=of_all("left", np.int32),
        right=of_all("right", np.int32),
        column=of_all("column", np.int32),
        threshold=of_all("threshold", np.float64),
        missing_left=of_all("missing_left", np.bool_),
        value=np.concatenate(values),
        left_categories={
            root + node: codes
            for root, tree in zip((np.cumsum(sizes) - sizes).tolist(), trees, strict=True)
            for node, codes in (tree.left_categories or {}).items()
        },
    )
    return Trees(nodes, sizes, np.array([tree.first_output for tree in trees], np.int64))


def check_sizes(arrays: Iterable[Sized], sizes: Integers) -> None:
    """Raises `ModelRefused` unless a file's array for each tree is as long as it should be."""
    if list(map(len, arrays)) != sizes.tolist():
        raise damaged("a tree's arrays differ in length")


def top_down(trees: Trees, n_columns: int) -> Trees:
    """Renumbers each tree's nodes level by level, and drops unreachable ones.

    Raises `ModelRefused` unless they form trees. The libraries follow these indices unchecked.
    """
    nodes, (old, owners) = trees.nodes, _reached(trees)
    sizes = np.bincount(owners)
    trees = trees._replace(sizes=sizes)
    splits, column = nodes.left[old] != LEAF, nodes.column[old]
    if ((column < 0) | (column >= n_columns))[splits].any():
        raise damaged("a tree splits on a feature that the model doesn't have")
    splits_before = np.cumsum(splits) - splits
    first_child = 2 * (splits_before - splits_before[trees.roots].repeat(sizes)) + 1
    sets = nodes.left_categories or {}
    with_sets = np.flatnonzero(np.isin(old, list(sets))).tolist()
    renumbered = Tree(
        left=np.where(splits, first_child, LEAF),
        right=first_child + 1,
        column=column,
        threshold=nodes.threshold[old],
        missing_left=nodes.missing_left[old],
        value=nodes.value[old],
        left_categories={new: sets[old[new]] for new in with_sets},
    )
    return trees._replace(nodes=renumbered)


def _reached(trees: Trees) -> Integers:
    """(2, n): the nodes below the roots, by tree and then by level, and the tree of each."""
    (left, right, *_), sizes, roots = trees.nodes, trees.sizes, trees.roots
    if not sizes.all():
        raise damaged("a tree has no nodes")
    level, owners = roots, np.arange(len(roots))
    levels, is_reached = [np.array([level, owners])], np.zeros(len(left), np.bool_)
    while (is_split := left[level] != LEAF).any():
        children = np.column_stack([left[level], right[level]])[is_split].ravel()
        owners = owners[is_split].repeat(2)
        if ((children <= 0) | (children >= sizes[owners])).any():
            raise damaged("a tree's child index is out of range")
        level = roots[owners] + children
        if is_reached[level].any() or not np.diff(np.sort(level)).all():
            raise damaged("a tree's node has two parents")
        is_reached[level] = True
        levels.append(np.array([level, owners]))
    reached = np.hstack(levels)
    return reached.take(np.argsort(reached[1], kind="stable"), axis=1)


def damaged(fault: str) -> ModelRefused:
    return ModelRefused(f"The model file is damaged: {fault}. Save the model again.")


def forest_from(trees: Trees, offset: ArrayLike) -> Forest:
    """The forest of trees in which children follow their parent."""
    nodes, roots = trees.nodes, trees.roots.astype(np.int32)
    is_leaf, root_of_node = nodes.left == LEAF, roots.repeat(trees.sizes)
    sets = {node: _bitset(codes) for node, codes in sorted((nodes.left_categories or {}).items())}
    word_counts = np.zeros(len(is_leaf) + 1, np.int32)
    word_counts[1:][list(sets)] = [len(words) for words in sets.values()]
    return Forest(
        roots=roots,
        first_output=trees.first_outputs.astype(np.int32),
        left=np.where(is_leaf, LEAF, nodes.left + root_of_node).astype(np.int32),
        right=np.where(is_leaf, LEAF, nodes.right + root_of_node).astype(np.int32),
        column=np.where(is_leaf, 0, nodes.column).astype(np.int32),
        threshold=np.ascontiguousarray(nodes.threshold, np.float64),
        missing_left=np.ascontiguousarray(nodes.missing_left, np.bool_),
        category_start=np.cumsum(word_counts, dtype=np.int32),
        category_words=np.concatenate([np.empty(0, np.uint32), *sets.values()]),
        value=np.ascontiguousarray(nodes.value, np.float64),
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
