"""Verifies a store that no server need be running on. It changes nothing there."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from whyphi.audit.sealer import kept_checkpoint
from whyphi.audit.seals import Mark
from whyphi.audit.verification import verify_chain
from whyphi.cli.terminal import warn
from whyphi.records.record import IdHasher
from whyphi.schemas.audit import Verification
from whyphi.schemas.errors import NotFound
from whyphi.service.credentials import ID_HASHES, find_signing_key, read_shared, trusted_keys
from whyphi.service.operations.maintenance import existing_store
from whyphi.service.settings import SIGNING_KEY_FILE, Settings, read_settings
from whyphi.store.upgrade import require_known_revision


def verify_store(data_dir: Path, keys: Sequence[bytes], checkpoint: str | None) -> Verification:
    """Verify a store's chain against `keys`, or else those that a server on it would trust."""
    settings = read_settings(data_dir=data_dir)
    mark = None if checkpoint is None else Mark.parse(checkpoint)
    if settings.database_url is not None:
        warn("Checking the PostgreSQL store that WHYPHI_DATABASE_URL names.")
    with existing_store(settings, read_only=True) as database:
        with database.read() as connection:
            require_known_revision(connection)
            secret = read_shared(connection, ID_HASHES)
        if secret is None:
            raise NotFound("The store lacks its secrets: it was never served, or has been altered.")
        marks = [*filter(None, (mark, kept_checkpoint(data_dir)))]
        return verify_chain(database, IdHasher(secret), keys or _own_keys(settings), marks)


def _own_keys(settings: Settings) -> list[bytes]:
    with suppress(OSError):
        if key := find_signing_key(settings):
            in_directory = settings.data_dir / SIGNING_KEY_FILE
            source = in_directory if settings.signing_key is None else "WHYPHI_SIGNING_KEY"
            former = ", and WHYPHI_FORMER_PUBLIC_KEYS" if settings.former_public_keys else ""
            warn(
                f"Trusting the store's own key, from {source}{former}. Whoever can change that "
                "can forge the chain: to rule it out, give a --public-key that you kept."
            )
            return trusted_keys(settings, key)
    raise NotFound("The store's signing key can't be read. Give --public-key.")
