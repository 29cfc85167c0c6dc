"""Checks what skops doesn't: the indices that scikit-learn's compiled code follows blindly."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline
from sklearn.base import BaseEstimator
from sklearn.ensemble._forest import BaseForest
from sklearn.ensemble._gb import BaseGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.gradient_boosting import BaseHistGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
from sklearn.neighbors import BallTree, KDTree
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import TREE_LEAF, Tree

from whyphi.models.files.objects import objects_in
from whyphi.models.files.structure import check_tree_links, require, within
from whyphi.schemas.errors import ModelRefused

# These check the width of their input once, and then hand it to their trees unchecked.
_TREE_OWNERS = (BaseDecisionTree, BaseForest, BaseGradientBoosting, BaseHistGradientBoosting)


def make_safe(fitted: Any) -> None:
    """Raises `ValueError` for a faulty structure. Turns off the model's own pools and printing."""
    for each in objects_in(fitted):
        if isinstance(each, _TREE_OWNERS):
            _check_trees_of(each)
        elif isinstance(each, KDTree | BallTree):
            _check_neighbour_tree(each)
        elif isinstance(each, BSpline):
            # The constructor checks the shapes. It would refuse a constant column's equal knots.
            BSpline(np.arange(each.t.size).reshape(each.t.shape), each.c, each.k)
        elif sparse.issparse(each):
            require(each.format in ("csr", "csc"), "a sparse matrix is neither CSR nor CSC")
            each.check_format(full_check=True)
        if isinstance(each, BaseEstimator):
            _tame(vars(each))


def _tame(settings: dict[str, Any]) -> None:
    if settings.get("input", "content") != "content":
        raise ModelRefused(
            "The model's vectorizer takes each value for the name of a file to read. Fit it with "
            "`input='content'`."
        )
    # A booster takes a lone string for the address of a file, and a call of `str` could make one.
    for name, value in settings.items():
        if isinstance(value, type) and issubclass(value, str | bytes) and name != "dtype":
            raise ModelRefused(
                f"A step of the model calls `{value.__name__}` on its whole input, which the next "
                "could take for the name of a file to read. Leave that step out."
            )
    # Threads would add up a forest's trees in another order each time.
    for name, off in (("n_jobs", 1), ("verbose", 0), ("memory", None)):
        if settings.get(name) and (name, settings[name]) != ("verbose", -1):
            settings[name] = off


def _check_trees_of(owner: Any) -> None:
    def is_part(each: Any) -> bool:
        return isinstance(each, BaseDecisionTree) or not isinstance(each, BaseEstimator)

    for each in objects_in(owner, is_part):
        if isinstance(each, Tree):
            _check_tree(each, min(owner.n_features_in_, each.n_features))
        elif isinstance(each, TreePredictor):
            _check_predictor(each, owner.n_features_in_)


def _check_tree(tree: Any, n_features: int) -> None:
    require(0 < tree.node_count <= tree.capacity, "a tree's count of nodes is wrong")
    is_split = tree.children_left != TREE_LEAF
    check_tree_links(tree.children_left, tree.children_right, is_split)
    require(within(tree.feature[is_split], n_features), "a tree splits on an absent feature")
    require(tree.value.size, "a tree has no values")


def _check_predictor(predictor: Any, n_features: int) -> None:
    nodes = predictor.nodes
    require(nodes.ndim == 1 and len(nodes), "a tree has no nodes")
    is_split = nodes["is_leaf"] == 0
    check_tree_links(nodes["left"], nodes["right"], is_split)
    splits = nodes[is_split]
    require(within(splits["feature_idx"], n_features), "a tree splits on an absent feature")
    sets = predictor.raw_left_cat_bitsets
    require(
        sets.shape[1:] == (8,)
        and within(splits["bitset_idx"][splits["is_categorical"] != 0], len(sets)),
        "a tree's category set is out of range",
    )


def _check_neighbour_tree(tree: Any) -> None:
    points, order, nodes, bounds = tree.get_arrays()
    children = 2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2
    require(
        len(nodes)
        and within(order, len(points))
        and within(nodes["idx_start"], len(order) + 1)
        and within(nodes["idx_end"], len(order) + 1)
        and within(children, len(nodes))
        and bounds.shape == (2 if isinstance(tree, KDTree) else 1, len(nodes), points.shape[1]),
        "a neighbour index is out of range",
    )
