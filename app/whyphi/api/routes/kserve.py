"""KServe's V1 protocol, for callers that already speak it."""

from typing import Any

import orjson
from fastapi import Request, Response
from pydantic import Field, create_model

from whyphi.api.bodies import MB, json_body
from whyphi.api.guard import allow, context, new_router
from whyphi.api.openapi import json_request
from whyphi.api.responses import json_response
from whyphi.api.routes.jobs import ACCEPTED, accepted
from whyphi.schemas import base
from whyphi.schemas.explanations import BatchLabels, BatchRequest, RowFailure, RowResult
from whyphi.schemas.jobs import Job
from whyphi.schemas.validation import validate
from whyphi.service import batches
from whyphi.service.repeats import Repeat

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
    body, canonical = await json_body(request, KServeRequest, service.settings.max_json_mb * MB)
    given = {key: getattr(body, key) for key in body.model_fields_set}
    rows = given.pop("instances")
    batch = validate(BatchRequest, {**given, "model": name, "rows": rows})
    key = request.headers.get("idempotency-key")
    repeat = Repeat.of(service.hasher, caller, request.url.path, key, canonical) if key else None
    answer = await batches.explain_batch(service, caller, batch, "json", repeat)
    if isinstance(answer, Job):
        return accepted(answer)
    return await service.lanes["light"].run(_in_kserve_terms, answer)


def _in_kserve_terms(answer: batches.Body) -> Response:
    labels = orjson.loads(answer if isinstance(answer, bytes) else b"".join(answer))
    results = labels.pop("results")
    predictions = [result.get("prediction") for result in results]
    return json_response({"predictions": predictions, "explanations": results, **labels})
