"""The lines of a text file, of bounded length."""

from collections.abc import Iterator
from typing import TextIO

from whyphi.schemas.errors import TooLarge

MAX_LINE = 4_000_000


def bounded_lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise TooLarge(f"A line of the file has {MAX_LINE:,} characters or more.")
        yield line
