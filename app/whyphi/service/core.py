"""The running service's parts, and how a use case reaches them."""

import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Concatenate

from sqlalchemy import Connection

from whyphi.audit.sealer import Sealer
from whyphi.records.record import IdHasher
from whyphi.records.recorder import Recorder
from whyphi.registry.cache import EngineCache
from whyphi.schemas.keys import ADMIN_KEY_FILE, Ability, Caller
from whyphi.service.credentials import ID_HASHES, agree_on_signing_key, trusted_keys
from whyphi.service.idempotency import InFlightLocks
from whyphi.service.settings import Settings
from whyphi.service.thread_pools import Parameters, PoolName, Result, open_pools
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database
from whyphi.store.memory import Memory, announce_change
from whyphi.store.secrets import file_secret, stored_secret
from whyphi.store.upgrade import upgrade


class Service:
    """Opens the store. `BackgroundTasks` does the background work that a server adds to this."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        url = settings.database_url
        self.database = Database(settings.data_dir, url.get_secret_value() if url else None)
        upgrade(self.database)
        self.admin_key = self._admin_key()
        key = agree_on_signing_key(settings, self.database)
        self.sealer = Sealer(self.database, settings.data_dir, key, trusted_keys(settings, key))
        # Kept in the store, whose payloads show the ids anyway. Were it lost, so would holds be.
        self.hasher = IdHasher(stored_secret(self.database, ID_HASHES))
        self.memory = Memory(self.database)
        self.cache = EngineCache(
            partial(get_blob, self.database),
            settings.model_policy(),
            max_bytes=settings.cache_mb * 2**20,
            memory_budget=settings.model_memory_mb * 2**20,
        )
        self.recorder = Recorder(self.database)
        self.pools = open_pools()
        self.in_flight = InFlightLocks()
        self.job_news = threading.Event()  # set to make the dispatcher look at the jobs now

    @contextmanager
    def changing(self) -> Iterator[Connection]:
        """A transaction that changes models or keys, which every replica then reads afresh."""
        try:
            with self.database.write() as connection:
                yield connection
                announce_change(connection)
        finally:
            self.memory.forget()

    def close(self) -> None:
        for lane in self.pools.values():
            lane.close()
        self.recorder.close()
        self.database.close()

    def _admin_key(self) -> str:
        if self.settings.admin_key is not None:
            return self.settings.admin_key.get_secret_value().strip()
        return file_secret(self.settings.data_dir / ADMIN_KEY_FILE, new_key)


def new_key() -> str:
    return f"wp_{secrets.token_urlsafe(32)}"


def use_case(
    ability: Ability, lane: PoolName = "light"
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
            return await service.pools[lane].run(work, service, caller, *args, **kwargs)

        return run

    return decorate
