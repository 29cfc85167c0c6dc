"""Idempotency: a request that is sent again gets its first answer again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from sqlalchemy import select

from whyphi.audit.records import IdHasher, Record
from whyphi.audit.search import StoredRow
from whyphi.schemas.errors import Conflict
from whyphi.schemas.keys import Caller
from whyphi.store.database import Database
from whyphi.store.tables import has_hash, records


class Repeat(NamedTuple):
    """Recognises a request that may have been sent before."""

    key_hash: bytes | None
    request_hash: bytes | None

    @classmethod
    def of(cls, hasher: IdHasher, caller: Caller, route: str, key: str, request: bytes) -> "Repeat":
        return cls(
            hasher(b"idempotency", f"{caller.id} {route} {key}"), hasher(b"request", request)
        )

    def mark(self, record: Record) -> Record:
        return record._replace(idempotency_hash=self.key_hash, request_hash=self.request_hash)

    def first(self, database: Database) -> StoredRow | None:
        """The record of the first time, if there was one."""
        with database.read() as connection:
            row = connection.execute(
                select(records).where(has_hash("idempotency_hash", self.key_hash))
            ).first()
        if row is not None and row.request_hash != self.request_hash:
            raise Conflict(
                "This Idempotency-Key was used for another request. Use a new one.",
                code="idempotency_key_reused",
            )
        return row


class Turns:
    """Lets concurrent repeats wait for the first, rather than do its work again."""

    def __init__(self) -> None:
        self._finished: dict[bytes | None, asyncio.Event] = {}

    @asynccontextmanager
    async def take(self, repeat: Repeat | None) -> AsyncIterator[None]:
        if repeat is None:
            yield
            return
        while finished := self._finished.get(repeat.key_hash):
            await finished.wait()
        self._finished[repeat.key_hash] = asyncio.Event()
        try:
            yield
        finally:
            self._finished.pop(repeat.key_hash).set()
