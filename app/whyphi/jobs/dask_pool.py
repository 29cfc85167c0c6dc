"""Blocks run on an existing Dask cluster. It may come, go and change size at any time."""

import logging
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from distributed import Client, KilledWorker, Security
from threadpoolctl import threadpool_limits

from whyphi.jobs.pools import relay
from whyphi.jobs.settings import JobSettings
from whyphi.jobs.worker import Outcome, Task, run_block

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 5
_LOOK_SECONDS = 1


class DaskPool:
    def __init__(self, settings: JobSettings) -> None:
        self.size = 0
        self._settings = settings
        self._executor: Any = None
        self._calls: set[Future[Outcome]] = set()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stay_connected, name="dask", daemon=True)
        self._thread.start()

    def submit(self, task: Task) -> Future[Outcome]:
        call: Future[Outcome] = Future()
        with self._lock:
            if self._executor is not None and self._client.status == "running":
                niceness = self._settings.job_niceness
                call = relay(self._executor, KilledWorker, _run_at_low_priority, task, niceness)
                self._calls = {each for each in self._calls if not each.done()} | {call}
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
                threads = client.sync(client.scheduler.ncores, callback_timeout=_WAIT_SECONDS)
                self.size = sum(threads.values())
                self._closing.wait(_LOOK_SECONDS)
        finally:
            with self._lock:
                self.size, self._executor = 0, None
                for call in self._calls:
                    call.cancel()
            with suppress(Exception):
                client.close(timeout=_WAIT_SECONDS)


def _run_at_low_priority(task: Task, niceness: int) -> Outcome:
    """Run a block with one math thread. Linux lowers only the thread that runs tasks."""
    os.nice(max(niceness - os.nice(0), 0))
    threadpool_limits(1)
    return run_block(task)
