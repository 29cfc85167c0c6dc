"""Seals records behind the requests that wrote them."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, insert, select
from sqlalchemy.exc import IntegrityError

from whyphi.audit.records import ENVELOPE, hash_envelope
from whyphi.audit.seals import Seal, make_seal
from whyphi.store.database import Database
from whyphi.store.tables import records, seals

# A record's proof is its whole seal, so this bounds a bundle's size: 40 bytes for each.
RECORDS_PER_SEAL = 1000


def last_seal(connection: Connection) -> Seal | None:
    row = connection.execute(select(seals).order_by(seals.c.number.desc()).limit(1)).first()
    return None if row is None else Seal(*row)


def seal_pending(database: Database, key: Ed25519PrivateKey) -> None:
    """Seal every record committed so far. Any replica may: a seal's number is stored only once."""
    last_tried: object = object()
    while True:
        with database.read() as connection:
            previous = last_seal(connection)
            pending = connection.execute(
                select(*records.c[ENVELOPE], records.c.position)
                .where(records.c.position > (previous.last_position if previous else 0))
                .order_by(records.c.position)
                .limit(RECORDS_PER_SEAL)
            ).all()
        if not pending:
            return
        seal = make_seal(previous, ((row[-1], hash_envelope(row)) for row in pending), key)
        try:
            with database.write() as connection:
                connection.execute(insert(seals), seal._asdict())
        except IntegrityError:
            if previous == last_tried:
                raise  # not a race with another replica, so trying again would never end
            last_tried = previous
        else:
            if len(pending) < RECORDS_PER_SEAL:
                return
