"""Erasure reaches into open jobs. Their other rows carry on."""

from collections.abc import Sequence

from sqlalchemy import Connection, select, update

from whyphi.jobs import job_store
from whyphi.jobs.pieces import LINK_BYTES, Piece, links_of
from whyphi.records.acts import record_act
from whyphi.records.erasure import ERASED_ROW, free_keys
from whyphi.records.record import IdHasher
from whyphi.records.search import StoredRow
from whyphi.records.storing import StillStoring
from whyphi.schemas.errors import Conflict
from whyphi.schemas.keys import Caller
from whyphi.store.ids import request_id_of, row_id
from whyphi.store.tables import holds, job_parts, jobs


def erase_from_jobs(
    connection: Connection,
    caller: Caller,
    hasher: IdHasher,
    link: bytes | None,
    record_ids: Sequence[str],
) -> int:
    """Remove the rows that have this subject's or decision's hash, that became these records, or
    that derive from them. Returns how many of them were still to become records.
    """
    job_store.wipe(connection, job_store.IS_LEFT_OVER)
    wanted = {each for each in (link, *(hasher(b"record", r) for r in record_ids)) if each}
    recorded, requests = set(record_ids), set(map(request_id_of, record_ids))
    count = 0
    for job in connection.execute(select(jobs).where(job_store.IS_OPEN)).all():
        waiting: list[int] = []
        for position, first_row in _suspects(connection, job, wanted, job.id in requests):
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


def _suspects(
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
    if job.kind != "batch":
        job_store.end(connection, job.id, "cancelled", ERASED_ROW.problem())
    else:
        if job.rows_done in erased_rows:
            job_store.wipe(connection, job_store.parts_of(job.id, "sums"))
        free_keys(connection, [job.id])
        connection.execute(update(jobs).filter_by(id=job.id).values(epoch=jobs.c.epoch + 1))
