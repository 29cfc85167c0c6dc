"""What measured time decides: how large a block is, and how long is left. Never the values."""

import time
from collections import deque

_BLOCK_SECONDS = 0.4
_LONG_SECONDS = 2.0
_LARGEST_GROWTH = 4
_MEMORY_SECONDS = 30


class Pace:
    """Sizes blocks, in whatever unit can't be divided."""

    def __init__(self) -> None:
        self.size = 1
        self.is_too_slow = False  # even the smallest block takes long

    def observe(self, size: int, seconds: float) -> None:
        fitting = int(size * _BLOCK_SECONDS / max(seconds, 1e-6))
        # A short block, as at the end of a piece, doesn't show that longer ones are too long.
        self.size = max(min(fitting, max(size * _LARGEST_GROWTH, self.size)), 1)
        self.is_too_slow = seconds / size > _LONG_SECONDS


class Forecast:
    """From the recent rate, which reflects the other jobs that share the workers now."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def seconds_left(self, done: int, total: int) -> float | None:
        now = time.monotonic()
        self._marks.append((now, done))
        while len(self._marks) > 2 and self._marks[1][0] < now - _MEMORY_SECONDS:
            self._marks.popleft()
        then, done_then = self._marks[0]
        if done == done_then:
            return None
        return round((total - done) * (now - then) / (done - done_then), 1)
