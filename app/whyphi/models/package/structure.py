"""Checks a portable form before it runs: the kernels follow its indices without bounds checks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyphi.models.encoders import Encoder, Steps
from whyphi.models.model import OffsetForest, Scorer
from whyphi.models.sums import Member, Sum
from whyphi.models.verify.threshold_search import unguarded
from whyphi.schemas.signature import Signature
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear, Network, RbfMachine
from whyphi.tables.rows import Rows


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def check_scorer(scorer: Scorer, signature: Signature, probes: Rows) -> None:
    """Raise `ValueError` or `IndexError` unless the encoder, head and link fit together."""
    check_encoder(scorer.encoder, signature, probes)
    width = _check_head(scorer.head, len(scorer.encoder.sources))
    targets = signature.n_outputs
    spreads = scorer.link.kind in ("margin", "logistic")
    require(
        (width, targets) == (1, 2) if spreads else width == targets,
        f"the head's {width} scores don't fit the model's {targets} outputs",
    )


def check_encoder(encoder: Encoder, signature: Signature, probes: Rows) -> None:
    sources = encoder.sources
    require(sources.ndim == 1, "the encoder's sources are not a vector")
    require(within(sources, len(signature.features)), "the encoder reads a feature that is absent")
    if isinstance(encoder, Steps):
        _check_steps(encoder, signature, probes)


def check_tree_links(left: NDArray[Any], right: NDArray[Any], is_split: NDArray[np.bool_]) -> None:
    """Children follow their parent, so no walk can loop, and have one parent, so none explodes."""
    parents = np.tile(np.flatnonzero(is_split), 2)
    children = np.concatenate([left[is_split], right[is_split]]).astype(np.int64)
    require(
        ((children > parents) & (children < len(is_split))).all(),
        "a tree's child index is out of range",
    )
    require(np.bincount(children).max(initial=0) <= 1, "a tree's node has two parents")


def _check_steps(encoder: Steps, signature: Signature, probes: Rows) -> None:
    """Steps are numpy, which checks bounds, and the first and last codes try every table's ends."""
    sizes = np.array([len(feature.categories) for feature in signature.features])
    ends = np.where(sizes > 0, [np.zeros_like(sizes), sizes - 1], probes.values[0])
    encoded = unguarded(encoder).encode(Rows(ends, probes.unseen)).values
    require(
        encoded.shape == (len(ends), len(encoder.sources)) and encoded.dtype == np.float64,
        "the encoder's steps don't give the columns that it declares",
    )


def _check_head(head: object, n_columns: int) -> int:
    """Returns the number of scores."""
    if isinstance(head, Forest):
        return _check_forest(head, n_columns)
    if isinstance(head, OffsetForest):
        return _check_forest(head.forest, n_columns - 1)
    if isinstance(head, Linear):
        return _check_dense(head.coefficients, head.intercept, n_columns)
    if isinstance(head, Network):
        require(head.layers, "the network has no layers")
        for layer in head.layers:
            n_columns = _check_dense(layer.weights, layer.bias, n_columns)
        return n_columns
    if isinstance(head, RbfMachine):
        require(head.support.shape[1:] == (n_columns,), "the support vectors have the wrong width")
        require(0 <= head.gamma < np.inf, "gamma is out of range")
        return _check_dense(head.coefficients, head.intercept, len(head.support))
    if isinstance(head, Sum):
        require(head.members, "the sum has no members")
        for member in head.members:
            _check_dense(member.weights, head.intercept, _check_member(member, n_columns))
        return len(head.intercept)
    raise ValueError("the head is of no known kind")


def _check_member(member: Member, n_columns: int) -> int:
    """Returns the number of its link's outputs."""
    columns = member.columns
    require(
        columns.ndim == 1 and within(columns, n_columns), "a member reads a column that is absent"
    )
    width = _check_head(member.head, len(columns))
    spreads = member.link.kind in ("margin", "logistic")
    require(
        len(member.curves) in (0, width) and (width == 1 or not spreads),
        "a member's scores don't fit its link",
    )
    return 2 if spreads else width


def _check_dense(weights: NDArray[Any], bias: NDArray[Any], n_inputs: int) -> int:
    require(
        bias.ndim == 1 and weights.shape == (n_inputs, len(bias)),
        f"weights of shape {weights.shape} don't fit {n_inputs} inputs and {bias.size} outputs",
    )
    return len(bias)


def _check_forest(forest: Forest, n_columns: int) -> int:
    n_nodes, n_trees, n_scores = forest.left.size, forest.roots.size, forest.offset.size
    by_node = (forest.left, forest.right, forest.column, forest.threshold, forest.missing_left)
    require(
        all(array.shape == (n_nodes,) for array in by_node)
        and forest.roots.shape == forest.first_output.shape == (n_trees,)
        and forest.category_start.shape == (n_nodes + 1,)
        and forest.category_words.ndim == forest.offset.ndim == 1
        and forest.value.ndim == 2
        and len(forest.value) == n_nodes,
        "the forest's arrays differ in shape",
    )
    is_split = forest.left != LEAF
    check_tree_links(forest.left, forest.right, is_split)
    require((forest.right[~is_split] == LEAF).all(), "a tree's leaf has a child")
    # Each tree is one run of nodes, starting at its root.
    bounds = np.append(forest.roots, n_nodes)
    require(bounds[0] == 0 and (bounds[1:] > bounds[:-1]).all(), "a tree's root is out of range")
    ends = np.repeat(bounds[1:], np.diff(bounds))
    require((np.maximum(forest.left, forest.right) < ends).all(), "a tree reaches into another")
    require(within(forest.column, n_columns), "a tree splits on a column that is absent")
    width = forest.value.shape[1]
    require(
        width > 0 and within(forest.first_output, n_scores - width + 1),
        "a tree adds to a score that is absent",
    )
    starts = forest.category_start
    require(
        within(starts, len(forest.category_words) + 1) and (starts[1:] >= starts[:-1]).all(),
        "a tree's category set is out of range",
    )
    return n_scores


def within(indices: NDArray[Any], count: int) -> bool:
    return bool(((indices >= 0) & (indices < count)).all())
