"""The service's secrets, which are made once and then kept, in files or in the store.

The key that signs the chain is never in the store, which holds only its public half.
"""

import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, delete, insert, select

from whyphi.schemas.errors import InvalidInput
from whyphi.service.settings import SIGNING_KEY_FILE, Settings
from whyphi.store import tables
from whyphi.store.database import Database

ID_HASHES = "id hashes"  # the name of a stored secret

_PUBLIC_KEY = "public key"


def find_signing_key(settings: Settings) -> Ed25519PrivateKey | None:
    """The key from the settings or the data directory, or None if neither has one."""
    path = settings.data_dir / SIGNING_KEY_FILE
    if settings.signing_key is not None:
        seed = settings.signing_key.get_secret_value()
    elif path.exists():
        seed = path.read_text(errors="replace")
    else:
        return None
    try:
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(seed))
    except ValueError:
        raise InvalidInput(f"{path} is not a signing key, which is 64 hex digits.") from None


def agree_on_signing_key(settings: Settings, database: Database) -> Ed25519PrivateKey:
    """The first server on a store sets the key, or makes it. One with another may not start."""
    path = settings.data_dir / SIGNING_KEY_FILE
    with database.write() as connection:
        agreed = read_shared(connection, _PUBLIC_KEY)
        is_open = agreed is None or agreed.hex() in settings.former_public_keys
        if is_open and settings.signing_key is None:
            file_secret(path, secrets.token_hex)
        key = find_signing_key(settings)
        if key is None or not (is_open or _public(key) == agreed):
            raise InvalidInput(
                "This store is sealed with a signing key that this server doesn't have. Copy "
                f"{SIGNING_KEY_FILE} from the first server's data directory to {path}, or set "
                "WHYPHI_SIGNING_KEY to its content. To change the key, or if it is lost, add the "
                "public key of a checkpoint that you trust to WHYPHI_FORMER_PUBLIC_KEYS. "
                f"The store names {(agreed or b'').hex()}.",
                code="wrong_signing_key",
            )
        if is_open:
            write_shared(connection, _PUBLIC_KEY, _public(key))
    return key


def trusted_keys(settings: Settings, own: Ed25519PrivateKey) -> list[bytes]:
    """The public keys whose seals count, the current one first."""
    return [_public(own), *map(bytes.fromhex, settings.former_public_keys)]


def _public(key: Ed25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def stored_secret(database: Database, name: str) -> bytes:
    """32 bytes that every replica shares."""
    with database.write() as connection:
        value = read_shared(connection, name)
        if value is None:
            write_shared(connection, name, value := secrets.token_bytes(32))
    return value


def read_shared(connection: Connection, name: str) -> bytes | None:
    value: bytes | None = connection.scalar(select(tables.secrets.c.value).filter_by(name=name))
    return value


def write_shared(connection: Connection, name: str, value: bytes) -> None:
    connection.execute(delete(tables.secrets).filter_by(name=name))
    connection.execute(insert(tables.secrets).values(name=name, value=value))


def file_secret(path: Path, generate: Callable[[], str]) -> str:
    """The text of an owner-only file. Of processes that start together, one makes it, whole."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(generate() + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                path.hardlink_to(draft.name)
    return path.read_text().strip()
