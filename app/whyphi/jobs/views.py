"""Jobs as their callers see them. Results are read from the records, which are their only copy."""

from typing import Any

import orjson
from sqlalchemy import ColumnElement, select

from whyphi.cohorts import backtest
from whyphi.jobs.job_store import VERIFICATION
from whyphi.records.batches import read_answer, read_pieces, render_batch
from whyphi.records.erasure import ERASED_ROW
from whyphi.records.issuing import RequestMetadata
from whyphi.records.search import StoredRow
from whyphi.schemas.errors import Conflict, NotFound
from whyphi.schemas.jobs import JobSearch
from whyphi.schemas.keys import Caller
from whyphi.store.database import Database
from whyphi.store.ids import created_at
from whyphi.store.tables import OPEN_STATUSES, jobs, keys, records

JobData = dict[str, Any]
"""A `Job`, whose result is spelt exactly as it was recorded."""

_ROWS_IN_A_RESULT = 1000
# The first admin key has no row in `keys`, and its id is its name.
_JOBS = select(jobs, keys.c.caller.label("key")).outerjoin(keys, keys.c.id == jobs.c.caller)


def find(database: Database, job_id: str, caller: Caller) -> StoredRow:
    """A job by its id. One that the caller may not read is reported as not found."""
    with database.read() as connection:
        job = connection.execute(_JOBS.where(jobs.c.id == job_id, *_readable(caller))).first()
    if job is None:
        raise NotFound(f"There is no job {job_id} that this key may read.", code="job_not_found")
    return job


def lookup(database: Database, request_id: str) -> StoredRow | None:
    """The job that a request became, if it did."""
    with database.read() as connection:
        return connection.execute(_JOBS.where(jobs.c.id == request_id)).first()


def matching(wanted: JobSearch, caller: Caller) -> list[ColumnElement[bool]]:
    """The conditions for the jobs that fit a search and that the caller may read."""
    given = wanted.model_dump(include={"status", "model"}, exclude_none=True)
    return [*_readable(caller), *(jobs.c[key] == value for key, value in given.items())]


def search(database: Database, wanted: JobSearch, caller: Caller) -> dict[str, Any]:
    """A `JobPage`, newest first."""
    query = _JOBS.where(*matching(wanted, caller))
    if wanted.cursor is not None:
        query = query.where(jobs.c.id < wanted.cursor)
    with database.read() as connection:
        found = connection.execute(query.order_by(jobs.c.id.desc()).limit(wanted.limit + 1)).all()
    return {
        "items": [describe(database, job, with_result=False) for job in found[: wanted.limit]],
        "next_cursor": found[-2].id if len(found) > wanted.limit else None,
    }


def describe(database: Database, job: StoredRow, *, with_result: bool = True) -> JobData:
    result: dict[str, Any] | None = None
    error = job.error and orjson.loads(job.error)
    if job.status == "failed" and error is None:
        error = read_result(database, job)["error"]  # it may quote the row, so it is a record
    elif job.status == "succeeded" and with_result and job.rows <= _ROWS_IN_A_RESULT:
        found = read_result(database, job)
        result, error = (None, found["error"]) if "error" in found else (found, None)
    counts = {"total": job.rows, "recorded": job.rows_done, "failed": job.rows_failed}
    return {
        "id": job.id,
        "kind": job.kind,
        "created_at": created_at(job.id),
        "model": orjson.loads(job.label),
        "status": job.status,
        "caller": {
            "id": job.caller,
            "name": orjson.loads(job.key)["name"] if job.key else job.caller,
        },
        "rows": counts if job.kind == "batch" else None,
        "progress": {key: getattr(job, key) for key in ("done", "total", "unit", "seconds_left")},
        "result": result,
        "error": error,
    }


def rows_recorded(database: Database, batch_id: str) -> int | None:
    """All of a batch's rows, unless its job ended early. None if it was not a job."""
    job = lookup(database, batch_id)
    if job is None:
        return None
    check_ended(job)
    count: int = job.rows_done
    return count


def check_ended(job: StoredRow) -> None:
    if job.status in OPEN_STATUSES:
        detail = f"The job is still {job.status}. Wait for it with GET /jobs/{job.id}?wait=60."
        raise Conflict(detail, code="job_not_finished")


def read_result(database: Database, job: StoredRow) -> dict[str, Any]:
    if job.kind == "backtest":
        return backtest.read_result(database, job.id, job.model, job.rows).model_dump()
    if job.kind in ("explanation", "recourse"):
        return dict(read_answer(database, job.id))
    if job.kind == "replay":
        return dict(orjson.loads(job.replay))
    with database.read() as connection:
        payload = connection.scalar(select(records.c.payload).filter_by(id=job.id))
    if payload is None:
        return {"error": ERASED_ROW.problem().model_dump()}
    metadata = RequestMetadata(**orjson.loads(payload)["heading"])
    rendered = render_batch(metadata, read_pieces(database, metadata, job.rows), "json")
    return dict(orjson.loads(b"".join(rendered)))


def _readable(caller: Caller) -> list[ColumnElement[bool]]:
    conditions, is_verification = [jobs.c.status != "staging"], jobs.c.kind == VERIFICATION
    if not caller.can("audit"):
        conditions.append(~is_verification)
    if caller.models is not None:
        conditions.append(jobs.c.model.in_(caller.models) | is_verification)
    if not caller.can("investigate"):
        conditions.append(jobs.c.caller == caller.id)
    return conditions
