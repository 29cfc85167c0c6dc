"""Every error that whyphi raises, and its form on the wire (RFC 9457).

WhyphiError
    Unauthorized        401
    Forbidden           403
    NotFound            404
    Conflict            409
    TooLarge            413
    InvalidInput        422
        ModelRefused
    Overloaded          429
    RemoteFailure       502
        RemoteTimeout   504
    Unavailable         503
"""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from http import HTTPStatus

from whyphi.schemas.base import Response


class FieldError(Response):
    field: str
    message: str


class Problem(Response):
    """The body of every error, sent as `application/problem+json`."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    errors: list[FieldError] = []
    record_id: str | None = None


class WhyphiError(Exception):
    """`code` is stable and meant for programs; `detail` tells a person what to do."""

    status = 500
    code = "internal_error"

    def __init__(
        self,
        detail: str,
        *,
        code: str | None = None,
        errors: Sequence[FieldError] = (),
        record_id: str | None = None,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.code = code or self.code
        self.errors = list(errors)
        self.record_id = record_id

    def problem(self) -> Problem:
        return Problem(
            title=HTTPStatus(self.status).phrase,
            status=self.status,
            code=self.code,
            detail=self.detail,
            errors=self.errors,
            record_id=self.record_id,
        )


class Unauthorized(WhyphiError):
    status, code = 401, "unauthorized"


class Forbidden(WhyphiError):
    status, code = 403, "forbidden"


class NotFound(WhyphiError):
    status, code = 404, "not_found"


class Conflict(WhyphiError):
    status, code = 409, "conflict"


class TooLarge(WhyphiError):
    status, code = 413, "too_large"


class InvalidInput(WhyphiError, ValueError):
    status, code = 422, "invalid_input"


class ModelRefused(InvalidInput):
    """The model can't be loaded, or doesn't predict what it did."""

    code = "model_refused"


class Overloaded(WhyphiError):
    status, code = 429, "overloaded"


class RemoteFailure(WhyphiError):
    status, code = 502, "remote_model_failed"


class RemoteTimeout(RemoteFailure):
    status, code = 504, "remote_model_timed_out"


class Unavailable(WhyphiError):
    status, code = 503, "store_unavailable"


_KINDS: list[type[WhyphiError]] = [*WhyphiError.__subclasses__(), RemoteTimeout]
_BY_STATUS = {kind.status: kind for kind in _KINDS}


def from_problem(problem: Problem) -> WhyphiError:
    """Rebuild the exception that another process reported."""
    kind = _BY_STATUS.get(problem.status, WhyphiError)
    if problem.code == ModelRefused.code:
        kind = ModelRefused
    return kind(
        problem.detail, code=problem.code, errors=problem.errors, record_id=problem.record_id
    )


def invalid_field(field: str, message: str, *, code: str | None = None) -> InvalidInput:
    return InvalidInput(
        f"{field}: {message}", code=code, errors=[FieldError(field=field, message=message)]
    )


def model_rejected(error: Exception, subject: str = "The model") -> InvalidInput:
    """Whatever a user's model raised, as a fault of the rows that it was given."""
    cause = str(error).partition("\n")[0][:300]
    return InvalidInput(
        f"{subject} raised {type(error).__name__} on these values: {cause}",
        code="model_rejected_input",
    )


def did_you_mean(given: object, known: Iterable[object]) -> str:
    """A sentence to append that offers the nearest known name, or nothing if none is near."""
    by_folded_name = {str(name).casefold(): name for name in known}
    nearest = get_close_matches(str(given)[:200].casefold(), by_folded_name, n=1)
    return f" Did you mean {by_folded_name[nearest[0]]!r}?" if nearest else ""
