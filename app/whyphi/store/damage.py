"""Finds damage in a SQLite store before a server answers from it.

Every check opens the database read-only, so a log that doesn't belong to it is never merged in.
"""

import sqlite3
import struct
from contextlib import closing, suppress
from pathlib import Path

from whyphi.schemas.errors import Unavailable

DAMAGE_FILE = "whyphi.damaged"
"""Beside a database in which a server met damage. It stops the other workers, and later starts."""

WHOLE_CHECK_BYTES = 64 * 2**20
# The tables that grow without bound, and how many of their newest rows a partial check reads.
_NEWEST_ROWS = {
    "records": 50_000,
    "seals": 1_000,
    "job_parts": 10,
    "blobs": 1,
    "jobs": 1_000,
    "saved_columns": 1,
}


class StoreDamaged(Unavailable):
    code = "store_damaged"

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The store is damaged ({cause}), so nothing is answered from it. Stop the server, "
            "and put a backup in its place with `whyphi restore`."
        )
        self.cause = cause


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the rest of it is a subcode
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def require_sound(path: Path, *, whole: bool = False) -> None:
    """Raise `StoreDamaged` if the database at `path`, which need not exist, is unfit to serve.

    A large one is checked only in its newest part, unless `whole` is set or damage is suspected.
    """
    marker = path.with_name(DAMAGE_FILE)
    if _has_foreign_log(path):
        raise StoreDamaged(f"{path.name}-wal is the log of another database than {path.name}")
    if _size(path):
        is_suspect = marker.exists() or _log_skips_pages(path)
        _check(path, whole=whole or is_suspect or _size(path) <= WHOLE_CHECK_BYTES)
    if marker.exists():
        marker.unlink()


def _check(path: Path, *, whole: bool) -> None:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            if whole:
                _require_ok(database, "PRAGMA integrity_check(1)")
            else:
                _check_newest(database)
    except sqlite3.Error as error:
        if is_damage(error):
            raise StoreDamaged(str(error)) from error
        raise Unavailable(f"The store in {path.parent} can't be used: {error}") from error


def mark_as_backup(path: Path) -> None:
    """Take a copy out of write-ahead mode, so that any log found beside it is known as foreign."""
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = DELETE")


def _has_foreign_log(path: Path) -> bool:
    """SQLite applies any log that it finds, though it writes one only in write-ahead mode."""
    if not _size(path.with_name(f"{path.name}-wal")):
        return False
    # Closing the file drops this process's locks on it, so no connection may be open yet.
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(20)[18:] != b"\x02\x02"  # the header's bytes for that mode
    return True


def _log_skips_pages(path: Path) -> bool:
    """Whether the log counts pages that neither it nor the file has, as beside an older copy.

    The layout is that of "The Write-Ahead Log" in SQLite's description of its file format.
    """
    log = path.with_name(f"{path.name}-wal")
    if _size(log) <= 32:
        return False
    with log.open("rb") as file:
        page_size, salts = struct.unpack(">8xI4x8s8x", file.read(32))
        logged, page_count = set(), 0
        while len(frame := file.read(24)) == 24 and frame[8:16] == salts:
            page, count_at_commit = struct.unpack(">II", frame[:8])
            logged.add(page)
            page_count = count_at_commit or page_count
            file.seek(page_size, 1)
    in_file = _size(path) // max(page_size, 1)
    return any(page not in logged for page in range(in_file + 1, page_count + 1))


def _check_newest(database: sqlite3.Connection) -> None:
    """Read the pages that were written last, which a cut file or a failing disk spoils first."""
    tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    for (table,) in tables:
        name = '"' + table.replace('"', '""') + '"'
        if table in _NEWEST_ROWS:
            newest = f"SELECT * FROM {name} ORDER BY rowid DESC LIMIT {_NEWEST_ROWS[table]}"
            for _ in database.execute(newest):
                pass
        else:
            _require_ok(database, f"PRAGMA integrity_check({name})")


def _require_ok(database: sqlite3.Connection, pragma: str) -> None:
    [verdict] = database.execute(pragma).fetchone()
    if verdict != "ok":
        raise StoreDamaged(verdict.removeprefix("*** in database main ***\n").partition("\n")[0])


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
