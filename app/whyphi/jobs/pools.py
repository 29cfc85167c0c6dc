"""What the dispatcher needs of a pool of workers, and the default pool of local processes."""

import os
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from contextlib import suppress
from typing import Any, Protocol

from loky import ProcessPoolExecutor
from loky.backend.context import LokyContext

from whyphi.jobs.processes import start_local_worker
from whyphi.jobs.worker import Outcome, Task, run_block
from whyphi.schemas.errors import Problem

OVERDUE_SECONDS = 5
"""A block that has run this long may be hung, so a pool can then run another beside it."""

_ENVIRONMENT = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")},
    # loky would take the loaded models for a leak, and replace the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}


class WorkerDied(Exception):
    """A worker's process ended, perhaps because of the block that it was running."""


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many blocks can run at once just now, apart from those that are overdue."""

    @property
    def failure(self) -> Problem | None:
        """Why jobs should fail rather than wait for a worker, if they should."""

    def submit(self, task: Task) -> Future[Outcome]:
        """The future raises `WorkerDied`, or is cancelled if the block was lost in another way."""

    def stop(self, future: Future[Outcome]) -> None:
        """Free the worker that is running this, if the engine can."""

    def close(self) -> None: ...


def relay(call: Future[Outcome], death: type[Exception]) -> Future[Outcome]:
    """Follow an executor's future with one as `Pool.submit` describes, which can be cancelled."""
    relayed: Future[Outcome] = Future()

    def pass_on(original: Future[Outcome]) -> None:
        with suppress(InvalidStateError):
            if original.cancelled():
                relayed.cancel()
            elif error := original.exception():
                relayed.set_exception(WorkerDied() if isinstance(error, death) else error)
            else:
                relayed.set_result(original.result())

    call.add_done_callback(pass_on)
    return relayed


class LocalPool:
    """Processes on this machine, each started when it is first needed.

    Each has a loky executor to itself, since a worker that dies fails every call of its executor.
    """

    def __init__(self, size: int, niceness: int) -> None:
        self.size = size
        self.failure = None
        self._niceness = niceness
        self._last_calls: dict[Any, Future[Outcome]] = {}  # by executor, the oldest first

    def submit(self, task: Task) -> Future[Outcome]:
        idle = [each for each, call in self._last_calls.items() if call.done()]
        while len(idle) > 1 and len(self._last_calls) > self.size:  # a spare is no longer needed
            self._end(idle.pop())
        executor = next(iter(idle), None) or ProcessPoolExecutor(
            max_workers=1,
            context=LokyContext(),  # the default may be that of joblib's copy of loky
            initializer=start_local_worker,
            initargs=(os.getpid(), self._niceness),
            env=_ENVIRONMENT,
        )
        try:
            self._last_calls[executor] = relay(executor.submit(run_block, task), BrokenExecutor)
        except BrokenExecutor:  # it died earlier
            self._end(executor)
            return self.submit(task)
        # While this process holds the pipe's other end too, loky waits for ever for the rest of a
        # result whose worker was killed as it sent it.
        executor._result_queue._writer.close()
        return self._last_calls[executor]

    def stop(self, future: Future[Outcome]) -> None:
        for executor in [each for each, call in self._last_calls.items() if call is future]:
            self._end(executor)

    def close(self) -> None:
        for executor in list(self._last_calls):
            self._end(executor)

    def _end(self, executor: Any) -> None:
        self._last_calls.pop(executor).cancel()
        executor.shutdown(kill_workers=True)
