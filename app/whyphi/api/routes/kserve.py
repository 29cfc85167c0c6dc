"""KServe's V1 protocol, for callers that already speak it."""

from typing import Any

from fastapi import Request, Response
from pydantic import Field, create_model

from whyphi.api.openapi import json_request
from whyphi.api.routes.explain import idempotency_key
from whyphi.api.routes.jobs import ACCEPTED, accepted
from whyphi.http.bodies import batch_body, validate_batch
from whyphi.http.guard import allow, context, new_router
from whyphi.http.responses import body_response
from whyphi.schemas import base
from whyphi.schemas.explanations import BatchLabels, BatchRequest, RowFailure, RowResult
from whyphi.schemas.jobs import Job
from whyphi.service.explain import pipeline

router = new_router("KServe")

_FIELDS: dict[str, Any] = {
    "instances" if name == "rows" else name: (field.annotation, field)
    for name, field in BatchRequest.model_fields.items()
    if name != "model"
}
KServeRequest = create_model(
    "KServeRequest",
    __base__=base.Request,
    __doc__="A batch's keys, with `instances` for `rows`, and the model in the path.",
    **_FIELDS,
)


class KServeExplanation(BatchLabels):
    predictions: list[float | None] = Field(description="In `output.unit`; `null` for a bad row.")
    explanations: list[RowResult | RowFailure]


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
    given = {key: getattr(body, key) for key in body.model_fields_set}
    given["rows"] = given.pop("instances")
    batch = await service.pools["light"].run(
        validate_batch, BatchRequest, {**given, "model": name}, "rows"
    )
    key = await idempotency_key(request, canonical)
    answer = await pipeline.explain(service, caller, batch, key, format="kserve")
    return (
        accepted(answer) if isinstance(answer, Job) else body_response(answer, "application/json")
    )
