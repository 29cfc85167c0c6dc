"""Reads the text that LightGBM writes for a model."""

import re
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from whyphi.models.source import NoFastPath
from whyphi.models.trees import Tree, damaged, top_down
from whyphi.schemas.errors import ModelRefused
from whyphi.shapley.arrays import Flags, Integers
from whyphi.shapley.forest import LEAF

ZERO = float(np.float32(1e-35))  # LightGBM reads anything up to this size as 0

# A split's `decision_type` holds two flags, and above them its kind of missing value.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_MISSING, _ZERO_MISSING = 0, 1

Block = dict[str, str]


class Document(NamedTuple):
    header: Block
    blocks: list[Block]  # one for each tree
    footer: str

    @classmethod
    def parse(cls, text: str) -> Self:
        body, _, footer = text.partition("\nend of trees\n")
        header, *blocks = [_block(lines) for lines in body.split("\nTree=")]
        return cls(header, blocks, footer)

    @property
    def n_features(self) -> int:
        return int(self.header["max_feature_idx"]) + 1

    @property
    def n_scores(self) -> int:
        return int(self.header["num_tree_per_iteration"])

    @property
    def has_linear_leaves(self) -> bool:
        return any(block.get("is_linear", "0") != "0" for block in self.blocks)

    @property
    def categorical_columns(self) -> list[int]:
        """A column that training found no use for is described only among the parameters."""
        infos = self.header["feature_infos"].split(" ")
        columns = {at for at, info in enumerate(infos) if info != "none" and info[0] != "["}
        if declared := re.search(r"(?m)^\[categorical_feature: ([\d,]+)\]$", self.footer):
            columns.update(int(column) for column in declared[1].split(","))
        return sorted(column for column in columns if column < self.n_features)

    def fits_codes(self, column: int, count: int) -> bool:
        """Whether all that training saw in the column could be codes of `count` categories."""
        info = self.header["feature_infos"].split(" ")[column]
        seen = [] if info == "none" else [float(value) for value in info.strip("[]").split(":")]
        return all(value.is_integer() and -1 <= value < max(count, 1) for value in seen)

    def validate(self) -> None:
        ending = self.footer.partition("\nend of parameters\n")
        if not ending[1] or not re.fullmatch(r"\s*(pandas_categorical:.+\s*)?", ending[2]):
            raise ModelRefused(
                "This is not a whole LightGBM text model: its end is missing. Save it again."
            )
        classes = re.findall(r"num_class:(\d+)", self.header.get("objective", "")) or ["1"]
        counts = {self.n_scores, int(self.header["num_class"])}
        if "objective" in self.header and self.header["objective"] != "custom":
            counts.add(int(classes[0]))
        if len(counts) > 1 or self.n_scores < 1 or len(self.blocks) % self.n_scores:
            raise damaged("its trees don't match its number of classes")
        self.trees()
        for block in self.blocks:
            columns = _numbers(block, "leaf_features", np.int64)
            if ((columns < 0) | (columns >= self.n_features)).any():
                raise damaged("a leaf reads a feature that the model doesn't have")

    def trees(self) -> list[Tree]:
        is_averaged = "average_output" in self.header
        weight = self.n_scores / max(len(self.blocks), 1) if is_averaged else 1.0
        return [
            top_down(_tree(block, weight, at % self.n_scores), self.n_features)
            for at, block in enumerate(self.blocks)
        ]

    def zero_as_missing(self) -> Flags:
        """(features,): whether the column's splits treat 0 as a missing value."""
        does, does_not = np.zeros((2, self.n_features), np.bool_)
        for block in self.blocks:
            columns = _numbers(block, "split_feature", np.int64)
            kinds = _numbers(block, "decision_type", np.int64)
            is_zero = (kinds >> 2 == _ZERO_MISSING) & (kinds & _CATEGORICAL == 0)
            does[columns[is_zero]] = does_not[columns[~is_zero]] = True
        if (does & does_not).any():
            raise NoFastPath("Only some of this LightGBM model's splits treat 0 as missing.")
        return np.array(does)


def _block(lines: str) -> Block:
    return dict(line.partition("=")[::2] for line in lines.split("\n"))


def _numbers(block: Block, key: str, dtype: type) -> NDArray[Any]:
    return np.array(block.get(key, "").split(), dtype)


def _tree(block: Block, weight: float, first_output: int) -> Tree:
    """The splits keep their numbers, and the leaves come after them."""
    leaves = _numbers(block, "leaf_value", np.float64)
    if len(leaves) != int(block["num_leaves"]):
        raise damaged("a tree's arrays differ in length")
    n_splits = len(leaves) - 1

    def children(key: str) -> Integers:
        child = _numbers(block, key, np.int64)
        if (child >= n_splits).any():
            raise damaged("a tree's child index is out of range")
        return with_leaves(np.where(child < 0, n_splits + ~child, child), LEAF)

    def with_leaves(of_splits: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        return np.append(of_splits, np.full(len(leaves), fill, of_splits.dtype))

    kinds = _numbers(block, "decision_type", np.int64)
    threshold = _numbers(block, "threshold", np.float64)
    is_categorical = kinds & _CATEGORICAL != 0
    sets = {
        node: _category_set(block, int(threshold[node]))
        for node in np.flatnonzero(is_categorical).tolist()
    }
    # Where training saw nothing missing, a missing value is read as 0.
    missing_left = np.where(kinds >> 2 == _NOTHING_MISSING, threshold >= 0, kinds & _DEFAULT_LEFT)
    around_zero = np.where(threshold < 0, np.nextafter(-ZERO, -1), ZERO)
    return Tree(
        left=children("left_child"),
        right=children("right_child"),
        column=with_leaves(_numbers(block, "split_feature", np.int64)),
        threshold=with_leaves(np.where(np.abs(threshold) <= ZERO, around_zero, threshold)),
        missing_left=with_leaves((missing_left != 0) & ~is_categorical),
        value=np.append(np.zeros(n_splits), weight * leaves),
        left_categories=sets,
        first_output=first_output,
    )


def _category_set(block: Block, position: int) -> Integers:
    bounds = _numbers(block, "cat_boundaries", np.int64)
    words = _numbers(block, "cat_threshold", np.uint32).astype("<u4")
    if not (
        0 <= position < int(block["num_cat"]) == len(bounds) - 1
        and 0 <= bounds[position] <= bounds[position + 1] <= bounds[-1] == len(words)
    ):
        raise damaged("a split's categories are out of range")
    bitset = words[bounds[position] : bounds[position + 1]]
    return np.flatnonzero(np.unpackbits(bitset.view(np.uint8), bitorder="little"))
