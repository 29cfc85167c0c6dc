"""Ensembles whose output is exactly a sum of trees, or of linear models."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from whyphi.models.adapters.scikit_learn import scales, structure, trees
from whyphi.models.adapters.scikit_learn.parts import Part, weighted_sum
from whyphi.models.links import Link
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Scale
from whyphi.shapley.forest import Forest

_PLAIN: dict[Scale, Link] = {"raw": Link()}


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
    if structure.kind(booster.estimators_[0]) not in trees.LONE_TREES:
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
