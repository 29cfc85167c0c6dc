"""Turns a request into a job: checks its cost, stores its rows piece by piece, and accepts it."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy import delete, insert
from sqlalchemy.exc import IntegrityError

from whyphi.explain.cost import evaluations_by_row, evaluations_per_second, tree_seconds_per_row
from whyphi.explain.engine import Engine
from whyphi.explain.methods import RECIPES
from whyphi.explain.plan import Plan, estimator_for, fitting_methods
from whyphi.jobs import job_store
from whyphi.jobs.pieces import Piece
from whyphi.jobs.settings import JobSettings
from whyphi.jobs.spec import MANY_ROWS, JobSpec, write_spec
from whyphi.records.issuing import Chunk
from whyphi.records.record import IdHasher, Record, insert_records
from whyphi.records.recorder import AlreadyRecorded, require_parents
from whyphi.schemas.errors import Conflict, TooLarge, Unavailable
from whyphi.schemas.explanations import ModelLabel
from whyphi.schemas.keys import Caller
from whyphi.store.database import Database
from whyphi.store.ids import MAX_ROWS, new_id
from whyphi.store.tables import jobs
from whyphi.tables.rows import ParsedRows

# All in the rough seconds of one core that `explain.cost` works out.
_WHOLE_ROW_SECONDS = 0.2  # a row that takes longer is split, if it is enumerated
UNSPLIT_ROW_SECONDS = 100
_GRAIN_SECONDS = 0.025


class JobCost:
    """Adds up a job's cost as its rows arrive, and refuses it as soon as that passes a limit."""

    def __init__(self, engine: Engine, plan: Plan, settings: JobSettings) -> None:
        self._engine, self._plan = engine, plan
        self._settings = settings
        self._per_second = evaluations_per_second(engine, plan)
        self._seconds_per_row = tree_seconds_per_row(engine, plan)
        # A power of two, in which forests share the most work.
        self.grain = 1 << max(int(self._per_second * _GRAIN_SECONDS).bit_length() - 1, 0)
        self.rows = self.evaluations = self.split_evaluations = 0

    def add(self, parsed: ParsedRows) -> dict[int, list[int]]:
        """Count more rows. Returns those to split, with their hybrids for each part of the plan."""
        engine, plans = self._engine, self._plan.parts
        splits: dict[int, list[int]] = {}
        for place, plan in enumerate(plans):
            for row, count in enumerate(evaluations_by_row(engine, plan, parsed)):
                if row in parsed.errors:
                    continue
                self.evaluations += count
                if plan.choice.method != "exact":
                    self._check_unsplit(count)
                elif count > _WHOLE_ROW_SECONDS * self._per_second:
                    splits.setdefault(row, [0] * len(plans))[place] = count
                    self.split_evaluations += count
        self.rows += len(parsed.rows.values)
        self._check_total()
        return splits

    def _check_unsplit(self, evaluations: int) -> None:
        most = UNSPLIT_ROW_SECONDS * self._per_second
        if evaluations > most:
            raise TooLarge(
                f"A row takes up to {evaluations:,} model evaluations, and only 'exact' can be "
                f"shared between workers. Set max_evaluations to {most:,} or less, or use 'exact'.",
                code="too_costly",
            )

    def _check_total(self) -> None:
        if self.rows > MAX_ROWS:
            raise TooLarge(f"A batch has at most {MAX_ROWS:,} rows. Send it in parts.")
        seconds = 3600 * self._settings.max_job_hours * self._settings.job_workers
        if self.rows * self._seconds_per_row > seconds:
            most = int(seconds / self._seconds_per_row)
            detail = f"A job takes at most {most:,} rows of this forest. Send them in parts."
            raise TooLarge(detail, code="too_costly")
        most = int(seconds * self._per_second)
        if self.evaluations > most:
            subject = "This takes" if self.rows == 1 else f"The first {self.rows:,} rows take"
            raise TooLarge(
                f"{subject} {self.evaluations:,} model evaluations, and a job may take {most:,} "
                f"(the setting max_job_hours). {self._advice()}",
                code="too_costly",
            )

    def _advice(self) -> str:
        engine, plan = self._engine, self._plan
        if plan.choice.method != "exact":
            return "Send fewer rows, or lower max_evaluations."
        context = engine.prepared(plan.scale).context(0)
        for method in fitting_methods(context):
            if method != "exact" and RECIPES[method].kind == "exact":
                return f"Use the explainer {method!r}, which is also exact."
        estimator = estimator_for(context, engine.budgets[plan.scale])
        return f"Use the explainer {estimator!r}, which estimates the values and states its error."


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
            lease_until=time.time() + job_store.SECONDS_PER_PIECE,
            unit="rows",
            **dict.fromkeys(("rows", "rows_done", "done", "total"), 0),
        )
        data = write_spec(spec)
        with self._database.write() as connection:
            job_store.require_slot(connection, caller.id, self._most_open)
            connection.execute(job)
            job_store.add_part(connection, lease.job_id, job_store.SPEC, data)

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
        until = time.time() + job_store.SECONDS_PER_PIECE
        with lease.write(self._database, alone=False, lease_until=until) as connection:
            require_parents(connection, (asked.get("derived_from") for asked in chunk.asked))
            job_store.add_part(connection, lease.job_id, "rows", data, first_row, links)

    def _accepted(self, spec: JobSpec) -> dict[str, Any]:
        cost = self._cost
        evaluations = cost.split_evaluations or (0 if spec.kind in MANY_ROWS else cost.evaluations)
        evaluations = spec.question.max_evaluations if spec.question else evaluations
        return {
            "status": "queued",
            "lease_until": 0,
            "rows": cost.rows,
            "unit": "evaluations" if evaluations else "rows",
            "total": evaluations or cost.rows,
        }
