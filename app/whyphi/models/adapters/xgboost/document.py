"""Reads the document that XGBoost writes for a model."""

import json
from collections.abc import Container, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import xgboost
from numpy.typing import NDArray
from scipy.special import logit

from whyphi.models.adapters.xgboost import ubjson
from whyphi.models.trees import Tree, Trees, check_sizes, damaged, float32_threshold, top_down
from whyphi.schemas.base import Label
from whyphi.schemas.errors import invalid_field
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import LEAF

_LOGIT_LINK = ("binary:logistic", "reg:logistic")
_LOG_LINK = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox")


class Document(NamedTuple):
    learner: dict[str, Any]
    version: list[int]

    @classmethod
    def of(cls, booster: Any) -> Self:
        with xgboost.config_context(verbosity=0):
            document = ubjson.loads(bytes(booster.save_raw("ubj")))
        return cls(document["learner"], document["version"])

    @classmethod
    def start_of(cls, booster: Any) -> Self:
        """For all but the trees, which take most of the time. A slice would lose its categories."""
        if "c" not in (booster.feature_types or ()):
            # Slicing fails if it is linear, or has no trees.
            with xgboost.config_context(verbosity=0), suppress(ValueError, IndexError):
                booster = booster[:1]
        return cls.of(booster)

    @property
    def objective(self) -> str:
        return str(self.learner["objective"]["name"])

    @property
    def feature_names(self) -> list[str] | None:
        return self.learner["feature_names"] or None

    @property
    def n_features(self) -> int:
        return int(self.learner["learner_model_param"]["num_feature"])

    @property
    def n_scores(self) -> int:
        parameters = self.learner["learner_model_param"]
        return max(int(parameters["num_class"]), int(parameters["num_target"]))

    @property
    def is_linear(self) -> bool:
        return bool(self.learner["gradient_booster"]["name"] == "gblinear")

    @property
    def base_margin(self) -> Floats:
        """(scores,). The file gives it after the link, except for the multiclass objectives."""
        base = _float32(json.loads(self.learner["learner_model_param"]["base_score"]))
        if self.objective in _LOGIT_LINK:
            base = logit(base)
        elif self.objective in _LOG_LINK:
            base = np.log(base)
        return base + np.zeros(self.n_scores)

    @property
    def linear_weights(self) -> Floats:
        """(features + 1, scores), with the biases last."""
        return _float32(self._model["weights"]).reshape(self.n_features + 1, self.n_scores)

    @property
    def _model(self) -> dict[str, Any]:
        booster = self.learner["gradient_booster"]
        model: dict[str, Any] = booster.get("gbtree", booster)["model"]
        return model

    def validate(self) -> None:
        if self.is_linear:
            if len(self._model["weights"]) != (self.n_features + 1) * self.n_scores:
                raise damaged("it doesn't have one weight for each feature")
            return
        starts = list(self._model["iteration_indptr"])
        if starts != sorted(starts) or starts[0] != 0 or starts[-1] != len(self._model["trees"]):
            raise damaged("its iterations don't match its trees")
        trees = self.trees()
        last = self.n_scores - trees.nodes.value.shape[1]
        if ((trees.first_outputs < 0) | (trees.first_outputs > last)).any():
            raise damaged("a tree adds to an output that the model doesn't have")

    def trees(self, rounds: int = 0) -> Trees:
        """The trees of the first `rounds` boosting rounds, or of all."""
        model = self._model
        count = model["iteration_indptr"][rounds or -1]
        dropout = (self.learner["gradient_booster"] | model).get("weight_drop", ())
        weights, outputs = _float32(dropout) if len(dropout) else np.ones(count), model["tree_info"]
        if min(len(weights), len(outputs)) < count:
            raise damaged("its iterations don't match its trees")
        trees = _trees(model["trees"][:count], weights[:count], np.array(outputs[:count], np.int64))
        return top_down(trees, self.n_features)

    def labels(self, names: Sequence[str], stated: Container[int]) -> dict[int, list[Label]]:
        """By column, the categories of a model fitted on a frame, in the order of their codes."""
        labels = {}
        for column, encoding in enumerate(self._model.get("cats", {}).get("enc", [])):
            if "offsets" not in encoding:
                labels[column] = np.asarray(encoding["values"]).tolist()
            elif len(encoding["offsets"]):
                text = np.asarray(encoding["values"]).astype(np.uint8).tobytes()
                # Earlier versions cut the labels' bytes by their lengths in characters.
                if text.isascii() or self.version >= [3, 4]:
                    bounds = pairwise(encoding["offsets"])
                    labels[column] = [text[start:stop].decode() for start, stop in bounds]
                elif column not in stated:
                    raise invalid_field(
                        f"categories.{names[column]}",
                        "XGBoost before 3.4 garbles categories that are not ASCII. List this "
                        "feature's labels in the order of the training column's `cat.categories`.",
                    )
        return labels


def _trees(trees: list[dict[str, Any]], weights: Floats, first_outputs: Integers) -> Trees:
    sizes = np.array([len(tree["left_children"]) for tree in trees], np.int64)

    def of_nodes(key: str, dtype: type) -> NDArray[Any]:
        check_sizes(arrays := [tree[key] for tree in trees], sizes)
        return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype, casting="unsafe")

    left, right = of_nodes("left_children", np.int64), of_nodes("right_children", np.int64)
    conditions = of_nodes("split_conditions", np.float64)
    value = conditions[:, None]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
        value = np.concatenate([_leaf_vectors(tree) for tree in trees])
    sets = {
        root + node: codes
        for root, tree in zip((np.cumsum(sizes) - sizes).tolist(), trees, strict=True)
        if len(tree["categories_nodes"])
        for node, codes in _category_sets(tree).items()
    }
    # XGBoost sends the categories of a set right, so those nodes change sides.
    swap = (of_nodes("split_type", np.int64) == 1) & (left != LEAF)
    if not sets.keys() >= set(np.flatnonzero(swap).tolist()):
        raise damaged("a split on categories has no categories")
    nodes = Tree(
        left=np.where(swap, right, left),
        right=np.where(swap, left, right),
        column=of_nodes("split_indices", np.int64),
        threshold=float32_threshold(conditions, strict=True),
        missing_left=of_nodes("default_left", np.bool_) ^ swap,
        value=weights.repeat(sizes)[:, None] * np.where((left == LEAF)[:, None], value, 0.0),
        left_categories=sets,
    )
    return Trees(nodes, sizes, first_outputs)


def _leaf_vectors(tree: dict[str, Any]) -> Floats:
    """(nodes, width) values, of a tree that has several outputs."""
    is_leaf, width = np.equal(tree["left_children"], LEAF), tree["tree_param"]["size_leaf_vector"]
    if "leaf_weights" not in tree:
        return _float32(tree["base_weights"]).reshape(len(is_leaf), int(width))
    rows = np.where(is_leaf, tree["right_children"], 0)  # a leaf's right child is its row
    return _float32(tree["leaf_weights"]).reshape(-1, int(width))[rows]


def _category_sets(tree: dict[str, Any]) -> dict[int, Integers]:
    places = (tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"])
    return {
        int(node): tree["categories"][start : start + size]
        for node, start, size in zip(*places, strict=True)
        if 0 <= node < len(tree["left_children"])
    }


def _float32(numbers: Any) -> Floats:
    """The float32 values that these numbers, which may be short decimals, stand for."""
    return np.array(numbers, np.float32, ndmin=1).astype(np.float64)
