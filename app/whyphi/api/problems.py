"""Every failure leaves as `application/problem+json`."""

import errno
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from whyphi.models.watch import Abandoned
from whyphi.records.trace import current_trace
from whyphi.schemas.errors import InvalidInput, Problem, Unavailable, WhyphiError
from whyphi.schemas.validation import invalid_request

PROBLEM_JSON = "application/problem+json"

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE)


def add_problem_handlers(app: FastAPI) -> None:
    """Answer known errors as problems. Any other reaches the middleware, which also logs it."""
    for kind in (WhyphiError, RequestValidationError, HTTPException, ClientDisconnect, Abandoned):
        app.add_exception_handler(kind, _respond)


def as_problem(error: Exception, scope: Scope | None = None) -> Problem:
    if isinstance(error, Abandoned):  # only the log and the metrics see it; the status is nginx's
        return Problem(title="Client Closed Request", status=499, code="caller_gone", detail="")
    if isinstance(error, HTTPException):
        status = HTTPStatus(error.status_code)
        if status == HTTPStatus.BAD_REQUEST:
            return InvalidInput(f"The body can't be read: {error.detail}").problem()
        detail = f"{error.detail}. The routes are listed at /docs."
        return Problem(title=status.phrase, status=status, code=status.name.lower(), detail=detail)
    if isinstance(error, RequestValidationError):
        # The first part of each location only says "query" or "path".
        complaints = ({**each, "loc": each["loc"][1:]} for each in error.errors())
        error = invalid_request(complaints, _query_schema(scope) if scope else None)
    elif isinstance(error, ClientDisconnect):
        error = InvalidInput("The body ended early.")
    elif isinstance(error, OSError) and error.errno in _EXHAUSTED:
        detail = "The server has no room for temporary files. Try again shortly."
        error = Unavailable(detail, code="disk_full")
    if not isinstance(error, WhyphiError):
        error = WhyphiError("This is a fault in whyphi. The server's log says where.")
    return error.problem()


def _query_schema(scope: Scope) -> object:
    """The model of the route's query. Only a route that has one refuses unknown keys."""
    return next(
        (each.field_info.annotation for each in scope["route"].dependant.query_params), None
    )


async def _respond(request: Request, error: Exception) -> Response:
    return problem_response(error, request.scope)


def problem_response(error: Exception, scope: Scope | None = None) -> Response:
    problem = as_problem(error, scope)
    if trace := current_trace.get():
        trace.problem_code = problem.code
    headers: Mapping[str, str] | None = getattr(error, "headers", None)
    return Response(
        problem.model_dump_json(),
        problem.status,
        headers or _HEADERS.get(problem.status),
        PROBLEM_JSON,
    )
