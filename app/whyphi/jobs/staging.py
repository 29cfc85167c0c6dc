"""A request becomes a job. Its rows are stored piece by piece, and then it is accepted."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import orjson
from sqlalchemy import delete, insert
from sqlalchemy.exc import IntegrityError

from whyphi.audit.issuing import Chunk
from whyphi.audit.recorder import AlreadyRecorded
from whyphi.audit.records import IdHasher, Record, insert_records
from whyphi.audit.storing import require_parents
from whyphi.explain.answers import Inquiry
from whyphi.jobs import ledger
from whyphi.jobs.briefs import Brief
from whyphi.jobs.limits import Bill
from whyphi.jobs.pieces import Piece
from whyphi.jobs.settings import JobSettings
from whyphi.schemas.errors import Conflict, Overloaded, Unavailable
from whyphi.schemas.explanations import ModelLabel
from whyphi.schemas.keys import Caller
from whyphi.store.database import Database
from whyphi.store.ids import new_id
from whyphi.store.tables import jobs

# A job whose next piece doesn't come within this time is taken to have lost its server.
_SECONDS_PER_PIECE = 120


class Staging:
    def __init__(
        self, database: Database, hasher: IdHasher, settings: JobSettings, inquiry: Inquiry
    ) -> None:
        self._database = database
        self._hasher = hasher
        self._most_open = settings.max_open_jobs
        self._parser = inquiry.engine.parser
        self._bill = Bill(inquiry, settings)

    def submit(
        self,
        caller: Caller,
        brief: Brief,
        chunks: Iterable[Chunk],
        request_records: Callable[[int], list[Record]],
    ) -> str:
        """The job's id. `request_records` takes the count of rows; they are stored with the job."""
        lease = ledger.Lease(brief.heading.get("id") or new_id(), epoch=0)
        self._begin(lease, caller, brief)
        try:
            for chunk in chunks:
                self._add(lease, chunk)
            with lease.write(self._database, **self._accepted(brief)) as connection:
                insert_records(connection, request_records(self._bill.rows))
        except BaseException as error:
            with suppress(Unavailable), self._database.write() as connection:
                connection.execute(delete(jobs).filter_by(id=lease.job_id, status="staging"))
            if isinstance(error, IntegrityError):
                raise AlreadyRecorded from None
            if isinstance(error, ledger.Superseded):
                detail = "This job stalled while it was being stored. Send it again."
                raise Conflict(detail, code="job_not_stored") from None
            raise
        return lease.job_id

    def _begin(self, lease: ledger.Lease, caller: Caller, brief: Brief) -> None:
        job = insert(jobs).values(
            id=lease.job_id,
            epoch=lease.epoch,
            kind=brief.kind,
            caller=caller.id,
            model=brief.version.name,
            label=brief.version.model_dump_json(include=set(ModelLabel.model_fields)),
            status="staging",
            lease_until=time.time() + _SECONDS_PER_PIECE,
            unit="rows",
            **dict.fromkeys(("rows", "rows_done", "done", "total"), 0),
        )
        data = orjson.dumps(brief.model_dump())
        with self._database.write() as connection:
            if ledger.count_open(connection) >= self._most_open:
                raise Overloaded(f"{self._most_open} jobs are unfinished. Try again later.")
            connection.execute(job)
            ledger.add_part(connection, lease.job_id, "brief", data)

    def _add(self, lease: ledger.Lease, chunk: Chunk) -> None:
        first_row, features = self._bill.rows, self._parser.features
        piece = Piece(
            chunk,
            self._bill.add(chunk.parsed),
            self._bill.grain,
            [place for place, feature in enumerate(features) if feature.type != "number"],
            len(self._parser.unseen),
        )
        data, links = piece.to_bytes(), piece.links(self._hasher)
        until = time.time() + _SECONDS_PER_PIECE
        with lease.write(self._database, lease_until=until) as connection:
            require_parents(connection, (asked.get("derived_from") for asked in chunk.asked))
            ledger.add_part(connection, lease.job_id, "rows", data, first_row, links)

    def _accepted(self, brief: Brief) -> dict[str, Any]:
        bill = self._bill
        evaluations = bill.split_evaluations or (0 if brief.kind == "batch" else bill.evaluations)
        return {
            "status": "queued",
            "lease_until": 0,
            "rows": bill.rows,
            "unit": "evaluations" if evaluations else "rows",
            "total": evaluations or bill.rows,
        }
