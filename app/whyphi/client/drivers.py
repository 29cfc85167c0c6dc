"""The two clients. They differ only in how they carry out an operation's steps."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self, Unpack

import anyio
import httpx

from whyphi.client.auditing import Auditing, Record
from whyphi.client.cohorts import Cohorts
from whyphi.client.explaining import Explaining
from whyphi.client.options import SearchFilters
from whyphi.client.registry import Registry
from whyphi.client.steps import Call, Pause, Result, RunningOperation, Step, Steps, Work

_PIECE_BYTES = 2**20
_PAGE_RECORDS = 500


class Client(Explaining, Registry, Cohorts, Auditing):
    """A client of the service, safe to share between threads. Failures are `WhyphiError`s."""

    def _open(self, **httpx_options: Any) -> None:
        self._http = httpx.Client(**httpx_options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def records(self, **filters: Unpack[SearchFilters]) -> Iterator[Record]:
        """Every record that matches, fetched a page at a time."""
        cursor = None
        while True:
            page = self.search(cursor=cursor, limit=_PAGE_RECORDS, **filters)
            yield from page.items
            if (cursor := page.next_cursor) is None:
                return

    def _run(self, steps: Steps[Result]) -> Result:
        for step in (run := RunningOperation(steps)):
            try:
                run.outcome = self._perform(step)
            except BaseException as error:
                run.failure = error
        return run.result

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Pause):
            return time.sleep(step.seconds)
        if isinstance(step, Work):
            return step.function()
        with self._http.stream(**_request(step, _pieces)) as response:
            if file := _emptied_target(step, response):
                file.writelines(response.iter_bytes())
            else:
                response.read()
        return response


class AsyncClient(Explaining, Registry, Cohorts, Auditing):
    """`Client`, with methods to await."""

    def _open(self, **httpx_options: Any) -> None:
        self._http = httpx.AsyncClient(**httpx_options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def records(self, **filters: Unpack[SearchFilters]) -> AsyncIterator[Record]:
        """Every record that matches, fetched a page at a time."""
        page = await self.search(limit=_PAGE_RECORDS, **filters)
        while True:
            for record in page.items:
                yield record
            if page.next_cursor is None:
                return
            page = await self.search(cursor=page.next_cursor, limit=_PAGE_RECORDS, **filters)

    async def _run(self, steps: Steps[Result]) -> Result:
        for step in (run := RunningOperation(steps)):
            try:
                run.outcome = await self._perform(step)
            except BaseException as error:
                run.failure = error
        return run.result

    async def _perform(self, step: Step) -> Any:
        if isinstance(step, Pause):
            return await anyio.sleep(step.seconds)
        if isinstance(step, Work):
            return await anyio.to_thread.run_sync(step.function)
        async with self._http.stream(**_request(step, _awaited_pieces)) as response:
            if file := _emptied_target(step, response):
                async for piece in response.aiter_bytes():
                    file.write(piece)
            else:
                await response.aread()
        return response


def _request(call: Call, read: Callable[[Path], Any]) -> dict[str, Any]:
    """httpx's arguments."""
    content, headers = call.body, call.headers
    if isinstance(content, Path):
        headers = {**headers, "Content-Length": str(content.stat().st_size)}
        content = read(content)
    return {
        "method": call.method,
        "url": call.path,
        "params": call.query or None,
        "headers": headers,
        "content": content,
        "files": call.parts,
    }


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


async def _awaited_pieces(path: Path) -> AsyncIterator[bytes]:
    for piece in _pieces(path):
        yield piece


def _emptied_target(call: Call, response: httpx.Response) -> BinaryIO | None:
    """Where this response's body goes, if not to memory. An earlier attempt may have begun it."""
    if call.save_to is None or response.status_code != 200:
        return None
    call.save_to.seek(0)
    call.save_to.truncate()
    return call.save_to
