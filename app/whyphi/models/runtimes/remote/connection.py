"""HTTP to one permitted model server, bounded in time, tries and size."""

import math
import ssl
import time
import weakref
from collections.abc import Iterable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import orjson

from whyphi.models.policy import ModelPolicy, RemoteCredential
from whyphi.models.watch import stop_if_unwanted
from whyphi.schemas.errors import RemoteFailure, RemoteTimeout, invalid_field
from whyphi.schemas.specs import RemoteSpec

MAX_ANSWER_BYTES = 32 * 2**20
_PAUSES = (0.1, 0.4)  # seconds before each further try
_PASSING_STATUSES = (429, 502, 503, 504)
_LONGEST_WAIT = 300  # seconds; a mistaken `Retry-After` must not stop a model for days


class Rejected(RemoteFailure):
    """The server understood the call and refused it, so another try would not help."""

    # Its own words may quote rows that the caller may not see, so they stay out of `detail`.
    said = ""


class _Passing(RemoteFailure):
    """Worth another try."""


class Connection:
    """A pool of connections that threads may share."""

    def __init__(self, spec: RemoteSpec, policy: ModelPolicy) -> None:
        self.url = _permitted_url(spec.url, policy)
        self._seconds = policy.remote_timeout_seconds
        self._credential = _credential(spec, policy)
        self._not_before = 0.0  # on the monotonic clock, from the server's `Retry-After`
        self._headers(self.url)  # refuse now, and not at the first call
        self._client = httpx.Client(
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
            follow_redirects=False,
            trust_env=False,
            verify=ssl.create_default_context(),  # the system's authorities, private ones too
        )
        weakref.finalize(self, self._client.close)

    def call(self, url: httpx.URL, body: object = None) -> Any:
        """POST `body` as JSON, or GET if there is none. The time-out covers all tries."""
        stop_if_unwanted()
        content = None if body is None else orjson.dumps(body)
        deadline = time.monotonic() + self._seconds
        for pause in _PAUSES:
            self._wait_as_asked(deadline)
            try:
                return self._try(url, content, deadline)
            except _Passing:
                if time.monotonic() + pause >= deadline:
                    raise
                time.sleep(pause)
        self._wait_as_asked(deadline)
        return self._try(url, content, deadline)

    def _wait_as_asked(self, deadline: float) -> None:
        """Hold every thread's calls back until the server's last `Retry-After` has passed."""
        while (seconds := self._not_before - time.monotonic()) > 0:
            if self._not_before >= deadline:
                raise RemoteFailure(
                    f"The model server is busy. Try again in {math.ceil(seconds)} seconds."
                )
            time.sleep(seconds)

    def _headers(self, url: httpx.URL) -> dict[bytes, bytes]:
        """The credential's headers, for a URL that it is bound to."""
        if self._credential is None:
            return {}
        if not _is_among(url, self._credential.hosts):
            raise invalid_field(
                "remote.credential",
                f"This credential may not be sent to {url.scheme}://{_host(url)}:{_port(url)}. "
                "The operator can add that to its `hosts` in `remote_credentials`.",
                code="remote_credential_not_allowed",
            )
        # As bytes, since httpx's error for text that isn't ASCII would hold the secret.
        headers = self._credential.all_headers()
        return {name.encode(): each.get_secret_value().encode() for name, each in headers.items()}

    def _try(self, url: httpx.URL, content: bytes | None, deadline: float) -> Any:
        method = "GET" if content is None else "POST"
        seconds = max(deadline - time.monotonic(), 0.001)
        # httpx's own messages can quote a header, so they are neither repeated nor chained.
        try:
            with self._client.stream(
                method, url, content=content, headers=self._headers(url), timeout=seconds
            ) as response:
                answer = self._read(response, deadline)
        except httpx.TimeoutException:
            raise self._too_slow() from None
        except httpx.HTTPError as error:
            cause = type(error).__name__
            raise _Passing(f"The model server can't be reached ({cause}). Try again.") from None
        self._check_status(response, answer)
        try:
            return orjson.loads(answer)
        except orjson.JSONDecodeError:
            raise Rejected("The model server's answer is not JSON, or holds NaN.") from None

    def _read(self, response: httpx.Response, deadline: float) -> bytearray:
        answer = bytearray()
        for chunk in response.iter_raw():
            answer += chunk
            if len(answer) > MAX_ANSWER_BYTES:
                raise Rejected(f"The model server's answer is over {MAX_ANSWER_BYTES >> 20} MB.")
            if time.monotonic() > deadline:
                raise self._too_slow()
        return answer

    def _check_status(self, response: httpx.Response, answer: bytearray) -> None:
        status = response.status_code
        if status == httpx.codes.OK:
            return
        detail = f"The model server answered {status} {httpx.codes.get_reason_phrase(status)}."
        if status in _PASSING_STATUSES:
            seconds = min(_seconds_until(response.headers.get("Retry-After", "")), _LONGEST_WAIT)
            self._not_before = max(self._not_before, time.monotonic() + seconds)
            raise _Passing(f"{detail} Try again.")
        if httpx.codes.is_redirect(status):
            raise Rejected(f"{detail} Redirects are not followed: register the final URL.")
        error = Rejected(detail)
        if self._credential is None:  # a server may repeat it, in any encoding
            error.said = " ".join(answer[:500].decode(errors="replace").split())
        raise error

    def _too_slow(self) -> RemoteTimeout:
        return RemoteTimeout(f"The model server did not answer within {self._seconds:g} seconds.")


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date. Anything else asks for no wait."""
    if retry_after.isascii() and retry_after.isdecimal():
        return float(retry_after)
    try:
        moment = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return 0.0
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()


def _credential(spec: RemoteSpec, policy: ModelPolicy) -> RemoteCredential | None:
    if spec.credential is None:
        return None
    if spec.credential not in policy.remote_credentials:
        raise invalid_field(
            "remote.credential",
            "No credential has this name. The operator sets them in `remote_credentials`.",
        )
    return policy.remote_credentials[spec.credential]


def _permitted_url(text: str, policy: ModelPolicy) -> httpx.URL:
    """The check reads the same parsed URL that is called, so the two can't differ."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        raise invalid_field("remote.url", "This is not a URL.") from None
    if url.scheme not in ("http", "https") or not url.raw_host or not 0 < _port(url) < 2**16:
        raise invalid_field("remote.url", "Give an http:// or https:// URL with a valid host.")
    if url.userinfo or url.query or url.fragment:
        raise invalid_field(
            "remote.url",
            "The URL is stored and shown, so it can't hold a password, a query or a fragment. "
            "Name a credential in `remote.credential`.",
        )
    if not _is_among(url, policy.remote_hosts):
        raise invalid_field(
            "remote.url",
            f"{_host(url)}:{_port(url)} is not a permitted model server. The operator can add it "
            "to `remote_hosts`.",
            code="remote_host_not_allowed",
        )
    return url


def _is_among(url: httpx.URL, hosts: Iterable[str]) -> bool:
    """Each of `hosts` is `host` or `host:port`, and may begin with the one scheme it allows."""
    addresses = (_host(url), f"{_host(url)}:{_port(url)}")
    return any(each.lower().removeprefix(f"{url.scheme}://") in addresses for each in hosts)


def _host(url: httpx.URL) -> str:
    host = url.raw_host.decode()
    return f"[{host}]" if ":" in host else host


def _port(url: httpx.URL) -> int:
    default = 443 if url.scheme == "https" else 80
    return default if url.port is None else url.port
