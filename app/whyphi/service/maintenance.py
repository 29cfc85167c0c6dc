"""What an operator does to a store, with or without a server on it."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from whyphi.schemas.errors import Conflict, InvalidInput, NotFound, Unavailable
from whyphi.schemas.keys import ADMIN_KEY_FILE
from whyphi.service.credentials import agree_on_signing_key
from whyphi.service.settings import SIGNING_KEY_FILE, Settings
from whyphi.store.database import DATABASE_FILE, Database, StoreFailure
from whyphi.store.upgrade import upgrade


def prepare_store(settings: Settings) -> None:
    """Make or migrate the store before any worker starts, so that a failure is told once."""
    with _explaining_failure(settings):
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(Database(settings.data_dir, _url(settings))) as database:
            upgrade(database)
            agree_on_signing_key(settings, database)
        if settings.admin_key is None and not os.access(settings.data_dir, os.W_OK):
            (settings.data_dir / ADMIN_KEY_FILE).read_bytes()  # it can't be made, so it must exist


@contextmanager
def existing_store(settings: Settings, *, read_only: bool) -> Iterator[Database]:
    """Neither makes nor migrates anything."""
    with _explaining_failure(settings):
        if settings.database_url is None and not (settings.data_dir / DATABASE_FILE).exists():
            raise NotFound(
                f"There is no store in {settings.data_dir}. "
                "Give --data-dir, or set WHYPHI_DATABASE_URL."
            )
        with closing(Database(settings.data_dir, _url(settings), read_only=read_only)) as database:
            yield database


def back_up(settings: Settings, destination: Path) -> list[str]:
    """Make a data directory that holds the store as of one moment. Returns its files' names."""
    if settings.database_url is not None:
        raise InvalidInput("This store is PostgreSQL. Back it up with `pg_dump --format=custom`.")
    with existing_store(settings, read_only=True) as database:
        try:
            if destination.exists() and any(destination.iterdir()):
                raise Conflict(f"{destination} is not empty. Give a new directory.")
            destination.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Nothing there looks like a store until all of it is on the disk.
            with tempfile.TemporaryDirectory(dir=destination) as draft:
                names = _copy(database, settings.data_dir, Path(draft))
                for name in names:
                    _sync(Path(draft, name))
                    Path(draft, name).replace(destination / name)
            _sync(destination)
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(f"The backup to {destination} failed: {error}") from error
    return names


def _copy(database: Database, data_dir: Path, draft: Path) -> list[str]:
    keys = [name for name in (ADMIN_KEY_FILE, SIGNING_KEY_FILE) if (data_dir / name).exists()]
    for name in keys:
        shutil.copy(data_dir / name, draft / name)
    database.copy_to(draft / DATABASE_FILE)
    return [*keys, DATABASE_FILE]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _url(settings: Settings) -> str | None:
    return settings.database_url.get_secret_value() if settings.database_url else None


@contextmanager
def _explaining_failure(settings: Settings) -> Iterator[None]:
    """Unlike a caller, the operator is told the cause."""
    try:
        yield
    except StoreFailure as error:
        place = "WHYPHI_DATABASE_URL" if settings.database_url else settings.data_dir
        raise Unavailable(f"The store in {place} can't be used: {error.cause}") from error
    except OSError as error:
        raise Unavailable(f"The data directory can't be used: {error}") from error
