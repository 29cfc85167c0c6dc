"""Seeds come from a row's content, so that a retry or another batch position draws the same."""

from collections.abc import Sequence
from hashlib import blake2b

from whyphi.schemas.base import Cell


def seeds_for(cells: Sequence[Cell], asked: int | None) -> tuple[int, int]:
    """The seed to report, and the one to draw with.

    The second also depends on the row, so that rows which share a seed have independent errors.
    """
    reported = _digest(repr(cells), 4) if asked is None else asked
    return reported, _digest(repr((reported, cells)), 7)


def _digest(text: str, size: int) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=size).digest())
