"""A request becomes a job. Its rows are stored piece by piece, and then it is accepted."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy import delete, insert
from sqlalchemy.exc import IntegrityError

from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.jobs import job_store
from whyphi.jobs.limits import JobCost
from whyphi.jobs.pieces import Piece
from whyphi.jobs.settings import JobSettings
from whyphi.jobs.spec import JobSpec, write_spec
from whyphi.records.issuing import Chunk
from whyphi.records.record import IdHasher, Record, insert_records
from whyphi.records.recorder import AlreadyRecorded
from whyphi.records.storing import require_parents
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
        self,
        database: Database,
        hasher: IdHasher,
        settings: JobSettings,
        engine: Engine,
        plan: Plan,
    ) -> None:
        self._database = database
        self._hasher = hasher
        self._most_open = settings.max_open_jobs
        self._parser = engine.parser
        self._cost = JobCost(engine, plan, settings)

    def submit(
        self,
        caller: Caller,
        spec: JobSpec,
        chunks: Iterable[Chunk],
        request_records: Callable[[int], list[Record]],
    ) -> str:
        """The job's id. `request_records` takes the count of rows; they are stored with the job."""
        lease = job_store.Lease(new_id() if spec.kind == "replay" else spec.metadata.id, epoch=0)
        self._begin(lease, caller, spec)
        try:
            for chunk in chunks:
                self._add(lease, chunk)
            with lease.write(self._database, **self._accepted(spec)) as connection:
                insert_records(connection, request_records(self._cost.rows))
        except BaseException as error:
            with suppress(Unavailable), self._database.write() as connection:
                connection.execute(delete(jobs).filter_by(id=lease.job_id, status="staging"))
            if isinstance(error, IntegrityError):
                raise AlreadyRecorded from None
            if isinstance(error, job_store.Superseded):
                detail = "This job stalled while it was being stored. Send it again."
                raise Conflict(detail, code="job_not_stored") from None
            raise
        return lease.job_id

    def _begin(self, lease: job_store.Lease, caller: Caller, spec: JobSpec) -> None:
        job = insert(jobs).values(
            id=lease.job_id,
            epoch=lease.epoch,
            kind=spec.kind,
            caller=caller.id,
            model=spec.version.name,
            label=spec.version.model_dump_json(include=set(ModelLabel.model_fields)),
            status="staging",
            lease_until=time.time() + _SECONDS_PER_PIECE,
            unit="rows",
            **dict.fromkeys(("rows", "rows_done", "done", "total"), 0),
        )
        data = write_spec(spec)
        with self._database.write() as connection:
            if job_store.count_open(connection) >= self._most_open:
                raise Overloaded(f"{self._most_open} jobs are unfinished. Try again later.")
            connection.execute(job)
            job_store.add_part(connection, lease.job_id, "brief", data)

    def _add(self, lease: job_store.Lease, chunk: Chunk) -> None:
        first_row, features = self._cost.rows, self._parser.features
        piece = Piece(
            chunk,
            self._cost.add(chunk.parsed),
            self._cost.grain,
            [place for place, feature in enumerate(features) if feature.type != "number"],
            len(self._parser.unseen),
        )
        data, links = piece.to_bytes(), piece.links(self._hasher)
        until = time.time() + _SECONDS_PER_PIECE
        with lease.write(self._database, lease_until=until) as connection:
            require_parents(connection, (asked.get("derived_from") for asked in chunk.asked))
            job_store.add_part(connection, lease.job_id, "rows", data, first_row, links)

    def _accepted(self, spec: JobSpec) -> dict[str, Any]:
        cost = self._cost
        evaluations = cost.split_evaluations or (0 if spec.kind == "batch" else cost.evaluations)
        return {
            "status": "queued",
            "lease_until": 0,
            "rows": cost.rows,
            "unit": "evaluations" if evaluations else "rows",
            "total": evaluations or cost.rows,
        }
