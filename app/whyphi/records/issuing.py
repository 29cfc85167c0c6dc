"""Turns the engine's result into the records that keep its rows, a column at a time."""

import platform
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from importlib.metadata import distributions
from itertools import chain, repeat
from math import copysign
from typing import Any, NamedTuple

import msgspec
import numpy as np

from whyphi import __version__
from whyphi.explain.methods import RECIPES
from whyphi.explain.result import Explanations
from whyphi.records.record import (
    FACT_FIELDS,
    FLOAT,
    RECORDS_PER_COMMIT,
    IdHasher,
    Kind,
    Packed,
    Record,
    Shared,
    dump_with_rows,
    hash_payload,
    new_salts,
    pack,
    salted,
)
from whyphi.registry.resolve import ResolvedRequest
from whyphi.schemas.base import Notice
from whyphi.schemas.explanations import (
    BackgroundLabel,
    CommonRequest,
    ExpectedPrediction,
    InlineBackground,
)
from whyphi.schemas.keys import Caller
from whyphi.store.ids import new_id, row_ids
from whyphi.tables.rows import ParsedRows, to_cells

_GIVEN_FIELDS = {**FACT_FIELDS, "protected": "protected", "line": "line"}
_NO_COLUMNS: dict[str, Any] = dict.fromkeys(Packed.__struct_fields__, repeat(None))
_COMMON_KEYS = set(CommonRequest.model_fields)
_LABEL_KEYS = tuple(BackgroundLabel.model_fields)
_OVERRIDDEN = Notice(
    code="outcome_overridden",
    message="The stated outcome is not the one that the version's rule gives this score, so the "
    "model's reasons may not be the reasons for the decision.",
)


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
        background={key: getattr(background, key) for key in _LABEL_KEYS}
        | {"summary": background.summary and background.summary.model_dump()},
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


class Issued(NamedTuple):
    """Some consecutive rows of a request, unpacked. Responses are written from these."""

    shared: Shared
    ids: list[str]
    rows: list[Packed]


def issue(
    metadata: RequestMetadata,
    hasher: IdHasher,
    chunk: Chunk,
    result: Explanations,
    first_row: int = 0,
) -> Iterator[tuple[Issued, list[Record]]]:
    """Yield the rows in pieces, with their records. `first_row` is the chunk's place in all."""
    shared = _shared(metadata, result)
    text = msgspec.json.encode(shared)
    options = {key: value for key, value in metadata.request.items() if key != "model"}
    common: dict[str, Any] = {
        "shared": sha256(text).digest(),
        "request": dump_with_rows(options),
        "max_evaluations": metadata.provenance["max_evaluations"],
        "background": None if shared.background else metadata.background,
    }
    blank = _NO_COLUMNS | {key: repeat(value) for key, value in common.items()}
    warnings, pairs = result.warnings, result.pairs
    for start in range(0, len(result), RECORDS_PER_COMMIT):
        span = slice(start, min(start + RECORDS_PER_COMMIT, len(result)))
        asked = chunk.asked[span]
        given = {
            _GIVEN_FIELDS[key]: [each.get(key) for each in asked]
            for key in _GIVEN_FIELDS.keys() & chain.from_iterable(asked)
        }
        columns = blank | given | _numbers(result, span)
        if pairs:
            columns["pairs"] = pairs[span]
        rows = list(map(Packed, *columns.values()))

        for index in warnings.keys() & range(start, span.stop):
            rows[index - start].warnings = [*map(vars, warnings[index])]
        for row in rows if "stated_outcome" in given else ():
            if row.outcome and row.stated_outcome not in (None, row.outcome):
                row.warnings = [*(row.warnings or ()), vars(_OVERRIDDEN)]
            row.outcome = row.stated_outcome or row.outcome
        for index in result.errors.keys() & range(start, span.stop):
            facts: dict[str, Any] = {key: column[index - start] for key, column in given.items()}
            error = result.errors[index].problem().model_dump()
            rows[index - start] = row = Packed(**common, **facts, error=error)
            if chunk.as_sent is not None:  # an explanation has its row in `values`
                row.request = dump_with_rows({**options, "row": chunk.as_sent[index]})
        if "row" in asked[0]:  # a lone row's request is kept whole
            _keep_as_sent(rows[0], asked[0]["row"], shared.features, options)

        ids = row_ids(metadata.id, first_row + start, len(rows))
        yield Issued(shared, ids, rows), _records(metadata, hasher, ids, rows, text)


def _shared(metadata: RequestMetadata, result: Explanations) -> Shared:
    signature, ruled, provenance = result.signature, result.outcomes, {**metadata.provenance}
    del provenance["max_evaluations"]
    return Shared(
        caller=metadata.caller,
        is_batch=metadata.is_batch,
        model=metadata.model,
        background=None if metadata.background["name"] is None else metadata.background,
        scale=result.scale,
        unit=result.unit,
        features=[feature.name for feature in signature.features],
        engineered=[column.name for column in signature.engineered],
        players=[*result.players],
        catalogue_revision=metadata.catalogue_revision,
        decision_revision=metadata.decision_revision,
        cutoff=ruled.cutoff if ruled else None,
        decision_output=ruled
        and {"scale": ruled.scale, "unit": signature.units[ruled.scale], "target": ruled.target},
        provenance=provenance,
    )


def _numbers(result: Explanations, span: slice) -> dict[str, Any]:
    """The columns of `Packed` that the engine gives, for some rows."""
    signature, phi, stats = result.signature, result.phi[span], result.stats[span]
    labels, prediction = signature.targets or (None,), result.prediction[span]
    base_value = result.base_value[span]
    method, _, evaluations, converged, seed, errors, structure = zip(*stats, strict=True)
    columns: dict[str, Any] = {
        "method": method,
        "evaluations": evaluations,
        "converged": converged,
        "seed": seed,
        "structure": structure,
        "exact": [each.exact for each in stats],
        "sampling_error": [None if e is None else e.astype(FLOAT).tobytes() for e in errors],
        "target": [labels[index] for index in result.target_index[span].tolist()],
        "prediction": prediction.tolist(),
        "base_value": base_value.tolist(),
        "additivity_error": np.abs(base_value + phi.sum(axis=1) - prediction).tolist(),
        "values": to_cells(result.rows.cut(span), signature.features),
        "phi": np.frombuffer(phi.astype(FLOAT).tobytes(), f"V{8 * phi.shape[1]}").tolist(),
    }
    if result.reasons:
        columns["reasons"] = result.reasons[span]
    if result.probability is not None:
        columns["probability"] = result.probability[span].tolist()
    if result.engineered_rows is not None:
        columns["engineered"] = to_cells(result.engineered_rows.cut(span), signature.engineered)
    if ruled := result.outcomes:
        columns |= {"outcome": ruled.names[span], "decision_score": ruled.scores[span]}
    return columns


def _keep_as_sent(row: Packed, sent: Any, features: list[str], request: dict[str, Any]) -> None:
    """Store only how a row as sent differs from its `values`, as 3.0 does from 3."""
    is_object = isinstance(sent, dict)
    if row.values is None or (is_object and sent.keys() != set(features)):
        row.request = dump_with_rows({**request, "row": sent})
        return
    cells = map(sent.get, features) if is_object else sent
    others = [
        # -0.0 equals 0, but would not come back from it.
        place
        if type(cell) is float and cell == value and (cell or copysign(1, cell) > 0)
        else (place, cell)
        for place, (cell, value) in enumerate(zip(cells, row.values, strict=True))
        if type(cell) is not type(value) or cell != value
    ]
    row.sent_as = "object" if is_object else "list"
    row.sent_cells = dump_with_rows(others) if others else None


def _records(
    metadata: RequestMetadata, hasher: IdHasher, ids: list[str], rows: list[Packed], shared: bytes
) -> list[Record]:
    caller, model, version = _owner(metadata)
    methods = {
        name: name and f"{name}/{RECIPES[name].version}" for name in {r.method for r in rows}
    }
    return [
        Record(
            record_id,
            "explanation" if row.error is None else _kind_of_refusal(row.error),
            caller,
            model,
            version,
            methods[row.method],
            hash_payload(salt, payload),
            salt,
            payload,
            None if row.decision_id is None else hasher.decision(row.decision_id),
            None if row.subject_id is None else hasher.subject(row.subject_id),
            row.derived_from,
            None,
            None,
            shared,
        )
        for record_id, row, salt, payload in zip(
            ids, rows, new_salts(len(rows)), map(pack, rows), strict=True
        )
    ]


def _kind_of_refusal(error: dict[str, Any]) -> Kind:
    return "mismatch" if error["code"] == "prediction_mismatch" else "failure"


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
