"""Parses a JSON body. orjson holds the GIL while it works, so a large one is given to it in pieces.

Beside the content comes its canonical text, which is the same however the body was laid out.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import orjson

from whyphi.schemas.errors import InvalidInput, TooLarge
from whyphi.tables.json_files import unique_keys

MAX_CONTAINERS = 2_000_000
PIECE_BYTES = 64 * 1024

_KEPT_BYTES = 4 * 2**20
# orjson writes 255 levels at most. This leaves room for those that a record adds.
_SPARE_LEVELS = 5
# No request has a large list or object inside more than a row of an inline background.
_SPLIT_LEVELS = 5
_TOO_DEEP = "The JSON is nested too deeply."

_SPACE = re.compile(rb"[ \t\r\n]*+")
_KEY = re.compile(rb'[ \t\r\n]*+("(?:[^"\\]++|\\.)*+")[ \t\r\n]*+:')
_CLOSERS = {b"[": b"]", b"{": b"}"}
_STEPS = np.zeros(256, np.int8)
_STEPS[[*b"[{"]], _STEPS[[*b"]}"]] = 1, -1

Text = bytes | bytearray


class LongList(Sequence[Any]):
    """A list whose later pieces stay as text until they are asked for.

    Parsed, they would take ten times the memory, and pause the process to be scanned and freed.
    """

    def __init__(self) -> None:
        self._starts = [0]
        self._pieces: list[list[Any] | bytes] = []

    def add(self, items: list[Any], text: bytes | None) -> None:
        self._starts.append(len(self) + len(items))
        self._pieces.append(text or items)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, wanted: Any) -> Any:
        span = range(len(self))[wanted]
        if isinstance(span, int):
            return self[span : span + 1][0]
        items: list[Any] = []
        while (at := span.start + len(items)) < span.stop:
            place = bisect_right(self._starts, at) - 1
            piece, first = self._pieces[place], self._starts[place]
            parsed = orjson.loads(piece) if isinstance(piece, bytes) else piece
            items += parsed[at - first : span.stop - first]
        return items[:: span.step]


def read_json(data: Text, long_key: str | None = None) -> tuple[Any, bytes]:
    """The content and its canonical text. The list under `long_key` may be a `LongList`."""
    if len(data) <= PIECE_BYTES:
        return _whole(data, 0)
    # Two bytes of JSON can become a list or a dict of a hundred.
    windows = (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
    if len(data) > MAX_CONTAINERS and sum(map(_count_openers, windows)) > MAX_CONTAINERS:
        raise TooLarge(f"The JSON has over {MAX_CONTAINERS:,} lists and objects. Send a file.")
    content, parts = _Reader(data, long_key).value(0, len(data), ())
    return content, b"".join([b"[" * _SPARE_LEVELS, *parts, b"]" * _SPARE_LEVELS])


def _count_openers(text: Text) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) | 0x20 == ord("{")))


def _whole(text: Text, level: int, offset: int | None = None) -> tuple[Any, bytes]:
    """The canonical text comes inside `level` brackets, and the spare ones."""
    try:
        content = wrapped = orjson.loads(text)
        for _ in range(level + _SPARE_LEVELS):
            wrapped = [wrapped]
        canonical = orjson.dumps(wrapped, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONDecodeError as error:
        hint = " A missing value is written null." if b"NaN" in text else ""
        cause = error if offset is None else f"{error.msg}, near byte {offset + error.pos}"
        raise InvalidInput(f"This is not valid JSON: {cause}.{hint}") from None
    except orjson.JSONEncodeError:
        raise InvalidInput(_TOO_DEEP) from None
    # orjson silently keeps the last of two equal keys, but then a colon goes missing.
    if text.count(b":") != canonical.count(b":") or b"\\u003" in text:
        json.loads(text, object_pairs_hook=_unique)
    return content, canonical


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    try:
        return unique_keys(pairs)
    except InvalidInput as error:
        raise InvalidInput(f"In the JSON, {error}.") from None


class _Reader:
    """Methods take a span of the data and the path to it, and give its canonical text in parts."""

    def __init__(self, data: Text, long_key: str | None) -> None:
        self._data = data
        self._long_path = long_key and (long_key,)

    def value(self, start: int, stop: int, path: tuple[Any, ...]) -> tuple[Any, list[bytes]]:
        data = self._data
        start = self._after_space(start, stop)
        closer = _CLOSERS.get(bytes(data[start : start + 1]))
        if closer is None or stop - start <= PIECE_BYTES:
            content, canonical = _whole(data[start:stop], len(path), start)
            return content, [_unwrapped(canonical, len(path))]
        if len(path) >= _SPLIT_LEVELS:
            raise InvalidInput(_TOO_DEEP)
        end = data.rfind(closer, start, stop)
        if end < 0 or self._after_space(end + 1, stop) < stop:
            raise _invalid(f"expected {closer.decode()!r} to end what begins", start)
        runs = []
        if self._after_space(start + 1, end) < end:
            cuts = [start, *_commas(data, start + 1, end), end]
            runs = [(before + 1, after) for before, after in pairwise(cuts)]
        for first, last in runs:
            if self._after_space(first, last) == last:
                raise _invalid("a comma lacks a value", first)
        return self._list(runs, path) if closer == b"]" else self._object(runs, path)

    def _list(self, runs: list[tuple[int, int]], path: tuple[Any, ...]) -> tuple[Any, list[bytes]]:
        items, parts = LongList(), []
        is_long = path == self._long_path
        for start, stop in runs:
            if stop - start > PIECE_BYTES:
                item, texts = self.value(start, stop, (*path, len(items)))
                items.add([item], None)
            else:
                text = b"[" + self._data[start:stop] + b"]"
                some, canonical = _whole(text, len(path), start)
                items.add(some, text if is_long and start - runs[0][0] > _KEPT_BYTES else None)
                texts = [_unwrapped(canonical, len(path) + 1)]
            parts += [b",", *texts]
        return items if is_long else items[:], [b"[", *parts[1:], b"]"]

    def _object(
        self, runs: list[tuple[int, int]], path: tuple[Any, ...]
    ) -> tuple[Any, list[bytes]]:
        pairs: list[tuple[str, Any]] = []
        texts = {}
        for start, stop in runs:
            if stop - start <= PIECE_BYTES:
                some, _ = _whole(b"{" + self._data[start:stop] + b"}", len(path), start)
                pairs += some.items()
                for key, item in some.items():
                    texts[key] = [orjson.dumps(item, option=orjson.OPT_SORT_KEYS)]
            elif found := _KEY.match(self._data, start, stop):
                key, _ = _whole(found[1], 0, start)
                item, texts[key] = self.value(found.end(), stop, (*path, key))
                pairs.append((key, item))
            else:
                raise _invalid("expected a key", start)
        parts = [
            part for key in sorted(texts) for part in (b",", orjson.dumps(key), b":", *texts[key])
        ]
        return _unique(pairs), [b"{", *parts[1:], b"}"]

    def _after_space(self, start: int, stop: int) -> int:
        found = _SPACE.match(self._data, start, stop)
        assert found is not None
        return found.end()


def _commas(data: Text, start: int, stop: int) -> Iterator[int]:
    """The first and last in each window that are outside any string, list or object.

    So what lies between two of them is either short, or a single item.
    """
    depth, in_string, is_escaped = 0, False, False
    for at in range(start, stop, PIECE_BYTES):
        window = data[at : min(at + PIECE_BYTES, stop)]
        if is_escaped or b"\\" in window:
            window = b"_" * is_escaped + window[is_escaped:]
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            is_escaped = window.endswith(b"\\")
        codes = np.frombuffer(window, np.uint8)
        braces = codes | 0x20  # which turns a square bracket into one
        is_mark = (
            (codes == ord('"')) | (codes == ord(",")) | (braces == ord("{")) | (braces == ord("}"))
        )
        places = np.flatnonzero(is_mark)
        if not len(places):
            continue
        marks = codes[places]
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        depths = np.cumsum(_STEPS.take(marks) * ~quoted, dtype=np.int32) + depth
        if len(commas := places[(marks == ord(",")) & ~quoted & (depths == 0)]):
            yield from sorted({at + int(commas[0]), at + int(commas[-1])})
        depth, in_string = int(depths[-1]), bool(quoted[-1])


def _unwrapped(canonical: bytes, levels: int) -> bytes:
    return canonical[levels + _SPARE_LEVELS : -levels - _SPARE_LEVELS]


def _invalid(cause: str, place: int) -> InvalidInput:
    return InvalidInput(f"This is not valid JSON: {cause} at byte {place}.")
