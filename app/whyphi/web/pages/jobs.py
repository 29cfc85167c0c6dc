"""Jobs, with their progress."""

from typing import get_args

from whyphi.http.responses import body_response
from whyphi.schemas.cohorts import Backtest
from whyphi.schemas.explanations import Explanation
from whyphi.schemas.jobs import JobSearch, JobStatus
from whyphi.schemas.recourse import Recourse
from whyphi.service.explain import jobs, pipeline
from whyphi.service.models import registry
from whyphi.service.records.finding import count_jobs
from whyphi.web.paging import pager
from whyphi.web.visits import Pages, Response, Visit, redirect

pages = Pages()


@pages.get("/console/jobs", "read")
async def list_jobs(visit: Visit) -> Response:
    wanted = visit.filled(JobSearch)
    page = await jobs.list_jobs(*visit.context, wanted)
    total = await count_jobs(*visit.context, wanted)
    filters = wanted.model_dump(exclude_defaults=True)
    position = pager(visit, "/console/jobs", filters, len(page.items), page.next_cursor, total)
    models = (await registry.list_models(*visit.context)).items
    return await visit.page(
        "jobs.html", jobs=page.items, pager=position, models=models, statuses=get_args(JobStatus)
    )


@pages.get("/console/jobs/{id}", "read")
async def show_job(visit: Visit) -> Response:
    job = await jobs.get_job(*visit.context, visit.part("id"))
    if isinstance(job.result, Explanation | Recourse):
        return redirect(f"/console/explanations/{job.result.id}")
    if (job.kind, job.status, job.result) == ("backtest", "succeeded", None):  # a large one
        result = Backtest.model_validate(await jobs.get_result(*visit.context, job.id))
        job = job.model_copy(update={"result": result})
    return await visit.page("job.html", job=job)


@pages.post("/console/jobs/{id}/cancel", "read", form=show_job)
async def cancel_job(visit: Visit) -> Response:
    job = await jobs.cancel_job(*visit.context, visit.part("id"))
    return redirect(f"/console/jobs/{job.id}")


@pages.get("/console/batches/{id}.csv", "read")
async def download_batch(visit: Visit) -> Response:
    table = await pipeline.get_batch(*visit.context, visit.part("id"), "csv")
    return body_response(table, "text/csv", "whyphi-batch.csv")
