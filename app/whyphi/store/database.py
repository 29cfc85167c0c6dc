"""Connections and transactions.

Both databases have one writer at a time, across all processes. So a write transaction sees every
earlier one, needs no further locks, and records are committed in the order of their positions.
Keep write transactions short.
"""

import fcntl
import logging
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, exc, make_url

from whyphi.schemas.errors import Unavailable

logger = logging.getLogger(__name__)

DATABASE_FILE = "whyphi.db"

_WAIT_SECONDS = 10
_WRITER_LOCK_ID = int.from_bytes(b"whyphi")
_POOL: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",  # `write` begins its own transactions
    "hide_parameters": True,
    "pool_size": 8,
    "max_overflow": 16,
    "pool_timeout": _WAIT_SECONDS,
    "pool_use_lifo": True,
}


class Database:
    def __init__(self, data_dir: Path, url: str | None = None) -> None:
        self.is_sqlite = url is None
        self._turn = threading.Lock()
        if url is None:
            path = data_dir.resolve() / DATABASE_FILE
            self._engine = create_engine(
                URL.create("sqlite", database=str(path)),
                connect_args={"timeout": _WAIT_SECONDS},
                **_POOL,
            )
            event.listen(self._engine, "connect", _configure_sqlite)
            self._begin = "BEGIN IMMEDIATE"
            # SQLite's own lock is polled with growing pauses; this one wakes a process at once.
            self._lock_file = path.with_suffix(".lock").open("ab")
            with self._exclusive():
                # Not opened here: closing any descriptor would drop SQLite's locks on the file.
                if not path.exists():
                    path.touch(mode=0o600)
                with self.read() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        else:
            self._engine = create_engine(
                make_url(url).set(drivername="postgresql+psycopg"),
                connect_args={"connect_timeout": 5, "tcp_user_timeout": 1000 * _WAIT_SECONDS},
                **_POOL,
            )
            event.listen(self._engine, "connect", _configure_postgresql)
            self._begin = f"BEGIN; SELECT pg_advisory_xact_lock({_WRITER_LOCK_ID})"

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Each statement sees what was committed before it began."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except exc.IntegrityError:
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = getattr(error, "orig", error)
            logger.error("The store failed: %s", str(cause).partition("\n")[0])
            raise Unavailable(
                "The store can't be reached or written, so nothing was done. Try again shortly."
            ) from error

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that is durable once the block ends, and undone if it raises."""
        with self._exclusive(), self.read() as connection:
            connection.exec_driver_sql(self._begin)
            yield connection
            connection.commit()

    def forget_history(self) -> None:
        """Empty SQLite's log, which still holds the old contents of whatever was just erased."""
        if not self.is_sqlite:
            return
        with self._exclusive(), self.read() as connection:
            is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
        if is_blocked:
            raise Unavailable(
                "The data is erased from the tables, but another program is reading the database "
                "and keeps it in the log. End that program, then repeat this request."
            )

    def compact(self) -> None:
        """Give the space of erased records back. Writers wait meanwhile on SQLite."""
        with self._exclusive() if self.is_sqlite else nullcontext(), self.read() as connection:
            connection.exec_driver_sql("VACUUM")
        self.forget_history()

    def close(self) -> None:
        self._engine.dispose()
        if self.is_sqlite:
            self._lock_file.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._turn.acquire(timeout=_WAIT_SECONDS):
            raise Unavailable("The store is busy, so nothing was done. Try again shortly.")
        try:
            across_processes: AbstractContextManager[None] = (
                _locked(self._lock_file.fileno()) if self.is_sqlite else nullcontext()
            )
            with across_processes:
                yield
        finally:
            self._turn.release()


@contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _configure_sqlite(connection: Any, _: object) -> None:
    for setting in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {setting}")
    connection.execute(f"PRAGMA journal_size_limit = {64 * 2**20}")


def _configure_postgresql(connection: Any, _: object) -> None:
    # A replica that freezes while it is the writer must not stop the others for long.
    connection.execute(
        f"SET lock_timeout = '{_WAIT_SECONDS}s';"
        f"SET idle_in_transaction_session_timeout = '{_WAIT_SECONDS}s';"
        "SELECT set_config('synchronous_commit', 'on', false)"
        " WHERE current_setting('synchronous_commit') = 'off'"
    )
    connection.commit()
