from fastapi import Request, Response

from whyphi.api.openapi import json_request
from whyphi.api.routes.jobs import accepted
from whyphi.http.bodies import json_body
from whyphi.http.guard import allow, context, new_router
from whyphi.schemas.cohorts import (
    BacktestRequest,
    CohortSummary,
    Comparison,
    ComparisonRequest,
    SummaryRequest,
)
from whyphi.schemas.jobs import Job
from whyphi.service.records import cohorts

router = new_router("Cohorts")


@router.post(
    "/models/{name}/summary",
    openapi_extra=allow("investigate", requestBody=json_request(SummaryRequest)),
)
async def summarise_cohort(request: Request, name: str) -> CohortSummary:
    """Exact counts and means of a cohort's decisions, as a whole and by group.

    Only auditors and admins may filter or group by `protected`.
    """
    body, _ = await json_body(request, SummaryRequest)
    return await cohorts.summarise_cohort(*context(request), name, body)


@router.post(
    "/models/{name}/compare",
    openapi_extra=allow("investigate", requestBody=json_request(ComparisonRequest)),
)
async def compare_cohorts(request: Request, name: str) -> Comparison:
    """What moved between two cohorts: each player's share of the change, and its values."""
    body, _ = await json_body(request, ComparisonRequest)
    return await cohorts.compare_cohorts(*context(request), name, body)


@router.post(
    "/models/{name}/backtest",
    status_code=202,
    response_model=Job,
    openapi_extra=allow("investigate", requestBody=json_request(BacktestRequest)),
)
async def start_backtest(request: Request, name: str) -> Response:
    """Rerun a cohort on another version, as a job whose result is a `Backtest`.

    It issues no decisions.
    """
    body, _ = await json_body(request, BacktestRequest)
    return accepted(await cohorts.start_backtest(*context(request), name, body))
