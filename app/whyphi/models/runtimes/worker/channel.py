"""Messages between the server and a worker: a JSON header and raw bytes, never a pickle."""

import json
import socket
import struct
import time
from typing import Any

_SIZES = struct.Struct("<IQ")


def send(
    channel: socket.socket, header: dict[str, Any], body: bytes = b"", deadline: float | None = None
) -> None:
    text = json.dumps(header).encode()
    _wait_until(channel, deadline)
    channel.sendall(b"".join([_SIZES.pack(len(text), len(body)), text, body]))


def receive(
    channel: socket.socket, max_bytes: int = 2**62, deadline: float | None = None
) -> tuple[Any, bytearray]:
    """Read one message: its JSON header and its body.

    Raises `EOFError` if the other side has ended, `TimeoutError`, or `ValueError` on garbage.
    """
    sizes = _SIZES.unpack(_read(channel, _SIZES.size, deadline))
    if sum(sizes) > max_bytes:
        raise ValueError("the message is too large")
    header, body = (_read(channel, size, deadline) for size in sizes)
    return json.loads(header), body


def _read(channel: socket.socket, size: int, deadline: float | None) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        _wait_until(channel, deadline)
        if not (count := channel.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data


def _wait_until(channel: socket.socket, deadline: float | None) -> None:
    """One deadline covers a whole exchange, so that a trickle of bytes can't prolong it."""
    if deadline is not None:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        channel.settimeout(seconds)
