"""Erasure, and the legal holds that stop it."""

from typing import Literal

from whyphi.audit import holds, search
from whyphi.audit.acts import record_act
from whyphi.audit.erasure import erase
from whyphi.jobs.erasure import erase_from_jobs
from whyphi.registry.reading import read_model
from whyphi.schemas.audit import Erasure, Hold, HoldList, HoldRequest
from whyphi.schemas.keys import Caller
from whyphi.service.core import Service, require_model, use_case
from whyphi.store.tables import has_hash, records

_NOT_REACHED = [
    "Registered backgrounds, and models that embed training rows.",
    "Bundles that were exported, and answers that callers kept.",
    "Backups and snapshots of the store.",
]
_NOT_REACHED_IN_POSTGRESQL = "PostgreSQL's write-ahead log, and freed space until it is reused."


@use_case("administer", "long")
def erase_records(
    service: Service, caller: Caller, scope: Literal["subject", "decision", "record"], which: str
) -> Erasure:
    require_model(caller, None)
    hasher = service.hasher
    link = {"subject": hasher.subject(which), "decision": hasher.decision(which)}.get(scope)
    condition = {
        "subject": has_hash("subject_hash", link),
        "decision": has_hash("decision_hash", link),
        "record": records.c.id == which,
    }[scope]
    with service.database.write() as connection:
        if scope == "record":
            search.find(connection, which, caller)
        erased = erase(connection, caller, condition, f"erasure of a {scope}")
        count = len(erased) + erase_from_jobs(connection, caller, hasher, link, erased)
    service.job_news.set()
    service.database.forget_history()
    in_postgresql = [] if service.database.is_sqlite else [_NOT_REACHED_IN_POSTGRESQL]
    return Erasure(erased=count, not_reached=_NOT_REACHED + in_postgresql)


@use_case("administer")
def place_hold(service: Service, caller: Caller, request: HoldRequest) -> Hold:
    require_model(caller, None)
    with service.database.write() as connection:
        if request.model is not None:
            read_model(connection, request.model)
        hold = holds.place_hold(connection, request, service.hasher)
        record_act(connection, caller, "hold.placed", hold.model, hold=hold.id, scope=hold.scope)
    return hold


@use_case("administer")
def release_hold(service: Service, caller: Caller, hold_id: str) -> None:
    require_model(caller, None)
    with service.database.write() as connection:
        holds.release_hold(connection, hold_id)
        record_act(connection, caller, "hold.released", None, hold=hold_id)


@use_case("audit")
def list_holds(service: Service, caller: Caller) -> HoldList:
    with service.database.read() as connection:
        placed = holds.list_holds(connection)
    return HoldList(items=[hold for hold in placed if caller.reaches(hold.model)])
