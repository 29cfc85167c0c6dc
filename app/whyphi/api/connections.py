"""Limits on connections, which anyone can open without a key."""

import asyncio
import resource
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
MAX_HEAD_SECONDS = 10
MAX_PAUSE_SECONDS = 32  # a little over the routes' own limit, so that their error is sent first
MAX_CONNECTIONS = 10_000

_CHECK_SECONDS = 2


def connection_limit() -> int:
    """How many connections this process may hold, after raising its limit on open files.

    Half of that limit is kept for the store, the seals and uploads' temporary files.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it states
            soft = wanted if hard < 0 else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    return MAX_CONNECTIONS


class BoundedProtocol(HttpToolsProtocol):
    """Bounds a request's head, how long a caller may keep silent, and the count of connections.

    uvicorn times only the pause after an answer. It bounds a head only with its h11 parser, which
    takes 90 µs of CPU time a request where httptools takes 21 µs.
    """

    def __init__(self, *args: Any, limit: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._limit = limit
        self._head_bytes: int | None = 0  # None while a body is arriving
        self._expect_within(MAX_HEAD_SECONDS)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)
        if len(self.connections) > self._limit:
            # Refusing the newest would let silent connections lock everyone else out.
            ours = (each for each in self.connections if isinstance(each, BoundedProtocol))
            idlest = min(ours, key=lambda each: (each._has_request(), each._due))
            self.connections.discard(idlest)
            idlest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        # ASGI tells of this only to a task that waits for it, which each request would have to run.
        if self._has_request() and (trace := self.cycle.scope["state"].get("trace")):
            trace.left_at = time.monotonic()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is None or self.transport.is_closing():
            return
        # The data in which a request ended is not counted, since it may be nearly all body.
        self._head_bytes = 0 if self._head_bytes < 0 else self._head_bytes + len(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too large.")

    def on_message_begin(self) -> None:
        self._expect_within(MAX_HEAD_SECONDS)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._expect_within(MAX_PAUSE_SECONDS)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._has_request():  # a body that was refused doesn't keep its connection open
            self._expect_within(MAX_PAUSE_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = -1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._expect_within(self.timeout_keep_alive)
        super().on_response_complete()

    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _expect_within(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds

    def _check(self) -> None:
        if self._has_request() and (self.flow.read_paused or not self.cycle.more_body):
            self._expect_within(MAX_PAUSE_SECONDS)  # it is the server that keeps the caller waiting
        elif time.monotonic() > self._due:
            self.transport.close()
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)
