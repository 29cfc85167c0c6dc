"""Bounds the bytes of all the bodies that one process holds at a time."""

from typing import Literal

from whyphi.schemas.errors import Overloaded
from whyphi.service.settings import MB, Settings

BodyKind = Literal["small", "json", "upload"]


class Room:
    """Used from the event loop only."""

    def __init__(self, size: int) -> None:
        self._free = size

    def check(self, size: int) -> None:
        if size > self._free:
            raise Overloaded("Too many large bodies are being handled. Try again shortly.")

    def take(self, size: int) -> None:
        self.check(size)
        self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size


def open_rooms(settings: Settings) -> dict[BodyKind, Room]:
    """Kept apart, so that a flood of one kind leaves room for the others."""
    return {
        "small": Room(32 * MB),
        # Parsed JSON takes ten times its size or more, hence far less room than files have.
        "json": Room(max(2 * settings.max_json_mb, 16) * MB),
        "upload": Room(2 * settings.max_upload_mb * MB),
    }
