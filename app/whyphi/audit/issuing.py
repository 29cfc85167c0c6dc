"""An answer gets its id and labels, and becomes a record."""

import platform
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from itertools import chain
from typing import Any, NamedTuple

import orjson

from whyphi import __version__
from whyphi.audit.records import IdHasher, Kind, Record, salted
from whyphi.explain.answers import Answer, Inquiry
from whyphi.explain.methods import RECIPES
from whyphi.schemas.explanations import BackgroundLabel, ExpectedPrediction, Question
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import ModelVersion
from whyphi.store.ids import created_at, new_id, row_id
from whyphi.tables.rows import ParsedRows

Issued = dict[str, Any]
"""An `Explanation`, or else `id`, `created_at`, `model`, the caller's ids and an `error`."""

_QUESTION_KEYS = set(Question.model_fields)
_LABEL_KEYS = set(BackgroundLabel.model_fields)


class Chunk(NamedTuple):
    """Some consecutive rows of a request."""

    parsed: ParsedRows
    asked: list[dict[str, Any]]  # for each row, the `RowTags` that were given, and its `line`
    as_sent: Sequence[Any] | None = None

    def expected(self) -> list[ExpectedPrediction | None]:
        given = (asked.get("expected_prediction") for asked in self.asked)
        return [each and ExpectedPrediction(**each) for each in given]

    def recorded_with(self, index: int, answer: Answer) -> dict[str, Any]:
        # An explanation's `values` already say what its row was.
        if "error" in answer and self.as_sent is not None:
            return {**self.asked[index], "row": self.as_sent[index]}
        return self.asked[index]


class Heading(NamedTuple):
    """What all the rows of a request share. Plain JSON data, so that it can be stored."""

    id: str
    is_batch: bool
    caller: dict[str, Any]
    request: dict[str, Any]  # less its rows and their tags; less an inline background's rows too
    model: dict[str, Any]
    background: dict[str, Any]
    scale: str
    unit: str
    explainer: str
    players: tuple[str, ...]
    catalogue_revision: int | None
    provenance: dict[str, Any]
    skipped_lines: dict[str, Any] | None = None  # a `SkippedLines`, once the whole file is read


def heading_for(
    caller: Caller,
    question: Question,
    version: ModelVersion,
    background: BackgroundLabel,
    inquiry: Inquiry,
    *,
    is_batch: bool,
) -> Heading:
    request = {key: getattr(question, key) for key in question.model_fields_set & _QUESTION_KEYS}
    if background.name is None:
        request["background"] = {"description": background.description}
    plan, catalogue = inquiry.plan, version.reasons
    return Heading(
        id=new_id(),
        is_batch=is_batch,
        caller=vars(caller),
        request=request,
        model={"name": version.name, "version": version.version, "sha256": version.sha256},
        background=background.model_dump(include=_LABEL_KEYS),
        scale=plan.scale,
        unit=inquiry.engine.signature.units[plan.scale],
        explainer=plan.choice.method,
        players=inquiry.engine.players.names,
        catalogue_revision=catalogue.revision if catalogue else None,
        provenance={
            "package_sha256": version.package_sha256,
            "catalogue_sha256": catalogue.sha256 if catalogue else None,
            "method_versions": {
                each.choice.method: RECIPES[each.choice.method].version for each in inquiry.plans()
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
        for installed in chain(*(metadata.distributions(name=n) for n in (name, f"{name}-cpu"))):
            versions.setdefault(name, installed.version)
    return versions


class Issuer:
    """Issues the rows of one request."""

    def __init__(self, heading: Heading, hasher: IdHasher) -> None:
        self._heading = heading
        self._hasher = hasher
        self._created_at = created_at(heading.id)
        self._caller = orjson.Fragment(orjson.dumps(heading.caller))
        self._provenance = orjson.Fragment(orjson.dumps(heading.provenance))

    def row(self, index: int, answer: Answer, asked: Mapping[str, Any]) -> tuple[Issued, Record]:
        """`asked` has the `RowTags` that were given, and perhaps the `line` or `row` as sent."""
        heading = self._heading
        decision_id, subject_id = asked.get("decision_id"), asked.get("subject_id")
        derived_from = asked.get("derived_from")
        request = {**heading.request, **asked}
        place = {"line": request.pop("line")} if "line" in request else {}
        issued = {
            "id": (record_id := row_id(heading.id, index)),
            "created_at": self._created_at,
            "model": heading.model,
            "background": heading.background,
            **answer,
            **place,
            "catalogue_revision": heading.catalogue_revision,
            "decision_id": decision_id,
            "subject_id": subject_id,
            "derived_from": derived_from,
        }
        kind: Kind = "explanation"
        method = None
        if "error" in answer:
            issued["error"] = {**answer["error"], "record_id": record_id}
            kind = "mismatch" if answer["error"]["code"] == "prediction_mismatch" else "failure"
        else:
            name = answer["explainer"]["type"]
            method = f"{name}/{RECIPES[name].version}"
        # `answer_text` and verification rely on the order of these keys, and of the ids above.
        content = {
            "answer": issued,
            "request": request,
            "caller": self._caller,
            "batch_id": heading.id if heading.is_batch else None,
            "provenance": self._provenance,
        }
        return issued, Record(
            record_id,
            kind,
            heading.caller["id"],
            heading.model["name"],
            heading.model["version"],
            method,
            *salted(content),
            self._hasher.decision(decision_id),
            self._hasher.subject(subject_id),
            derived_from,
        )

    def request(self, rows: int, inline_background: dict[str, Any] | None) -> Record:
        """The record of what the rows share. It is stored after them, unless they are a job."""
        heading = self._heading
        content = {"heading": heading._asdict(), "rows": rows, "background": inline_background}
        return Record(
            heading.id,
            "request",
            heading.caller["id"],
            heading.model["name"],
            heading.model["version"],
            None,
            *salted(content),
        )
