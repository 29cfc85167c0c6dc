"""Idempotency: a request that is sent again gets its first answer again."""

import asyncio
from typing import NamedTuple

from sqlalchemy import select

from whyphi.records.record import IdHasher, Record
from whyphi.records.search import StoredRow
from whyphi.records.trace import RequestTrace, current_trace
from whyphi.schemas.errors import Conflict
from whyphi.schemas.keys import Caller
from whyphi.store.database import Database
from whyphi.store.tables import has_hash, records


class InFlight(asyncio.Lock):
    """Makes a retry wait for the first request, whose work goes on while any of them waits."""

    def __init__(self) -> None:
        super().__init__()
        self._tries: list[RequestTrace] = []

    async def __aenter__(self) -> None:
        if trace := current_trace.get():
            self._tries.append(trace)
            trace.tries = self._tries
        await self.acquire()


class IdempotencyKey(NamedTuple):
    """The hashes of an `Idempotency-Key` and of the request that it came with."""

    key_hash: bytes | None
    request_hash: bytes | None

    @classmethod
    def of(
        cls, hasher: IdHasher, caller: Caller, route: str, key: str, request: bytes
    ) -> "IdempotencyKey":
        return cls(
            hasher(b"idempotency", f"{caller.id} {route} {key}"), hasher(b"request", request)
        )

    def mark(self, record: Record) -> Record:
        return record._replace(idempotency_hash=self.key_hash, request_hash=self.request_hash)

    def first_record(self, database: Database) -> StoredRow | None:
        """The record that holds this key, if the request was answered or accepted before."""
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
