"""Recomputes a recorded explanation from the stored model and background."""

import math
from typing import Any, NamedTuple

from whyphi.explain.answers import Inquiry
from whyphi.explain.methods import RECIPES
from whyphi.registry.cache import EngineCache
from whyphi.registry.changing import catalogue_hash
from whyphi.registry.inquiries import inline_background, inquiry_for
from whyphi.schemas.errors import Unavailable, WhyphiError
from whyphi.schemas.explanations import InlineBackground, Question
from whyphi.schemas.records import Replay
from whyphi.schemas.registry import VersionFacts
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.tables.rows import ParsedRows

# How far apart two estimates of one value may be, in errors of their difference. A record can hold
# thousands of values, and none should pass this by chance.
_MOST_ERRORS_APART = 5


class Evidence(NamedTuple):
    """A record, from the store or from a bundle, with what it refers to."""

    record: dict[str, Any]  # an `ExplanationRecord`
    method: str  # from its envelope
    version: VersionFacts
    catalogue: ReasonCatalogue | None


def unavailable(cause: str) -> Replay:
    return Replay(outcome="unavailable", max_difference=None, cause=cause)


def replay(evidence: Evidence, cache: EngineCache) -> Replay:
    try:
        inquiry, parsed = restate(evidence, cache)
        return compare(evidence, inquiry.answer(parsed)[0], inquiry)
    except WhyphiError as error:
        return unavailable(error.detail)


def restate(evidence: Evidence, cache: EngineCache) -> tuple[Inquiry, ParsedRows]:
    """The question as it was answered, whatever today's defaults are."""
    record, version = evidence.record, evidence.version
    provenance = record["provenance"]
    name = evidence.method.partition("/")[0]
    catalogue_sha256 = evidence.catalogue and catalogue_hash(evidence.catalogue)
    if (version.package_sha256, catalogue_sha256) != (
        provenance["package_sha256"],
        provenance["catalogue_sha256"],
    ):
        raise Unavailable("The registry no longer holds the model or catalogue that was used.")

    asked = {key: value for key, value in record["request"].items() if key in Question.model_fields}
    stated = asked.pop("background", None)
    if record["background"]["name"] is not None:
        engine = cache.get(version, record["background"]["sha256"]).engine
    elif "rows" in stated:
        background, _ = inline_background(version, InlineBackground(**stated))
        engine = cache.engine(version, background, tables=False)
    else:
        raise Unavailable("Its inline background was erased or left out.")
    output = record["output"]
    asked |= {"explainer": name, "scale": output["scale"], "target": output["target"]}
    inquiry = inquiry_for(engine, Question(**asked), evidence.catalogue)
    least = RECIPES[inquiry.plan.choice.method].cost(engine.prepared(output["scale"]).setting(0))
    choice = inquiry.plan.choice
    if RECIPES[choice.method].kind != "exact":
        choice = choice._replace(max_evaluations=max(provenance["max_evaluations"], least))
    plan = inquiry.plan._replace(choice=choice)
    return inquiry._replace(plan=plan), engine.parser.parse([record["values"]])


def compare(evidence: Evidence, again: dict[str, Any], inquiry: Inquiry) -> Replay:
    record = evidence.record
    if "error" in again:
        return unavailable(again["error"]["detail"])
    if list(again["phi"]) != list(record["phi"]):
        return Replay(outcome="mismatch", max_difference=None, cause="The players differ.")
    then, now = (
        [each["prediction"], each["base_value"], *each["phi"].values()] for each in (record, again)
    )
    difference = max(abs(old - new) for old, new in zip(then, now, strict=True))
    magnitude = max(inquiry.engine.prepared(inquiry.plan.scale).magnitude, *map(abs, then))
    rounding = inquiry.engine.signature.tolerance * magnitude
    if _sampler_has_changed(evidence):
        values_agree = _agree_within_errors(record, again, rounding)
        certain = {reason["code"] for reason in record["reasons"] or () if reason["certain"]}
        reasons_agree = certain <= set(_reason_codes(again))
    else:
        values_agree = difference <= rounding
        reasons_agree = _reason_codes(record) == _reason_codes(again)
    cause = None
    if not values_agree:
        cause = "The values differ."
    elif not reasons_agree:
        cause = "The reasons differ."
    return Replay(outcome="mismatch" if cause else "match", max_difference=difference, cause=cause)


def _sampler_has_changed(evidence: Evidence) -> bool:
    """Whether the record was sampled by another version of a method, which may draw differently."""
    name, _, number = evidence.method.partition("/")
    versions = {**evidence.record["provenance"]["method_versions"], name: int(number)}
    return any(
        RECIPES[method].kind != "exact" and RECIPES[method].version != version
        for method, version in versions.items()
    )


def _agree_within_errors(record: dict[str, Any], again: dict[str, Any], rounding: float) -> bool:
    """Whether both could be estimates of the same values. What is not sampled must be equal."""
    if any(abs(record[key] - again[key]) > rounding for key in ("prediction", "base_value")):
        return False
    for player, value in record["phi"].items():
        old, new = ((each["sampling_error"] or {}).get(player, 0.0) for each in (record, again))
        # An earlier version may have understated its error.
        error = math.hypot(max(old, new), new)
        if abs(value - again["phi"][player]) > rounding + _MOST_ERRORS_APART * error:
            return False
    return True


def _reason_codes(answer: dict[str, Any]) -> list[str]:
    return [reason["code"] for reason in answer["reasons"] or ()]
