"""What an operator does to a store, with or without a server on it."""

import fcntl
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from whyphi.schemas.errors import Conflict, InvalidInput, NotFound, Unavailable
from whyphi.schemas.keys import ADMIN_KEY_FILE
from whyphi.service.credentials import agree_on_signing_key, record_admin_key
from whyphi.service.settings import SIGNING_KEY_FILE, Settings
from whyphi.store import damage
from whyphi.store.database import DATABASE_FILE, Database, StoreFailure
from whyphi.store.upgrade import upgrade


@contextmanager
def serving_store(settings: Settings) -> Iterator[None]:
    """Hold the data directory for a server, and prepare its store."""
    with ExitStack() as stack:
        with explaining_failure(settings):
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(using_directory(settings.data_dir))
        prepare_store(settings)
        yield


def prepare_store(settings: Settings) -> None:
    """Check, make or migrate the store before any worker starts, so that a failure is told once."""
    with explaining_failure(settings):
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if settings.database_url is None:
            damage.require_sound(settings.data_dir / DATABASE_FILE)
        with closing(Database(settings.data_dir, _url(settings))) as database:
            upgrade(database)
            agree_on_signing_key(settings, database)
            record_admin_key(settings, database)


@contextmanager
def using_directory(directory: Path, *, alone: bool = False) -> Iterator[None]:
    """Servers share a data directory, and a restore has it alone. A killed holder frees it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            user = "A server or another restore" if alone else "A restore"
            raise Conflict(f"{user} is using {directory}. Try again once it has ended.") from None
        yield
    finally:
        os.close(descriptor)


def require_store(settings: Settings) -> None:
    if settings.database_url is None and not (settings.data_dir / DATABASE_FILE).exists():
        raise NotFound(
            f"There is no store in {settings.data_dir}. "
            "Give --data-dir, or set WHYPHI_DATABASE_URL."
        )


@contextmanager
def existing_store(settings: Settings, *, read_only: bool) -> Iterator[Database]:
    """Open a store as it is, without making or migrating it."""
    with explaining_failure(settings):
        require_store(settings)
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
                    sync(Path(draft, name))
                    Path(draft, name).replace(destination / name)
            sync(destination)
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(f"The backup to {destination} failed: {error}") from error
    return names


def _copy(database: Database, data_dir: Path, draft: Path) -> list[str]:
    keys = copy_keys(data_dir, draft)
    database.copy_to(draft / DATABASE_FILE)
    damage.mark_as_backup(draft / DATABASE_FILE)
    damage.require_sound(draft / DATABASE_FILE, whole=True)
    return [*keys, DATABASE_FILE]


def copy_keys(source: Path, destination: Path) -> list[str]:
    """Copy the key files that one directory has to another, and return their names."""
    names = [name for name in (ADMIN_KEY_FILE, SIGNING_KEY_FILE) if (source / name).exists()]
    for name in names:
        (destination / name).touch(mode=0o600)
        shutil.copyfile(source / name, destination / name)
    return names


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _url(settings: Settings) -> str | None:
    return settings.database_url.get_secret_value() if settings.database_url else None


@contextmanager
def explaining_failure(settings: Settings) -> Iterator[None]:
    """Unlike a caller, the operator is told the cause."""
    try:
        yield
    except StoreFailure as error:
        place = "WHYPHI_DATABASE_URL" if settings.database_url else settings.data_dir
        raise Unavailable(f"The store in {place} can't be used: {error.cause}") from error
    except OSError as error:
        raise Unavailable(f"The data directory can't be used: {error}") from error
