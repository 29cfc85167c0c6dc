"""Reads requests, within limits on each body and on all that one process holds at a time."""

import asyncio
from hashlib import sha256
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, Literal, cast

from fastapi import Request
from python_multipart.exceptions import FormParserError
from starlette.types import Message

from whyphi.http.guard import service_of
from whyphi.http.json_reading import PIECE_BYTES, LongList, Text, read_json
from whyphi.schemas.errors import InvalidInput, Overloaded, TooLarge, did_you_mean, invalid_field
from whyphi.schemas.validation import Schema, validate
from whyphi.service.settings import MB, Settings

MAX_JSON_BYTES = 8 * MB
MAX_PAUSE_SECONDS = 30

_SMALL_BYTES = 64 * 1024


BodyKind = Literal["small", "json", "upload"]


class BodyBudget:
    """The bytes that bodies of one kind may still take. Used from the event loop only."""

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
        budget.take(size)
        received += size
        return message

    check(declared)
    budget.check(declared)
    state["until_answered"].callback(lambda: budget.give_back(received))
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
    """The same, for a larger body whose key `rows` has most of it."""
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
    """Each part may be sent as a file or as a plain field."""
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
