"""Limits on how many requests a key may send."""

import math
import time

from whyphi.schemas.errors import Overloaded


class RateLimited(Overloaded):
    code = "rate_limited"

    def __init__(self, detail: str, seconds: int) -> None:
        super().__init__(detail)
        self.headers = {"Retry-After": str(seconds)}


class RateLimiter:
    """A token bucket for each key, which holds a minute's requests and refills evenly.

    It counts this process's requests only, and is used from the event loop.
    """

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def admit(self, key_id: str, requests_per_minute: int) -> None:
        """Count a request, or raise `RateLimited`. One that is refused is not counted."""
        now = time.monotonic()
        seconds_to_fill = max(self._full_at.get(key_id, now) - now, 0) + 60 / requests_per_minute
        if seconds_to_fill > 60:
            wait = math.ceil(seconds_to_fill - 60)
            detail = f"This key may send {requests_per_minute:,} requests a minute. Wait {wait} s."
            raise RateLimited(detail, wait)
        self._full_at[key_id] = now + seconds_to_fill
