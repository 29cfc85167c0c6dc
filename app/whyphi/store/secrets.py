"""Random values that are made once and then kept."""

import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import insert, select

from whyphi.store import tables
from whyphi.store.database import Database


def stored_secret(database: Database, name: str) -> bytes:
    """32 bytes that every replica shares."""
    with database.write() as connection:
        value: bytes | None = connection.scalar(
            select(tables.secrets.c.value).where(tables.secrets.c.name == name)
        )
        if value is None:
            value = secrets.token_bytes(32)
            connection.execute(insert(tables.secrets).values(name=name, value=value))
    return value


def file_secret(path: Path, generate: Callable[[], str]) -> str:
    """The text of an owner-only file. Of processes that start together, one makes it, whole."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(generate() + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                path.hardlink_to(draft.name)
    return path.read_text().strip()
