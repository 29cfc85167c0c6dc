"""The service's secrets, which are made once and then kept, in files or in the store.

The key that signs the chain is never in the store, which holds only its public half.
"""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, delete, insert, select

from whyphi.audit.sealer import last_seal
from whyphi.records.acts import OPERATOR, record_act
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.keys import ADMIN_KEY_FILE
from whyphi.service.settings import SIGNING_KEY_FILE, Settings
from whyphi.store import tables
from whyphi.store.database import Database

ID_HASHES = "id hashes"  # the name of a stored secret

_PUBLIC_KEY = "public key"
_ADMIN_KEY_HASH = "admin key hash"
_SALT_BYTES = 16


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
    """The key that this server signs with. It raises if that is not the store's.

    The first server on a store sets the key, and one that lists it as a former key replaces it.
    """
    with database.write() as connection:
        agreed = read_shared(connection, _PUBLIC_KEY)
        may_set = agreed is None or agreed.hex() in settings.former_public_keys
        # A PostgreSQL store outlives the data directory, and so would outlive a key made there.
        if may_set and settings.signing_key is None and database.is_sqlite:
            file_secret(settings.data_dir / SIGNING_KEY_FILE, secrets.token_hex)
        key = find_signing_key(settings)
        if key is None and may_set:
            raise InvalidInput(
                "A PostgreSQL store needs WHYPHI_SIGNING_KEY. Make one with "
                "`openssl rand -hex 32`, keep it with your secrets, and give it to every replica.",
                code="signing_key_required",
            )
        # While a change of key rolls out, the replicas that still seal may restart.
        head = last_seal(connection)
        if key is None or not (may_set or _public(key) in (agreed, head and head.public_key)):
            raise InvalidInput(
                "This store is sealed with a signing key that this server doesn't have. Set "
                "WHYPHI_SIGNING_KEY as the first server did, or to the content of"
                f" {SIGNING_KEY_FILE} in its data directory. To change the key, or if it is lost, "
                "set a new one and add the public key of a checkpoint that you trust to "
                f"WHYPHI_FORMER_PUBLIC_KEYS. The store names {(agreed or b'').hex()}.",
                code="wrong_signing_key",
            )
        if may_set and _public(key) != agreed:
            write_shared(connection, _PUBLIC_KEY, _public(key))
            if agreed is not None:
                keys = {"public_key": _public(key).hex(), "former_public_key": agreed.hex()}
                record_act(connection, OPERATOR, "signing_key.changed", None, **keys)
    return key


def trusted_keys(settings: Settings, own: Ed25519PrivateKey) -> list[bytes]:
    """The public keys whose seals count, the current one first."""
    return [_public(own), *map(bytes.fromhex, settings.former_public_keys)]


def _public(key: Ed25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def new_key() -> str:
    return f"wp_{secrets.token_urlsafe(32)}"


def admin_key(settings: Settings) -> str:
    """The key from the settings, or else the data directory's, which is made if need be."""
    if settings.admin_key is not None:
        return settings.admin_key.get_secret_value().strip()
    return file_secret(settings.data_dir / ADMIN_KEY_FILE, new_key)


def record_admin_key(settings: Settings, database: Database) -> None:
    """Record an act if the server that started before this one had another admin key."""
    key = admin_key(settings)
    with database.write() as connection:
        known = read_shared(connection, _ADMIN_KEY_HASH)
        salt = known[:_SALT_BYTES] if known else secrets.token_bytes(_SALT_BYTES)
        # A slow hash, because a person may have chosen this key.
        hashed = salt + hashlib.pbkdf2_hmac("sha256", key.encode(), salt, 100_000)
        if hashed != known:
            write_shared(connection, _ADMIN_KEY_HASH, hashed)
            if known is not None:
                source = "WHYPHI_ADMIN_KEY" if settings.admin_key else ADMIN_KEY_FILE
                record_act(connection, OPERATOR, "admin_key.changed", None, source=source)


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
