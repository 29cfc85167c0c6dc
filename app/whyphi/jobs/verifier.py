"""Verifies the chain as a job.

It runs on a thread of the server, because workers can't reach the store. The store is what is being
checked, so the job's state and its result are signed before they are kept there.
"""

import logging
import secrets
import time
from contextlib import suppress
from threading import Event

from sqlalchemy import insert

from whyphi.audit.sealer import Sealer
from whyphi.audit.verification import Walk, WalkState
from whyphi.jobs import job_store
from whyphi.jobs.runs import Forecast
from whyphi.jobs.settings import JobSettings
from whyphi.jobs.worker import FAULT, trace_of
from whyphi.records.record import IdHasher
from whyphi.records.search import StoredRow
from whyphi.schemas.audit import Verification
from whyphi.schemas.errors import Conflict, Unavailable
from whyphi.schemas.keys import Caller
from whyphi.store.database import Database
from whyphi.store.ids import new_id, request_id_of, row_id
from whyphi.store.tables import jobs

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.25  # also how soon a cancellation is noticed
_SAVE_SECONDS = 10.0  # the most work that a crash repeats


def is_verification(job_id: str) -> bool:
    """Every other job has the id of a request.

    The stored kind can't be asked: with another, a result would be shown without its signature.
    """
    return request_id_of(job_id) != job_id


class Verifier:
    """Runs verifications one at a time. One thread calls `run_next`."""

    def __init__(
        self, database: Database, hasher: IdHasher, sealer: Sealer, settings: JobSettings
    ) -> None:
        self._database = database
        self._hasher = hasher
        self._sealer = sealer
        self._settings = settings
        self._name = secrets.token_hex(8)
        self._leases = job_store.LeaseTimer(settings.job_lease_seconds)

    def submit(self, caller: Caller, state: WalkState) -> str:
        """Store a job, and return its id. This server has the first claim on it."""
        job_id = row_id(new_id(), 0)
        job = insert(jobs).values(
            id=job_id,
            kind=job_store.VERIFICATION,
            caller=caller.id,
            model="",
            label="null",
            status="queued",
            holder=self._name,
            lease_until=self._lease_end(),
            unit="records",
            total=state.total,
            replay=self._signed(job_id, "state", state.to_text()),
            **dict.fromkeys(("epoch", "rows", "rows_done", "done"), 0),
        )
        with self._database.write() as connection:
            job_store.require_slot(connection, caller.id, self._settings.max_open_jobs)
            connection.execute(job)
        return job_id

    def read_result(self, job: StoredRow) -> Verification:
        return Verification.model_validate_json(self._checked(job, "result"))

    def run_next(self, until: Event) -> None:
        """Work on the oldest free job, if there is one, until it ends or `until` is set."""
        name, seconds = self._name, self._settings.job_lease_seconds
        accepted = job_store.accepted_jobs(self._database, verifications=True)
        lapsed = self._leases.lapsed(accepted)
        for waiting in accepted:
            is_free = waiting.holder == name or waiting.id in lapsed
            if is_free and (job := job_store.claim(self._database, waiting, name, seconds)):
                with suppress(job_store.Superseded):
                    self._run(job, until)
                return

    def _run(self, job: StoredRow, until: Event) -> None:
        lease = job_store.Lease(job.id, job.epoch)
        try:
            self._walk(lease, WalkState.from_text(self._checked(job, "state")), until)
        except (job_store.Superseded, Unavailable):
            raise  # it has ended, or it resumes once the store is back
        except Exception as error:
            logger.error("The job %s failed:\n%s", job.id, trace_of(error))
            problem = error.problem() if isinstance(error, Conflict) else FAULT
            with lease.write(self._database) as connection:
                job_store.end(connection, job.id, "failed", problem)

    def _walk(self, lease: job_store.Lease, state: WalkState, until: Event) -> None:
        walk = Walk(self._database, self._hasher, self._sealer.public_keys, state)
        forecast, report_at, save_at = Forecast(), 0.0, time.monotonic() + _SAVE_SECONDS
        for _ in walk.steps():
            is_stopping, now = until.is_set(), time.monotonic()
            if now < report_at and not is_stopping:
                continue
            changes = {
                "status": "running",
                "done": state.done,
                "seconds_left": forecast.seconds_left(state.done, state.total),
                "lease_until": 0 if is_stopping else self._lease_end(),
            }
            if is_stopping or now >= save_at:
                changes["replay"] = self._signed(lease.job_id, "state", state.to_text())
                save_at = now + _SAVE_SECONDS
            with lease.write(self._database, alone=False, **changes):
                pass
            if is_stopping:
                return
            report_at = time.monotonic() + _PROGRESS_SECONDS
        result = self._signed(lease.job_id, "result", walk.result().model_dump_json())
        with lease.write(self._database) as connection:
            job_store.end(connection, lease.job_id, "succeeded", replay=result)

    def _lease_end(self) -> float:
        return time.time() + self._settings.job_lease_seconds

    def _signed(self, job_id: str, what: str, text: str) -> str:
        return f"{self._sealer.sign(_statement(job_id, what, text)).hex()} {text}"

    def _checked(self, job: StoredRow, what: str) -> str:
        """The text that `_signed` stored for this job. It raises unless a trusted key signed it."""
        signature, _, text = str(job.replay).partition(" ")
        with suppress(ValueError):
            if self._sealer.has_signed(_statement(job.id, what, text), bytes.fromhex(signature)):
                return text
        raise Conflict(
            f"No key that this server trusts signed the {what} of this verification. It was "
            "altered in the store, or another replica has a newer signing key. Verify again.",
            code="verification_untrusted",
        )


def _statement(job_id: str, what: str, text: str) -> bytes:
    return f"whyphi verification 1 {job_id} {what} {text}".encode()
