"""Every failure ends as one line on stderr, and an exit code."""

import os
import traceback
from enum import IntEnum

import typer

from whyphi.cli.terminal import warn


class ExitCode(IntEnum):
    CHECK_FAILED = 1
    BAD_INPUT = 2
    NOT_ALLOWED = 3
    NOT_FOUND = 4
    CONFLICT = 5
    UNAVAILABLE = 6
    SOME_ROWS_FAILED = 7
    FAULT = 70
    INTERRUPTED = 130


_BY_STATUS = {
    401: ExitCode.NOT_ALLOWED,
    403: ExitCode.NOT_ALLOWED,
    404: ExitCode.NOT_FOUND,
    409: ExitCode.CONFLICT,
    413: ExitCode.BAD_INPUT,
    422: ExitCode.BAD_INPUT,
    **dict.fromkeys((429, 502, 503, 504), ExitCode.UNAVAILABLE),
}


def report(error: Exception) -> ExitCode:
    if os.environ.get("WHYPHI_TRACEBACK"):
        traceback.print_exception(error)
    message, code = _describe(error)
    warn(" ".join(["Error:", *message.splitlines(), *getattr(error, "__notes__", ())]))
    return code


def _describe(error: Exception) -> tuple[str, ExitCode]:
    from pydantic import ValidationError

    from whyphi.schemas.errors import WhyphiError
    from whyphi.schemas.validation import invalid_request

    if isinstance(error, typer.Abort):
        return "Not confirmed, so nothing was done.", ExitCode.INTERRUPTED
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", "whyphi")
        return f"{error.format_message()} See `{command} --help`.", ExitCode.BAD_INPUT
    if isinstance(error, ValidationError):
        return invalid_request(error.errors()).detail, ExitCode.BAD_INPUT
    if isinstance(error, WhyphiError):
        recorded = f" (Recorded as {error.record_id}.)" if error.record_id else ""
        return error.detail + recorded, _BY_STATUS.get(error.status, ExitCode.FAULT)
    if isinstance(error, UnicodeEncodeError):
        return "An argument is not UTF-8 text.", ExitCode.BAD_INPUT
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}.", ExitCode.BAD_INPUT
    advice = "This is a fault in whyphi; WHYPHI_TRACEBACK=1 shows where."
    return f"{type(error).__name__}: {error}. {advice}", ExitCode.FAULT
