"""What a worker does: loads one model, and then answers calls until the server hangs up."""

import math
import os
import shutil
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from whyphi.models.runtimes.worker import channel


def serve(server: socket.socket) -> None:
    # What a model prints may be someone's data.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    warnings.simplefilter("ignore")
    scratch = Path.cwd()
    functions: dict[str, Callable[[Any], Any]] = {}
    with suppress(EOFError, ConnectionError):
        while True:
            header, body = channel.receive(server)
            # The server ends a call that takes too long. This does if the server has died.
            signal.alarm(math.ceil(header["seconds"]) + 5)
            outcome: dict[str, Any] = {"ok": True, "unseen": ()}
            answer = b""
            try:
                if functions:
                    answer, outcome["unseen"] = _call(functions[header["name"]], header, body)
                else:
                    functions = _load(header, bytes(body))
            except Exception as error:
                outcome = _described(error, "failed" if functions else "can't be loaded")
            signal.alarm(0)
            channel.send(server, outcome, answer)
    shutil.rmtree(scratch, ignore_errors=True)


# Libraries are imported only in these, so that one that is broken is reported as any fault is.


def _load(task: dict[str, Any], data: bytes) -> dict[str, Callable[[Any], Any]]:
    import joblib

    from whyphi.models.runtimes.worker.loading import load

    joblib.parallel_config(backend="sequential")  # whatever `n_jobs` the model was fitted with
    return load(task, data)


def _call(
    function: Callable[[Any], Any], header: dict[str, Any], body: bytearray
) -> tuple[bytes, Any]:
    """The numbers that a function gives, and their unseen labels if they are rows."""
    import numpy as np

    from whyphi.tables.rows import Rows

    rows = Rows(np.frombuffer(body).reshape(header["rows"], -1), tuple(header["unseen"]))
    with np.errstate(all="ignore"):
        found = function(rows)
    values, unseen = found if isinstance(found, Rows) else (found, ())
    return np.asarray(values, np.float64).tobytes(), unseen


def _described(error: Exception, what: str) -> dict[str, Any]:
    if isinstance(error, MemoryError):
        return {"out_of_memory": True}
    detail = getattr(error, "detail", None)
    if not isinstance(detail, str):
        detail = f"The model {what} ({type(error).__name__}: {str(error)[:500]})."
    cause = error.__cause__ or error
    if isinstance(cause, ImportError):
        detail += " Import that package in the model's own code, so that it is pinned."
    elif isinstance(cause, OSError):
        detail += (
            " A model's code gets no files, network or processes, so load what it needs when the "
            "model is made."
        )
    is_bad_value = getattr(error, "code", None) == "invalid_value"
    code = "invalid_value" if is_bad_value else "model_rejected_input"
    return {"refusal": detail[:2000], "code": code}
