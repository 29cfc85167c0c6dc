"""Responses whose bodies are already made."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from whyphi.records.batches import BatchFormat

MEDIA_TYPES: dict[str, BatchFormat] = {
    "application/json": "json",
    "text/csv": "csv",
    "application/x-ndjson": "jsonl",
    "application/jsonl": "jsonl",
    "application/x-jsonlines": "jsonl",
    "application/vnd.apache.parquet": "parquet",
    "application/x-parquet": "parquet",
    "application/parquet": "parquet",
}

_PIECE_BYTES = 2**20


def json_response(content: Any) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


def accepted_format(request: Request) -> tuple[str, BatchFormat]:
    """The first media type in `Accept` that a batch can be written in, or else JSON."""
    for entry in request.headers.get("accept", "").split(","):
        media_type = entry.partition(";")[0].strip().lower()
        if media_type in MEDIA_TYPES:
            return media_type, MEDIA_TYPES[media_type]
    return "application/json", "json"


def body_response(
    body: bytes | Iterator[bytes], media_type: str, filename: str | None = None
) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'} if filename else {}
    if isinstance(body, bytes):
        return Response(body, headers=headers, media_type=media_type)
    return StreamingResponse(body, headers=headers, media_type=media_type)


def file_response(file: BinaryIO, media_type: str, filename: str) -> Response:
    """Sends a file from its start, and closes it."""

    def pieces() -> Iterator[bytes]:
        with file:
            file.seek(0)
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")

    response = body_response(pieces(), media_type, filename)
    response.headers["Content-Length"] = str(file.seek(0, os.SEEK_END))
    return response
