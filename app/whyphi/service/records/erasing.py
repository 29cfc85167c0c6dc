"""Erasure, and the legal holds that stop it."""

from contextlib import suppress

from whyphi.jobs.erasure import erase_from_jobs
from whyphi.records import holds, search
from whyphi.records.acts import record_act
from whyphi.records.erasure import erase
from whyphi.records.storing import StillStoring, being_stored, wait_until_stored
from whyphi.registry.reading import read_model
from whyphi.schemas.audit import Erasure, ErasureRequest, Hold, HoldList, HoldRequest
from whyphi.schemas.errors import Conflict
from whyphi.schemas.keys import Caller
from whyphi.service.core import Service, use_case
from whyphi.store.ids import request_id_of
from whyphi.store.tables import has_hash, records

_ATTEMPTS = 5
_NOT_REACHED = [
    "Registered backgrounds, and models that embed training rows.",
    "Bundles that were exported, and answers that callers kept.",
    "Backups and snapshots of the store.",
]
_NOT_REACHED_IN_POSTGRESQL = "PostgreSQL's write-ahead log, and freed space until it is reused."


@use_case("administer", "long")
def erase_records(service: Service, caller: Caller, request: ErasureRequest) -> Erasure:
    """Also reaches every row of the batches and jobs that were being stored when it was called."""
    caller.require_model(None)
    for _ in range(_ATTEMPTS):
        with service.database.read() as connection:
            under_way = being_stored(connection)
        wait_until_stored(service.database, under_way)
        with suppress(StillStoring):
            count = _erase_now(service, caller, request)
            break
    else:
        raise Conflict(
            "New batches keep bringing rows with this id, so nothing was erased. Stop them first.",
            code="still_arriving",
        )
    service.job_news.set()
    service.database.forget_history()
    in_postgresql = [] if service.database.is_sqlite else [_NOT_REACHED_IN_POSTGRESQL]
    return Erasure(erased=count, not_reached=_NOT_REACHED + in_postgresql)


def _erase_now(service: Service, caller: Caller, request: ErasureRequest) -> int:
    hasher = service.hasher
    link = hasher.subject(request.subject_id) or hasher.decision(request.decision_id)
    with service.database.write() as connection:
        if request.record_id is not None:
            search.find(connection, request.record_id, caller)
            scope, condition = "record", records.c.id == request.record_id
        else:
            scope = "subject" if request.subject_id else "decision"
            condition = has_hash(f"{scope}_hash", link)
        erased = erase(connection, caller, condition, f"erasure of a {scope}")
        if not being_stored(connection).keys().isdisjoint(map(request_id_of, erased)):
            raise StillStoring
        return len(erased) + erase_from_jobs(connection, caller, hasher, link, erased)


@use_case("administer")
def place_hold(service: Service, caller: Caller, request: HoldRequest) -> Hold:
    caller.require_model(None)
    with service.database.write() as connection:
        if request.model is not None:
            read_model(connection, request.model)
        hold = holds.place_hold(connection, request, service.hasher)
        record_act(connection, caller, "hold.placed", hold.model, hold=hold.id, scope=hold.scope)
    return hold


@use_case("administer")
def release_hold(service: Service, caller: Caller, hold_id: str) -> None:
    caller.require_model(None)
    with service.database.write() as connection:
        holds.release_hold(connection, hold_id)
        record_act(connection, caller, "hold.released", None, hold=hold_id)


@use_case("audit")
def list_holds(service: Service, caller: Caller) -> HoldList:
    with service.database.read() as connection:
        placed = holds.list_holds(connection)
    return HoldList(items=[hold for hold in placed if caller.reaches(hold.model)])
