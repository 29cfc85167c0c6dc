"""Models that combine other models: averages, stacks, calibrations, and one model per output."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from sklearn import calibration

from whyphi.models.adapters import library_of
from whyphi.models.adapters.scikit_learn import heads, labels, scales, structure
from whyphi.models.adapters.scikit_learn.columns import Column
from whyphi.models.encoders import Branch, Branches, Encoder, Select, Steps
from whyphi.models.links import Link
from whyphi.models.model import Head
from whyphi.models.source import NoFastPath
from whyphi.models.sums import Curve, Member, PlainHead, Sum, add_up, count_scores
from whyphi.schemas.base import Scale
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import Forest

_PLAIN: dict[Scale, Link] = {"raw": Link()}
_SECOND_CLASS = np.array([[0.0], [1.0]])
# From 1.10, calibrators are fed a model's probabilities where it has them, mostly as logits.
_CALIBRATES_LOGITS = hasattr(calibration, "_ensure_logits")
_SATURATED_LOGIT = 23.0  # beyond it, a probability is within 1e-10 of 0 or 1


class Part(NamedTuple):
    """A head, the columns that it reads, and the link to each scale."""

    columns: tuple[Column, ...]
    head: Head
    links: dict[Scale, Link]
    last_encoder: Encoder | None = None  # a booster's own, between the columns and the head
    is_before_link: bool = False  # its prediction is its scores after a link that `links` lacks
    other_heads: Mapping[Scale, Head] = {}  # for the scales that no link reaches from `head`

    def head_for(self, scale: Scale) -> Head:
        return self.other_heads.get(scale, self.head)


class _Members:
    """Several parts, restated over one table of columns so that they can be added up."""

    def __init__(self, parts: Sequence[Part]) -> None:
        distinct = {id(column): column for part in parts for column in part.columns}
        place = {key: position for position, key in enumerate(distinct)}
        self.parts, self.columns = parts, tuple(distinct.values())
        self.places = [np.array([place[id(column)] for column in part.columns]) for part in parts]
        self.width, self.last_encoder = len(distinct), None
        if any(part.last_encoder is not None for part in parts):
            self.last_encoder, self.places = _encoders_side_by_side(parts, self.places)
            self.width = len(self.last_encoder.sources)

    def have(self, scale: Scale) -> bool:
        return all(scale in part.links for part in self.parts)

    def term(self, index: int, scale: Scale, weights: Floats) -> Member:
        """A part's outputs on a scale, times (outputs, scores) weights."""
        part = self.parts[index]
        if scale not in part.links or part.is_before_link:
            raise NoFastPath("A model inside this one has an output with no portable form.")
        head = cast(PlainHead | Sum, part.head_for(scale))
        return Member(self.places[index], head, part.links[scale], weights)

    def add(self, terms: Sequence[Member], intercept: Any = 0.0) -> PlainHead | Sum:
        return add_up(terms, np.zeros(terms[0].weights.shape[1]) + intercept, self.width)

    def mean(self, scale: Scale, shares: Floats, n_outputs: int) -> tuple[Head, Link]:
        is_margin = self.parts[0].links[scale].kind == "margin"
        outputs = _SECOND_CLASS if is_margin else np.eye(n_outputs)
        terms = [self.term(index, scale, share * outputs) for index, share in enumerate(shares)]
        return self.add(terms), Link("margin" if is_margin else "identity")

    def as_part(self, by_scale: Mapping[Scale, tuple[Head, Link]]) -> Part:
        if not by_scale:
            raise NoFastPath("A model inside this one has an output with no portable form.")
        first = next(iter(by_scale.values()))[0]
        links = {scale: link for scale, (_, link) in by_scale.items()}
        others = {scale: head for scale, (head, _) in by_scale.items() if head is not first}
        return Part(self.columns, first, links, self.last_encoder, other_heads=others)


def _encoders_side_by_side(
    parts: Sequence[Part], places: list[Integers]
) -> tuple[Steps, list[Integers]]:
    """One encoder that runs each part's last encoder, and where each part's columns then are."""
    branches, sources = [], list[int]()
    for part, place in zip(parts, places, strict=True):
        own = Steps(np.arange(len(place))) if part.last_encoder is None else part.last_encoder
        if not isinstance(own, Steps):
            raise NoFastPath("A booster in the ensemble recodes its input in a way of its own.")
        positions = len(sources) + np.arange(len(own.sources))
        branches.append(Branch((Select(place), *own.steps), positions))
        sources += place[own.sources].tolist()
    encoder = Steps(np.array(sources), (Branches(tuple(branches)),))
    return encoder, [branch.positions for branch in branches]


def _prediction_scale(regressor: Part) -> Scale:
    return "response" if "response" in regressor.links else "raw"


def _count_outputs(part: Part) -> int:
    return count_scores(cast(PlainHead | Sum, part.head))


def _require_all_classes(ensemble: Any) -> None:
    if not structure.members_know_all_classes(ensemble):
        raise NoFastPath("Some members of the ensemble were fitted without one of the classes.")


def _average(ensemble: Any, parts: Sequence[Part]) -> Part:
    if getattr(ensemble, "voting", None) == "hard":
        raise NoFastPath("Hard voting counts labels, which is not a sum of scores.")
    members = _Members(parts)
    weights = getattr(ensemble, "_weights_not_none", None)
    shares = np.ones(len(parts)) if weights is None else np.array(weights, float)
    shares /= shares.sum()
    if not hasattr(ensemble, "classes_"):
        terms = [
            members.term(index, _prediction_scale(part), share * np.eye(_count_outputs(part)))
            for index, (part, share) in enumerate(zip(parts, shares, strict=True))
        ]
        return members.as_part({"raw": (members.add(terms), Link())})
    _require_all_classes(ensemble)
    offered = [scale for scale in scales.units(ensemble) if members.have(scale)]
    n_classes = len(ensemble.classes_)
    return members.as_part({scale: members.mean(scale, shares, n_classes) for scale in offered})


def stack(ensemble: Any, parts: Sequence[Part], passed: Callable[[Floats], Part]) -> Part:
    """`passed` makes a part of the final model's coefficients for the columns passed through."""
    final = structure.stages(ensemble.final_estimator_)
    if len(final) > 1 or not heads.is_linear(final[0]) or labels.is_multilabel(ensemble):
        raise NoFastPath("Stacking feeds the outputs of its members to a model that is not linear.")
    n_classes = len(getattr(ensemble, "classes_", ()))
    coefficients, intercept = heads.linear_terms(final[0], final[0].n_features_in_)
    wanted: list[tuple[Scale, Floats]] = []
    methods = [method for method in ensemble.stack_method_ if method is not None]
    for part, method, count in zip(parts, methods, ensemble._n_feature_outs, strict=True):
        if method == "predict" and n_classes:
            raise NoFastPath("Stacking feeds the labels of its members to another model.")
        own, coefficients = coefficients[:count], coefficients[count:]
        scale = "probability" if method == "predict_proba" else _prediction_scale(part)
        wanted.append((scale, _SECOND_CLASS @ own if n_classes == 2 else own))
    if ensemble.passthrough:
        parts = [*parts, passed(coefficients)]
        wanted.append(("raw", np.eye(len(intercept))))
    members = _Members(parts)
    head = members.add([members.term(at, *each) for at, each in enumerate(wanted)], intercept)
    return members.as_part({scale: (head, link) for scale, link in scales.links(final[0]).items()})


def _calibrated(model: Any, parts: Sequence[Part]) -> Part:
    """The mean of the folds: before their calibrators for `raw`, after them for `probability`."""
    _require_all_classes(model)
    members, folds, n_classes = _Members(parts), model.calibrated_classifiers_, len(model.classes_)
    by_scale: dict[Scale, tuple[Head, Link]] = {}
    if members.have(inner := structure.margin_scale(folds[0].estimator)):
        by_scale["raw"] = members.mean(inner, np.full(len(folds), 1 / len(folds)), n_classes)
    if members.have(scale := _calibrated_scale(folds[0].estimator)):
        terms = [
            _fold(fold, members.term(index, scale, np.eye(n_classes)), scale)
            for index, fold in enumerate(folds)
        ]
        is_whole = len(terms) == 1 and np.array_equal(terms[0].columns, range(members.width))
        if is_whole and terms[0].link.kind in ("logistic", "softmax", "one_vs_rest"):
            by_scale["probability"] = terms[0].head, terms[0].link
        else:
            terms = [term._replace(weights=term.weights / len(terms)) for term in terms]
            # The curve of two classes gives the second's probability, and the first has the rest.
            intercept = [1.0, 0.0] if len(terms[0].curves) == 1 else 0.0
            by_scale["probability"] = members.add(terms, intercept), Link()
    return members.as_part(by_scale)


def _calibrated_scale(classifier: Any) -> Scale:
    """The output of a classifier that its calibrators are given."""
    if _CALIBRATES_LOGITS:
        return "probability" if hasattr(classifier, "predict_proba") else "raw"
    return "raw" if hasattr(classifier, "decision_function") else "probability"


def _fold(fold: Any, inner: Member, scale: Scale) -> Member:
    """One fold's probabilities. `inner` gives the outputs on `scale` that it was fitted to."""
    n_classes, calibrators = len(fold.classes), fold.calibrators
    is_binary, identity = n_classes == 2, np.eye(n_classes)
    inputs = _SECOND_CLASS if is_binary else identity
    calibrated = partial(Member, inner.columns, weights=identity)
    takes_logits = _CALIBRATES_LOGITS and scale == "probability"
    is_float32 = library_of(structure.stages(fold.estimator)[-1]) == "xgboost"
    floor = float(np.finfo(np.float32 if is_float32 else np.float64).eps)

    if fold.method == "isotonic":
        curves = tuple(
            Curve(each.X_thresholds_.astype(float), each.y_thresholds_.astype(float))
            for each in calibrators
        )
        head = _weighted(inner, inputs)
        if is_binary:
            return calibrated(head, Link(), weights=np.array([[-1.0, 1.0]]), curves=curves)
        return calibrated(head, Link("shares"), curves=curves)
    if fold.method == "sigmoid":
        slopes, shifts = np.array([(-each.a_, -each.b_) for each in calibrators], float).T
        if takes_logits:
            head = _weighted_logits(inner, floor, slopes, shifts)
        else:
            head = _weighted(inner, inputs * slopes, shifts)
        return calibrated(head, Link("logistic" if is_binary else "one_vs_rest"))
    beta = float(calibrators[0].beta_)
    if takes_logits and is_binary:
        head = _weighted_logits(inner, floor, np.array([beta]), np.zeros(1))
        return calibrated(head, Link("logistic"))
    if takes_logits:
        logarithms = _logarithms(inner, floor, identity)
        return calibrated(_weighted(logarithms, identity), Link("softmax", beta))
    if scale == "probability":
        return calibrated(_weighted(inner, identity), Link("temperature", beta))
    link = Link("logistic", 2 * beta) if is_binary else Link("softmax", beta)
    return calibrated(_weighted(inner, inputs), link)


def _weighted(member: Member, weights: Floats, shifts: Any = 0.0) -> PlainHead | Sum:
    """A head over the member's own columns: its outputs times `weights`, plus `shifts`."""
    own = member._replace(columns=np.arange(len(member.columns)), weights=weights)
    return add_up([own], np.zeros(weights.shape[1]) + shifts, len(own.columns))


def _logarithms(member: Member, floor: float, weights: Floats, shifts: Any = 0.0) -> Member:
    """The logarithms of `_weighted`'s scores, each clipped to between `floor` and 1 - `floor`."""
    bounds, count = np.array([floor, 1 - floor]), weights.shape[1]
    head, clips = _weighted(member, weights, shifts), (Curve(bounds, bounds),) * count
    return Member(member.columns, head, Link("log"), np.eye(count), clips)


def _weighted_logits(
    inner: Member, floor: float, slopes: Floats, shifts: Floats
) -> PlainHead | Sum:
    """The logits of `inner`'s clipped probabilities, times `slopes`, plus `shifts`.

    Of two classes, only the second has a logit.
    """
    if inner.link.kind == "logistic" and -np.log(floor) * slopes - abs(shifts) > _SATURATED_LOGIT:
        # The clip makes no difference, so the logit is the margin, which has closed forms.
        margin = inner._replace(link=Link(slope=inner.link.slope))
        return _weighted(margin, np.diag(slopes), shifts)
    own = _SECOND_CLASS if len(slopes) == 1 else np.eye(len(slopes))
    if inner.link.is_linear:
        # Where all trees agree, our sum may miss 1 by a rounding that 1 - p would magnify. The
        # other classes' sum is exactly 0.
        logarithms = _logarithms(inner, floor, np.hstack([own, 1 - own]))
    else:
        ones = np.repeat([0.0, 1.0], len(slopes))
        logarithms = _logarithms(inner, floor, np.hstack([own, -own]), ones)
    return _weighted(logarithms, np.vstack([np.diag(slopes), -np.diag(slopes)]), shifts)


def _side_by_side(ensemble: Any, parts: Sequence[Part]) -> Part:
    """One member for each output, for each label, or for each class against the rest."""
    is_multilabel = labels.is_multilabel(ensemble)
    if len(parts) == 1 and not is_multilabel:
        return parts[0]
    members, places = _Members(parts), np.eye(len(parts))[:, None]
    if not hasattr(ensemble, "classes_"):
        terms = [
            members.term(index, _prediction_scale(part), places[index])
            for index, part in enumerate(parts)
        ]
        return members.as_part({"raw": (members.add(terms), Link())})
    if any(len(member.classes_) != 2 for member in ensemble.estimators_):
        raise NoFastPath("An output of the model doesn't have two classes.")

    def second_classes(scale: Scale) -> Head:
        weights = enumerate(_SECOND_CLASS @ places)
        return members.add([members.term(index, scale, each) for index, each in weights])

    by_scale: dict[Scale, tuple[Head, Link]] = {}
    if all(part.links.get("raw") == Link("margin") for part in parts):
        by_scale["raw"] = (margins := second_classes("raw")), Link()
        if all(p.links.get("probability") == Link("logistic") and not p.other_heads for p in parts):
            by_scale["probability"] = margins, Link("sigmoid" if is_multilabel else "one_vs_rest")
    if "probability" not in by_scale and is_multilabel and members.have("probability"):
        by_scale["probability"] = second_classes("probability"), Link()
    if not by_scale and not is_multilabel:
        raise NoFastPath("The members' probabilities are rescaled to add up to one.")
    return members.as_part(by_scale)


def _adaboost(booster: Any, parts: Sequence[Part]) -> Part:
    """Each tree gives its weight to the class that it picks, and takes it from the others."""
    count = len(booster.classes_)
    if structure.kind(booster.estimators_[0]) not in heads.LONE_TREES:
        raise NoFastPath("AdaBoost counts the labels of members that are not single trees.")
    members, voters = _Members(parts), []
    shares = booster.estimator_weights_ / booster.estimator_weights_.sum()
    for index, part in enumerate(parts):
        assert isinstance(part.head, Forest)
        picked = part.head.value.argmax(axis=1)[:, None] == np.arange(count)
        votes = part.head._replace(value=np.where(picked, 1.0, -1 / (count - 1)))
        outputs = np.array([[-1.0], [1.0]]) if count == 2 else np.eye(count)
        voters.append(Member(members.places[index], votes, Link(), shares[index] * outputs))
    return Part(members.columns, members.add(voters), scales.links(booster))


def _transformed_target(regressor: Any, parts: Sequence[Part]) -> Part:
    if parts[0].links != _PLAIN or parts[0].is_before_link:
        raise NoFastPath("A model inside this one has a link of its own.")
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
    members = _Members(parts)
    head = members.add([members.term(0, "raw", np.array([[(stretched - shift) / far]]))], shift)
    return members.as_part({"raw": (head, Link())})


def isolation_forest(model: Any, columns: tuple[Column, ...]) -> Part:
    """The decision function is -2^(-mean path length / that of a typical row) - `offset_`."""
    lengths, typical = heads.path_lengths(model)
    rate = -np.log(2) / typical
    score = Member(np.arange(len(columns)), lengths, Link("exp", rate), np.array([[-1.0]]))
    decision = Sum((score,), np.array([-float(model.offset_)]))
    links: dict[Scale, Link] = {"raw": Link(), "path_length": Link()}
    return Part(columns, decision, links, other_heads={"path_length": lengths})


ENSEMBLES: dict[str, Callable[[Any, Sequence[Part]], Part]] = {
    "VotingClassifier": _average,
    "VotingRegressor": _average,
    "BaggingClassifier": _average,
    "BaggingRegressor": _average,
    "CalibratedClassifierCV": _calibrated,
    "MultiOutputClassifier": _side_by_side,
    "MultiOutputRegressor": _side_by_side,
    "OneVsRestClassifier": _side_by_side,
    "AdaBoostClassifier": _adaboost,
    "TransformedTargetRegressor": _transformed_target,
}
