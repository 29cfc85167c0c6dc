"""Files, stored under their SHA-256."""

from hashlib import sha256

from sqlalchemy import Connection, insert, select

from whyphi.schemas.errors import Unavailable
from whyphi.store.database import Database
from whyphi.store.tables import blobs

# Each part is its own transaction, so that a large model never holds up explanations.
_PART_SIZE = 2**20


def put_blob(database: Database, data: bytes) -> str:
    digest = sha256(data).hexdigest()
    for part, start in enumerate(range(0, len(data), _PART_SIZE)):
        stored = select(blobs.c.part).where(blobs.c.sha256 == digest, blobs.c.part == part)
        with database.write() as connection:
            if connection.scalar(stored) is None:
                piece = data[start : start + _PART_SIZE]
                connection.execute(insert(blobs).values(sha256=digest, part=part, data=piece))
    return digest


def get_blob(database: Database, digest: str) -> bytes:
    with database.read() as connection:
        return checked(read_blob(connection, digest), digest)


def read_blob(connection: Connection, digest: str) -> bytes:
    parts = select(blobs.c.data).where(blobs.c.sha256 == digest).order_by(blobs.c.part)
    return b"".join(connection.scalars(parts))


def checked(data: bytes, digest: str) -> bytes:
    if sha256(data).hexdigest() != digest:
        detail = f"The stored file {digest} is missing or altered. Restore it from a backup."
        raise Unavailable(detail, code="file_damaged")
    return data
