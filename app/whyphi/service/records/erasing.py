"""Erases a subject, a decision or a record, from the records and from open jobs; places holds."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, select, update

from whyphi.jobs import job_store
from whyphi.jobs.pieces import LINK_BYTES, Piece, links_of
from whyphi.jobs.spec import MANY_ROWS
from whyphi.records import erasure, search
from whyphi.records.acts import record_act
from whyphi.records.erasure import (
    ERASED_ROW,
    StillStoring,
    being_stored,
    erase,
    free_keys,
    wait_until_stored,
)
from whyphi.records.record import IdHasher
from whyphi.records.search import StoredRow
from whyphi.registry.reading import read_model
from whyphi.schemas.audit import Erasure, ErasureRequest, Hold, HoldList, HoldRequest
from whyphi.schemas.errors import Conflict
from whyphi.schemas.keys import Caller
from whyphi.service.core import Service, use_case
from whyphi.service.operations.restore import replaced_stores
from whyphi.store.ids import request_id_of, row_id
from whyphi.store.tables import has_hash, holds, job_parts, jobs, records

_ATTEMPTS = 5


@use_case("administer", "long")
def erase_records(service: Service, caller: Caller, request: ErasureRequest) -> Erasure:
    """Erase the records that match, and all that derives from them.

    It waits for the batches and jobs that are being stored, so that it reaches all their rows.
    """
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
    service.decisions.forget_erased()
    service.database.forget_history()
    return Erasure(erased=count, not_reached=_not_reached(service))


def _not_reached(service: Service) -> list[str]:
    """The places where erased data may remain."""
    places = [
        "Registered backgrounds, and models that embed training rows.",
        "Bundles that were exported, and answers that callers kept.",
        "Backups and snapshots of the store.",
    ]
    if not service.database.is_sqlite:
        places.append("PostgreSQL's write-ahead log, and freed space until it is reused.")
    if replaced := ", ".join(replaced_stores(service.settings.data_dir)):
        places.append(f"Stores that a restore set aside in the data directory: {replaced}.")
    return places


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
        return len(erased) + _erase_from_jobs(connection, caller, hasher, link, erased)


def _erase_from_jobs(
    connection: Connection,
    caller: Caller,
    hasher: IdHasher,
    link: bytes | None,
    record_ids: Sequence[str],
) -> int:
    """Remove rows from open jobs, and return how many of them were still to become records.

    They are the rows whose subject or decision has the hash `link`, that became these records, or
    that derive from them. A batch's other rows carry on.
    """
    job_store.wipe(connection, job_store.IS_LEFT_OVER)
    wanted = {each for each in (link, *(hasher(b"record", r) for r in record_ids)) if each}
    recorded, requests = set(record_ids), set(map(request_id_of, record_ids))
    count = 0
    for job in connection.execute(select(jobs).where(job_store.IS_OPEN)).all():
        waiting: list[int] = []
        for position, first_row in _candidate_pieces(connection, job, wanted, job.id in requests):
            this_part = job_parts.c.position == position
            piece = Piece.from_bytes(
                connection.execute(select(job_parts).where(this_part)).one().data
            )
            links = [links_of(asked, hasher) for asked in piece.chunk.asked]
            rows = {
                row
                for row in range(piece.size)
                if wanted & links[row] or row_id(job.id, first_row + row) in recorded
            }
            if not rows:
                continue
            if job.status == "staging":
                raise StillStoring
            _check_holds(connection, job, set().union(*(links[row] for row in rows)))
            # Written anew, since a row that is changed in place may leave a copy in the file.
            piece = piece.without(rows)
            job_store.wipe(connection, this_part)
            data = piece.to_bytes()
            job_store.add_part(connection, job.id, "rows", data, first_row, piece.links(hasher))
            waiting += [first_row + row for row in rows if first_row + row >= job.rows_done]
        if waiting:
            _interrupt(connection, job, waiting)
            record_act(connection, caller, "job.rows_erased", None, job=job.id, rows=len(waiting))
            count += 0 if job.kind == "replay" else len(waiting)
    return count


def _candidate_pieces(
    connection: Connection, job: StoredRow, wanted: set[bytes], has_erased_records: bool
) -> list[tuple[int, int]]:
    """The position and first row of each piece that may hold a row to erase."""
    pieces = select(job_parts.c.position, job_parts.c.first_row, job_parts.c.links)
    return [
        (position, first_row)
        for position, first_row, links in connection.execute(
            pieces.where(job_store.parts_of(job.id, "rows"))
        )
        if (has_erased_records and first_row < job.rows_done)
        or not wanted.isdisjoint(
            links[start : start + LINK_BYTES] for start in range(0, len(links), LINK_BYTES)
        )
    ]


def _check_holds(connection: Connection, job: StoredRow, links: set[bytes]) -> None:
    for hold in connection.execute(select(holds)).all():
        if hold.model == job.model or links & {hold.subject_hash, hold.decision_hash}:
            detail = f"A legal hold covers rows of the job {job.id}, so nothing was erased."
            raise Conflict(detail, code="legal_hold")


def _interrupt(connection: Connection, job: StoredRow, erased_rows: list[int]) -> None:
    """See that nothing computed from these rows is kept, or stored from now on."""
    if job.kind not in MANY_ROWS:
        job_store.end(connection, job.id, "cancelled", ERASED_ROW.problem())
    else:
        if job.rows_done in erased_rows:
            job_store.wipe(connection, job_store.parts_of(job.id, "sums"))
        free_keys(connection, [job.id])
        connection.execute(update(jobs).filter_by(id=job.id).values(epoch=jobs.c.epoch + 1))


@use_case("administer")
def place_hold(service: Service, caller: Caller, request: HoldRequest) -> Hold:
    caller.require_model(None)
    with service.database.write() as connection:
        if request.model is not None:
            read_model(connection, request.model)
        hold = erasure.place_hold(connection, request, service.hasher)
        record_act(connection, caller, "hold.placed", hold.model, hold=hold.id, scope=hold.scope)
    return hold


@use_case("administer")
def release_hold(service: Service, caller: Caller, hold_id: str) -> None:
    caller.require_model(None)
    with service.database.write() as connection:
        erasure.release_hold(connection, hold_id)
        record_act(connection, caller, "hold.released", None, hold=hold_id)


@use_case("audit")
def list_holds(service: Service, caller: Caller) -> HoldList:
    with service.database.read() as connection:
        placed = erasure.list_holds(connection)
    return HoldList(items=[hold for hold in placed if caller.reaches(hold.model)])
