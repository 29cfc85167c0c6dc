from typing import Annotated

from fastapi import Query, Request, Response

from whyphi.api.routes.jobs import ACCEPTED, PREFER, TABLES, accepted
from whyphi.http.bodies import prefers_job
from whyphi.http.guard import allow, context, new_router
from whyphi.http.responses import accepted_format, body_response, json_response
from whyphi.schemas.jobs import Job
from whyphi.schemas.records import (
    ExplanationRecord,
    RecordPage,
    RecordSearch,
    RefusalRecord,
    Replay,
)
from whyphi.schemas.recourse import RecourseRecord
from whyphi.service.records import reading

router = new_router("Records")


@router.get(
    "/explanations",
    response_model=RecordPage,
    responses={200: {"content": TABLES}},
    openapi_extra=allow("read"),
)
async def search_records(request: Request, wanted: Annotated[RecordSearch, Query()]) -> Response:
    """Search the records. An `explainer` key finds only its own.

    `Accept` may ask for a table. That has every match, or with `limit` one page, whose header
    `Next-Cursor` then leads to the next.
    """
    media_type, format = accepted_format(request)
    if format in ("json", "kserve"):
        return json_response(await reading.search_records(*context(request), wanted))
    table, cursor = await reading.search_as_table(
        *context(request), wanted, format, one_page="limit" in request.query_params
    )
    response = body_response(table, media_type)
    if cursor is not None:
        response.headers["Next-Cursor"] = cursor
    return response


@router.get(
    "/explanations/{id}",
    response_model=ExplanationRecord | RefusalRecord | RecourseRecord,
    openapi_extra=allow("read"),
)
async def get_record(request: Request, id: str) -> Response:
    """An explanation as it was issued, with its request and its caller."""
    return json_response(await reading.get_record(*context(request), id))


@router.post(
    "/explanations/{id}/replay",
    response_model=Replay,
    responses=ACCEPTED,
    openapi_extra=allow("investigate", parameters=[PREFER]),
)
async def replay_record(request: Request, id: str) -> Replay | Response:
    """Compute a record again from the stored model and background, and compare."""
    outcome = await reading.replay_record(*context(request), id, prefer_job=prefers_job(request))
    return accepted(outcome) if isinstance(outcome, Job) else outcome
