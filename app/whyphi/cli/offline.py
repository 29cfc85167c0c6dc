"""Verifies a store that no server need be running on. It changes nothing there."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sqlalchemy import select

from whyphi.audit.records import IdHasher
from whyphi.audit.seals import Mark
from whyphi.audit.verification import verify_chain
from whyphi.cli.terminal import warn
from whyphi.schemas.audit import Verification
from whyphi.schemas.errors import NotFound
from whyphi.service.credentials import ID_HASHES, find_signing_key, trusted_keys
from whyphi.service.maintenance import existing_store
from whyphi.service.settings import Settings, read_settings
from whyphi.store import tables
from whyphi.store.upgrade import require_known_revision


def verify_store(data_dir: Path, keys: Sequence[bytes], checkpoint: str | None) -> Verification:
    """Without `keys`, those that a server on this store would trust."""
    settings = read_settings(data_dir=data_dir)
    mark = None if checkpoint is None else Mark.parse(checkpoint)
    if settings.database_url is not None:
        warn("Checking the PostgreSQL store that WHYPHI_DATABASE_URL names.")
    with existing_store(settings, read_only=True) as database:
        with database.read() as connection:
            require_known_revision(connection)
            secrets = {row.name: row.value for row in connection.execute(select(tables.secrets))}
        if ID_HASHES not in secrets:
            raise NotFound("The store lacks its secrets: it was never served, or has been altered.")
        trusted = keys or _own_keys(settings, secrets)
        return verify_chain(database, IdHasher(secrets[ID_HASHES]), trusted, mark)


def _own_keys(settings: Settings, secrets: Mapping[str, bytes]) -> list[bytes]:
    try:
        return trusted_keys(
            settings, find_signing_key(settings, secrets.__getitem__, Path.read_text)
        )
    except (KeyError, OSError, ValueError):
        raise NotFound("The store's signing key can't be read. Give --public-key.") from None
