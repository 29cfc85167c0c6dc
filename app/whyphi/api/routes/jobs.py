from typing import Annotated, Any

from fastapi import Query, Request, Response

from whyphi.api.openapi import BINARY
from whyphi.http.guard import allow, context, new_router
from whyphi.http.responses import accepted_format, body_response, json_response
from whyphi.schemas.jobs import Job, JobPage, JobResult, JobSearch
from whyphi.service.explain import jobs, pipeline

router = new_router("Jobs")

TABLES = {
    media_type: {"schema": BINARY}
    for media_type in ("text/csv", "application/x-ndjson", "application/vnd.apache.parquet")
}
ACCEPTED: dict[int | str, dict[str, Any]] = {
    202: {
        "model": Job,
        "description": "The work has become a job",
        "headers": {"Location": {"schema": {"type": "string"}, "description": "Of the job."}},
    }
}
PREFER = {
    "name": "Prefer",
    "in": "header",
    "schema": {"type": "string"},
    "description": "`respond-async` makes a job of the work, however small it is.",
}

_WAIT = Query(
    ge=0,
    allow_inf_nan=False,
    description=f"Seconds to wait for the job to end. More count as {jobs.LONGEST_WAIT}.",
)


def accepted(job: Job) -> Response:
    return Response(job.model_dump_json(), 202, {"Location": f"/jobs/{job.id}"}, "application/json")


@router.get("/jobs", openapi_extra=allow("read"))
async def list_jobs(request: Request, wanted: Annotated[JobSearch, Query()]) -> JobPage:
    """Newest first, without their results. An `explainer` key sees only its own."""
    return await jobs.list_jobs(*context(request), wanted)


@router.get("/jobs/{id}", response_model=Job, openapi_extra=allow("read"))
async def get_job(request: Request, id: str, wait: Annotated[float, _WAIT] = 0) -> Response:
    """A job's progress, and then its result or its error."""
    data = await jobs.await_job(*context(request), id, wait)
    # The result passes through no schema, which would spell it otherwise than it was recorded.
    outline = Job(**{**data, "result": None}).model_dump(mode="json")
    return json_response({**outline, "result": data["result"]})


@router.delete("/jobs/{id}", openapi_extra=allow("read"))
async def cancel_job(request: Request, id: str) -> Job:
    """Cancel a job. One that has ended stays as it is."""
    return await jobs.cancel_job(*context(request), id)


@router.get(
    "/jobs/{id}/result",
    response_model=JobResult,
    responses={200: {"content": TABLES}},
    openapi_extra=allow("read"),
)
async def get_job_result(request: Request, id: str) -> Response:
    """What the request would have got inline. For a batch, `Accept` picks the format."""
    if result := await jobs.get_result(*context(request), id):
        return json_response(result)
    media_type, format = accepted_format(request)
    return body_response(await pipeline.get_batch(*context(request), id, format), media_type)
