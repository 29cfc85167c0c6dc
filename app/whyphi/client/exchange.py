"""One request and its answer: retries, and failures as exceptions."""

import random
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import count
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from whyphi.client.steps import Call, Pause, Steps
from whyphi.schemas.errors import (
    InvalidInput,
    Overloaded,
    Problem,
    Unavailable,
    WhyphiError,
    from_problem,
)
from whyphi.schemas.validation import Schema

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8
_LONGEST_RETRY_AFTER_SECONDS = 60
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_GATEWAY_STATUSES = (502, 503, 504)


def route(*segments: object) -> str:
    """A path in which each segment stays one segment, whatever characters it has."""
    if "" in segments or None in segments:
        raise InvalidInput("A name or an id is empty.")
    # Bare dots would be read as steps between directories.
    return "".join("/" + quote(str(each), safe="").replace(".", "%2E") for each in segments)


def exchange(call: Call, url: httpx.URL, retries: int) -> Steps[httpx.Response]:
    """A successful response. A call is sent again only if it was not acted on, or may be twice."""
    is_safe = call.method == "GET" or call.repeatable
    for attempt in count():
        asked_pause = 0.0
        try:
            response: httpx.Response = yield call
        except httpx.RequestError as cause:
            may_retry = is_safe or isinstance(cause, _NEVER_SENT)
            reason = str(cause).rstrip(".") or type(cause).__name__
            error = _unreachable(url, reason, in_doubt=not may_retry)
            error.__cause__ = cause
        else:
            if response.is_success:
                return response
            error, asked_pause = _refusal(response, url, is_safe), _retry_after(response)
            may_retry = error.status == 429 or (is_safe and error.status == 503)
        if not may_retry or attempt >= retries or asked_pause > _LONGEST_RETRY_AFTER_SECONDS:
            break
        backoff = min(_FIRST_PAUSE_SECONDS * 2**attempt, _LONGEST_PAUSE_SECONDS)
        # The random part keeps clients that failed together from coming back together.
        yield Pause(asked_pause + backoff * random.uniform(0.5, 1))
    raise error


def parse(response: httpx.Response, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate_json(response.content)
    except ValidationError:
        raise WhyphiError(
            f"The answer from {response.url.netloc.decode()} is not a whyphi {schema.__name__}. "
            "Check the URL, and that the server's release is not older than this client's.",
            code="unexpected_answer",
        ) from None


def _unreachable(url: httpx.URL, cause: str, *, in_doubt: bool) -> WhyphiError:
    advice = "Check that the server is running there."
    if in_doubt:
        advice = "The request may have taken effect, so look before you send it again."
    return Unavailable(f"No answer from {url}: {cause}. {advice}", code="unreachable")


def _refusal(response: httpx.Response, url: httpx.URL, is_safe: bool) -> WhyphiError:
    with suppress(ValidationError):
        return from_problem(Problem.model_validate_json(response.content))
    status = response.status_code
    detail = f"{url} answered {status} {response.reason_phrase}, and not as whyphi does."
    if status == 429:
        return Overloaded(detail)
    if status in _GATEWAY_STATUSES:
        return _unreachable(url, f"a proxy says {status}", in_doubt=not is_safe)
    return WhyphiError(f"{detail} Check the URL, and any proxy.", code="unexpected_answer")


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    text = response.headers.get("retry-after", "0")
    with suppress(ValueError, TypeError):
        if text.isdecimal():
            return float(text)
        return max((parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds(), 0)
    return 0
