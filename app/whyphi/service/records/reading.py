"""Reading, searching and replaying records."""

from typing import Any

from whyphi.audit.replay import Evidence, compare, restate, unavailable
from whyphi.explain.cost import estimate_cost
from whyphi.jobs.spec import ReplaySpec
from whyphi.records import search
from whyphi.records.issuing import Chunk
from whyphi.registry.reading import read_catalogue, read_model
from whyphi.registry.resolve import find_version
from whyphi.schemas.errors import WhyphiError
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import RecordSearch, Replay
from whyphi.service.core import Service, use_case
from whyphi.service.explain import jobs
from whyphi.service.explain.pipeline import fits_inline


@use_case("read")
def get_record(service: Service, caller: Caller, record_id: str) -> dict[str, Any]:
    """An `ExplanationRecord` or a `RefusalRecord`."""
    with service.database.read() as connection:
        return search.read_record(connection, search.find(connection, record_id, caller))


@use_case("read")
def search_records(service: Service, caller: Caller, wanted: RecordSearch) -> dict[str, Any]:
    """A `RecordPage`."""
    if wanted.model is not None:
        caller.require_model(wanted.model)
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
        engine, plan = restate(evidence, service.cache)
        parsed = engine.parser.parse([record["values"]])
        if not prefer_job and fits_inline(estimate_cost(engine, plan, parsed)):
            return compare(evidence, engine.explain(plan, parsed), engine)
    except WhyphiError as error:
        return unavailable(error.detail)
    # As if derived from the record, so that erasing the record reaches the job.
    chunk = Chunk(parsed, [{"derived_from": record_id}])
    return jobs.submit(service, caller, ReplaySpec(**evidence._asdict()), engine, plan, [chunk])
