"""Seals records behind the requests that wrote them.

Whoever can write to the store could alter records, drop their seals, and wait for the server to
sign them again. So the latest checkpoint is kept outside it, and only that chain is continued.

Replicas commit records side by side. The sealer waits for those in flight, and then lists the
records in the order of their positions, so that none can turn up behind a seal.
"""

import fcntl
import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, func, insert, select
from sqlalchemy.exc import IntegrityError

from whyphi.audit.seals import Mark, Seal, is_signed, make_seal
from whyphi.records.record import ENVELOPE, hash_envelope
from whyphi.schemas.errors import InvalidInput, Unavailable
from whyphi.store.database import Database, settled_position
from whyphi.store.tables import records, seals

logger = logging.getLogger(__name__)

CHECKPOINT_FILE = "latest.checkpoint"
# A record's proof is its whole seal, so this bounds a bundle's size: 40 bytes for each.
RECORDS_PER_SEAL = 1000
# Longer than a writer waits for its turn, so that a busy store doesn't count as stalled.
STALLED_SECONDS = 30
# A replica that is running seals many times within this.
HANDOVER_SECONDS = 5


def last_seal(connection: Connection) -> Seal | None:
    row = connection.execute(select(seals).order_by(seals.c.number.desc()).limit(1)).first()
    return None if row is None else Seal(*row)


def count_unsealed(connection: Connection) -> int:
    """At most this many records await a seal: PostgreSQL may skip positions."""
    recorded, sealed = (
        select(func.coalesce(func.max(column), 0)).scalar_subquery()
        for column in (records.c.position, seals.c.last_position)
    )
    return max(0, int(connection.execute(select(recorded - sealed)).scalar_one()))


def kept_checkpoint(data_dir: Path) -> Mark | None:
    """The latest that a server with this data directory has seen."""
    try:
        with (data_dir / CHECKPOINT_FILE).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return Mark.parse(file.read())
    except (FileNotFoundError, InvalidInput):  # a power cut can leave it empty
        return None


class Sealer:
    """Any replica may seal: a seal's number is stored only once."""

    def __init__(
        self,
        database: Database,
        data_dir: Path,
        key: Ed25519PrivateKey,
        public_keys: Sequence[bytes],
    ) -> None:
        self.key = key
        self.public_keys = public_keys
        self._database = database
        self._data_dir = data_dir
        self._lock = threading.Lock()
        self._refused: str | None = None  # why the chain is not continued
        self._progressed_at = time.monotonic()

    def trouble(self) -> Unavailable | None:
        """Why records are not being sealed, if they aren't. It never waits for the store."""
        if refused := self._refused:
            return Unavailable(refused, code="chain_broken")
        if (seconds := time.monotonic() - self._progressed_at) > STALLED_SECONDS:
            detail = f"Sealing has made no progress for {seconds:.0f} seconds. See the log."
            return Unavailable(detail, code="sealing_stalled")
        return None

    def sign(self, statement: bytes) -> bytes:
        """Sign something that the store is not trusted with. It must begin with what it is."""
        return self.key.sign(statement)

    def has_signed(self, statement: bytes, signature: bytes) -> bool:
        """Whether this server's key, or a former one, made the signature."""
        return any(is_signed(statement, signature, key) for key in self.public_keys)

    def seal_pending(self) -> Seal | None:
        """Seal every record committed so far, and return the last seal."""
        # One connection throughout, so that a failover can't come between reading and sealing.
        with self._lock, self._database.read() as connection:
            head, settled = self._trusted_head(connection), settled_position(connection)
            head = self._wait_for_handover(connection, head, settled)
            while seal := self._next_seal(connection, head, settled):
                try:
                    with self._database.alone_on_sqlite():
                        connection.execute(insert(seals), seal._asdict())
                except IntegrityError:
                    tried, head = head, self._trusted_head(connection)
                    if head == tried:
                        raise  # not a race with another replica, so trying again would never end
                else:
                    head = seal
                    self._keep(seal.mark())
                self._progressed_at = time.monotonic()
            self._progressed_at = time.monotonic()
            return head

    def _wait_for_handover(
        self, connection: Connection, head: Seal | None, settled: int
    ) -> Seal | None:
        """After a change of key, leave the sealing to replicas with the former key while any runs.

        They couldn't tell a seal by the new key from a forgery. Returns the last seal.
        """
        own, since = self.key.public_key().public_bytes_raw(), time.monotonic()
        while head and head.public_key != own and head.last_position < settled:
            if time.monotonic() - since > HANDOVER_SECONDS:
                break
            time.sleep(0.05)
            if (latest := self._trusted_head(connection)) != head:
                head = latest
                since = self._progressed_at = time.monotonic()
        return head

    def _next_seal(
        self, connection: Connection, previous: Seal | None, settled: int
    ) -> Seal | None:
        sealed = previous.last_position if previous else 0
        if sealed >= settled:
            return None
        pending = connection.execute(
            select(*records.c[ENVELOPE], records.c.position)
            .where(records.c.position > sealed, records.c.position <= settled)
            .order_by(records.c.position)
            .limit(RECORDS_PER_SEAL)
        ).all()
        hashes = [(row[-1], hash_envelope(row)) for row in pending]
        return make_seal(previous, hashes, self.key) if hashes else None

    def _trusted_head(self, connection: Connection) -> Seal | None:
        kept = kept_checkpoint(self._data_dir)  # first, since another process may be sealing
        head = last_seal(connection)
        same = kept and connection.execute(select(seals).filter_by(number=kept.number)).first()
        if kept and not (same and Seal(*same).hash() == kept.hash):
            raise self._refusal(
                f"The store has lost seal {kept.number}. If it was restored or replaced on "
                "purpose, stop each replica and run `whyphi restore --in-place` there."
            )
        if head and (mark := head.mark()) != kept:
            if not mark.is_signed_by(self.public_keys):
                raise self._refusal(f"No trusted key signed the last seal, {head.number}.")
            self._keep(mark)
        self._refused = None
        return head

    def _refusal(self, cause: str) -> Unavailable:
        detail = f"New records are not being sealed. {cause}"
        if self._refused is None:
            logger.error(detail)
        self._refused = detail
        return Unavailable(detail, code="chain_broken")

    def _keep(self, mark: Mark) -> None:
        # Written over the one before, which a full disk therefore can't cost.
        with suppress(OSError):
            descriptor = os.open(self._data_dir / CHECKPOINT_FILE, os.O_WRONLY | os.O_CREAT, 0o644)
            with os.fdopen(descriptor, "w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(f"{mark}\n")
                file.truncate()
