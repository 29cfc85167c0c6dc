"""Random values that are made once and then kept."""

import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, delete, insert, select

from whyphi.store import tables
from whyphi.store.database import Database


def stored_secret(database: Database, name: str) -> bytes:
    """32 bytes that every replica shares."""
    with database.write() as connection:
        value = read_shared(connection, name)
        if value is None:
            write_shared(connection, name, value := secrets.token_bytes(32))
    return value


def read_shared(connection: Connection, name: str) -> bytes | None:
    value: bytes | None = connection.scalar(select(tables.secrets.c.value).filter_by(name=name))
    return value


def write_shared(connection: Connection, name: str, value: bytes) -> None:
    connection.execute(delete(tables.secrets).filter_by(name=name))
    connection.execute(insert(tables.secrets).values(name=name, value=value))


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
