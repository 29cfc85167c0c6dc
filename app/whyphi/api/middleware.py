"""What happens around every request. It is plain ASGI, since `/explain` can't afford more."""

import logging
import os
import re
from contextlib import ExitStack
from datetime import UTC, datetime
from http import HTTPMethod
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from whyphi.api.logs import encode_line, pending_lines
from whyphi.api.problems import problem_response
from whyphi.records.trace import RequestTrace, current_trace

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
_METHODS = frozenset(HTTPMethod.__members__)
# A route may set its own instead.
_DEFAULT_HEADERS = (
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"same-origin"),
)


class Observed:
    """Gives a request its id and headers, answers for what nobody caught, logs it and counts it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = perf_counter(), 0
        scope["state"]["trace"] = trace = RequestTrace(_request_id(scope))
        token = current_trace.set(trace)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, given = message["status"], message.get("headers", ())
                if status == 307:
                    given = list(map(_without_origin, given))
                names = {name for name, _ in given}
                message["headers"] = [
                    *given,
                    *[header for header in _DEFAULT_HEADERS if header[0] not in names],
                    (b"x-request-id", trace.request_id.encode()),
                ]
            await send(message)

        try:
            with ExitStack() as scope["state"]["until_answered"]:
                await self._app(scope, receive, send_with_headers)
        except Exception as error:
            logger.exception("A request failed")
            # An answer that has begun is left unfinished, and the server drops its connection.
            if not status:
                await problem_response(error)(scope, receive, send_with_headers)
        finally:
            _report(scope, trace, status or 500, perf_counter() - start)
            current_trace.reset(token)


def _without_origin(header: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    """Starlette redirects a trailing slash to `http://` and `Host`, both wrong behind a proxy."""
    name, value = header
    return name, re.sub(rb"^https?://[^/]*/+", b"/", value) if name == b"location" else value


def _request_id(scope: Scope) -> str:
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _REQUEST_ID.fullmatch(value):
            return str(value.decode())
    return os.urandom(12).hex()


def _report(scope: Scope, trace: RequestTrace, status: int, seconds: float) -> None:
    """Paths and queries hold callers' ids, so only the route's template is told."""
    # The console's routes are not FastAPI's, and leave no template behind.
    unnamed = "/console" if scope["path"].startswith("/console") else "other"
    route, state = getattr(scope.get("route"), "path_format", unnamed), scope["state"]
    method = scope["method"] if scope["method"] in _METHODS else "other"
    state["metrics"].count(method, route, status, trace.explainer or "none", seconds)
    entry = {
        "time": datetime.now(UTC),
        "level": "error" if status >= 500 and trace.problem_code != "starting" else "info",
        "message": "request",
        "request_id": trace.request_id,
        "method": method,
        "route": route,
        "status": status,
        "code": trace.problem_code,
        "milliseconds": round(1000 * seconds, 3),
        "key_id": trace.key_id,
        "explainer": trace.explainer,
    }
    pending_lines.append(encode_line(entry))
