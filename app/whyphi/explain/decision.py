"""A decision rule, checked against a model and applied to its scores."""

from typing import NamedTuple

from scipy.special import expit

from whyphi.models.model import Model
from whyphi.schemas.base import Scale
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.shapley.arrays import Flags, Floats

# 35 votes of 100 trees are a tie with 0.35, in whatever order they were added up.
_TIE = 1e-12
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
        tie = _TIE * abs(self.cutoff)
        edge = self.cutoff + self.sign * (-tie if self.adverse_at_cutoff else tie)
        if self.adverse_at_cutoff:
            return scores >= edge if self.sign > 0 else scores <= edge
        return scores > edge if self.sign > 0 else scores < edge


def boundary_of(rule: DecisionRule, signature: Signature) -> Boundary:
    """`rule` has passed `check_rule`."""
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
    names = [feature.name for feature in signature.features]
    for name in (rule.changeable or {}).keys() - names:
        message = f"There is no such feature.{did_you_mean(name, names)}"
        raise invalid_field(f"decision.changeable.{name}", message)


def agree(rule: DecisionRule, catalogue: ReasonCatalogue, signature: Signature) -> bool:
    """Whether both call the same thing adverse. Each has passed its own check."""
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
