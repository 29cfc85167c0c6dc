"""Threads for blocking work, shared so that no model or key keeps the others waiting.

Pools are kept apart by cost, so that cheap work never queues behind expensive work.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Literal, NamedTuple, ParamSpec, TypeVar

from loky import cpu_count

from whyphi.explain.engine import Engine
from whyphi.models.watch import Abandoned
from whyphi.records.trace import current_trace, has_caller_gone
from whyphi.schemas.errors import Overloaded
from whyphi.schemas.registry import VersionFacts

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

PoolName = Literal[
    "light", "heavy", "remote", "code", "batch", "loading", "long", "drawing", "cohorts"
]

CORES: int = cpu_count()  # within a container's quota

_LOOK_SECONDS = 0.25  # how often waiting work checks that its caller is still there


class _Lane(NamedTuple):
    """The work of one key on one subject: a model's version, or else a use case."""

    subject: Hashable
    key: str | None


class ThreadPool:
    """Used from the event loop only.

    Anyone may use the first `threads`. The `spare` ones go only to lanes that hold fewer than are
    free, so a lone caller loses nothing and a lane whose work hangs leaves threads for the rest.
    Keys take turns at the threads, and a full queue drops from its longest lane.
    """

    def __init__(self, name: str, *, threads: int, spare: int = 0, waiting: int) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(threads + spare, thread_name_prefix=name)
        self._threads, self._spare, self._most_waiting = threads, spare, waiting
        self._running: list[_Lane] = []
        # Each future's result says whether its work may start. The lane served last comes last.
        self._waiting: dict[_Lane, deque[asyncio.Future[bool]]] = {}

    @property
    def depth(self) -> int:
        """The work that runs or waits. Any thread may read it."""
        return len(self._running) + sum(map(len, list(self._waiting.values())))

    async def run(
        self,
        work: Callable[Parameters, Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """Call `work` in a thread. Raises `Overloaded` if there is no room for it to wait."""
        subject = getattr(work, "__qualname__", None)
        return await self._run(subject, partial(work, *args, **kwargs), lambda: False)

    async def run_for(self, version: VersionFacts, work: Callable[[], Result]) -> Result:
        """As `run`, within a model's share. Raises `Abandoned` if the caller goes before then."""
        is_unwanted = partial(has_caller_gone, current_trace.get())
        return await self._run((version.name, version.version), work, is_unwanted)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    async def _run(
        self, subject: Hashable, work: Callable[[], Result], is_unwanted: Callable[[], bool]
    ) -> Result:
        trace = current_trace.get()
        lane = _Lane(subject, trace.key_id if trace else None)
        if self._may_start(lane):
            self._running.append(lane)
        else:
            await self._await_turn(lane, is_unwanted)
        try:
            return await asyncio.wrap_future(self._pool.submit(copy_context().run, work))
        finally:
            self._pass_on(lane)

    def _may_start(self, lane: _Lane) -> bool:
        if len(self._running) < self._threads:
            return True
        free = self._threads + self._spare - len(self._running)
        if self._running.count(lane) >= min(self._threads, free):
            return False
        # However many keys call one model, it gets only half as much again as one of them.
        return sum(each.subject == lane.subject for each in self._running) < 1.5 * self._threads

    async def _await_turn(self, lane: _Lane, is_unwanted: Callable[[], bool]) -> None:
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(lane, deque()).append(turn)
        if self.depth - len(self._running) > self._most_waiting:
            longest = self._longest_lane(lane)
            self._dequeue(longest, self._waiting[longest][-1], may_start=False)
        try:
            while not turn.done():
                await asyncio.wait([turn], timeout=_LOOK_SECONDS)
                if is_unwanted():
                    raise Abandoned
        except BaseException:
            if not turn.done():
                self._dequeue(lane, turn, may_start=False)
            elif turn.result():
                self._pass_on(lane)
            raise
        if not turn.result():
            raise Overloaded(f"Too much {self._name} work is waiting. Try again shortly.")

    def _longest_lane(self, newcomer: _Lane) -> _Lane:
        """Of the subject with the most work waiting. In a tie it is the newcomer's."""
        counts = Counter[Hashable]()
        for lane, turns in self._waiting.items():
            counts[lane.subject] += len(turns)
        return max(
            self._waiting,
            key=lambda lane: (counts[lane.subject], len(self._waiting[lane]), lane == newcomer),
        )

    def _pass_on(self, finished: _Lane) -> None:
        self._running.remove(finished)
        while ready := [lane for lane in self._waiting if self._may_start(lane)]:
            by_key = Counter(lane.key for lane in self._running)
            lane = min(ready, key=lambda each: by_key[each.key])
            self._running.append(lane)
            self._waiting[lane] = turns = self._waiting.pop(lane)
            self._dequeue(lane, turns[0], may_start=True)

    def _dequeue(self, lane: _Lane, turn: asyncio.Future[bool], *, may_start: bool) -> None:
        self._waiting[lane].remove(turn)
        if not self._waiting[lane]:
            del self._waiting[lane]
        turn.set_result(may_start)


def open_pools(code_workers: int) -> dict[PoolName, ThreadPool]:
    """Make the thread pools. `code_workers` is the most processes that one model's code has."""
    calls, queue = max(8, 2 * CORES), 64 * CORES
    return {
        # Reads and small writes of the store, and rows that take a few milliseconds.
        "light": ThreadPool("light", threads=8, spare=5, waiting=1000),
        # Rows that are sampled or enumerated.
        "heavy": ThreadPool("heavy", threads=2 * CORES, spare=2 * CORES, waiting=queue),
        # These two mostly wait for other processes, which may hang, hence the many spare threads.
        "remote": ThreadPool("remote", threads=calls, spare=15 * calls, waiting=queue),
        "code": ThreadPool(
            "code", threads=max(calls, code_workers), spare=15 * calls, waiting=queue
        ),
        "batch": ThreadPool("batch", threads=2, spare=2, waiting=32),
        # Models that are not in the cache. Requests for the same one wait for its first.
        "loading": ThreadPool("loading", threads=1, spare=5, waiting=1000),
        # Registration, verification, exports and erasure.
        "long": ThreadPool("administrative", threads=2, spare=2, waiting=32),
        # Summaries and comparisons. Few threads bound their memory and their share of the cores.
        "cohorts": ThreadPool("cohort", threads=2, spare=1, waiting=64),
        # Drawing holds the GIL and a lock, so in a shared pool it would keep explanations waiting.
        "drawing": ThreadPool("drawing", threads=1, waiting=64),
    }


def pool_for(version: VersionFacts, engine: Engine | None, usual: PoolName) -> PoolName:
    """Where to call a model. One that may hang is kept out of the `usual` pool.

    A large batch of a model with its own code stays in `batch`, which bounds its memory.
    """
    if version.source.startswith("remote "):
        return "remote"
    return "code" if engine and engine.model.has_workers and usual != "batch" else usual
