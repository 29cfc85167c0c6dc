"""Lets quick requests pass a large batch, with which they share the GIL.

A request gives up the GIL some thirty times, and beside a busy thread waits for it each time.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_LEAST_SHARE = 0.25  # of the time, that long work keeps however many requests arrive


class Priority:
    """Quick requests enter this context, on the event loop. Long work calls `giving_way`."""

    def __init__(self) -> None:
        self._requests = 0
        self._idle = threading.Event()
        self._idle.set()

    def __enter__(self) -> None:
        self._requests += 1
        self._idle.clear()

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not self._requests:
            self._idle.set()

    def giving_way(self, steps: Iterable[Item]) -> Iterator[Item]:
        """Yield each step, with a pause before and after it while a quick request is under way."""
        resumed = time.thread_time()
        for step in steps:
            resumed = self._pause(resumed)
            yield step
            resumed = self._pause(resumed)

    def _pause(self, resumed: float) -> float:
        self._idle.wait((time.thread_time() - resumed) * (1 / _LEAST_SHARE - 1))
        return time.thread_time()


priority = Priority()
"""There is one, as there is one GIL."""
