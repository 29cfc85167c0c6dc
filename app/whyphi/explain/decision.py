"""A decision rule, checked against a model and applied to its scores."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from whyphi.models.model import Model
from whyphi.schemas.base import Label, Scale
from whyphi.schemas.decisions import Changeable, DecisionRule
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.fields import Fault, FieldReader, Reading
from whyphi.tables.spelling import quote

# 35 votes of 100 trees are a tie with 0.35, in whatever order they were added up.
TIE = 1e-12
# Beyond this many log-odds, a probability has too few digits left to stand for a cutoff.
_LARGEST_LOG_ODDS = 10


class Boundary(NamedTuple):
    """Where a rule divides the outcomes, on column `target` of the model's output on `scale`."""

    scale: Scale
    target: int
    cutoff: float
    sign: int  # 1 if scores above the cutoff are adverse, and -1 if those below it are
    adverse_at_cutoff: bool

    def is_adverse(self, scores: Floats) -> Flags:
        tie = TIE * abs(self.cutoff)
        edge = self.cutoff + self.sign * (-tie if self.adverse_at_cutoff else tie)
        if self.adverse_at_cutoff:
            return scores >= edge if self.sign > 0 else scores <= edge
        return scores > edge if self.sign > 0 else scores < edge


def boundary_of(rule: DecisionRule, signature: Signature) -> Boundary:
    """Where a rule's outcome turns adverse. The rule must have passed `check_rule`."""
    target = signature.find_target(
        rule.output if rule.adverse_class is None else rule.adverse_class
    )
    assert target is not None
    assert rule.cutoff is not None
    sign = -1 if rule.adverse_direction == "lower" else 1
    scale = rule.scale or _default_scale(signature)
    return Boundary(scale, target, rule.cutoff, sign, rule.at_cutoff != "favourable")


def _default_scale(signature: Signature) -> Scale:
    """A classifier's probability, or the units of a regressor's `predict`."""
    if signature.task == "classification" or "probability" in signature.units:
        return "probability"
    return "response" if "response" in signature.units else signature.default_scale


def check_adverse(stated: DecisionRule | ReasonCatalogue, signature: Signature, field: str) -> None:
    """Refuse an adverse class or direction that doesn't fit the model."""
    is_classifier = signature.task == "classification"
    needed, other = ("adverse_class", "adverse_direction")[:: 1 if is_classifier else -1]
    if getattr(stated, needed) is None or getattr(stated, other) is not None:
        message = f"A {signature.task} model declares `{needed}`, and not `{other}`."
        raise invalid_field(f"{field}.{needed}", message)
    if is_classifier:
        signature.find_target(stated.adverse_class, f"{field}.adverse_class")


def check_rule(rule: DecisionRule, signature: Signature) -> None:
    check_adverse(rule, signature, "decision")
    if rule.cutoff is None:
        raise invalid_field("decision.cutoff", "This model has no threshold of its own. Give one.")
    has_outputs = signature.task == "regression" and bool(signature.targets)
    if has_outputs != (rule.output is not None):
        message = "A regressor with several outputs names one of them, and no other model does."
        raise invalid_field("decision.output", message)
    signature.find_target(rule.output, "decision.output")
    scale = signature.find_scale(rule.scale or _default_scale(signature), "decision.scale")
    if scale == "probability" and not 0 <= rule.cutoff <= 1:
        raise invalid_field("decision.cutoff", "It is a probability, so it is from 0 to 1.")
    check_changeable(rule.changeable or {}, signature.features, "decision.changeable")


def check_changeable(
    changeable: Mapping[str, Changeable | None], features: Sequence[Feature], key: str
) -> None:
    """Raise unless every entry names a feature and suits its type."""
    by_name = {feature.name: feature for feature in features}
    for name, allowed in changeable.items():
        field = f"{key}.{name[:200]}"
        if (feature := by_name.get(name)) is None:
            message = f"The model has no such feature.{did_you_mean(name, by_name)}"
            raise invalid_field(field, message, code="unknown_feature")
        if allowed is None:
            continue
        is_ranged = (allowed.min, allowed.max, allowed.step) != (None, None, None)
        if feature.type != "number" and (is_ranged or allowed.direction in ("up", "down")):
            message = "It is a label, so it has no direction, range or step. List its `categories`."
            raise invalid_field(field, message)
        listed_codes(feature, allowed.categories or (), Reading({}))


def listed_codes(feature: Feature, labels: Sequence[Label], reading: Reading) -> Floats:
    """The `categories` of a changeable feature, as `Rows` would hold them, ascending."""
    # A misspelt category would be an unknown one to the model, and might well score better.
    reader = FieldReader(feature.model_copy(update={"accepts_unknown": feature.type == "text"}))
    codes = []
    for label in labels:
        code, field = reader.read(label, reading), f"changeable.{feature.name}.categories"
        if isinstance(code, Fault):
            raise invalid_field(field, code.message, code=code.code)
        if math.isnan(code):
            raise invalid_field(field, f"{quote(label)} is a missing value, which no plan sets.")
        codes.append(code)
    return np.unique(np.array(codes, float))


def agree(rule: DecisionRule, catalogue: ReasonCatalogue, signature: Signature) -> bool:
    """Whether a checked rule and a checked catalogue call the same class or direction adverse."""
    if signature.task == "regression":
        return rule.adverse_direction == catalogue.adverse_direction
    find = signature.find_target
    return find(rule.adverse_class) == find(catalogue.adverse_class)


def with_model_threshold(rule: DecisionRule, model: Model) -> DecisionRule:
    """Give a rule the model's own threshold, as a cutoff on the adverse class's score.

    A rule that names no adverse class gets the class that the threshold is about.
    """
    signature, threshold = model.signature, model.signature.threshold
    assert threshold is not None
    adverse = threshold.target
    if rule.adverse_class is not None:
        adverse = signature.find_target(rule.adverse_class, "decision.adverse_class") or 0
    scale, cutoff = threshold.scale, threshold.value
    raw, probability = model.scorers.get("raw"), model.scorers.get("probability")
    if scale == "raw" and raw and probability and raw.head is probability.head:
        log_odds = probability.link.slope * cutoff
        if probability.link.kind == "logistic" and abs(log_odds) <= _LARGEST_LOG_ODDS:
            scale, cutoff = "probability", float(expit(log_odds))
    if adverse != threshold.target:
        cutoff = round(1 - cutoff, 15) if scale == "probability" else 0.0 - cutoff
    return rule.model_copy(
        update={
            "adverse_class": signature.targets[adverse],
            "cutoff": cutoff,
            "scale": None if scale == "probability" else scale,
            "at_cutoff": None if adverse == threshold.target else "favourable",
        }
    )
