"""What the log, the metrics and the queues know of the request at hand. None of it is personal."""

import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

_RETRY_SECONDS = 5  # how long work with an idempotency key waits for its caller to come back


@dataclass(slots=True)
class RequestTrace:
    request_id: str
    key_id: str | None = None
    explainer: str | None = None  # known once a row is recorded
    problem_code: str | None = None
    left_at: float | None = None  # when the caller closed its connection, by the monotonic clock
    tries: Sequence["RequestTrace"] = ()  # the requests in flight with its idempotency key


current_trace: ContextVar[RequestTrace | None] = ContextVar("trace", default=None)


def has_caller_gone(trace: RequestTrace | None) -> bool:
    """Whether nobody waits for a request's answer, neither its caller nor a retry."""
    if trace is None or trace.left_at is None:
        return False
    since = time.monotonic() - _RETRY_SECONDS
    return all(each.left_at is not None and each.left_at < since for each in trace.tries)
