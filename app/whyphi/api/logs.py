"""The server's log: one JSON object to a line, on standard error.

Rows and callers' ids must stay out of it, since a log can't be erased. So a request is logged by
its route's template, an exception by its type and frames, and another library's message only by
where it came from.
"""

import atexit
import logging
import os
import select
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import orjson

from whyphi.records.trace import current_trace

logger = logging.getLogger(__name__)

_TRUSTED_LOGGERS = ("whyphi", "uvicorn")
_MAX_CAUSES = 10
_FLUSH_SECONDS = 0.1

# Lines wait here, so that a slow reader never stalls a request. Past this the oldest are dropped.
pending_lines: deque[bytes] = deque(maxlen=20_000)
_writing = threading.Lock()

encode_line = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z)


def start_logging() -> None:
    """Take over this process's logging, warnings and uncaught exceptions."""
    logging.basicConfig(handlers=[_Handler()], level=logging.WARNING, force=True)
    logging.getLogger("whyphi").setLevel(logging.INFO)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    threading.excepthook = lambda event: _log_uncaught(event.exc_value)
    sys.unraisablehook = lambda event: _log_uncaught(event.exc_value)
    threading.Thread(target=_keep_flushing, name="log", daemon=True).start()
    atexit.register(flush_log)


def flush_log() -> None:
    if not _writing.acquire(timeout=1):
        return
    with suppress(OSError):  # a full disk costs lines, and nothing else
        while pending_lines:
            # A write of this size is never interleaved with another worker's.
            piece = pending_lines.popleft()
            while pending_lines and len(piece) + len(pending_lines[0]) <= select.PIPE_BUF:
                piece += pending_lines.popleft()
            os.write(2, piece)
    _writing.release()


def _keep_flushing() -> None:
    while True:
        time.sleep(_FLUSH_SECONDS)
        flush_log()


def _log_uncaught(error: BaseException | None) -> None:
    logger.error("An exception was not caught", exc_info=error)


class _Handler(logging.Handler):
    def flush(self) -> None:
        flush_log()

    def emit(self, record: logging.LogRecord) -> None:
        fields: dict[str, Any] = {
            "time": datetime.now(UTC),
            "level": record.levelname.lower(),
            "message": _safe_message(record),
            "logger": record.name,
            "process": record.process,
        }
        if trace := current_trace.get():
            fields["request_id"] = trace.request_id
        if record.exc_info and record.exc_info[1] is not None:
            fields["exceptions"] = _without_messages(record.exc_info[1])
        pending_lines.append(encode_line(fields))


def _safe_message(record: logging.LogRecord) -> str:
    if record.name.partition(".")[0] in _TRUSTED_LOGGERS:
        message = record.getMessage()
    elif record.name == "py.warnings":  # "file:line: Category: text"
        message = ": ".join(record.getMessage().split(": ")[:2])
    else:
        message = f"A message from {record.pathname}:{record.lineno} is withheld"
    return message.encode(errors="replace").decode()


def _without_messages(error: BaseException | None) -> list[dict[str, Any]]:
    """The exception, and then each of its causes."""
    chain: list[dict[str, Any]] = []
    while error is not None and len(chain) < _MAX_CAUSES:
        frames = [
            f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        chain.append({"type": type(error).__qualname__, "frames": frames})
        if isinstance(error, OSError):
            chain[-1]["errno"] = error.errno
        error = error.__cause__ or error.__context__
    return chain
