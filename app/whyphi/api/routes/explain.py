from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response

from whyphi.api.openapi import json_request
from whyphi.api.routes.jobs import ACCEPTED, PREFER, TABLES, accepted
from whyphi.http.bodies import batch_body, file_body, json_body, prefers_job
from whyphi.http.guard import allow, context, new_router
from whyphi.http.responses import MEDIA_TYPES, accepted_format, body_response, json_response
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.explanations import (
    BatchExplanation,
    BatchRequest,
    ExplainRequest,
    Explanation,
    FileBatchQuery,
)
from whyphi.schemas.jobs import Job
from whyphi.schemas.recourse import Recourse, RecourseFilter, RecoursePage, RecourseRequest
from whyphi.schemas.validation import validate
from whyphi.service import recourse
from whyphi.service.explain import pipeline
from whyphi.service.explain.rows import FileBatch
from whyphi.service.idempotency import IdempotencyKey
from whyphi.service.settings import MB

router = new_router("Explain")

_JSON = "application/json"
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string"},
    "description": "A repeat of the same request with the same key gets the first answer again.",
}
_FILE_QUERY = [
    {"name": name, "in": "query", "schema": {"type": "string"}, "description": "With a file body."}
    for name in FileBatchQuery.model_fields
]


@router.post(
    "/explain",
    response_model=Explanation,
    responses=ACCEPTED,
    openapi_extra=allow(
        "explain", requestBody=json_request(ExplainRequest), parameters=[_IDEMPOTENCY_KEY, PREFER]
    ),
)
async def explain(request: Request) -> Response:
    """Say why the model made its prediction for one row. The answer is recorded first."""
    if request.scope["query_string"]:
        raise invalid_field("query", "Options go in the JSON body.")
    body, canonical = await json_body(request, ExplainRequest)
    key = await idempotency_key(request, canonical)
    answer = await pipeline.explain(*context(request), body, key, prefer_job=prefers_job(request))
    return accepted(answer) if isinstance(answer, Job) else Response(answer, media_type=_JSON)


@router.post(
    "/explain/batch",
    response_model=BatchExplanation,
    responses={200: {"content": TABLES}, **ACCEPTED},
    openapi_extra=allow(
        "explain",
        requestBody=json_request(BatchRequest, **TABLES),
        parameters=[_IDEMPOTENCY_KEY, PREFER, *_FILE_QUERY],
    ),
)
async def explain_batch(request: Request) -> Response:
    """Explain many rows, each recorded under its own id. A bad row costs only itself.

    The body is JSON, or a file of rows with the other keys in the query. `Accept` picks the format
    of the answer.
    """
    service, caller = context(request)
    media_type, format = accepted_format(request)
    explain = partial(
        pipeline.explain, service, caller, format=format, prefer_job=prefers_job(request)
    )
    sent_as = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not request.query_params and MEDIA_TYPES.get(sent_as, "json") == "json":
        body, canonical = await batch_body(request, BatchRequest, "rows")
        key = await idempotency_key(request, canonical)
        answer = await explain(body, key)
    else:
        given = dict(request.query_params)
        for name in given.keys() & {"tag_columns", "protected_columns"}:
            given[name] = ",".join(request.query_params.getlist(name))
        query = validate(FileBatchQuery, given)
        file, digest = await file_body(request, service.settings.max_upload_mb * MB)
        with file:
            key = await idempotency_key(request, digest + query.canonical())
            answer = await explain(FileBatch(query, file), key)
    return accepted(answer) if isinstance(answer, Job) else body_response(answer, media_type)


@router.get(
    "/batches/{id}",
    response_model=BatchExplanation,
    responses={200: {"content": TABLES}},
    openapi_extra=allow("read"),
)
async def get_batch(request: Request, id: str) -> Response:
    """A batch's answer again, in the format that `Accept` picks."""
    media_type, format = accepted_format(request)
    return body_response(await pipeline.get_batch(*context(request), id, format), media_type)


@router.post(
    "/recourse",
    response_model=Recourse,
    responses=ACCEPTED,
    openapi_extra=allow(
        "explain", requestBody=json_request(RecourseRequest), parameters=[_IDEMPOTENCY_KEY, PREFER]
    ),
)
async def find_recourse(request: Request) -> Response:
    """Find the least changes with which the model would give a row a favourable outcome.

    A plan is about this model, and is neither advice nor a promise. The answer is recorded first,
    and is read and replayed under `/explanations/{id}`.
    """
    if request.scope["query_string"]:
        raise invalid_field("query", "Options go in the JSON body.")
    body, canonical = await json_body(request, RecourseRequest)
    key = await idempotency_key(request, canonical)
    prefer_job = prefers_job(request)
    answer = await recourse.find_recourse(*context(request), body, key, prefer_job=prefer_job)
    if isinstance(answer, Job):
        return accepted(answer)
    return Response(answer, media_type="application/json")


@router.get("/recourse", response_model=RecoursePage, openapi_extra=allow("read"))
async def search_recourse(request: Request, wanted: Annotated[RecourseFilter, Query()]) -> Response:
    """Search the recorded plans. An `explainer` key finds only its own."""
    return json_response(await recourse.search_recourse(*context(request), wanted))


async def idempotency_key(request: Request, content: bytes) -> IdempotencyKey | None:
    key = request.headers.get("idempotency-key")
    if not key:
        return None
    service, caller = context(request)
    hashed = partial(IdempotencyKey.of, service.hasher, caller, request.scope["path"], key, content)
    return hashed() if len(content) <= MB else await service.pools["light"].run(hashed)
