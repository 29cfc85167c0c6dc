"""Starting, following and cancelling jobs."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.jobs import job_store, views
from whyphi.jobs.spec import JobSpec
from whyphi.jobs.staging import Staging
from whyphi.jobs.verifier import is_verification
from whyphi.records.issuing import Chunk
from whyphi.records.record import Record
from whyphi.records.search import StoredRow
from whyphi.schemas.errors import Conflict, Forbidden, Problem, from_problem
from whyphi.schemas.jobs import Job, JobPage, JobSearch
from whyphi.schemas.keys import Caller
from whyphi.service.core import Service, use_case
from whyphi.store.tables import OPEN_STATUSES

LONGEST_WAIT = 60

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2


async def get_job(service: Service, caller: Caller, job_id: str, wait: float = 0) -> Job:
    return Job(**await await_job(service, caller, job_id, wait))


async def await_job(service: Service, caller: Caller, job_id: str, wait: float) -> views.JobData:
    """As soon as it has ended, or else after `wait` seconds. Any replica may be running it."""
    caller.require("read")
    deadline, pause = time.monotonic() + min(wait, LONGEST_WAIT), _FIRST_PAUSE
    while True:
        job = await service.pools["light"].run(views.find, service.database, job_id, caller)
        if job.status not in OPEN_STATUSES or time.monotonic() >= deadline:
            return await service.pools["light"].run(_describe, service, job)
        await asyncio.sleep(min(pause, deadline - time.monotonic()))
        pause = min(1.5 * pause, _LONGEST_PAUSE)


@use_case("read")
def list_jobs(service: Service, caller: Caller, wanted: JobSearch) -> JobPage:
    if wanted.model is not None:
        caller.require_model(wanted.model)
    return JobPage(**views.search(service.database, wanted, caller))


@use_case("read")
def cancel_job(service: Service, caller: Caller, job_id: str) -> Job:
    """Cancel a job. One that has ended stays as it is."""
    job = views.find(service.database, job_id, caller)
    if job.caller != caller.id and not caller.can("administer"):
        raise Forbidden("Only the key that started a job, or an admin's, may cancel it.")
    with service.database.write() as connection:
        job_store.end(connection, job_id, "cancelled")
    service.job_news.set()
    return _as_job(service, views.find(service.database, job_id, caller))


@use_case("read")
def get_result(service: Service, caller: Caller, job_id: str) -> dict[str, Any] | None:
    """What the request would have got or raised inline. None for a batch: see `get_batch`."""
    job = views.find(service.database, job_id, caller)
    views.check_ended(job)
    if is_verification(job.id) and job.status == "succeeded":
        return service.verifier.read_result(job).model_dump()
    if job.kind == "batch" and job.status == "succeeded":
        return None
    if job.kind == "backtest" and job.status == "succeeded":
        return views.read_result(service.database, job)
    described = _describe(service, job)
    if described["error"] is not None:
        raise from_problem(Problem(**described["error"]))
    if job.status == "cancelled":
        raise Conflict("The job was cancelled, so it has no result.", code="job_cancelled")
    result: dict[str, Any] = described["result"]
    return result


def submit(
    service: Service,
    caller: Caller,
    spec: JobSpec,
    engine: Engine,
    plan: Plan,
    chunks: Iterable[Chunk],
    accepted: Callable[[int], list[Record]] = lambda rows: [],
) -> Job:
    """Store a job. `accepted` takes its count of rows, and gives records to commit with it."""
    staging = Staging(service.database, service.hasher, service.settings, engine, plan)
    job_id = staging.submit(caller, spec, chunks, accepted)
    job = views.find(service.database, job_id, caller)
    service.job_news.set()
    return _as_job(service, job)


def open_job(service: Service, request_id: str) -> Job | None:
    """The job that a request became, unless it has all its records."""
    job = views.lookup(service.database, request_id)
    return _as_job(service, job) if job is not None and job.rows_done < job.rows else None


def _as_job(service: Service, job: StoredRow) -> Job:
    return Job(**_describe(service, job))


def _describe(service: Service, job: StoredRow) -> views.JobData:
    if job.status != "succeeded" or not is_verification(job.id):
        return views.describe(service.database, job)
    result = service.verifier.read_result(job).model_dump()
    return {**views.describe(service.database, job, with_result=False), "result": result}
