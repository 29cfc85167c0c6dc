"""Reads requests, within limits on each body and on all that one process holds at a time."""

import asyncio
import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, Literal, TypedDict, cast

import msgspec
import numpy as np
import orjson
from fastapi import Request
from python_multipart.exceptions import FormParserError
from starlette.types import Message

from whyphi.http.guard import service_of
from whyphi.schemas.errors import InvalidInput, Overloaded, TooLarge, did_you_mean, invalid_field
from whyphi.schemas.validation import Schema, validate
from whyphi.service.priority import priority
from whyphi.service.settings import MB, Settings
from whyphi.tables.json_files import unique_keys

MAX_JSON_BYTES = 8 * MB
MAX_PAUSE_SECONDS = 30
MAX_CONTAINERS = 2_000_000
PIECE_BYTES = 64 * 1024

_SMALL_BYTES = 64 * 1024
_NUMPY_BYTES = 8 * 1024  # from here on numpy counts faster, and it lets other threads run
_KEPT_BYTES = 4 * 2**20
# orjson writes 255 levels at most. This leaves room for those that a record adds.
_SPARE_LEVELS = 5
# No request has a large list or object inside more than a row of an inline background.
_SPLIT_LEVELS = 5
# An object with more keys than any request has is a row, and is parsed whole.
_SPLIT_KEYS = 100
_TOO_DEEP = "The JSON is nested too deeply."
_HUGE_NUMBER = re.compile(rb"e\+?[1-9]\d+[,\]}]")  # as orjson writes it

Text = bytes | bytearray
BodyKind = Literal["small", "json", "upload"]


class BodyBudget:
    """The bytes that bodies of one kind take, by key. Used from the event loop only.

    One key may hold `share` bytes. Half as much again is kept for the other keys, and of that a
    key may hold one body, or else twice what it leaves free.
    """

    def __init__(self, share: int) -> None:
        self._free = 3 * share // 2
        self._held = Counter[str | None]()

    def check(self, key: str | None, size: int, received: int = 0) -> None:
        """Raise unless a body, of which `received` bytes are counted, may take `size` more."""
        held, left = self._held[key], self._free - size
        if left < 0 or (held > received and held + size > 2 * left):
            raise Overloaded("Too many large bodies are being handled. Try again shortly.")

    def take(self, key: str | None, size: int) -> None:
        """A negative `size` gives room back."""
        self._free -= size
        self._held[key] += size


def open_body_budgets(settings: Settings) -> dict[BodyKind, BodyBudget]:
    """Kept apart, so that a flood of one kind leaves room for the others."""
    return {
        "small": BodyBudget(32 * MB),
        # Parsed JSON takes ten times its size or more, hence far less room than files have.
        "json": BodyBudget(max(2 * settings.max_json_mb, 16) * MB),
        "upload": BodyBudget(2 * settings.max_upload_mb * MB),
    }


def prefers_job(request: Request) -> bool:
    """Whether the request has the header `Prefer: respond-async`."""
    return any(
        preference.partition(";")[0].strip().lower() == "respond-async"
        for header in request.headers.getlist("prefer")
        for preference in header.split(",")
    )


def limited(request: Request, limit: int, kind: BodyKind = "json") -> Request:
    """The same request, whose body raises `TooLarge` as soon as it is known to pass the limit.

    The body takes up room as it arrives, and until the request is answered.
    """
    declared, received = int(request.headers.get("content-length", 0)), 0
    state = request.scope["state"]
    key = state["trace"].key_id
    budget: BodyBudget = state["budgets"]["small" if 0 < declared <= _SMALL_BYTES else kind]

    def check(size: int) -> None:
        if size > limit:
            raise TooLarge(f"The body is larger than the limit of {limit / MB:g} MB.")

    async def receive() -> Message:
        nonlocal received
        # Until its first piece a body takes no room, and most bodies are one piece.
        message = await (_promptly(request) if received else request.receive())
        size = len(message.get("body", b""))
        check(received + size)
        budget.check(key, size, received)
        budget.take(key, size)
        received += size
        return message

    check(declared)
    budget.check(key, declared)
    state["until_answered"].callback(lambda: budget.take(key, -received))
    return Request(request.scope, receive)


async def _promptly(request: Request) -> Message:
    try:
        return await asyncio.wait_for(request.receive(), MAX_PAUSE_SECONDS)
    except TimeoutError:
        raise InvalidInput(f"The body stopped arriving for {MAX_PAUSE_SECONDS} s.") from None


async def json_body(request: Request, schema: type[Schema]) -> tuple[Schema, bytes]:
    """The checked body, and its bytes in a form that is the same however it was laid out."""
    return await _json_body(request, schema, MAX_JSON_BYTES, None)


async def batch_body(request: Request, schema: type[Schema], rows: str) -> tuple[Schema, bytes]:
    """As `json_body`, for a larger body whose key `rows` has most of it."""
    return await _json_body(request, schema, service_of(request).settings.max_json_mb * MB, rows)


async def _json_body(
    request: Request, schema: type[Schema], limit: int, rows: str | None
) -> tuple[Schema, bytes]:
    data = bytearray()
    async for piece in limited(request, limit).stream():
        data += piece
    if len(data) <= PIECE_BYTES:
        return parse_json(data, schema)
    lane = service_of(request).pools["light" if len(data) <= MB else "batch"]
    return await lane.run(parse_json, data, schema, rows=rows)


def parse_json(
    data: Text, schema: type[Schema], field: str = "body", *, rows: str | None = None
) -> tuple[Schema, bytes]:
    try:
        content, canonical = read_json(data, rows)
    except InvalidInput as error:
        raise invalid_field(field, error.detail, code="invalid_json") from None
    return validate_batch(schema, content, rows) if rows else validate(schema, content), canonical


def validate_batch(schema: type[Schema], content: Any, rows: str) -> Schema:
    """A schema only counts the rows, so a `LongList` of them is left as it is."""
    given = content.get(rows) if isinstance(content, dict) else None
    if not isinstance(given, LongList):
        return validate(schema, content)
    return validate(schema, {**content, rows: [None] * len(given)}).model_copy(update={rows: given})


async def file_body(request: Request, limit: int) -> tuple[BinaryIO, bytes]:
    """The body as a file that the caller closes, and its hash."""
    file = cast(BinaryIO, SpooledTemporaryFile(8 * MB))  # noqa: SIM115
    digest = sha256()
    try:
        async for piece in limited(request, limit, "upload").stream():
            file.write(piece)
            digest.update(piece)
    except BaseException:
        file.close()
        raise
    return file, digest.digest()


async def multipart_body(
    request: Request, *, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> dict[str, bytes]:
    """A multipart body's parts by name. Each may be sent as a file or as a plain field."""
    known = required + optional
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidInput(f"Send multipart/form-data with the parts {', '.join(known)}.")
    limit = service_of(request).settings.max_upload_mb * MB
    parts: dict[str, bytes] = {}
    try:
        form = limited(request, limit, "upload").form(
            max_files=9, max_fields=9, max_part_size=MAX_JSON_BYTES
        )
        async with form as received:
            for name, part in received.multi_items():
                if name not in known or name in parts:
                    cause = (
                        "sent twice." if name in parts else f"unknown.{did_you_mean(name, known)}"
                    )
                    raise invalid_field(name, f"This part is {cause}")
                parts[name] = part.encode() if isinstance(part, str) else await part.read()
    except FormParserError as error:
        raise InvalidInput(f"The multipart body can't be read: {error}") from None
    for name in required:
        if name not in parts:
            raise invalid_field(name, "This part is missing.")
    return parts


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
            parsed = _parse_whole(piece, 0)[0] if isinstance(piece, bytes) else piece
            items += parsed[at - first : span.stop - first]
        return items[:: span.step]


def read_json(data: Text, long_key: str | None = None) -> tuple[Any, bytes]:
    """The content, and its canonical text, which is the same however the JSON was laid out.

    The list under `long_key` may be a `LongList`. orjson would hold the GIL for up to a second
    over 50 MB, stalling every other request, so msgspec first splits a large text into pieces.
    """
    if len(data) <= PIECE_BYTES:
        return _parse_whole(data, 0)
    # Two bytes of JSON can become a list or a dict of a hundred.
    if _count(data, b"[") + _count(data, b"{") > MAX_CONTAINERS:
        raise TooLarge(f"The JSON has over {MAX_CONTAINERS:,} lists and objects. Send a file.")
    try:
        content, parts = _parse_in_pieces(data, (), long_key)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _not_json(str(error).removeprefix("JSON is malformed: "), data) from None
    except RecursionError:
        raise InvalidInput(_TOO_DEEP) from None
    canonical = b"".join([b"[" * _SPARE_LEVELS, *parts, b"]" * _SPARE_LEVELS])
    if _count_colons(data) != _count(canonical, b":"):
        _parse_strictly(data)  # names the repeated key
    return content, canonical


def _parse_whole(text: Text, level: int) -> tuple[Any, bytes]:
    """The canonical text comes inside `level` brackets, and the spare ones."""
    try:
        content = wrapped = orjson.loads(text)
        for _ in range(level + _SPARE_LEVELS):
            wrapped = [wrapped]
        canonical = orjson.dumps(wrapped, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONDecodeError as error:
        # A place within a piece would mislead.
        raise _not_json(error.msg if level else str(error), text) from None
    except orjson.JSONEncodeError:
        raise InvalidInput(_TOO_DEEP) from None
    # orjson silently keeps the last of two equal keys, but then a colon goes missing.
    may_repeat = _count_colons(text) != _count(canonical, b":")
    # It also rounds an integer beyond 64 bits.
    if may_repeat or _HUGE_NUMBER.search(canonical):
        content = _parse_strictly(text)
    return content, canonical


def _parse_strictly(text: Text) -> Any:
    """As a JSON file is parsed, which is several times slower."""
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except InvalidInput as error:
        raise InvalidInput(f"In the JSON, {error}.") from None
    except (ValueError, RecursionError) as error:
        raise _not_json(str(error), text) from None


class _SkippedObject(TypedDict):
    pass


class _SkippedList(msgspec.Struct, array_like=True, gc=False):
    pass


_Scalar = str | int | float | bool | None
_SPLITTER = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw] | _Scalar)
_COUNTER = msgspec.json.Decoder(list[_SkippedObject | _SkippedList | _Scalar])


def _parse_in_pieces(
    text: Text | msgspec.Raw, path: tuple[str | int, ...], long_key: str | None
) -> tuple[Any, list[bytes]]:
    """The value at `path`, and its canonical text in parts."""
    members, level = None, len(path)
    if len(text) > PIECE_BYTES:
        if level >= _SPLIT_LEVELS:
            raise InvalidInput(_TOO_DEEP)
        # Splitting takes 56 bytes for each item, which may have been sent in two.
        is_huge_list = len(text) > 2 * MAX_CONTAINERS and re.match(rb"\s*\[", memoryview(text))
        if is_huge_list and len(_COUNTER.decode(text)) > MAX_CONTAINERS:
            raise TooLarge(f"A list in the JSON has over {MAX_CONTAINERS:,} items. Send a file.")
        members = _SPLITTER.decode(text)
    parts: list[bytes] = []
    if isinstance(members, dict) and len(members) <= _SPLIT_KEYS:
        for key in sorted(members):
            members[key], texts = _parse_in_pieces(members[key], (*path, key), long_key)
            parts += [b",", orjson.dumps(key), b":", *texts]
        return members, [b"{", *parts[1:], b"}"]
    if not isinstance(members, list):
        content, canonical = _parse_whole(bytes(text), level)
        return content, [_unwrapped(canonical, level)]
    items, size, is_long = LongList(), 0, path == (long_key,)
    for group in priority.giving_way(_groups(members)):
        if len(group[0]) > PIECE_BYTES:
            item, texts = _parse_in_pieces(group[0], (*path, len(items)), long_key)
            items.add([item], None)
        else:
            piece = b"[%b]" % b",".join(group)
            some, canonical = _parse_whole(piece, level)
            items.add(some, piece if is_long and size > _KEPT_BYTES else None)
            size += len(piece)
            texts = [_unwrapped(canonical, level + 1)]
        parts += [b",", *texts]
    return items if is_long else items[:], [b"[", *parts[1:], b"]"]


def _groups(items: list[msgspec.Raw]) -> Iterator[list[msgspec.Raw]]:
    """Neighbouring items that fit in a piece together, or one that is larger than a piece."""
    start = size = 0
    for place, length in enumerate(map(len, items)):
        size += length
        if size > PIECE_BYTES and place > start:
            yield items[start:place]
            start, size = place, length
    if items:
        yield items[start:]


def _count(text: Text, mark: bytes) -> int:
    if len(text) < _NUMPY_BYTES:
        return text.count(mark)
    codes, starts = np.frombuffer(text, np.uint8), range(0, len(text), MB)
    return sum(int(np.count_nonzero(codes[at : at + MB] == ord(mark))) for at in starts)


def _count_colons(text: Text) -> int:
    """Escaped ones too, which are sought a piece at a time so that other threads can run."""
    starts = range(0, len(text), PIECE_BYTES) if b"\\" in text else ()
    escapes = (b"\\u003a", b"\\u003A")
    escaped = sum(text.count(each, at, at + PIECE_BYTES + 5) for each in escapes for at in starts)
    return _count(text, b":") + escaped


def _unwrapped(canonical: bytes, levels: int) -> bytes:
    return canonical[levels + _SPARE_LEVELS : -levels - _SPARE_LEVELS]


def _not_json(cause: str, text: Text) -> InvalidInput:
    hint = " A missing value is written null." if b"NaN" in text else ""
    return InvalidInput(f"This is not valid JSON: {cause}.{hint}")
