"""Blocks run on an existing Dask cluster. It may come, go and change size at any time."""

import logging
import os
import threading
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from distributed import Client, KilledWorker, Security, get_worker, secede
from threadpoolctl import threadpool_limits

from whyphi.jobs.pools import OVERDUE_SECONDS, relay
from whyphi.jobs.settings import JobSettings
from whyphi.jobs.worker import Outcome, Task, forget_models, run_block
from whyphi.schemas.errors import Problem, Unavailable

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 5
_LOOK_SECONDS = 1
# For a worker that is paused and runs nothing, and so is unlikely to free memory by itself:
_RECALL_SECONDS = 5  # after which its blocks go to other workers
_GIVE_UP_SECONDS = 60  # after which jobs fail, if every worker is so
_USABLE_MEMORY = 0.7  # of a worker's limit. By default Dask pauses it at 0.8
_LIBRARY_BYTES = 400 * 2**20  # what a worker takes before it has any model
_LEAST_CACHE_BYTES = 16 * 2**20
_OUT_OF_MEMORY = Unavailable(
    "Every Dask worker is paused for want of memory. The operator can restart them with a higher "
    "--memory-limit. Then send the request again.",
    code="workers_out_of_memory",
).problem()


class DaskPool:
    def __init__(self, settings: JobSettings) -> None:
        self.size = 0
        self.failure: Problem | None = None
        self._settings = settings
        self._executor: Any = None
        # By the future that `submit` returned: the task's key, and the executor's own future.
        self._calls: dict[Future[Outcome], tuple[str, Future[Outcome]]] = {}
        self._paused: dict[str, float] = {}  # by address: when it last had a running task
        self._has_workers = True
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stay_connected, name="dask", daemon=True)
        self._thread.start()

    def submit(self, task: Task) -> Future[Outcome]:
        call: Future[Outcome] = Future()
        with self._lock:
            if self._executor is not None and self._client.status == "running":
                key, niceness = f"whyphi-{uuid.uuid4()}", self._settings.job_niceness
                original = self._executor.submit(_run_on_worker, task, niceness, key=key)
                call = relay(original, KilledWorker)
                self._calls = {each: of for each, of in self._calls.items() if not each.done()}
                self._calls[call] = key, original
            else:
                self.size = 0
                call.cancel()
        return call

    def stop(self, future: Future[Outcome]) -> None:
        """Do nothing: Dask can't stop a running task, and its workers are not ours to end."""

    def close(self) -> None:
        self._closing.set()
        self._thread.join(2 * _WAIT_SECONDS)

    def _stay_connected(self) -> None:
        was_reached = True
        while not self._closing.is_set():
            try:
                self._client = self._connect()
                was_reached = True
                self._serve()
            except Exception as error:
                if was_reached:
                    logger.error("Jobs wait, since Dask can't be reached: %s", error)
                was_reached = False
                self._closing.wait(_LOOK_SECONDS)

    def _connect(self) -> Any:
        settings, security = self._settings, None
        if settings.dask_tls_cert is not None:
            security = Security(
                require_encryption=True,
                tls_ca_file=str(settings.dask_tls_ca_file),
                tls_client_cert=str(settings.dask_tls_cert),
                tls_client_key=settings.dask_tls_key and str(settings.dask_tls_key),
            )
        return Client(
            settings.dask_address, security=security, timeout=_WAIT_SECONDS, set_as_default=False
        )

    def _serve(self) -> None:
        """Until the scheduler stops answering. A client that has lost it once is not used again."""
        client = self._client
        try:
            self._executor = client.get_executor(pure=False)
            while client.status == "running" and not self._closing.is_set():
                self._follow(self._ask(client.scheduler.identity)["workers"])
                self._closing.wait(_LOOK_SECONDS)
        finally:
            with self._lock:
                self.size, self.failure, self._executor = 0, None, None
                for call in self._calls:
                    call.cancel()
            with suppress(Exception):
                client.close(timeout=_WAIT_SECONDS)

    def _follow(self, workers: dict[str, Any]) -> None:
        """Count the threads that can take blocks, and tend the workers that are paused."""
        if self._has_workers and not workers:
            logger.warning("Jobs wait, since Dask has no workers")
        self._has_workers = bool(workers)
        self.size = sum(w["nthreads"] for w in workers.values() if w["status"] == "running")
        now, before, self._paused = time.monotonic(), self._paused, {}
        for address, worker in workers.items():
            if worker["status"] != "paused":
                if address in before:
                    logger.info("The Dask worker %s has resumed", address)
                continue
            if address not in before:
                used, limit = worker["metrics"]["memory"] >> 20, worker["memory_limit"] >> 20
                logger.warning("The Dask worker %s is paused, at %d of %d MB", address, used, limit)
            tasks = worker["metrics"].get("task_counts", {})
            is_busy = tasks.get("executing") or tasks.get("long-running")
            self._paused[address] = now if is_busy else before.get(address, now)
            if not is_busy:
                self._relieve(address, recall=now - self._paused[address] >= _RECALL_SECONDS)
        stuck = sum(now - since >= _GIVE_UP_SECONDS for since in self._paused.values())
        self.failure = _OUT_OF_MEMORY if 0 < stuck == len(workers) else None

    def _relieve(self, address: str, *, recall: bool) -> None:
        """Empty a paused worker's caches. With `recall`, cancel its blocks, which go again."""
        with suppress(Exception):  # the worker may have just died
            self._ask(self._client.run, forget_models, workers=[address])
        if recall:
            with suppress(KeyError), self._lock:
                keys = self._ask(self._client.scheduler.processing, workers=[address])[address]
                for key, original in self._calls.values():
                    if key in keys:
                        original.cancel()

    def _ask(self, function: Any, *arguments: Any, **options: Any) -> Any:
        async def ask() -> Any:
            return await function(*arguments, **options)

        return self._client.sync(ask, callback_timeout=_WAIT_SECONDS)


def _run_on_worker(task: Task, niceness: int) -> Outcome:
    """Run a block within the worker's memory limit. One that is overdue gives up its slot."""
    if limit := get_worker().memory_manager.memory_limit:
        # The other half is for tables that are being built, inline backgrounds and the blocks.
        room = max(int(_USABLE_MEMORY * limit - _LIBRARY_BYTES) // 2, _LEAST_CACHE_BYTES)
        task.config = task.config._replace(
            cache_bytes=min(task.config.cache_bytes, room),
            memory_budget=min(task.config.memory_budget, room // 2),
        )
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(_run_at_low_priority, task, niceness)
        if wait([outcome], OVERDUE_SECONDS).not_done:
            secede()
        return outcome.result()


def _run_at_low_priority(task: Task, niceness: int) -> Outcome:
    """Run a block with one math thread. Linux lowers only the calling thread."""
    os.nice(max(niceness - os.nice(0), 0))
    threadpool_limits(1)
    return run_block(task)
