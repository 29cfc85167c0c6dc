"""The lines of a text file: reading them, and noting those that are not rows."""

from collections.abc import Iterator
from typing import Any, TextIO

from whyphi.schemas.errors import TooLarge
from whyphi.schemas.explanations import SkipReason

MAX_LINE = 4_000_000
_MAX_RANGES = 100


def bounded_lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise TooLarge(f"A line of the file has {MAX_LINE:,} characters or more.")
        yield line


class SkipLog:
    """Counts every line that a reader skips, and keeps the first few ranges of them."""

    def __init__(self) -> None:
        self._count = 0
        self._ranges: list[dict[str, Any]] = []

    def add(self, first: int, last: int, reason: SkipReason) -> None:
        self._count += last - first + 1
        latest = self._ranges[-1] if self._ranges else None
        if latest and (latest["last"], latest["reason"]) == (first - 1, reason):
            latest["last"] = last
        elif len(self._ranges) < _MAX_RANGES:
            self._ranges.append({"first": first, "last": last, "reason": reason})

    def as_data(self) -> dict[str, Any] | None:
        """A `SkippedLines`, or None if there are none."""
        ranges = sorted(self._ranges, key=lambda each: each["first"])
        return {"count": self._count, "ranges": ranges} if ranges else None
