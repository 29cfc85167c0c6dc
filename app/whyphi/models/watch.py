"""Stops a request's work between two calls of its model, if it is unwanted or proves too slow.

Work is either finished or thrown away whole, so time never changes a result.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

_TRIAL_SECONDS = 2  # before which the pace says too little
_TRIAL_SHARE = 0.01  # of the evaluations, likewise: the first calls are of a few rows
_LONGEST_REST_SECONDS = 15


class Abandoned(Exception):
    """The caller has gone, so nobody would get the answer."""


class TooSlow(Exception):
    """The work would keep its caller waiting too long, and should be a job."""


class Watch:
    """Follows one piece of work. Without its count of `evaluations`, that may take any time."""

    def __init__(self, has_caller_gone: Callable[[], bool], evaluations: int | None = None) -> None:
        self._has_caller_gone = has_caller_gone
        self._total = evaluations
        self._done = 0
        self._seconds_left: float | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work`, which may raise `Abandoned` or `TooSlow`."""
        self._start = time.monotonic()
        token = current_watch.set(self)
        try:
            return work()
        finally:
            current_watch.reset(token)

    def count(self, evaluations: int) -> None:
        self._done += evaluations
        elapsed = time.monotonic() - self._start
        if self._total and elapsed > _TRIAL_SECONDS and self._done >= _TRIAL_SHARE * self._total:
            self._seconds_left = elapsed * (self._total / self._done - 1)

    def check(self) -> None:
        if self._has_caller_gone():
            raise Abandoned
        if self._total is not None:
            # Until there is a pace, the best guess is as long again as it has taken.
            left = self._seconds_left
            if (time.monotonic() - self._start if left is None else left) > _LONGEST_REST_SECONDS:
                raise TooSlow


current_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


def stop_if_unwanted() -> None:
    """Call this before each step that may be slow. It does nothing outside `Watch.run`."""
    if watch := current_watch.get():
        watch.check()


def count_evaluations(count: int) -> None:
    if watch := current_watch.get():
        watch.count(count)
