"""Decodes the binary JSON that XGBoost itself has just written. It is not for users' files."""

from struct import Struct
from typing import Any

import numpy as np

_NUMBERS = {
    ord(marker): np.dtype(f">{code}") for marker, code in zip("iUIlLdD", "bBhiqfd", strict=True)
}
_CONSTANTS = {ord("Z"): None, ord("T"): True, ord("F"): False}
_STRING, _ARRAY, _TYPE, _OBJECT, _OBJECT_END = b"S[${}"
_LENGTH = Struct(">xq")  # XGBoost gives every length as a marker and 8 bytes


def loads(data: bytes) -> Any:
    """Like `json.loads`, except that an array of numbers of one type becomes a numpy array."""
    return _value(data, 0)[0]


def _value(data: bytes, at: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends."""
    marker, at = data[at], at + 1
    if marker == _ARRAY and data[at] == _TYPE:  # then a type, "#" and the length
        dtype, [count] = _NUMBERS[data[at + 1]], _LENGTH.unpack_from(data, at + 3)
        at += 3 + _LENGTH.size
        return np.ndarray(count, dtype, data, at), at + count * dtype.itemsize
    if marker == _ARRAY:  # then "#" and the length
        [count], at = _LENGTH.unpack_from(data, at + 1), at + 1 + _LENGTH.size
        items = [None] * count
        for index in range(count):
            items[index], at = _value(data, at)
        return items, at
    if marker == _OBJECT:
        members = {}
        while data[at] != _OBJECT_END:
            key, at = _text(data, at)
            members[key], at = _value(data, at)
        return members, at + 1
    if marker == _STRING:
        return _text(data, at)
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], at
    return np.ndarray((), _NUMBERS[marker], data, at).item(), at + _NUMBERS[marker].itemsize


def _text(data: bytes, at: int) -> tuple[str, int]:
    start = at + _LENGTH.size
    end = start + _LENGTH.unpack_from(data, at)[0]
    return data[start:end].decode(), end
