"""Connections and transactions.

Both databases have one writer at a time, across all processes. So a write transaction sees every
earlier one, needs no further locks, and records are committed in the order of their positions.
Keep write transactions short.
"""

import fcntl
import logging
import re
import select
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url
from sqlalchemy.engine import ExceptionContext

from whyphi.schemas.errors import InvalidInput, Unavailable
from whyphi.store.damage import DAMAGE_FILE, StoreDamaged, is_damage
from whyphi.store.tables import ERASABLE_TABLES

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())  # a command reports the failure itself

DATABASE_FILE = "whyphi.db"

_WAIT_SECONDS = 10
_COMPLAINT_SECONDS = 5
_WRITER_LOCK_ID = int.from_bytes(b"whyphi")
_READ_ONLY_TRANSACTION = "25006"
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
        if url is not None:
            self._engine = _postgresql_engine(url, read_only)
            # Erasable columns have no statistics, so the planner might read every record instead
            # of an index, while all other writers wait.
            self._begin = (
                "BEGIN; SET LOCAL enable_seqscan = off; SET LOCAL jit = off; "
                f"SELECT pg_advisory_xact_lock({_WRITER_LOCK_ID})"
            )
            return
        self._path = path = data_dir.resolve() / DATABASE_FILE
        self._engine = _sqlite_engine(path, read_only)
        self._begin = "BEGIN IMMEDIATE"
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
    def write(self) -> Iterator[Connection]:
        """A transaction that is durable once the block ends, and undone if it raises."""
        with self._exclusive(), self.read() as connection:
            connection.exec_driver_sql(self._begin)
            yield connection
            connection.commit()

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
        with self._exclusive() if self.is_sqlite else nullcontext(), self.read() as connection:
            connection.exec_driver_sql("VACUUM")
        self.forget_history()

    def copy_to(self, path: Path) -> None:
        """Write SQLite's database, as of one moment, to a new file. Writers carry on meanwhile."""
        path.touch(mode=0o600, exist_ok=False)
        with self.read() as connection, closing(sqlite3.connect(path)) as copy:
            cast(sqlite3.Connection, connection.connection.driver_connection).backup(copy)

    def close(self) -> None:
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
        if self._damage_file and self._damage_file.exists():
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
            with _locked(self._lock_file.fileno()) if self._lock_file else nullcontext():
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


def _postgresql_engine(url: str, read_only: bool) -> Engine:
    options: dict[str, Any] = {"connect_timeout": 5, "tcp_user_timeout": 1000 * _WAIT_SECONDS}
    if not read_only:
        options["target_session_attrs"] = "read-write"  # never a standby
    try:
        # SQLAlchemy doesn't read libpq's list of hosts, as in postgresql://one:5432,two:5432/db.
        if several := re.fullmatch(r"(\w[\w+]*://(?:[^@]*@)?+)([^/?]*,[^/?]*)(.*)", url):
            hosts = [make_url(f"postgresql://{host}") for host in several[2].split(",")]
            options["host"] = ",".join(each.host or "" for each in hosts)
            options["port"] = ",".join(str(each.port or "") for each in hosts)
            url = several[1] + several[3]
        engine = create_engine(
            make_url(url).set(drivername="postgresql+psycopg"), connect_args=options, **_POOL
        )
    except ImportError:
        raise InvalidInput("PostgreSQL needs its driver: pip install 'whyphi[postgres]'.") from None
    except (exc.ArgumentError, ValueError):  # their messages may hold the password
        form = "postgresql://user:password@host:port/database"
        raise InvalidInput(f"WHYPHI_DATABASE_URL is not of the form {form}.") from None
    event.listen(engine, "connect", _configure_postgresql)
    event.listen(engine, "checkout", _replace_if_closed)
    if read_only:
        event.listen(engine, "connect", _forbid_writing)
    else:
        event.listen(engine, "handle_error", _leave_a_standby)
    return engine


def _replace_if_closed(connection: Any, *_: object) -> None:
    """An idle connection has something to read only if the database has closed it.

    Unlike a ping, looking costs no round trip.
    """
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    if poller.poll(0):
        raise exc.DisconnectionError


def _leave_a_standby(context: ExceptionContext) -> None:
    """After a failover, drop every connection to the database that no longer takes writes."""
    if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY_TRANSACTION:
        context.is_disconnect = True


def _forbid_writing(connection: Any, _: object) -> None:
    connection.execute("SET default_transaction_read_only = on")
    connection.commit()


def _configure_sqlite(connection: Any, _: object) -> None:
    for setting in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {setting}")
    # A batch's commit changes more pages than the cache holds, and would write them repeatedly.
    connection.execute("PRAGMA cache_spill = 4000")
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
