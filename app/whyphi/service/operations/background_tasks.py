"""What a server does in the background."""

import gc
import logging
import os
import threading
from collections.abc import Callable
from functools import partial

from whyphi.explain.warmup import compile_kernels
from whyphi.jobs import job_store
from whyphi.jobs.dispatcher import Dispatcher
from whyphi.jobs.worker import WorkerConfig
from whyphi.records.erasure import expire
from whyphi.recourse.search import compile_search
from whyphi.schemas.errors import Unavailable
from whyphi.service.core import Service
from whyphi.service.operations.environments import EnvironmentSweeper

logger = logging.getLogger(__name__)


class BackgroundTasks:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._stopping = threading.Event()
        self.kernels_compiled = threading.Event()
        self._has_history = False  # of expired records
        self._dispatcher = _dispatcher(service)
        staging_leases = job_store.LeaseTimer(job_store.SECONDS_PER_PIECE)
        tasks = (
            (service.memory.watch, 0.25),
            (service.sealer.seal_pending, 0.5),
            (self._expire, 60.0),
            (service.decisions.forget_erased, 0.5),
            (partial(service.decisions.reader.catch_up, self._stopping), 30.0),
            (self._dispatch, 0.0),
            (partial(service.verifier.run_next, self._stopping), 0.25),
            (self._dispatcher.renew_leases, service.settings.job_lease_seconds / 4),
            (partial(job_store.sweep, service.database, staging_leases), 1.0),
            (EnvironmentSweeper(service.database, service.settings.model_policy()).sweep, 3600.0),
        )
        self._threads = [
            threading.Thread(target=self._run_every, args=task, name="background", daemon=True)
            for task in tasks
        ]
        for thread in self._threads:
            thread.start()
        threading.Thread(target=self._warm_up, name="warm-up", daemon=True).start()

    def close(self) -> None:
        self._stopping.set()
        self._service.job_news.set()
        for thread in self._threads:
            thread.join()
        _attempt(self._dispatcher.close)
        _attempt(self._service.sealer.seal_pending)

    def _warm_up(self) -> None:
        try:
            compile_kernels()
            compile_search()
        except Exception:
            logger.exception("The kernels don't compile, so the server stops")
            logging.shutdown()
            os._exit(1)
        # What exists by now is permanent, and scanning it would pause requests for a long time.
        gc.collect()
        gc.freeze()
        self.kernels_compiled.set()

    def _dispatch(self) -> None:
        self._service.job_news.wait(0.25)
        self._service.job_news.clear()
        # Workers that started sooner would each compile the kernels again.
        if self.kernels_compiled.is_set():
            self._dispatcher.turn()

    def _expire(self) -> None:
        self._has_history |= bool(expire(self._service.database, until=self._stopping))
        if self._has_history:
            self._service.database.forget_history()  # this fails during a backup
            self._has_history = False

    def _run_every(self, task: Callable[[], object], seconds: float) -> None:
        _attempt(task)
        while not self._stopping.wait(seconds):
            _attempt(task)


def _dispatcher(service: Service) -> Dispatcher:
    settings = service.settings
    config = WorkerConfig(
        settings.model_policy(),
        service.hasher,
        cache_bytes=settings.cache_mb * 2**20,
        memory_budget=settings.model_memory_mb * 2**20,
    )
    return Dispatcher(
        service.database, service.recorder, settings.data_dir, settings, config, service.job_news
    )


def _attempt(task: Callable[[], object]) -> None:
    try:
        task()
    except Unavailable:
        pass  # it has been logged, and the next turn tries again
    except Exception:
        logger.exception("A background task failed")
