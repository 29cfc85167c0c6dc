"""Recomputes a recorded explanation or search for plans from the stored model and background."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson

from whyphi.explain.engine import Engine
from whyphi.explain.methods import RECIPES
from whyphi.explain.plan import Plan
from whyphi.explain.result import Explanations, PairJSON
from whyphi.recourse.search import RecourseSearch
from whyphi.registry.cache import EngineCache
from whyphi.registry.changing import content_hash
from whyphi.registry.resolve import load_plan
from whyphi.schemas.base import Cell
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.errors import Unavailable, WhyphiError
from whyphi.schemas.explanations import InlineBackground, Options
from whyphi.schemas.records import Replay
from whyphi.schemas.recourse import RecourseQuestion, RecourseResult
from whyphi.schemas.registry import VersionFacts
from whyphi.schemas.specs import ReasonCatalogue
from whyphi.store.ids import request_id_of
from whyphi.tables.rows import ParsedRows

# How far apart two estimates of one value may be, in errors of their difference. A record can hold
# thousands of values, and none should pass this by chance.
_MOST_ERRORS_APART = 5
_OPTIONS = tuple(Options.model_fields)
_PROVENANCE_OF_A_PLAN = ("package_sha256", "catalogue_sha256", "decision_sha256", "max_evaluations")

REPLAYABLE_KINDS = ("explanation", "recourse")


class Evidence(NamedTuple):
    """A record, from the store or from a bundle, with what it refers to."""

    record: dict[str, Any]  # an `ExplanationRecord` or a `RecourseRecord`
    method: str  # from its envelope
    version: VersionFacts
    catalogue: ReasonCatalogue | None
    rule: DecisionRule | None = None

    @property
    def question(self) -> RecourseQuestion | None:
        """What was searched for, if the record is of plans."""
        is_search = self.record["kind"] == "recourse"
        return RecourseQuestion(**self.record["question"]) if is_search else None


def unavailable(cause: str) -> Replay:
    return Replay(outcome="unavailable", max_difference=None, cause=cause)


def replay(records: Sequence[Evidence], cache: EngineCache) -> list[Replay]:
    """Replay records that have the same `replay_key`, as one batch."""
    try:
        engine, plan = restate(records[0], cache)
    except WhyphiError as error:
        return [unavailable(error.detail)] * len(records)

    def alone(evidence: Evidence) -> Replay:
        try:
            return rerun(evidence, engine, plan, engine.parser.parse([evidence.record["values"]]))
        except WhyphiError as error:
            return unavailable(error.detail)

    if len(records) > 1 and records[0].question is None:
        with suppress(WhyphiError):
            parsed = engine.parser.parse([each.record["values"] for each in records])
            together = compare(records, engine.explain(plan, parsed), engine)
            # A model may round differently in a batch, so a record fails only if it does alone.
            return [
                outcome if outcome.outcome == "match" else alone(evidence)
                for evidence, outcome in zip(records, together, strict=True)
            ]
    return list(map(alone, records))


def replay_key(evidence: Evidence) -> bytes:
    """Is equal for records that `restate` gives the same engine and plan."""
    record, version = evidence.record, evidence.version
    is_inline = record["background"]["name"] is None
    return orjson.dumps(
        [
            (version.name, version.version, record["kind"], evidence.method),
            [record["provenance"].get(key) for key in _PROVENANCE_OF_A_PLAN],
            request_id_of(record["id"]) if is_inline else record["background"]["sha256"],
            None if record["kind"] == "recourse" else repr(_asked(evidence)),
        ]
    )


def rerun(evidence: Evidence, engine: Engine, plan: Plan, parsed: ParsedRows) -> Replay:
    """Judge a record by answering its row again, with what `restate` gave."""
    if (question := evidence.question) is None:
        return compare([evidence], engine.explain(plan, parsed), engine)[0]
    then, now = (
        RecourseResult(**evidence.record),
        RecourseSearch(engine, question).find(parsed.rows),
    )
    before, after = (
        (each.status, [(plan.changes, plan.optimal) for plan in each.plans]) for each in (then, now)
    )
    if before != after:
        return Replay(outcome="mismatch", max_difference=None, cause="The plans differ.")
    old, new = (
        np.array([each.prediction, *(plan.prediction for plan in each.plans)])
        for each in (then, now)
    )
    difference = float(np.abs(old - new).max())
    magnitude = max(engine.prepared(plan.scale).magnitude, np.abs(old).max())
    cause = "The values differ." if difference > engine.signature.tolerance * magnitude else None
    return Replay(outcome="mismatch" if cause else "match", max_difference=difference, cause=cause)


def restate(evidence: Evidence, cache: EngineCache) -> tuple[Engine, Plan]:
    """The engine and plan that answered a record, whatever today's defaults are."""
    record, version = evidence.record, evidence.version
    provenance = record["provenance"]
    catalogue, rule = evidence.catalogue, evidence.rule
    hashes = (each and content_hash(each) for each in (catalogue, rule))
    if (version.package_sha256, *hashes) != (
        provenance["package_sha256"],
        provenance["catalogue_sha256"],
        provenance.get("decision_sha256"),
    ):
        raise Unavailable(
            "The registry no longer holds the model, catalogue or rule that was used."
        )

    if record["kind"] == "recourse":
        return load_plan(cache, version, record["background"]["sha256"], Options(), None)
    request = record["request"]
    background: str | InlineBackground = record["background"]["sha256"]
    if record["background"]["name"] is None:
        if "rows" not in request["background"]:
            raise Unavailable("Its inline background was erased or left out.")
        background = InlineBackground(**request["background"])
    options = Options(**_asked(evidence))
    engine, plan = load_plan(cache, version, background, options, catalogue, rule=rule)
    if (recipe := RECIPES[plan.choice.method]).kind != "exact":
        least = recipe.cost(engine.prepared(plan.scale).context(0))
        choice = plan.choice._replace(max_evaluations=max(provenance["max_evaluations"], least))
        plan = plan._replace(choice=choice)
    return engine, plan


def _asked(evidence: Evidence) -> dict[str, Any]:
    """The request's options, with the method, scale and target that they led to."""
    request, output = evidence.record["request"], evidence.record["output"]
    method = evidence.method.partition("/")[0]
    asked = {key: request[key] for key in _OPTIONS if key in request}
    return asked | {"explainer": method, "scale": output["scale"], "target": output["target"]}


def compare(records: Sequence[Evidence], again: Explanations, engine: Engine) -> list[Replay]:
    """Judge each record against its row, explained again."""
    pairs, engineered = again.pairs or [[]] * len(again), again.engineered or [{}] * len(again)
    return [
        _compare_row(evidence, again, at, pairs[at], engineered[at], engine)
        for at, evidence in enumerate(records)
    ]


def _compare_row(
    evidence: Evidence,
    again: Explanations,
    at: int,
    pairs: list[PairJSON],
    engineered: dict[str, Cell],
    engine: Engine,
) -> Replay:
    record = evidence.record
    if at in again.errors:
        return unavailable(again.errors[at].detail)
    if list(again.players) != list(record["phi"]):
        return Replay(outcome="mismatch", max_difference=None, cause="The players differ.")
    then = np.array([record["prediction"], record["base_value"], *record["phi"].values()])
    differences = np.abs(then - [again.prediction[at], again.base_value[at], *again.phi[at]])
    magnitude = max(engine.prepared(again.scale).magnitude, np.abs(then).max())
    allowed = np.full(len(then), engine.signature.tolerance * magnitude)
    old_reasons = record["reasons"] or ()
    codes = [reason["code"] for reason in again.reasons[at]] if again.reasons else []
    reasons_agree = [reason["code"] for reason in old_reasons] == codes
    if within_errors := _sampler_has_changed(evidence):
        new = 0.0 if (error := again.stats[at].standard_error) is None else error
        old = [*record["sampling_error"].values()] if record["sampling_error"] else 0.0
        # An earlier version may have understated its error.
        allowed[2:] += _MOST_ERRORS_APART * np.hypot(np.maximum(old, new), new)
        reasons_agree = all(each["code"] in codes for each in old_reasons if each["certain"])
    cause = None
    if not (differences <= allowed).all():
        cause = "The values differ."
    elif not _pairs_agree(record, pairs, allowed[0], within_errors):
        cause = "The pairs differ."
    elif not _engineered_values_agree(record, engineered, engine.signature.tolerance):
        cause = "The engineered values differ."
    elif not reasons_agree:
        cause = "The reasons differ."
    elif not _outcome_agrees(record, again, at, engine.signature.tolerance):
        cause = "The outcome differs."
    return Replay(
        outcome="mismatch" if cause else "match",
        max_difference=float(differences.max()),
        cause=cause,
        within_errors=within_errors,
    )


def _pairs_agree(
    record: dict[str, Any], now: list[PairJSON], rounding: float, within_errors: bool
) -> bool:
    """Pairs of about the same size may change places, at the end of the list too."""
    then = (record.get("interactions") or {}).get("pairs", [])
    if len(then) != len(now):
        return False
    errors = [pair["sampling_error"] or 0.0 for pair in (*then, *now) if within_errors]
    allowed = rounding + _MOST_ERRORS_APART * math.sqrt(2) * max(errors, default=0.0)
    for one, other in ((then, now), (now, then)):
        values = {tuple(pair["players"]): pair["value"] for pair in other}
        for pair in one:
            if (players := tuple(pair["players"])) in values:
                excess = abs(pair["value"] - values[players])
            else:
                excess = abs(pair["value"]) - abs(other[-1]["value"])
            if not excess <= allowed:
                return False
    return True


def _outcome_agrees(record: dict[str, Any], again: Explanations, at: int, tolerance: float) -> bool:
    """An outcome that the caller stated stands, but the rule's score is checked all the same."""
    stated, ruled = record["request"].get("outcome"), again.outcomes
    if ruled is None:
        return bool(record.get("outcome") == stated)
    return (record["outcome"], record["cutoff"]) == (
        stated or ruled.names[at],
        ruled.cutoff,
    ) and math.isclose(
        record["decision_score"], ruled.scores[at], rel_tol=tolerance, abs_tol=tolerance
    )


def _engineered_values_agree(
    record: dict[str, Any], now: dict[str, Cell], tolerance: float
) -> bool:
    then = record.get("engineered") or {}
    return then.keys() == now.keys() and all(
        math.isclose(cell, then[name], rel_tol=tolerance, abs_tol=tolerance**2)
        if isinstance(cell, int | float) and isinstance(then[name], int | float)
        else cell == then[name]
        for name, cell in now.items()
    )


def _sampler_has_changed(evidence: Evidence) -> bool:
    """Whether the record was sampled by another version of a method, which may draw differently."""
    name, _, number = evidence.method.partition("/")
    versions = {**evidence.record["provenance"]["method_versions"], name: int(number)}
    return any(
        RECIPES[method].kind != "exact" and RECIPES[method].version != version
        for method, version in versions.items()
    )
