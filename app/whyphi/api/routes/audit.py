from typing import Annotated

from fastapi import Query, Request, Response

from whyphi.api.openapi import BINARY, json_request
from whyphi.api.routes.jobs import ACCEPTED, PREFER, accepted
from whyphi.http.bodies import json_body, prefers_job
from whyphi.http.guard import allow, context, new_router
from whyphi.http.responses import file_response
from whyphi.schemas.audit import (
    ActPage,
    Checkpoint,
    ExportRequest,
    Verification,
    VerificationRequest,
)
from whyphi.schemas.jobs import Job
from whyphi.schemas.records import Paging
from whyphi.service.records import auditing

router = new_router("Audit")


@router.get(
    "/audit/verify",
    response_model=Verification,
    responses=ACCEPTED,
    openapi_extra=allow("audit", parameters=[PREFER]),
)
async def verify(
    request: Request, query: Annotated[VerificationRequest, Query()]
) -> Verification | Response:
    """Check the records against the chain. A large span becomes a job."""
    answer = await auditing.verify(*context(request), query, prefer_job=prefers_job(request))
    return accepted(answer) if isinstance(answer, Job) else answer


@router.get("/audit/checkpoint", openapi_extra=allow("audit"))
async def take_checkpoint(request: Request) -> Checkpoint:
    """A signed line that commits to every record so far. Keep it where the store's owner can't."""
    return await auditing.take_checkpoint(*context(request))


@router.get("/audit/acts", openapi_extra=allow("audit"))
async def list_acts(request: Request, paging: Annotated[Paging, Query()]) -> ActPage:
    """Registrations, aliases, keys, holds, erasures and exports, newest first."""
    return await auditing.list_acts(*context(request), paging)


@router.post(
    "/audit/export",
    response_class=Response,
    responses={200: {"content": {"application/zip": {"schema": BINARY}}}},
    openapi_extra=allow("audit", requestBody=json_request(ExportRequest)),
)
async def export(request: Request) -> Response:
    """A bundle for a decision, a subject or a period, which `whyphi audit verify` checks."""
    body, _ = await json_body(request, ExportRequest)
    bundle = await auditing.export(*context(request), body)
    return file_response(bundle, "application/zip", "whyphi-bundle.zip")
