"""Claims open jobs from the store, and shares the pool's workers between their blocks."""

import fcntl
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from weakref import WeakKeyDictionary

from whyphi.jobs import job_store
from whyphi.jobs.pools import OVERDUE_SECONDS, LocalPool, Pool, WorkerDied
from whyphi.jobs.runs import Block, JobRun
from whyphi.jobs.settings import JobSettings
from whyphi.jobs.worker import FAULT, Outcome, WorkerConfig, trace_of
from whyphi.records.recorder import Recorder
from whyphi.schemas.errors import RemoteFailure, RemoteTimeout, Unavailable, WhyphiError
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database

logger = logging.getLogger(__name__)

_LOCK_FILE = "jobs.lock"
_CRASHES = 3
_REMOTE_FAILURES = 6  # with pauses of 1, 2, 4, 8 and 16 seconds
_BLOCKS_HELD_PER_WORKER = 4
_SPARE_WORKERS = 2  # beyond the pool's size, while blocks are overdue
# A block that nobody wants may finish within this time, which spares its worker a restart.
_GRACE_SECONDS = 0.75
_CRASHED = WhyphiError(
    "The same part of this job ended its worker repeatedly. The model may crash, or run out "
    "of memory, on a row or on a mixture of it and a background row.",
    code="worker_crashed",
).problem()


class Dispatcher:
    """One thread calls `turn` whenever `news` is set, and another calls `renew_leases`."""

    def __init__(
        self,
        database: Database,
        recorder: Recorder,
        data_dir: Path,
        settings: JobSettings,
        config: WorkerConfig,
        news: threading.Event,
    ) -> None:
        self._database = database
        self._recorder = recorder
        self._settings = settings
        self._config = config
        self._news = news
        self._name = secrets.token_hex(8)
        self._leases = job_store.LeaseTimer(settings.job_lease_seconds)
        self._lock_file = (data_dir / _LOCK_FILE).open("ab")
        self._pool: Pool | None = None
        self._runs: dict[str, JobRun] = {}
        self._out: dict[Future[Outcome], tuple[JobRun, Block]] = {}
        self._unwanted: dict[Future[Outcome], float] = {}  # each with the end of its grace
        self._sent_at: WeakKeyDictionary[Future[Outcome], float] = WeakKeyDictionary()

    def turn(self) -> None:
        if not self._leads():
            return
        self._follow_the_store()
        self._collect()
        self._send()  # first, so that the workers are busy while results are stored
        for run in list(self._runs.values()):
            with self._isolating_failures(run):
                if run.absorb():
                    self._news.set()
                elif failure := self._open_pool().failure:
                    logger.error("The job %s failed: %s", run.lease.job_id, failure.detail)
                    run.fail(failure)

    def renew_leases(self) -> None:
        if self._runs:
            until = time.time() + self._settings.job_lease_seconds
            job_store.renew(self._database, self._name, until)

    def close(self) -> None:
        """Jobs are left at their checkpoints, for any replica to take at once."""
        with self._lock_file:
            if self._pool is not None:
                self._pool.close()
                job_store.renew(self._database, self._name, 0)

    def _leads(self) -> bool:
        """Of the processes that share a data directory, and so a machine, one has the pool."""
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _follow_the_store(self) -> None:
        accepted = job_store.accepted_jobs(self._database)
        standing = {job_store.Lease(job.id, job.epoch) for job in accepted}
        for run in [run for run in self._runs.values() if run.lease not in standing]:
            self._drop(run)
        lapsed = self._leases.lapsed(accepted)
        for job in accepted:
            is_free = job.holder == self._name or job.id in lapsed
            # A replica that can't reach its workers leaves new jobs to the others.
            if is_free and job.id not in self._runs and self._can_settle_jobs():
                seconds = self._settings.job_lease_seconds
                if claimed := job_store.claim(self._database, job, self._name, seconds):
                    with suppress(job_store.Superseded):
                        self._runs[job.id] = JobRun(self._database, self._recorder, claimed)

    def _can_settle_jobs(self) -> bool:
        pool = self._open_pool()
        return bool(pool.size or pool.failure)

    def _open_pool(self) -> Pool:
        if self._pool is None:
            if self._settings.dask_address is None:
                self._pool = LocalPool(self._settings.job_workers, self._settings.job_niceness)
            else:
                from whyphi.jobs.dask_pool import DaskPool

                self._pool = DaskPool(self._settings)
        return self._pool

    def _collect(self) -> None:
        for future in [future for future in self._out if future.done()]:
            if future in self._out:  # or else its run has just been dropped
                run, block = self._out.pop(future)
                block.is_out = False
                with self._isolating_failures(run):
                    self._settle(run, block, future)
        for future, deadline in list(self._unwanted.items()):
            if future.done():
                del self._unwanted[future]
            elif time.monotonic() > deadline:
                self._open_pool().stop(future)

    def _settle(self, run: JobRun, block: Block, future: Future[Outcome]) -> None:
        if future.cancelled():
            return  # lost through no fault of its own, so it goes again
        if isinstance(future.exception(), WorkerDied):
            logger.warning("A worker died during the job %s", run.lease.job_id)
            block.crashes += 1
            if block.crashes >= _CRASHES:
                run.fail(_CRASHED)
            return
        outcome = future.result()
        if outcome.missing_file is not None:
            block.wanted_files.append(outcome.missing_file)
        elif outcome.failure is None:
            run.finish(block, outcome)
        else:
            if outcome.trace is not None:
                logger.error("The job %s failed in a worker:\n%s", run.lease.job_id, outcome.trace)
            block.not_before = time.monotonic() + 2**block.failures
            block.failures += 1
            may_pass = outcome.failure.status in (RemoteFailure.status, RemoteTimeout.status)
            if not may_pass or block.failures >= _REMOTE_FAILURES:
                run.fail(outcome.failure)

    def _send(self) -> None:
        """Give blocks to the free workers. A spare worker is only for a model that has no other."""
        wanting = list(self._runs.values())
        while wanting and (size := self._open_pool().size):
            shares = Counter(run for run, _ in self._out.values())
            calls, now = [*self._out, *self._unwanted], time.monotonic()
            overdue = sum(now - self._sent_at[call] > OVERDUE_SECONDS for call in calls)
            if len(calls) >= size:
                served = {run.model for run in shares}
                wanting = [run for run in wanting if run.model not in served]
            if not wanting or len(calls) >= size + min(overdue, _SPARE_WORKERS):
                return
            run = self._next_in_turn(wanting, shares)
            # Blocks that can't be made short leave a worker for the other jobs.
            long_blocks = sum(count for each, count in shares.items() if each.has_long_blocks)
            is_sent = False
            if not (run.has_long_blocks and shares[run] and long_blocks >= size - 1):
                with self._isolating_failures(run):
                    is_sent = self._send_one(run, size)
            if not is_sent:
                wanting.remove(run)

    def _next_in_turn(self, wanting: list[JobRun], shares: Counter[JobRun]) -> JobRun:
        """Choose a key, then one of its models, then one of that model's jobs.

        Each time it is the one that has the fewest workers, and then has waited the longest.
        """
        for group_of in map(attrgetter, ("caller", "model", "lease")):
            standing: dict[object, tuple[int, float]] = {}
            for run in self._runs.values():
                workers, last_turn = standing.get(group_of(run), (0, 0.0))
                standing[group_of(run)] = workers + shares[run], max(last_turn, run.last_turn)
            first = min(map(group_of, wanting), key=standing.__getitem__)
            wanting = [run for run in wanting if group_of(run) == first]
        return wanting[0]

    def _send_one(self, run: JobRun, workers: int) -> bool:
        block = run.next_block(_BLOCKS_HELD_PER_WORKER * workers)
        if block is None:
            return False
        # Dask blames all the blocks on a worker that dies, so suspects take turns.
        if block.crashes and any(other.crashes for _, other in self._out.values()):
            return False
        task = run.task(block, self._config)
        task.files = {sha256: get_blob(self._database, sha256) for sha256 in block.wanted_files}
        future = self._open_pool().submit(task)
        block.is_out = True
        self._out[future], self._sent_at[future] = (run, block), time.monotonic()
        future.add_done_callback(lambda _: self._news.set())
        return True

    @contextmanager
    def _isolating_failures(self, run: JobRun) -> Iterator[None]:
        """What goes wrong with one job stays with it. A dropped run resumes from its checkpoint."""
        try:
            yield
            if not run.has_ended:
                return
        except job_store.Superseded:
            pass
        except Exception as error:
            if not (isinstance(error, Unavailable) and error.code == Unavailable.code):
                logger.error("The job %s failed:\n%s", run.lease.job_id, trace_of(error))
                with suppress(job_store.Superseded, Unavailable):
                    run.fail(error.problem() if isinstance(error, Unavailable) else FAULT)
        self._drop(run)

    def _drop(self, run: JobRun) -> None:
        del self._runs[run.lease.job_id]
        for future in [future for future, (owner, _) in self._out.items() if owner is run]:
            del self._out[future]
            self._unwanted[future] = time.monotonic() + _GRACE_SECONDS
