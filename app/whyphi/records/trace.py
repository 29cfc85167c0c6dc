"""What the log and the metrics know of the request at hand. Nothing here is personal."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class RequestTrace:
    request_id: str
    explainer: str | None = None  # known once a row is recorded
    problem_code: str | None = None


current_trace: ContextVar[RequestTrace | None] = ContextVar("trace", default=None)
