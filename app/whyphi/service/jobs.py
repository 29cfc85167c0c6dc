"""Starting, following and cancelling jobs."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from whyphi.audit.issuing import Chunk, Heading, Issuer
from whyphi.audit.records import Record
from whyphi.audit.search import StoredRow
from whyphi.explain.answers import Inquiry
from whyphi.jobs import ledger, views
from whyphi.jobs.briefs import Brief
from whyphi.jobs.staging import Staging
from whyphi.schemas.errors import Conflict, Forbidden, Problem, from_problem
from whyphi.schemas.jobs import Job, JobPage, JobSearch
from whyphi.schemas.keys import Caller
from whyphi.service.core import Service, require, require_model, use_case
from whyphi.service.repeats import Repeat
from whyphi.store.tables import OPEN_STATUSES
from whyphi.tables.lines import SkipLog

LONGEST_WAIT = 60

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.2


async def get_job(service: Service, caller: Caller, job_id: str, wait: float = 0) -> Job:
    return Job(**await await_job(service, caller, job_id, wait))


async def await_job(service: Service, caller: Caller, job_id: str, wait: float) -> views.JobData:
    """As soon as it has ended, or else after `wait` seconds. Any replica may be running it."""
    require(caller, "read")
    deadline, pause = time.monotonic() + min(wait, LONGEST_WAIT), _FIRST_PAUSE
    while True:
        job = await service.lanes["light"].run(views.find, service.database, job_id, caller)
        if job.status not in OPEN_STATUSES or time.monotonic() >= deadline:
            return await service.lanes["light"].run(views.describe, service.database, job)
        await asyncio.sleep(min(pause, deadline - time.monotonic()))
        pause = min(1.5 * pause, _LONGEST_PAUSE)


@use_case("read")
def list_jobs(service: Service, caller: Caller, wanted: JobSearch) -> JobPage:
    if wanted.model is not None:
        require_model(caller, wanted.model)
    return JobPage(**views.search(service.database, wanted, caller))


@use_case("explain")
def cancel_job(service: Service, caller: Caller, job_id: str) -> Job:
    """A job that has ended stays as it is."""
    job = views.find(service.database, job_id, caller)
    if job.caller != caller.id and not caller.can("administer"):
        raise Forbidden("Only the key that started a job, or an admin's, may cancel it.")
    with service.database.write() as connection:
        ledger.end(connection, job_id, "cancelled")
    service.job_news.set()
    return _as_job(service, views.find(service.database, job_id, caller))


@use_case("read")
def get_result(service: Service, caller: Caller, job_id: str) -> dict[str, Any] | None:
    """What the request would have got or raised inline. None for a batch: see `get_batch`."""
    job = views.find(service.database, job_id, caller)
    views.check_ended(job)
    if job.kind == "batch" and job.status == "succeeded":
        return None
    described = views.describe(service.database, job)
    if described["error"] is not None:
        raise from_problem(Problem(**described["error"]))
    if job.status == "cancelled":
        raise Conflict("The job was cancelled, so it has no result.", code="job_cancelled")
    result: dict[str, Any] = described["result"]
    return result


def queue_depth(service: Service) -> int:
    """The jobs that have not ended, on every replica. Reads the store."""
    with service.database.read() as connection:
        return ledger.count_open(connection)


def submit(
    service: Service,
    caller: Caller,
    brief: Brief,
    inquiry: Inquiry,
    chunks: Iterable[Chunk],
    repeat: Repeat | None = None,
    skipped: SkipLog | None = None,
) -> Job:
    """`skipped` fills as the `chunks` are read."""

    def request_records(rows: int) -> list[Record]:
        """Holding the idempotency key from the start, so that no repeat is answered beside it."""
        if brief.kind == "replay":
            return []
        heading = Heading(**brief.heading)._replace(
            skipped_lines=skipped.as_data() if skipped else None
        )
        record = Issuer(heading, service.hasher).request(rows, brief.inline_background)
        return [repeat.mark(record) if repeat else record]

    staging = Staging(service.database, service.hasher, service.settings, inquiry)
    job_id = staging.submit(caller, brief, chunks, request_records)
    job = views.find(service.database, job_id, caller)
    service.job_news.set()
    return _as_job(service, job)


def open_job(service: Service, request_id: str) -> Job | None:
    """The job that a request became, unless it has all its records."""
    job = views.lookup(service.database, request_id)
    return _as_job(service, job) if job is not None and job.rows_done < job.rows else None


def _as_job(service: Service, job: StoredRow) -> Job:
    return Job(**views.describe(service.database, job))
