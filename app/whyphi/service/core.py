"""The running service's parts, and how a use case reaches them."""

import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Concatenate

from sqlalchemy import Connection

from whyphi.audit.recorder import Recorder
from whyphi.audit.records import IdHasher
from whyphi.audit.sealer import Sealer
from whyphi.registry.cache import EngineCache
from whyphi.schemas.errors import Forbidden
from whyphi.schemas.keys import ADMIN_KEY_FILE, ROLES_WITH, Ability, Caller
from whyphi.service.credentials import ID_HASHES, agree_on_signing_key, trusted_keys
from whyphi.service.lanes import LaneName, Parameters, Result, open_lanes
from whyphi.service.repeats import Turns
from whyphi.service.settings import Settings
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database
from whyphi.store.memory import Memory, announce_change
from whyphi.store.secrets import file_secret, stored_secret
from whyphi.store.upgrade import upgrade


class Service:
    """Opens the store. `Upkeep` does the background work that a server adds to this."""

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
        self.lanes = open_lanes()
        self.turns = Turns()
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
        for lane in self.lanes.values():
            lane.close()
        self.recorder.close()
        self.database.close()

    def _admin_key(self) -> str:
        if self.settings.admin_key is not None:
            return self.settings.admin_key.get_secret_value().strip()
        return file_secret(self.settings.data_dir / ADMIN_KEY_FILE, new_key)


def new_key() -> str:
    return f"wp_{secrets.token_urlsafe(32)}"


def require(caller: Caller, ability: Ability) -> None:
    if not caller.can(ability):
        roles = " or ".join(ROLES_WITH[ability])
        raise Forbidden(f"This needs a key with the role {roles}; yours is {caller.role}.")


def require_model(caller: Caller, model: str | None) -> None:
    """`None` is for what concerns every model."""
    if not caller.reaches(model):
        raise Forbidden(f"This key is limited to the models {', '.join(caller.models or ())}.")


def use_case(
    ability: Ability, lane: LaneName = "light"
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
            require(caller, ability)
            return await service.lanes[lane].run(work, service, caller, *args, **kwargs)

        return run

    return decorate
