"""Connections and transactions.

A `write` transaction runs alone, across all processes, so it sees every earlier one and needs no
further locks. Keep it short. An `append` of records runs beside no `write` either, but on
PostgreSQL appends run beside each other, and so may commit out of the order of their positions.
Whoever follows the records by position reads no further than `settled_position`.
"""

import fcntl
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from sqlalchemy import URL, Connection, Engine, PoolProxiedConnection, create_engine, event, exc

from whyphi.schemas.errors import Unavailable
from whyphi.store import postgresql
from whyphi.store.damage import DAMAGE_FILE, StoreDamaged, is_damage
from whyphi.store.tables import ERASABLE_TABLES

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())  # a command reports the failure itself

DATABASE_FILE = "whyphi.db"

Execute = Callable[[str, tuple[Any, ...]], Any]
"""Runs a statement in the driver's own SQL, and returns its rows."""

Result = TypeVar("Result")

_WAIT_SECONDS = 10
_COMPLAINT_SECONDS = 5
_BEGIN_ON_SQLITE = "BEGIN IMMEDIATE"
_LOG_IN_USE = (
    "The data is erased from the tables, but another program is using the database and keeps it "
    "in the log. End that program, then repeat this request."
)
_POOL: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",  # `write` begins its own transactions
    "hide_parameters": True,
    "pool_size": 8,
    "max_overflow": 16,
    "pool_timeout": _WAIT_SECONDS,
    "pool_use_lifo": True,
}


class StoreFailure(Unavailable):
    """`cause` is for the operator, and not for callers."""

    cause = ""


class Database:
    def __init__(self, data_dir: Path, url: str | None = None, *, read_only: bool = False) -> None:
        self.is_sqlite = url is None
        self._turn, self._next_turn = threading.Lock(), threading.Lock()
        self._lock_file: BinaryIO | None = None
        self._damage_file: Path | None = None
        self._next_complaint = 0.0
        self._appender: PoolProxiedConnection | None = None  # on SQLite, used in the writer's turn
        if url is not None:
            self._engine = postgresql.open_engine(url, read_only, _WAIT_SECONDS, _POOL)
            return
        self._path = path = data_dir.resolve() / DATABASE_FILE
        self._engine = _sqlite_engine(path, read_only)
        if not read_only:
            self._damage_file = path.with_name(DAMAGE_FILE)
            # SQLite's own lock is polled with growing pauses; this one wakes a process at once.
            self._lock_file = path.with_suffix(".lock").open("ab")
            with self._exclusive():
                # Not opened here: closing any descriptor would drop SQLite's locks on the file.
                if not path.exists():
                    path.touch(mode=0o600)
                with self.read() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Each statement sees what was committed before it began."""
        self._refuse_if_damaged()
        try:
            with self._engine.connect() as connection:
                yield connection
        except exc.IntegrityError:
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            raise self._failure(error) from error

    @contextmanager
    def write(self, *, alone: bool = True) -> Iterator[Connection]:
        """A transaction that is durable once the block ends, and undone if it raises.

        One that is not `alone` counts as an append. It may change only rows that are its own, and
        add records only through `records.appending`: it neither erases nor records an act.
        """
        if self.is_sqlite:
            begin = _BEGIN_ON_SQLITE
        else:
            begin = postgresql.BEGIN_ALONE if alone else postgresql.BEGIN_BESIDE_APPENDS
        with self._exclusive() if alone else self.alone_on_sqlite(), self.read() as connection:
            connection.exec_driver_sql(begin)
            yield connection
            connection.commit()

    def append(self, work: Callable[[Execute], Result], *, writes_once: bool) -> Result:
        """Call `work`, whose changes are durable once this returns, and undone if it raises.

        On PostgreSQL each statement commits by itself, so `work` must write in only one, which
        takes its own locks. On SQLite it gets a transaction, unless it says that it `writes_once`.
        """
        if not self.is_sqlite:
            with self.read() as connection:
                return work(connection.exec_driver_sql)
        # Straight on the driver: SQLAlchemy's layers would cost more than one record's insert.
        self._refuse_if_damaged()
        with self._exclusive():
            try:
                self._appender = self._appender or self._engine.raw_connection()
                driver = cast(sqlite3.Connection, self._appender.dbapi_connection)
                if writes_once:
                    return work(driver.execute)
                with driver:
                    driver.execute(_BEGIN_ON_SQLITE)
                    return work(driver.execute)
            except sqlite3.IntegrityError as error:
                raise exc.IntegrityError(None, None, error) from error
            except (sqlite3.Error, exc.TimeoutError) as error:
                raise self._failure(error) from error

    def alone_on_sqlite(self) -> AbstractContextManager[None]:
        """For a write that on PostgreSQL needs no lock, or takes its own."""
        return self._exclusive() if self.is_sqlite else nullcontext()

    def forget_history(self) -> None:
        """Remove the old versions of rows that were just erased.

        SQLite has them in its log, and in the file until the log is applied. PostgreSQL has them
        as dead rows.
        """
        if not self.is_sqlite:
            with self.read() as connection:
                # By default it leaves the indexes alone if few rows are dead. Truncating a table
                # would make writers wait.
                tables = ", ".join(ERASABLE_TABLES)
                connection.exec_driver_sql(f"VACUUM (INDEX_CLEANUP ON, TRUNCATE OFF) {tables}")
            return
        # A reader, such as a backup, keeps the log in use. Writers get their turns between tries.
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._try_to_empty_the_log():
            if time.monotonic() > deadline:
                raise Unavailable(_LOG_IN_USE)
            time.sleep(0.1)

    def compact(self) -> None:
        """Give the space of erased records back. Writers wait meanwhile on SQLite."""
        with self.alone_on_sqlite(), self.read() as connection:
            connection.exec_driver_sql("VACUUM")
        self.forget_history()

    def copy_to(self, path: Path) -> None:
        """Write SQLite's database, as of one moment, to a new file. Writers carry on meanwhile."""
        path.touch(mode=0o600, exist_ok=False)
        with self.read() as connection, closing(sqlite3.connect(path)) as copy:
            cast(sqlite3.Connection, connection.connection.driver_connection).backup(copy)

    def close(self) -> None:
        if self._appender:
            self._appender.close()
        self._engine.dispose()
        if self._lock_file:
            self._lock_file.close()

    def _try_to_empty_the_log(self) -> bool:
        with self._exclusive(), self.read() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout = 20")
            try:
                return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {1000 * _WAIT_SECONDS}")

    def _refuse_if_damaged(self) -> None:
        if self._damage_file and os.access(self._damage_file, os.F_OK):
            raise StoreDamaged("a server met a malformed page")

    def _failure(self, error: Exception) -> Unavailable:
        cause = getattr(error, "orig", error)
        if is_damage(cause):
            damaged = StoreDamaged(str(cause))
            logger.error(damaged.detail)
            if self._damage_file:
                with suppress(OSError):
                    self._damage_file.touch()
            return damaged
        failure = StoreFailure("The store can't be reached or written. Try again shortly.")
        # PostgreSQL quotes a value that it can't take.
        is_private = isinstance(error, exc.DataError)
        failure.cause = type(cause).__name__ if is_private else str(cause).partition("\n")[0]
        if time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAINT_SECONDS
            logger.error("The store failed: %s", failure.cause)
        return failure

    def _take_turn(self) -> bool:
        """With one lock, a thread that writes in a loop takes it again before another has woken."""
        deadline = time.monotonic() + _WAIT_SECONDS
        if not self._next_turn.acquire(timeout=_WAIT_SECONDS):
            return False
        try:
            return self._turn.acquire(timeout=max(deadline - time.monotonic(), 0))
        finally:
            self._next_turn.release()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._take_turn():
            raise Unavailable("The store is busy, so nothing was done. Try again shortly.")
        try:
            if self._lock_file:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)
            yield
        finally:
            try:
                if self._lock_file:
                    fcntl.flock(self._lock_file, fcntl.LOCK_UN)
            finally:
                self._turn.release()


def settled_position(connection: Connection) -> int:
    """The last committed record's position, once no record can still appear before it.

    On PostgreSQL it waits for the appends in flight, without holding up any other.
    """
    is_sqlite = connection.dialect.name == "sqlite"
    query = "SELECT max(position) FROM records" if is_sqlite else postgresql.SETTLED_POSITION
    return connection.exec_driver_sql(query).scalar() or 0


def _sqlite_engine(path: Path, read_only: bool) -> Engine:
    if sqlite3.sqlite_version_info < (3, 35):  # erasure and jobs use RETURNING
        raise Unavailable(
            f"whyphi needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. "
            "Use a newer build of Python, or PostgreSQL.",
            code="sqlite_too_old",
        )
    address = f"{path.as_uri()}?mode={'ro' if read_only else 'rw'}"
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        creator=lambda: sqlite3.connect(
            address, timeout=_WAIT_SECONDS, check_same_thread=False, uri=True
        ),
        **_POOL,
    )
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: Any, _: object) -> None:
    for setting in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {setting}")
    # A batch's commit changes more pages than the cache holds, and would write them repeatedly.
    connection.execute("PRAGMA cache_spill = 4000")
    connection.execute(f"PRAGMA journal_size_limit = {64 * 2**20}")
