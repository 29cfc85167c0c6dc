"""Reads the text that LightGBM writes for a model."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from whyphi.models.source import NoFastPath
from whyphi.models.trees import Tree, Trees, check_sizes, damaged, top_down
from whyphi.schemas.errors import ModelRefused
from whyphi.shapley.arrays import Flags, Integers
from whyphi.shapley.forest import LEAF

ZERO = float(np.float32(1e-35))  # LightGBM reads anything up to this size as 0

# A split's `decision_type` holds two flags, and above them its kind of missing value.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_MISSING, _ZERO_MISSING = 0, 1

# LightGBM writes a text twice over if it doesn't fit a first buffer of 1 MB.
_PIECE_BYTES = 700_000

Block = dict[str, str]


def count_rounds(booster: Any) -> int:
    """How many boosting rounds predict."""
    return int(max(booster.best_iteration, 0) or booster.current_iteration())


class Document(NamedTuple):
    header: Block
    blocks: list[Block]  # one for each tree
    footer: str

    @classmethod
    def parse(cls, text: str) -> Self:
        body, _, footer = text.partition("\nend of trees\n")
        header, *blocks = [_block(lines) for lines in body.split("\nTree=")]
        return cls(header, blocks, footer)

    @classmethod
    def start_of(cls, booster: Any) -> Self:
        """With the trees of only the first round, since the trees take most of the time."""
        return cls.parse(booster.model_to_string(num_iteration=1))

    @classmethod
    def of(cls, booster: Any) -> Self:
        document, rounds = cls.start_of(booster), count_rounds(booster)
        step = _PIECE_BYTES // len(repr(document.blocks)) + 1
        for first in range(1, rounds, step):
            text = booster.model_to_string(min(step, rounds - first), start_iteration=first)
            document.blocks.extend(cls.parse(text).blocks)
        return document

    @property
    def is_averaged(self) -> bool:
        return "average_output" in self.header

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
        columns = _numbers(self.blocks, "leaf_features", np.int64)
        if ((columns < 0) | (columns >= self.n_features)).any():
            raise damaged("a leaf reads a feature that the model doesn't have")

    def trees(self) -> Trees:
        weight = self.n_scores / max(len(self.blocks), 1) if self.is_averaged else 1.0
        first_outputs = np.arange(len(self.blocks)) % self.n_scores
        return top_down(_trees(self.blocks, weight, first_outputs), self.n_features)

    def zero_as_missing(self) -> Flags:
        """(features,): whether the column's splits treat 0 as a missing value."""
        does, does_not = np.zeros((2, self.n_features), np.bool_)
        kinds = _numbers(self.blocks, "decision_type", np.int64)
        is_zero = (kinds >> 2 == _ZERO_MISSING) & (kinds & _CATEGORICAL == 0)
        if is_zero.any():
            columns = _numbers(self.blocks, "split_feature", np.int64)
            does[columns[is_zero]] = does_not[columns[~is_zero]] = True
        if (does & does_not).any():
            raise NoFastPath("Only some of this LightGBM model's splits treat 0 as missing.")
        return np.array(does)


def _block(lines: str) -> Block:
    return dict([line.partition("=")[::2] for line in lines.split("\n")])


def _numbers(
    blocks: Sequence[Block], key: str, dtype: type, sizes: Integers | None = None
) -> NDArray[Any]:
    """The numbers of each block's line, end to end. There must be `sizes` of them, if given."""
    lines, lists = [block.get(key, "") for block in blocks], None
    # Reading them as JSON is several times quicker, but only plain numbers mean the same there.
    plain = b" -0123456789" + (b"+.e" if dtype is np.float64 else b"")
    if lines and not "".join(lines).encode().translate(None, plain):
        with suppress(orjson.JSONDecodeError):
            lists = orjson.loads(f"[[{'],['.join(lines).replace(' ', ',')}]]")
    lists = lists or [line.split() for line in lines]
    if sizes is not None:
        check_sizes(lists, sizes)
    return np.fromiter(chain.from_iterable(lists), dtype)


def _trees(blocks: list[Block], weight: float, first_outputs: Integers) -> Trees:
    """In each tree the splits keep their numbers, and the leaves come after them."""
    n_leaves = np.array([int(block["num_leaves"]) for block in blocks], np.int64)
    leaves, n_splits = _numbers(blocks, "leaf_value", np.float64, n_leaves), n_leaves - 1
    kinds = _numbers(blocks, "decision_type", np.int64, n_splits)
    threshold = _numbers(blocks, "threshold", np.float64, n_splits)
    is_split = np.tile([True, False], len(blocks)).repeat(np.ravel([n_splits, n_leaves], "F"))
    splits, owners = np.flatnonzero(is_split), np.arange(len(blocks)).repeat(n_splits)

    def children(key: str) -> Integers:
        child, first_leaf = _numbers(blocks, key, np.int64, n_splits), n_splits[owners]
        if ((child >= first_leaf) | (~child > first_leaf)).any():
            raise damaged("a tree's child index is out of range")
        return with_leaves(np.where(child < 0, first_leaf + ~child, child), LEAF)

    def with_leaves(of_splits: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        of_nodes = np.full(len(is_split), fill, of_splits.dtype)
        of_nodes[splits] = of_splits
        return of_nodes

    is_categorical = kinds & _CATEGORICAL != 0
    sets = {at: _category_sets(blocks[at]) for at in set(owners[is_categorical].tolist())}
    left_categories = {}
    for split in np.flatnonzero(is_categorical).tolist():
        own = sets[owners[split]]
        if not 0 <= threshold[split] < len(own):
            raise damaged("a split's categories are out of range")
        left_categories[int(splits[split])] = own[int(threshold[split])]
    # Where training saw nothing missing, a missing value is read as 0.
    missing_left = np.where(kinds >> 2 == _NOTHING_MISSING, threshold >= 0, kinds & _DEFAULT_LEFT)
    around_zero = np.where(threshold < 0, np.nextafter(-ZERO, -1), ZERO)
    value = np.zeros((len(is_split), 1))
    value[~is_split, 0] = weight * leaves
    nodes = Tree(
        left=children("left_child"),
        right=children("right_child"),
        column=with_leaves(_numbers(blocks, "split_feature", np.int64, n_splits)),
        threshold=with_leaves(np.where(np.abs(threshold) <= ZERO, around_zero, threshold)),
        missing_left=with_leaves((missing_left != 0) & ~is_categorical),
        value=value,
        left_categories=left_categories,
    )
    return Trees(nodes, n_splits + n_leaves, first_outputs)


def _category_sets(block: Block) -> list[Integers]:
    bounds = [int(bound) for bound in block.get("cat_boundaries", "").split()]
    words = np.array(block.get("cat_threshold", "").split(), "<u4")
    is_in_order = bounds == sorted(bounds) and len(bounds) == int(block["num_cat"]) + 1 > 1
    if not (is_in_order and 0 <= bounds[0] <= bounds[-1] == len(words)):
        raise damaged("a split's categories are out of range")
    bits = np.unpackbits(words.view(np.uint8), bitorder="little").reshape(-1, 32)
    return [bits[start:stop].ravel().nonzero()[0] for start, stop in pairwise(bounds)]
