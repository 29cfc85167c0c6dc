"""Ids are version 7 UUIDs, so their order is that of time and each states when it was made.

The last six digits count within one request: 0 is the request itself, and its rows follow.
"""

import os
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

MAX_ROWS = 16**6 - 1

_EPOCH = datetime.fromtimestamp(0, UTC)


def new_id() -> str:
    # The 12 bits after the version hold the fraction of the millisecond.
    milliseconds, fraction = divmod(time.time_ns() * 4096 // 10**6, 4096)
    noise = os.urandom(5).hex()
    variant = "89ab"[int(noise[0], 16) % 4]
    return f"{_time_part(milliseconds)}-7{fraction:03x}-{variant}{noise[1:4]}-{noise[4:]}000000"


def row_id(request_id: str, index: int) -> str:
    return f"{request_id[:-6]}{index + 1:06x}"


def row_ids(request_id: str, first: int, count: int) -> list[str]:
    pattern = request_id[:-6] + "%06x"
    return [pattern % number for number in range(first + 1, first + 1 + count)]


def request_id_of(record_id: str) -> str:
    return f"{record_id[:-6]}000000"


def created_at(record_id: str) -> str:
    """When an id was made, in RFC 3339."""
    seconds, milliseconds = divmod(int(record_id[:8] + record_id[9:13], 16), 1000)
    return f"{_second(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=1)
def _second(since_epoch: int) -> str:
    return timestamp(_EPOCH + timedelta(seconds=since_epoch)).removesuffix(".000Z")


def timestamp(moment: datetime) -> str:
    """A time in UTC as records write it, so that the order of texts is that of time."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def now() -> str:
    return created_at(new_id())


def first_id_at(moment: datetime) -> str:
    """Sorts before every id whose `created_at` is this moment or later, and after all others."""
    since_epoch = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return _time_part(max(0, -(-since_epoch // timedelta(milliseconds=1))))


def _time_part(milliseconds: int) -> str:
    return f"{milliseconds >> 16:08x}-{milliseconds & 0xFFFF:04x}"
