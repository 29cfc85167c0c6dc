"""Turns the engine's result into each row's answer, and into the record that keeps it."""

import platform
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import distributions
from itertools import chain
from typing import Any, NamedTuple, NotRequired, TypedDict, final

import orjson

from whyphi import __version__
from whyphi.explain.methods import RECIPES
from whyphi.explain.result import Explanations, PairJSON, ReasonJSON
from whyphi.records.record import IdHasher, Kind, Record, salted
from whyphi.registry.resolve import ResolvedRequest
from whyphi.schemas.base import Cell, Label, Method, Notice, Scale, Structure
from whyphi.schemas.decisions import Outcome
from whyphi.schemas.explanations import (
    BackgroundLabel,
    CommonRequest,
    ExpectedPrediction,
    InlineBackground,
)
from whyphi.schemas.keys import Caller
from whyphi.store.ids import created_at, new_id, row_id
from whyphi.tables.rows import ParsedRows

_COMMON_KEYS = set(CommonRequest.model_fields)
_LABEL_KEYS = set(BackgroundLabel.model_fields)
_OVERRIDDEN = Notice(
    code="outcome_overridden",
    message="The stated outcome is not the one that the version's rule gives this score, so the "
    "model's reasons may not be the reasons for the decision.",
)


# These mirror the schemas of the same names. Building pydantic's objects would take a large batch
# several times as long as explaining it.


class OutputJSON(TypedDict):
    scale: Scale
    unit: str
    target: Label | None


class ExplainerJSON(TypedDict):
    type: Method
    exact: bool
    evaluations: int
    seed: int | None
    converged: bool
    structure: NotRequired[Structure]


class InteractionsJSON(TypedDict):
    index: str
    pairs: list[PairJSON]


class _OpeningKeys(TypedDict):
    id: str
    created_at: str
    model: dict[str, Any]
    background: dict[str, Any]


class _ClosingKeys(TypedDict):
    line: NotRequired[int]
    catalogue_revision: int | None
    decision_id: str | None
    subject_id: str | None
    derived_from: str | None


@final
class ExplanationJSON(_OpeningKeys, _ClosingKeys):
    output: OutputJSON
    explainer: ExplainerJSON
    prediction: float
    probability: float | None
    base_value: float
    values: dict[str, Cell]
    engineered: dict[str, Cell] | None
    phi: dict[str, float]
    sampling_error: dict[str, float] | None
    additivity_error: float
    reasons: list[ReasonJSON] | None
    warnings: list[dict[str, str]]
    interactions: InteractionsJSON | None
    outcome: Outcome | None
    cutoff: float | None
    decision_score: float | None
    decision_output: OutputJSON | None
    decision_revision: int | None
    decided_at: str
    tags: dict[str, str]
    repeat_of: str | None


@final
class RefusalJSON(_OpeningKeys, _ClosingKeys):
    error: dict[str, Any]  # a `Problem`


RowJSON = ExplanationJSON | RefusalJSON


class Chunk(NamedTuple):
    """Some consecutive rows of a request."""

    parsed: ParsedRows
    asked: list[dict[str, Any]]  # for each row, the `RowFacts` that were given, and its `line`
    as_sent: Sequence[Any] | None = None

    def expected(self) -> dict[int, ExpectedPrediction]:
        """The predictions that the caller acted on, by row."""
        given = (asked.get("expected_prediction") for asked in self.asked)
        return {row: ExpectedPrediction(**each) for row, each in enumerate(given) if each}


class RequestMetadata(NamedTuple):
    """What all the rows of a request share. Plain JSON data, so that it can be stored."""

    id: str
    is_batch: bool
    caller: dict[str, Any]
    request: dict[str, Any]  # less its rows and their facts; less an inline background's rows too
    model: dict[str, Any]
    background: dict[str, Any]
    scale: str
    unit: str
    explainer: str
    players: tuple[str, ...]
    catalogue_revision: int | None
    provenance: dict[str, Any]
    skipped_lines: dict[str, Any] | None = None  # a `SkippedLines`, once the whole file is read
    decision_revision: int | None = None


def describe_request(
    resolved: ResolvedRequest, caller: Caller, *, is_batch: bool
) -> RequestMetadata:
    """Give a request its id, and gather what each of its records must say about it."""
    given, version, background, engine, plan = resolved
    request = {key: getattr(given, key) for key in given.model_fields_set & _COMMON_KEYS}
    if background.name is None:
        request["background"] = {"description": background.description}
    catalogue, rule = version.reasons, version.decision
    return RequestMetadata(
        id=new_id(),
        is_batch=is_batch,
        caller=vars(caller),
        request=request,
        model={"name": version.name, "version": version.version, "sha256": version.sha256},
        background=background.model_dump(include=_LABEL_KEYS),
        scale=plan.scale,
        unit=engine.signature.units[plan.scale],
        explainer=plan.choice.method,
        players=engine.players.names,
        catalogue_revision=catalogue.revision if catalogue else None,
        decision_revision=rule.revision if rule else None,
        provenance={
            "package_sha256": version.package_sha256,
            "catalogue_sha256": catalogue.sha256 if catalogue else None,
            "decision_sha256": rule.sha256 if rule else None,
            "method_versions": {
                each.choice.method: RECIPES[each.choice.method].version for each in plan.parts
            },
            "max_evaluations": plan.choice.max_evaluations,
            "libraries": _versions_of(tuple(version.library_versions)),
        },
    )


@cache
def _versions_of(model_libraries: tuple[str, ...]) -> dict[str, str]:
    """As installed now. The version's own `library_versions` are those that trained it."""
    versions = {"whyphi": __version__, "python": platform.python_version()}
    for name in ("numpy", "scipy", "numba", *model_libraries):
        for installed in chain(*(distributions(name=n) for n in (name, f"{name}-cpu"))):
            versions.setdefault(name, installed.version)
    return versions


def issue(
    metadata: RequestMetadata,
    hasher: IdHasher,
    chunk: Chunk,
    result: Explanations,
    first_row: int = 0,
) -> Iterator[tuple[RowJSON, Record]]:
    """Yield each row's answer with its record. `first_row` is the chunk's place in its request."""
    caller = orjson.Fragment(orjson.dumps(metadata.caller))
    provenance = orjson.Fragment(orjson.dumps(metadata.provenance))
    for index, answer in enumerate(_answers(metadata, chunk, result, first_row)):
        request = {**metadata.request, **chunk.asked[index]}
        request.pop("line", None)
        protected = request.pop("protected", None)
        kind: Kind = "explanation"
        method = None
        if "error" in answer:
            kind = "mismatch" if answer["error"]["code"] == "prediction_mismatch" else "failure"
            if chunk.as_sent is not None:  # an explanation has its row in `values`
                request["row"] = chunk.as_sent[index]
        else:
            name = answer["explainer"]["type"]
            method = f"{name}/{RECIPES[name].version}"
        # `answer_text` and verification rely on the order of these keys, and of the answer's ids.
        content = {
            "answer": answer,
            "request": request,
            "caller": caller,
            "batch_id": metadata.id if metadata.is_batch else None,
            "provenance": provenance,
        }
        if protected:
            content["protected"] = protected
        ids = hasher.decision(answer["decision_id"]), hasher.subject(answer["subject_id"])
        owner = _owner(metadata)
        yield (
            answer,
            Record(
                answer["id"], kind, *owner, method, *salted(content), *ids, answer["derived_from"]
            ),
        )


def request_record(
    metadata: RequestMetadata, rows: int, background: InlineBackground | None
) -> Record:
    """The record of what a request's rows share. It is stored after them, unless they are a job."""
    content = {
        "heading": metadata._asdict(),
        "rows": rows,
        "background": background and vars(background),
    }
    return Record(metadata.id, "request", *_owner(metadata), None, *salted(content))


def _owner(metadata: RequestMetadata) -> tuple[str, str, int]:
    return metadata.caller["id"], metadata.model["name"], metadata.model["version"]


def _answers(
    metadata: RequestMetadata, chunk: Chunk, result: Explanations, first_row: int
) -> Iterator[RowJSON]:
    names, players = [feature.name for feature in result.signature.features], result.players
    # As lists, which give up their numbers far faster than arrays do.
    engineered = result.engineered
    values, phi, gaps = result.values, result.phi.tolist(), result.additivity_error.tolist()
    predictions, base_values = result.prediction.tolist(), result.base_value.tolist()
    probabilities = None if result.probability is None else result.probability.tolist()
    targets, warnings, unit = result.target, result.warnings, result.unit
    moment, ruled = created_at(metadata.id), result.outcomes
    pairs = result.pairs
    measured: OutputJSON | None = None
    if ruled:
        measure = result.signature.units[ruled.scale]
        measured = {"scale": ruled.scale, "unit": measure, "target": ruled.target}
    for index, (asked, stats) in enumerate(zip(chunk.asked, result.stats, strict=True)):
        opening: _OpeningKeys = {
            "id": row_id(metadata.id, first_row + index),
            "created_at": moment,
            "model": metadata.model,
            "background": metadata.background,
        }
        closing: _ClosingKeys = {
            "catalogue_revision": metadata.catalogue_revision,
            "decision_id": asked.get("decision_id"),
            "subject_id": asked.get("subject_id"),
            "derived_from": asked.get("derived_from"),
        }
        if "line" in asked:
            closing = {"line": asked["line"], **closing}
        if index in result.errors:
            problem = result.errors[index].problem().model_dump() | {"record_id": opening["id"]}
            yield RefusalJSON(**opening, error=problem, **closing)
            continue
        errors, notices = stats.standard_error, [*map(vars, warnings.get(index, ()))]
        outcome = asked.get("outcome") or (ruled.names[index] if ruled else None)
        if ruled and outcome != ruled.names[index]:
            notices.append(vars(_OVERRIDDEN))
        explanation: ExplanationJSON = {
            **opening,
            "output": {"scale": result.scale, "unit": unit, "target": targets[index]},
            "explainer": {
                "type": stats.method,
                "exact": stats.exact,
                "evaluations": stats.evaluations,
                "seed": stats.seed,
                "converged": stats.converged,
            },
            "prediction": predictions[index],
            "probability": None if probabilities is None else probabilities[index],
            "base_value": base_values[index],
            "values": dict(zip(names, values[index], strict=True)),
            "engineered": engineered[index] if engineered else None,
            "phi": dict(zip(players, phi[index], strict=True)),
            "sampling_error": None
            if errors is None
            else dict(zip(players, errors.tolist(), strict=True)),
            "additivity_error": gaps[index],
            "reasons": None if result.reasons is None else result.reasons[index],
            "warnings": notices,
            "interactions": None if pairs is None else {"index": "SII", "pairs": pairs[index]},
            "outcome": outcome,
            "cutoff": ruled.cutoff if ruled else None,
            "decision_score": ruled.scores[index] if ruled else None,
            "decision_output": measured,
            "decision_revision": metadata.decision_revision,
            "decided_at": asked.get("decided_at", moment),
            "tags": asked.get("tags", {}),
            "repeat_of": None,  # known only as the record is committed
            **closing,
        }
        if stats.structure is not None:
            explanation["explainer"]["structure"] = stats.structure
        yield explanation
