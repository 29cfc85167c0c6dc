"""Threads for blocking work, kept apart by cost so that cheap work never queues behind dear."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Literal, ParamSpec, TypeVar

from loky import cpu_count

from whyphi.schemas.errors import Overloaded

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

PoolName = Literal["light", "heavy", "code", "batch", "loading", "long", "drawing", "cohorts"]

CORES: int = cpu_count()  # within a container's quota


class ThreadPool:
    """Used from the event loop only."""

    def __init__(self, name: str, *, threads: int, waiting: int) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._capacity = threads + waiting
        self.depth = 0

    async def run(
        self,
        work: Callable[Parameters, Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        if self.depth >= self._capacity:
            raise Overloaded(f"Too much {self._name} work is waiting. Try again shortly.")
        self.depth += 1
        try:
            call = partial(copy_context().run, partial(work, *args, **kwargs))
            return await asyncio.wrap_future(self._pool.submit(call))
        finally:
            self.depth -= 1

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def open_pools() -> dict[PoolName, ThreadPool]:
    return {
        # Reads and small writes of the store, and rows that take a few milliseconds.
        "light": ThreadPool("light", threads=8, waiting=1000),
        # Rows that are sampled or enumerated. A remote model's only wait, hence the spare threads.
        "heavy": ThreadPool("heavy", threads=2 * CORES, waiting=64 * CORES),
        # Rows of models that run their owners' code. One that hangs holds a thread until its limit.
        "code": ThreadPool("code", threads=max(32, 4 * CORES), waiting=64 * CORES),
        "batch": ThreadPool("batch", threads=2, waiting=32),
        # Models that are not in the cache. Requests for the same one wait here together.
        "loading": ThreadPool("loading", threads=4, waiting=1000),
        # Registration, verification, exports and erasure.
        "long": ThreadPool("administrative", threads=2, waiting=32),
        # Summaries and comparisons. Few threads bound their memory and their share of the cores.
        "cohorts": ThreadPool("cohort", threads=2, waiting=64),
        # Drawing holds the GIL and a lock, so in a shared pool it would keep explanations waiting.
        "drawing": ThreadPool("drawing", threads=1, waiting=64),
    }
