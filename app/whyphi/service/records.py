"""Reading, searching and replaying records."""

from typing import Any

from whyphi.audit import search
from whyphi.audit.issuing import Chunk
from whyphi.audit.replay import Evidence, compare, restate, unavailable
from whyphi.jobs.briefs import Brief
from whyphi.jobs.limits import fits_inline
from whyphi.registry.reading import find_version, read_catalogue, read_model
from whyphi.schemas.errors import WhyphiError
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import RecordSearch, Replay
from whyphi.service import jobs
from whyphi.service.core import Service, require_model, use_case


@use_case("read")
def get_record(service: Service, caller: Caller, record_id: str) -> dict[str, Any]:
    """An `ExplanationRecord` or a `RefusalRecord`."""
    with service.database.read() as connection:
        return search.read_record(connection, search.find(connection, record_id, caller))


@use_case("read")
def search_records(service: Service, caller: Caller, wanted: RecordSearch) -> dict[str, Any]:
    """A `RecordPage`."""
    if wanted.model is not None:
        require_model(caller, wanted.model)
    with service.database.read() as connection:
        return search.search(connection, wanted, caller, service.hasher)


@use_case("investigate", "heavy")
def replay_record(
    service: Service, caller: Caller, record_id: str, *, prefer_job: bool = False
) -> Replay | Job:
    """A replay that is too large for one request becomes a job, as does any with `prefer_job`."""
    with service.database.read() as connection:
        row = search.find(connection, record_id, caller)
        if row.payload is None:
            return unavailable("The record's payload was erased.")
        if row.kind != "explanation":
            return unavailable("The request was refused, so there is no explanation to replay.")
        record = search.read_record(connection, row)
        version = find_version(read_model(connection, row.model), str(row.version))
        revision = record["catalogue_revision"]
        catalogue = revision and read_catalogue(connection, row.model, row.version, revision)
    evidence = Evidence(record, row.method, version, catalogue.catalogue if catalogue else None)
    try:
        inquiry, parsed = restate(evidence, service.cache)
        evaluations = inquiry.evaluations_needed(parsed.rows)
        if not prefer_job and fits_inline(inquiry, evaluations, rows=1):
            return compare(evidence, inquiry.answer(parsed)[0], inquiry)
    except WhyphiError as error:
        return unavailable(error.detail)
    brief = Brief(version=version, catalogue=evidence.catalogue, record=record, method=row.method)
    # As if derived from the record, so that erasing the record reaches the job.
    chunk = Chunk(parsed, [{"derived_from": record_id}])
    return jobs.submit(service, caller, brief, inquiry, [chunk])
