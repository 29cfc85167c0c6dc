"""What every operation builds on: the server's address, retries, and following jobs."""

import ssl
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx

from whyphi import __version__
from whyphi.client.access import find_key, find_url, is_loopback
from whyphi.client.encoding import json_bytes
from whyphi.client.exchange import exchange, parse, route
from whyphi.client.options import given
from whyphi.client.steps import Call, Steps, work
from whyphi.notebook.progress import ProgressBar, is_watched
from whyphi.schemas.errors import Conflict, WhyphiError, from_problem
from whyphi.schemas.jobs import Job
from whyphi.schemas.validation import Schema

_CONNECT_SECONDS = 5
# A larger answer is parsed off the event loop.
_SMALL_BYTES = 64 * 1024
# A job outlives a restart of its server, so whoever follows it is more patient.
_JOB_RETRIES_FACTOR = 5


class _JobState(Job):
    """The result is fetched apart, in the format that was asked for."""

    result: Any = None


class Session:
    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float = 600,
        retries: int = 3,
        progress: bool | None = None,
        data_dir: Path | None = None,
        **httpx_options: Any,
    ) -> None:
        """`url` and `key` default to WHYPHI_URL and WHYPHI_KEY, and then to the local server's.

        `timeout` is the longest silence, in seconds, within one attempt. `progress` shows a bar
        while a job runs: by default, on a terminal or in a notebook. `data_dir` is where a local
        server keeps its admin key. Other options, such as `verify`, go to httpx.
        """
        self.url = find_url(url)
        self._timeout = timeout
        self._retries = retries
        self._shows_progress = is_watched() if progress is None else progress
        headers = {
            "Authorization": f"Bearer {find_key(key, self.url, data_dir)}",
            "User-Agent": f"whyphi/{__version__}",
            **httpx_options.pop("headers", {}),
        }
        # The environment's proxy would be handed the local admin key, in the clear.
        is_local = self.url.scheme == "http" and is_loopback(self.url)
        if is_local and not httpx_options:
            # Nothing here uses TLS, and loading the trusted certificates takes 40 ms.
            httpx_options["verify"] = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._open(
            base_url=self.url,
            headers=headers,
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            **{"trust_env": not is_local, **httpx_options},
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.url)!r})"

    def _open(self, **httpx_options: Any) -> None:
        raise NotImplementedError

    def _send(self, call: Call) -> Steps[httpx.Response]:
        return exchange(call, self.url, self._retries)

    def _ask(self, call: Call, schema: type[Schema]) -> Steps[Schema]:
        response = yield from self._answer(call)
        if len(response.content) <= _SMALL_BYTES:
            return parse(response, schema)
        return (yield from work(lambda: parse(response, schema)))

    def _get(self, schema: type[Schema], path: str, /, **query: Any) -> Steps[Schema]:
        return self._ask(Call("GET", path, given(query)), schema)

    def _answer(self, call: Call) -> Steps[httpx.Response]:
        """The response, or that of the job which the server made of the call."""
        response = yield from self._send(call)
        if response.status_code != 202:
            return response
        job_id = parse(response, _JobState).id
        try:
            yield from self._follow(job_id)
        except KeyboardInterrupt:
            with suppress(WhyphiError):
                yield from exchange(Call("DELETE", route("jobs", job_id)), self.url, retries=0)
            raise
        return (yield from self._send(_result_call(job_id, call)))

    def _follow(self, job_id: str) -> Steps[Job]:
        """Waits until the job has succeeded, or raises what ended it."""
        wait = min(1 if self._shows_progress else 20, self._timeout / 2)
        poll = Call("GET", route("jobs", job_id), {"wait": wait})
        with closing(ProgressBar(self._shows_progress)) as bar:
            while True:
                try:
                    retries = self._retries * _JOB_RETRIES_FACTOR
                    job = parse((yield from exchange(poll, self.url, retries)), _JobState)
                except WhyphiError as error:
                    if error.status >= 500:
                        error.add_note(f"The job {job_id} may still finish.")
                    raise
                if job.status == "succeeded":
                    return job
                if job.status == "failed" and job.error is not None:
                    raise from_problem(job.error)
                if job.status not in ("queued", "running"):
                    raise Conflict(f"The job {job_id} was {job.status}.", code="job_cancelled")
                progress = job.progress
                bar.show(
                    job.status, progress.done, progress.total, progress.unit, progress.seconds_left
                )


def _result_call(job_id: str, like: Call) -> Call:
    """Fetches a job's result in the format, and to the place, that `like` asks for."""
    headers = given({"Accept": like.headers.get("Accept")})
    return Call("GET", route("jobs", job_id, "result"), headers=headers, save_to=like.save_to)


def json_call(method: str, path: str, content: object, *, repeatable: bool = False) -> Call:
    headers = {"Content-Type": "application/json"}
    return Call(method, path, headers=headers, body=json_bytes(content), repeatable=repeatable)
