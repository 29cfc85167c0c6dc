"""Puts a backup in a store's place, and records that in the chain. Nothing is deleted."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson
from sqlalchemy import Connection, insert, select, text, update

from whyphi.audit.sealer import CHECKPOINT_FILE, Sealer, kept_checkpoint, last_seal
from whyphi.records.acts import OPERATOR, record_act
from whyphi.records.erasure import ERASURE_ACT, blank, list_holds, release_hold
from whyphi.schemas.errors import Conflict, InvalidInput, NotFound, Unavailable
from whyphi.schemas.keys import ADMIN_KEY_FILE
from whyphi.service.credentials import ID_HASHES, agree_on_signing_key, read_shared, trusted_keys
from whyphi.service.operations.maintenance import (
    copy_keys,
    existing_store,
    explaining_failure,
    require_store,
    sync,
    using_directory,
)
from whyphi.service.settings import SIGNING_KEY_FILE, Settings
from whyphi.store import damage
from whyphi.store.database import DATABASE_FILE, Database
from whyphi.store.ids import now
from whyphi.store.tables import holds, keys, records
from whyphi.store.upgrade import require_known_revision, upgrade

RESTORE_ACT = "store.restored"

_LOG_FILE, _LOG_INDEX_FILE = f"{DATABASE_FILE}-wal", f"{DATABASE_FILE}-shm"
_STORE_FILES = (DATABASE_FILE, _LOG_FILE, _LOG_INDEX_FILE, f"{DATABASE_FILE}-journal")
_SET_ASIDE_PREFIX = "replaced-"
_OPEN_LOCK_BYTE = 128  # of the log's index: every SQLite connection holds a lock on it


@dataclass
class Restored:
    """What a restore did. The counts are None if there was no old store that could be read."""

    set_aside: Path | None = None
    keys_taken: list[str] = field(default_factory=list)
    erased_again: int | None = None
    revoked_again: int | None = None
    held_again: int | None = None
    released_again: int | None = None


def restore(settings: Settings, backup: Path, *, repeat_erasures: bool = True) -> Restored:
    """Replace a SQLite store. The data directory changes only once the new one is ready."""
    if settings.database_url is not None:
        raise InvalidInput(
            "This store is PostgreSQL. Restore it with pg_restore, and then run "
            "`whyphi restore --in-place`."
        )
    source, data_dir = backup / DATABASE_FILE if backup.is_dir() else backup, settings.data_dir
    if not source.is_file():
        raise NotFound(f"There is no backup in {backup}. Give what `whyphi backup` wrote.")
    if source.resolve() == (data_dir / DATABASE_FILE).resolve():
        raise InvalidInput("This is the store itself. To accept it as it is, give --in-place.")
    with explaining_failure(settings):
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (
            using_directory(data_dir, alone=True),
            tempfile.TemporaryDirectory(prefix="restoring-", dir=data_dir) as name,
        ):
            draft = Path(name)
            _require_closed(data_dir)
            _copy_checked(source, draft)
            done = _prepare(settings, source.parent, draft, repeat_erasures)
            replaced = [*_STORE_FILES, damage.DAMAGE_FILE, *done.keys_taken]
            done.set_aside = _set_aside(data_dir, [*replaced, CHECKPOINT_FILE])
            # The database comes last: an interrupted restore leaves no store that looks whole.
            for file in (CHECKPOINT_FILE, *done.keys_taken, DATABASE_FILE):
                sync(draft / file)
                (draft / file).replace(data_dir / file)
            sync(data_dir)
    return done


def restore_in_place(settings: Settings) -> Restored:
    """Continue the chain of a store that was restored by other means, or that lost its tail."""
    data_dir = settings.data_dir
    with explaining_failure(settings):
        if settings.database_url is not None:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        require_store(settings)
        with using_directory(data_dir, alone=True):
            if settings.database_url is None:
                damage.require_sound(data_dir / DATABASE_FILE, whole=True)
            with existing_store(settings, read_only=False) as database:
                _migrate(database)
                sealer = _record_restore(settings, database, data_dir, in_place=True)
                set_aside = _set_aside(data_dir, [CHECKPOINT_FILE])
                sealer.seal_pending()
    return Restored(set_aside)


def replaced_stores(data_dir: Path) -> list[str]:
    """The names of the directories that hold a store which a restore set aside."""
    files = data_dir.glob(f"{_SET_ASIDE_PREFIX}*/{DATABASE_FILE}*")
    return sorted({file.parent.name for file in files})


def _require_closed(directory: Path) -> None:
    """Also finds programs that don't lock the directory, such as an earlier release's server."""
    with suppress(FileNotFoundError), (directory / _LOG_INDEX_FILE).open("r+b") as index:
        try:
            fcntl.lockf(index, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _OPEN_LOCK_BYTE)
        except (BlockingIOError, PermissionError):
            raise Conflict(f"A program has the store in {directory} open. Stop it first.") from None


def _copy_checked(source: Path, draft: Path) -> None:
    """Copied as files, since SQLite would write beside a backup that it opened."""
    log = source.with_name(f"{source.name}-wal")
    # A backup that has a log was served, and may still be.
    with using_directory(source.parent, alone=True) if log.exists() else nullcontext():
        for file, name in ((source, DATABASE_FILE), (log, _LOG_FILE)):
            if file.exists():
                (draft / name).touch(mode=0o600)
                shutil.copyfile(file, draft / name)
    try:
        damage.require_sound(draft / DATABASE_FILE, whole=True)
    except damage.StoreDamaged as error:
        detail = f"The backup is damaged ({error.cause}), so nothing was changed."
        raise InvalidInput(detail, code="invalid_file") from error


def _prepare(settings: Settings, backup: Path, draft: Path, repeat_erasures: bool) -> Restored:
    """Make `draft` a data directory whose chain ends with the act of this restore."""
    drafted = settings.model_copy(update={"data_dir": draft})
    with closing(Database(draft)) as database:
        _migrate(database)
        done = Restored(keys_taken=_choose_keys(drafted, database, settings.data_dir, backup))
        sealer = _record_restore(drafted, database, settings.data_dir, in_place=False)
        _repeat_holds(settings.data_dir, database, done)
        _repeat_removals(settings.data_dir, database, done, repeat_erasures)
        sealer.seal_pending()
        database.forget_history()
    return done


def _migrate(database: Database) -> None:
    with database.read() as connection:
        require_known_revision(connection)  # an empty database must not pass for a restored one
    upgrade(database)


def _choose_keys(drafted: Settings, database: Database, data_dir: Path, backup: Path) -> list[str]:
    """Name the key files that must replace the data directory's.

    Its own are kept where they work, since the backup's may have been replaced for a reason.
    """
    draft = drafted.data_dir
    copy_keys(backup, draft)
    own = copy_keys(data_dir, draft)
    try:
        agree_on_signing_key(drafted, database)
    except InvalidInput:
        if SIGNING_KEY_FILE not in own or SIGNING_KEY_FILE not in copy_keys(backup, draft):
            raise
        own.remove(SIGNING_KEY_FILE)
    names = (ADMIN_KEY_FILE, SIGNING_KEY_FILE)
    return [name for name in names if name not in own and (draft / name).exists()]


def _record_restore(
    settings: Settings, database: Database, data_dir: Path, *, in_place: bool
) -> Sealer:
    """Record which checkpoint is given up, and return the sealer that continues the chain."""
    key = agree_on_signing_key(settings, database)
    trusted, given_up = trusted_keys(settings, key), kept_checkpoint(data_dir)
    with database.write() as connection:
        head = last_seal(connection)
        if head and not head.mark().is_signed_by(trusted):
            raise Conflict(f"No trusted key signed the last seal, {head.number}, so it is refused.")
        record_act(
            connection,
            OPERATOR,
            RESTORE_ACT,
            None,
            in_place=in_place,
            restored_checkpoint=head and str(head.mark()),
            replaced_checkpoint=given_up and str(given_up),
        )
    return Sealer(database, settings.data_dir, key, trusted)


@contextmanager
def _old_store(data_dir: Path) -> Iterator[Connection]:
    with closing(Database(data_dir, read_only=True)) as old, old.read() as connection:
        yield connection


def _repeat_holds(data_dir: Path, database: Database, done: Restored) -> None:
    """Place again the legal holds that were placed after the backup.

    They are read apart from the records, whose damage is the likeliest reason for a restore.
    """
    try:
        with _old_store(data_dir) as old:
            secret, placed = read_shared(old, ID_HASHES), old.execute(select(holds)).all()
    except Unavailable:  # there is none, or it is too damaged
        return
    with database.write() as connection:
        if read_shared(connection, ID_HASHES) != secret:
            return  # another store's, whose hashes of ids would match nothing here
        known = set(connection.scalars(select(holds.c.id)))
        for row in placed:
            if row.id not in known:
                connection.execute(insert(holds), row._asdict())
        added = [hold for hold in list_holds(connection) if hold.id not in known]
        for hold in added:
            details = {"hold": hold.id, "scope": hold.scope}
            record_act(connection, OPERATOR, "hold.placed", hold.model, **details)
    done.held_again = len(added)


def _repeat_removals(data_dir: Path, database: Database, done: Restored, erasures: bool) -> None:
    """Keep a restore from bringing back what was erased, released or revoked after the backup.

    Without `erasures` released holds come back too, or the records would only expire again.
    """
    try:
        with _old_store(data_dir) as old:
            key_ids = old.scalars(select(keys.c.id).where(keys.c.revoked_at.is_not(None))).all()
            record_ids = _erased(old, database) if erasures else []
            released = {act["hold"] for act in _acts(old, "hold.released")} if erasures else set()
            released -= set(old.scalars(select(holds.c.id)))  # an earlier restore put these back
    except (Unavailable, ValueError, LookupError):  # there is none, or it is too damaged
        return
    done.erased_again, done.revoked_again = len(record_ids), 0
    with database.write() as connection:
        released &= set(connection.scalars(select(holds.c.id)))
        for hold_id in sorted(released):
            release_hold(connection, hold_id)
            record_act(connection, OPERATOR, "hold.released", None, hold=hold_id)
        done.released_again = len(released)
        blank(connection, OPERATOR, record_ids, "restore")
        for key_id in key_ids:
            live = update(keys).filter_by(id=key_id, revoked_at=None)
            if connection.execute(live.values(revoked_at=now())).rowcount:
                record_act(connection, OPERATOR, "key.revoked", None, key_id=key_id)
                done.revoked_again += 1


def _acts(old: Connection, action: str) -> Iterator[dict[str, Any]]:
    """The details of each act of one kind."""
    acts = select(records.c.payload).where(text("kind = 'act'"), records.c.payload.is_not(None))
    return (a["details"] for a in map(orjson.loads, old.scalars(acts)) if a["action"] == action)


def _erased(old: Connection, database: Database) -> list[str]:
    """The ids of the records that are whole in `database`, and that the old store's acts erased."""
    found: set[str] = set()
    for act in _acts(old, ERASURE_ACT):
        at = select(records.c.id).where(records.c.position.in_(act["positions"]))
        # The old store is read outside this block, which would take its damage for its own.
        with database.read() as new:
            whole = set(new.scalars(at.where(records.c.salt.is_not(None))))
        if whole:
            found |= whole.intersection(old.scalars(at))
    return sorted(found)


def _set_aside(data_dir: Path, names: list[str]) -> Path | None:
    """Move those of these files that exist into a new directory, and return it."""
    present = [name for name in names if (data_dir / name).exists()]
    if not present:
        return None
    prefix = f"{_SET_ASIDE_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
    aside = Path(tempfile.mkdtemp(prefix=prefix, dir=data_dir))
    if DATABASE_FILE in present:
        copy_keys(data_dir, aside)  # so that it can be served, verified or restored in its turn
    for name in present:
        (data_dir / name).replace(aside / name)
    sync(aside)
    return aside
