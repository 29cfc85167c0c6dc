"""KServe's V1 protocol, for callers that already speak it."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import Field, create_model

from whyphi.api.openapi import json_request
from whyphi.api.routes import health
from whyphi.api.routes.explain import idempotency_key
from whyphi.api.routes.jobs import ACCEPTED, accepted
from whyphi.http.bodies import batch_body, validate_batch
from whyphi.http.guard import allow, context, new_router
from whyphi.http.responses import body_response
from whyphi.schemas import base
from whyphi.schemas.errors import Unavailable, invalid_field
from whyphi.schemas.explanations import BatchLabels, BatchRequest, RowFailure, RowResult
from whyphi.schemas.jobs import Job
from whyphi.service.explain import pipeline
from whyphi.service.models import registry

router = new_router("KServe")

_OPTIONS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in BatchRequest.model_fields.items()
    if name not in ("model", "rows")
}


class _Instances(base.Request):
    instances: list[Any] | None = Field(
        default=None, min_length=1, description="Rows, or objects that hold a list for each column."
    )
    inputs: list[Any] | dict[str, list[Any]] | None = Field(
        default=None, min_length=1, description="In place of `instances`."
    )
    parameters: dict[str, Any] | None = Field(
        default=None, description="May hold a batch's other keys. The rest are the predictor's."
    )


KServeRequest = create_model(
    "KServeRequest",
    __base__=_Instances,
    __doc__="A batch's keys, with `instances` for `rows`, and the model in the path.",
    **_OPTIONS,
)


class KServeExplanation(BatchLabels):
    predictions: list[float | None] = Field(description="In `output.unit`; `null` for a bad row.")
    explanations: list[RowResult | RowFailure]


class KServeReadiness(base.Response):
    name: str
    ready: Literal[True] = True


@router.get("/v1/models/{name}", openapi_extra=allow("read"))
async def model_ready(request: Request, name: str) -> KServeReadiness:
    """Answers 503 unless the server is ready and the model has the alias `default`."""
    model = await registry.get_model(*context(request), name)
    await health.ready(request)
    if "default" not in model.aliases:
        raise Unavailable(f"{name!r} has no alias `default`.", code="version_not_found")
    return KServeReadiness(name=name)


@router.post(
    "/v1/models/{name}:explain",
    response_model=KServeExplanation,
    responses=ACCEPTED,
    openapi_extra=allow("explain", requestBody=json_request(KServeRequest)),
)
async def explain_instances(request: Request, name: base.Name) -> Response:
    """Explain `instances` as one batch, each recorded under its own id."""
    service, caller = context(request)
    body, canonical = await batch_body(request, KServeRequest, "instances")
    batch = await service.pools["light"].run(_as_batch, body, name)
    key = await idempotency_key(request, canonical)
    answer = await pipeline.explain(service, caller, batch, key, format="kserve")
    return (
        accepted(answer) if isinstance(answer, Job) else body_response(answer, "application/json")
    )


def _as_batch(body: _Instances, model: str) -> BatchRequest:
    options = {key: getattr(body, key) for key in body.model_fields_set & _OPTIONS.keys()}
    # KServe sends the explainer what it sends the predictor, so not every parameter is ours.
    for key, value in (body.parameters or {}).items():
        if key in options:
            raise invalid_field(f"parameters.{key}", "This is also given outside `parameters`.")
        if key in _OPTIONS:
            options[key] = value
        elif near := get_close_matches(key[:200].lower(), _OPTIONS, n=1, cutoff=0.8):
            raise invalid_field(f"parameters.{key}", f"Did you mean {near[0]!r}?")
    return validate_batch(BatchRequest, {**options, "model": model, "rows": _rows(body)}, "rows")


def _rows(body: _Instances) -> Sequence[Any]:
    given = body.instances or body.inputs
    if given is None or (body.instances and body.inputs):
        raise invalid_field("instances", "Send either `instances` or `inputs`.")
    if not isinstance(given, dict) and not _holds_columns(given[0]):
        return given
    rows: list[Any] = []
    for columns in [given] if isinstance(given, dict) else given[:]:
        if not _holds_columns(columns) or len(set(map(len, columns.values()))) > 1:
            field = "instances" if body.instances else "inputs"
            raise invalid_field(field, "Give every column of an object as a list of one length.")
        cells = zip(*columns.values(), strict=True)
        rows += [dict(zip(columns, row, strict=True)) for row in cells]
    return rows


def _holds_columns(instance: Any) -> bool:
    values = instance.values() if isinstance(instance, dict) else ()
    return bool(values) and all(isinstance(each, list) and each for each in values)
