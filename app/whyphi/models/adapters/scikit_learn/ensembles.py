"""Ensembles whose output is exactly a sum of trees, or of linear models."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from whyphi.models.adapters.scikit_learn import heads, scales, structure
from whyphi.models.adapters.scikit_learn.columns import Column
from whyphi.models.encoders import Encoder
from whyphi.models.links import Link
from whyphi.models.model import Head
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Scale
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear

_PLAIN: dict[Scale, Link] = {"raw": Link()}


class Part(NamedTuple):
    """A head, the columns that it reads, and the link to each scale."""

    columns: tuple[Column, ...]
    head: Head
    links: dict[Scale, Link]
    last_encoder: Encoder | None = None  # a booster's own, between the columns and the head
    is_before_link: bool = False  # its prediction is its scores after a link that `links` lacks


def weighted_sum(
    parts: Sequence[Part], weights: Sequence[float], firsts: Sequence[int] | None = None
) -> tuple[tuple[Column, ...], Forest | Linear]:
    """One head for all parts. A part adds to the scores from its entry in `firsts` onwards."""
    if any(part.last_encoder is not None for part in parts):
        raise NoFastPath("A booster in the ensemble recodes its input in a way of its own.")
    columns, places = _merged_columns(parts)
    firsts = firsts or [0] * len(parts)
    forests = [part.head for part in parts if isinstance(part.head, Forest)]
    linears = [part.head for part in parts if isinstance(part.head, Linear)]
    if len(linears) == len(parts):
        return columns, _sum_of_linears(linears, weights, firsts, places, len(columns))
    if len(forests) == len(parts) and len({forest.value.shape[1] for forest in forests}) == 1:
        return columns, _sum_of_forests(forests, weights, firsts, places)
    raise NoFastPath("The ensemble's members are neither all trees nor all linear models.")


def _merged_columns(parts: Sequence[Part]) -> tuple[tuple[Column, ...], list[Integers]]:
    distinct = {id(column): column for part in parts for column in part.columns}
    place = {key: position for position, key in enumerate(distinct)}
    places = [np.array([place[id(column)] for column in part.columns]) for part in parts]
    return tuple(distinct.values()), places


def _sum_of_offsets(
    offsets: list[Floats], weights: Sequence[float], firsts: Sequence[int]
) -> Floats:
    total = np.zeros(max(firsts) + len(offsets[-1]))
    for offset, weight, first in zip(offsets, weights, firsts, strict=True):
        total[first : first + len(offset)] += weight * offset
    return total


def _sum_of_linears(
    heads: list[Linear],
    weights: Sequence[float],
    firsts: Sequence[int],
    places: list[Integers],
    width: int,
) -> Linear:
    intercept = _sum_of_offsets([head.intercept for head in heads], weights, firsts)
    coefficients = np.zeros((width, len(intercept)))
    for head, weight, first, place in zip(heads, weights, firsts, places, strict=True):
        # A bagged model may have drawn one column twice.
        scores = coefficients[:, first : first + len(head.intercept)]
        np.add.at(scores, place, weight * head.coefficients)
    return Linear(coefficients, intercept)


def _sum_of_forests(
    heads: list[Forest], weights: Sequence[float], firsts: Sequence[int], places: list[Integers]
) -> Forest:
    moved = []
    nodes = words = 0
    for head, weight, first, place in zip(heads, weights, firsts, places, strict=True):
        is_leaf = head.left == LEAF
        moved.append(
            head._replace(
                roots=head.roots + nodes,
                first_output=head.first_output + first,
                left=np.where(is_leaf, LEAF, head.left + nodes),
                right=np.where(is_leaf, LEAF, head.right + nodes),
                column=place[head.column].astype(np.int32),
                category_start=head.category_start[1:] + words,
                value=head.value * weight,
            )
        )
        nodes, words = nodes + len(head.left), words + len(head.category_words)
    joined = Forest(*(np.concatenate(arrays) for arrays in zip(*moved, strict=True)))
    return joined._replace(
        category_start=np.insert(joined.category_start, 0, 0),
        offset=_sum_of_offsets([head.offset for head in heads], weights, firsts),
    )


def _average(ensemble: Any, parts: Sequence[Part]) -> Part:
    if getattr(ensemble, "voting", None) == "hard":
        raise NoFastPath("Hard voting counts labels, which is not a sum of scores.")
    classes = getattr(ensemble, "classes_", None)
    if classes is not None and any(len(m.classes_) != len(classes) for m in ensemble.estimators_):
        raise NoFastPath("Some members of the ensemble were fitted without one of the classes.")
    # A mean of scores is a score only where no link bends them first.
    offered = ["probability"] if hasattr(ensemble, "voting") else ["raw", "probability"]
    links = {
        scale: link
        for scale, link in parts[0].links.items()
        if scale in offered
        and link.is_linear
        and all(part.links.get(scale) == link and "response" not in part.links for part in parts)
    }
    if not links or any(part.is_before_link for part in parts):
        raise NoFastPath("The ensemble averages its members after their links, not their scores.")
    weights = np.array(getattr(ensemble, "_weights_not_none", None) or [1] * len(parts), float)
    return Part(*weighted_sum(parts, list(weights / weights.sum())), links)


def _side_by_side(ensemble: Any, parts: Sequence[Part]) -> Part:
    """One member for each output, or for each class against the rest."""
    if len(parts) == 1:
        return parts[0]
    links = dict(_PLAIN)
    if hasattr(ensemble, "classes_"):
        if any(part.links.get("raw") != Link("margin") for part in parts):
            raise NoFastPath("The members' probabilities are rescaled to add up to one.")
        if all(part.links.get("probability") == Link("logistic") for part in parts):
            links["probability"] = Link("one_vs_rest")
    else:
        _require_plain(parts)
    return Part(*weighted_sum(parts, [1.0] * len(parts), range(len(parts))), links)


def _adaboost(booster: Any, parts: Sequence[Part]) -> Part:
    """Each tree gives its weight to the class that it picks, and takes it from the others."""
    count = len(booster.classes_)
    if structure.kind(booster.estimators_[0]) not in heads.LONE_TREES:
        raise NoFastPath("AdaBoost counts the labels of members that are not single trees.")
    voters = []
    for part in parts:
        assert isinstance(part.head, Forest)
        picked = part.head.value.argmax(axis=1)[:, None] == np.arange(count)
        votes = np.where(picked, 1.0, -1 / (count - 1))
        if count == 2:
            votes = votes[:, 1:] - votes[:, :1]
        voter = part.head._replace(value=votes, offset=np.zeros(votes.shape[1]))
        voters.append(part._replace(head=voter))
    weights = booster.estimator_weights_[: len(parts)] / booster.estimator_weights_.sum()
    return Part(*weighted_sum(voters, list(weights)), scales.links(booster))


def _transformed_target(regressor: Any, parts: Sequence[Part]) -> Part:
    _require_plain(parts)
    transformer = regressor.transformer_
    if scales.has_log_link(regressor):
        return parts[0]._replace(links={"raw": Link(), "response": Link("exp")})
    if structure.has_target_inverse(regressor, np.expm1):
        # No link subtracts 1, so the scale `response` is evaluated.
        return parts[0]._replace(is_before_link=True)
    if structure.is_identity(transformer) and transformer.inverse_func is None:
        return parts[0]
    if structure.kind(transformer) not in structure.SCALERS or transformer.n_features_in_ > 1:
        raise NoFastPath("The target is transformed by something other than a scaler or a log.")
    far = 2.0**100  # so that the slope loses no digits to the offset
    shift, stretched = np.ravel(transformer.inverse_transform(np.array([[0.0], [far]])))
    columns, head = weighted_sum(parts, [(stretched - shift) / far])
    if isinstance(head, Forest):
        return Part(columns, head._replace(offset=head.offset + shift), _PLAIN)
    return Part(columns, head._replace(intercept=head.intercept + shift), _PLAIN)


def _require_plain(parts: Sequence[Part]) -> None:
    if any(part.links != _PLAIN or part.is_before_link for part in parts):
        raise NoFastPath("A model inside this one has a link of its own.")


ENSEMBLES: dict[str, Callable[[Any, Sequence[Part]], Part]] = {
    "VotingClassifier": _average,
    "VotingRegressor": _average,
    "BaggingClassifier": _average,
    "BaggingRegressor": _average,
    "MultiOutputRegressor": _side_by_side,
    "OneVsRestClassifier": _side_by_side,
    "AdaBoostClassifier": _adaboost,
    "TransformedTargetRegressor": _transformed_target,
}
