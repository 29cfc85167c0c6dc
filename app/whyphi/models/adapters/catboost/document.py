"""Reads the JSON document that CatBoost exports for a model.

Every split becomes a threshold on one encoded column: a number as it is, or a table's entry for a
label (a one-hot flag or a counter).
"""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np

from whyphi.models.adapters.catboost.hashing import counter_key
from whyphi.models.source import NoFastPath
from whyphi.models.trees import Tree, damaged, float32_threshold
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import LEAF

_EMPTY_SLOT = 2**64 - 1


class LabelTable(NamedTuple):
    column: int  # the categorical feature that it reads
    by_key: dict[int, float]
    default: float  # for a label that training never saw


class Condition(NamedTuple):
    column: int  # the features come first, and then the tables
    threshold: float
    missing_left: bool = True


def saved(fitted: Any, file_format: str) -> bytes:
    """The model's file in this format. It passes through a folder, since CatBoost needs a path."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "model")
        fitted.save_model(str(path), format=file_format)
        return path.read_bytes()


class Document(NamedTuple):
    content: dict[str, Any]

    @classmethod
    def of(cls, fitted: Any) -> Self:
        return cls(json.loads(saved(fitted, "json")))

    def _info(self, kind: str) -> list[dict[str, Any]]:
        return self.content["features_info"].get(kind) or []

    def known_keys(self) -> dict[int, set[int]]:
        """By categorical column, the labels that the model has a one-hot split or a counter for."""
        features = self._info("categorical_features")
        keys = [set(map(counter_key, feature.get("values", []))) for feature in features]
        for counter in self._info("ctrs"):
            if len(counter["elements"]) == 1:
                keys[counter["elements"][0]["cat_feature_index"]].update(self._counts(counter))
            for element in counter["elements"]:
                if element["combination_element"] == "cat_feature_exact_value":
                    keys[element["cat_feature_index"]].add(counter_key(element["value"]))
        return {each["flat_feature_index"]: own for each, own in zip(features, keys, strict=True)}

    def combined_columns(self) -> set[int]:
        """The categorical columns that some counter reads, alone or with others."""
        features = self._info("categorical_features")
        return {
            features[element["cat_feature_index"]]["flat_feature_index"]
            for counter in self._info("ctrs")
            for element in counter["elements"]
            if element["combination_element"] == "cat_feature_value"
        }

    def splits(self, n_features: int) -> tuple[list[Condition], list[LabelTable]]:
        """Every split in the order of CatBoost's `split_index`, and the tables that they read."""
        splits: list[Condition] = []
        tables: list[LabelTable] = []
        for feature in self._info("float_features"):
            missing_left = feature["nan_value_treatment"] != "AsTrue"
            splits += [
                Condition(feature["flat_feature_index"], threshold, missing_left)
                for threshold in _thresholds(feature["borders"] or [])
            ]
        for table, borders in self._tables():
            column = n_features + len(tables)
            splits += [Condition(column, threshold) for threshold in _thresholds(borders)]
            tables.append(table)
        return splits, tables

    def trees(self, splits: list[Condition]) -> list[Tree]:
        scale = self.content["scale_and_bias"][0]
        trees = [_symmetric(tree, splits) for tree in self.content.get("oblivious_trees") or []]
        trees += [_nested(tree, splits) for tree in self.content.get("trees") or []]
        return [tree._replace(value=scale * tree.value) for tree in trees]

    @property
    def bias(self) -> Floats:
        return np.array(self.content["scale_and_bias"][1] or 0.0, np.float64, ndmin=1)

    def _tables(self) -> Iterator[tuple[LabelTable, list[float]]]:
        features = self._info("categorical_features")
        for feature in features:
            for value in feature.get("values", []):
                yield LabelTable(feature["flat_feature_index"], {counter_key(value): 1}, 0), [0.5]
        for counter in self._info("ctrs"):
            if len(counter["elements"]) > 1:
                raise NoFastPath(
                    "This CatBoost model splits on combinations of features. Train it with "
                    "`max_ctr_complexity=1` to get the tree explainer."
                )
            column = features[counter["elements"][0]["cat_feature_index"]]["flat_feature_index"]
            yield self._counter_table(counter, column), counter["borders"]

    def _counts(self, counter: dict[str, Any]) -> dict[int, list[float]]:
        data = self.content["ctr_data"][counter["identifier"]]
        flat, stride = data["hash_map"], data["hash_stride"]
        counts = {int(flat[at]): flat[at + 1 : at + stride] for at in range(0, len(flat), stride)}
        counts.pop(_EMPTY_SLOT, None)
        return counts

    def _counter_table(self, counter: dict[str, Any], column: int) -> LabelTable:
        by_key = self._counts(counter)
        data = self.content["ctr_data"][counter["identifier"]]
        counts = np.array([*by_key.values(), [0] * (data["hash_stride"] - 1)], np.float32)
        kind, border = counter["ctr_type"], counter["target_border_idx"]
        if kind in ("Counter", "FeatureFreq"):
            hits, total = counts[:, 0], np.full(len(counts), data["counter_denominator"], "f4")
        elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
            hits, total = counts.T
        else:
            hits = counts[:, border] if kind == "Buckets" else counts[:, border + 1 :].sum(axis=1)
            total = counts.sum(axis=1)
        # In float32 and in CatBoost's order, since a counter often lies right at a border.
        share = (hits + counter["prior_numerator"]) / (total + counter["prior_denomerator"])
        *values, default = ((share + counter["shift"]) * counter["scale"]).tolist()
        return LabelTable(column, dict(zip(by_key, values, strict=True)), default)


def _thresholds(borders: list[float]) -> list[float]:
    return list(float32_threshold(np.array(borders, np.float32)).tolist())


def _symmetric(tree: dict[str, Any], splits: list[Condition]) -> Tree:
    """One split for each level. The first is the lowest bit of a leaf index, so it goes last."""
    levels = [splits[split["split_index"]] for split in reversed(tree["splits"] or [])]
    n_leaves = 2 ** len(levels)
    if not tree["leaf_values"] or len(tree["leaf_values"]) % n_leaves:
        raise damaged("a tree's leaves don't match its depth")
    leaves = np.reshape(tree["leaf_values"], (n_leaves, -1))
    by_node = np.repeat([*levels, Condition(0, 0.0)], 2 ** np.arange(len(levels) + 1), axis=0)
    left = np.append(2 * np.arange(n_leaves - 1) + 1, np.full(n_leaves, LEAF))
    return _tree(left, by_node, np.vstack([np.zeros_like(leaves[1:]), leaves]))


def _nested(root: dict[str, Any], splits: list[Condition]) -> Tree:
    nodes, left, by_node = [root], [], []
    for node in nodes:
        is_split = "split" in node
        left.append(len(nodes) if is_split else LEAF)
        by_node.append(splits[node["split"]["split_index"]] if is_split else Condition(0, 0.0))
        if is_split:
            nodes += node["left"], node["right"]
    leaves = np.array([np.ravel(node["value"]) for node in nodes if "split" not in node])
    value = np.zeros((len(nodes), leaves.shape[1]))
    value[np.equal(left, LEAF)] = leaves
    return _tree(np.array(left), np.array(by_node), value)


def _tree(left: Any, by_node: Floats, value: Floats) -> Tree:
    column, threshold, missing_left = by_node.T
    return Tree(left, left + 1, column, threshold, missing_left, value)
