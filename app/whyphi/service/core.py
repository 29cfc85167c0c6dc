"""The running service's parts, and how a use case reaches them."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from operator import attrgetter
from typing import Any, Concatenate
from weakref import WeakValueDictionary

from cachetools import LRUCache
from sqlalchemy import Connection, select, update

from whyphi.audit.sealer import Sealer
from whyphi.cohorts.index import DecisionIndex
from whyphi.jobs.verifier import Verifier
from whyphi.records.record import IdHasher
from whyphi.records.recorder import Recorder
from whyphi.registry.cache import EngineCache
from whyphi.schemas.keys import Ability, Caller
from whyphi.service.credentials import (
    ID_HASHES,
    admin_key,
    agree_on_signing_key,
    stored_secret,
    trusted_keys,
)
from whyphi.service.rate_limits import RateLimiter
from whyphi.service.settings import Settings
from whyphi.service.thread_pools import Parameters, PoolName, Result, open_pools
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database
from whyphi.store.tables import generation
from whyphi.store.upgrade import upgrade


class StoreCache:
    """Models and keys as last read, so that a request need not read the store.

    Everything is forgotten as soon as any replica is seen to have changed one of them.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._generation: int | None = None
        self._values: dict[Hashable, Any] = {}

    def recall(self, key: Hashable) -> Any:
        """The remembered value, or None. Never touches the store."""
        return self._values.get(key)

    def learn(self, key: Hashable, read: Callable[[], Result]) -> Result:
        """Call `read`, and remember its result."""
        # Taken first, so that a value read before a change is dropped along with the old ones.
        values = self._values
        values[key] = value = read()
        return value

    def forget(self) -> None:
        self._values = {}

    def watch(self) -> None:
        """Look for changes by other replicas. Call this a few times a second."""
        with self._database.read() as connection:
            current = connection.scalar(select(generation.c.number))
        if current != self._generation:
            self.forget()
            self._generation = current


class Service:
    """Opens the store. `BackgroundTasks` does the background work that a server adds to this."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        url = settings.database_url
        self.database = Database(settings.data_dir, url.get_secret_value() if url else None)
        upgrade(self.database)
        self.admin_key = admin_key(settings)
        key = agree_on_signing_key(settings, self.database)
        self.sealer = Sealer(self.database, settings.data_dir, key, trusted_keys(settings, key))
        # Kept in the store, whose payloads show the ids anyway. Were it lost, so would holds be.
        self.hasher = IdHasher(stored_secret(self.database, ID_HASHES))
        self.verifier = Verifier(self.database, self.hasher, self.sealer, settings)
        self.memory = StoreCache(self.database)
        self.cache = EngineCache(
            partial(get_blob, self.database),
            settings.model_policy(),
            max_bytes=settings.cache_mb * 2**20,
            memory_budget=settings.model_memory_mb * 2**20,
        )
        self.recorder = Recorder(self.database)
        self.decisions = DecisionIndex(self.database, settings.data_dir, self.sealer, self.recorder)
        self.pools = open_pools(settings.code_workers)
        self.rate_limiter = RateLimiter()
        # By idempotency key, so that a retry waits for the first request and doesn't redo its work.
        self.in_flight: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        # Of `service.models.importance`, for the event loop only. No overview exceeds the budget.
        self.overviews: LRUCache[Hashable, Any] = LRUCache(64 * 2**20, attrgetter("nbytes"))
        self.overviews_under_way: dict[Hashable, asyncio.Task[Any]] = {}
        self.job_news = threading.Event()  # set to make the dispatcher look at the jobs now

    @contextmanager
    def changing(self) -> Iterator[Connection]:
        """A transaction that changes models or keys, which every replica then reads afresh."""
        try:
            with self.database.write() as connection:
                yield connection
                connection.execute(update(generation).values(number=generation.c.number + 1))
        finally:
            self.memory.forget()

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()
        self.recorder.close()
        self.database.close()


def use_case(
    ability: Ability, pool: PoolName = "light"
) -> Callable[
    [Callable[Concatenate[Service, Caller, Parameters], Result]],
    Callable[Concatenate[Service, Caller, Parameters], Coroutine[Any, Any, Result]],
]:
    """Makes a blocking function one that checks the caller's role and is awaited."""

    def decorate(
        work: Callable[Concatenate[Service, Caller, Parameters], Result],
    ) -> Callable[Concatenate[Service, Caller, Parameters], Coroutine[Any, Any, Result]]:
        @wraps(work)
        async def run(
            service: Service, caller: Caller, /, *args: Parameters.args, **kwargs: Parameters.kwargs
        ) -> Result:
            caller.require(ability)
            return await service.pools[pool].run(work, service, caller, *args, **kwargs)

        return run

    return decorate
