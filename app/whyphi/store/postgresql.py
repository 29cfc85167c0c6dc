"""What is particular to PostgreSQL: its connections, its locks, and arrays as parameters.

There are three kinds of advisory lock, each held until its transaction ends:

- The writer's lock. A write transaction holds it alone, and appends share it.
- Slots, by which appends of the same decision or idempotency key take turns.
- A mark for each append in flight. Only those who read by position wait for it.
"""

import re
import select
import struct
from collections.abc import Callable, Collection
from typing import Any

from sqlalchemy import Engine, create_engine, event, exc, make_url
from sqlalchemy.engine import ExceptionContext

from whyphi.schemas.errors import InvalidInput

# The function `append_records` in the store has the same numbers.
WRITER_LOCK = 131290597714025
APPEND_MARK = 2003335489

# Erasable columns have no statistics, so the planner might read every record instead of an index,
# while all other writers wait.
_BEGIN = "BEGIN; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
BEGIN_ALONE = f"{_BEGIN}; SELECT pg_advisory_xact_lock({WRITER_LOCK})"
BEGIN_BESIDE_APPENDS = f"{_BEGIN}; SELECT pg_advisory_xact_lock_shared({WRITER_LOCK})"

# The maximum is as of the statement's start. Any append with a lower position had its mark by then.
SETTLED_POSITION = f"""
SELECT (SELECT max(position) FROM records), count(pg_advisory_xact_lock_shared(
    {APPEND_MARK}, objid::int
)) FROM pg_locks
WHERE locktype = 'advisory' AND classid = {APPEND_MARK} AND objsubid = 2 AND mode = 'ExclusiveLock'
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""

_READ_ONLY_TRANSACTION = "25006"

_INT = struct.Struct(">i").pack
_NULL = _INT(-1)
_ARRAY_HEAD = struct.Struct(">5i").pack  # dimensions, flags, the items' type, length, first index
_ITEM_TYPES: dict[str, tuple[int, Callable[[Any], bytes] | None]] = {
    "bytea": (17, None),
    "int": (23, _INT),
    "text": (25, str.encode),
}


class _Encoded(bytes):
    """A parameter that is already in PostgreSQL's binary format."""


def array(item_type: str, items: Collection[Any]) -> bytes:
    """An array of `bytea`, `int` or `text`, for a `%b` parameter. Quicker than psycopg's lists."""
    oid, encode = _ITEM_TYPES[item_type]
    pieces = [_ARRAY_HEAD(1, 1, oid, len(items), 1)]
    for item in items:
        if item is None:
            pieces.append(_NULL)
        else:
            data = encode(item) if encode else item
            pieces += _INT(len(data)), data
    return _Encoded(b"".join(pieces))


def open_engine(url: str, read_only: bool, wait_seconds: int, pool: dict[str, Any]) -> Engine:
    options: dict[str, Any] = {"connect_timeout": 5, "tcp_user_timeout": 1000 * wait_seconds}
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
            make_url(url).set(drivername="postgresql+psycopg"), connect_args=options, **pool
        )
    except ImportError:
        raise InvalidInput("PostgreSQL needs its driver: pip install 'whyphi[postgres]'.") from None
    except (exc.ArgumentError, ValueError):  # their messages may hold the password
        form = "postgresql://user:password@host:port/database"
        raise InvalidInput(f"WHYPHI_DATABASE_URL is not of the form {form}.") from None
    event.listen(engine, "connect", lambda connection, _: _configure(connection, wait_seconds))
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


def _configure(connection: Any, wait_seconds: int) -> None:
    from psycopg.adapt import Dumper  # an optional dependency
    from psycopg.pq import Format

    class AsItIs(Dumper):
        format = Format.BINARY

        def dump(self, obj: bytes) -> bytes:
            return obj

    connection.adapters.register_dumper(_Encoded, AsItIs)
    connection.execute(
        # A replica that freezes or vanishes while it has a lock must not stop the others for long.
        f"SET lock_timeout = '{wait_seconds}s';"
        f"SET idle_in_transaction_session_timeout = '{wait_seconds}s';"
        f"SET tcp_user_timeout = '{wait_seconds}s';"
        f"SET tcp_keepalives_idle = {wait_seconds // 2}; SET tcp_keepalives_interval = 1;"
        # A statement that follows a lock has to see what was committed while it waited.
        "SET default_transaction_isolation = 'read committed';"
        "SET client_encoding = 'UTF8';"
        "SELECT set_config('synchronous_commit', 'on', false)"
        " WHERE current_setting('synchronous_commit') = 'off'"
    )
    connection.commit()
