"""Reading, searching and replaying records."""

from typing import Any

from whyphi.audit import search
from whyphi.audit.replay import Evidence, replay, unavailable
from whyphi.registry.reading import find_version, read_catalogue, read_model
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import RecordSearch, Replay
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
def replay_record(service: Service, caller: Caller, record_id: str) -> Replay:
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
    return replay(evidence, service.cache)
