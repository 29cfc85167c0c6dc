"""Verifies a store that no server need be running on. It changes nothing there."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from whyphi.audit.verification import Walk, plan_walk
from whyphi.cli.terminal import warn
from whyphi.notebook.progress import ProgressBar, is_watched
from whyphi.records.record import IdHasher
from whyphi.schemas.audit import Verification, VerificationRequest
from whyphi.schemas.errors import NotFound
from whyphi.service.credentials import ID_HASHES, find_signing_key, read_shared, trusted_keys
from whyphi.service.operations.maintenance import existing_store
from whyphi.service.settings import SIGNING_KEY_FILE, Settings, read_settings
from whyphi.store.upgrade import require_known_revision


def verify_store(
    data_dir: Path, keys: Sequence[bytes], request: VerificationRequest
) -> Verification:
    """Verify a store's chain against `keys`, or else those that a server on it would trust."""
    settings = read_settings(data_dir=data_dir)
    if settings.database_url is not None:
        warn("Checking the PostgreSQL store that WHYPHI_DATABASE_URL names.")
    with existing_store(settings, read_only=True) as database:
        with database.read() as connection:
            require_known_revision(connection)
            secret = read_shared(connection, ID_HASHES)
        if secret is None:
            raise NotFound("The store lacks its secrets: it was never served, or has been altered.")
        keys = keys or _own_keys(settings)
        state = plan_walk(database, keys, request, data_dir)
        walk, show_at = Walk(database, IdHasher(secret), keys, state), 0.0
        with closing(ProgressBar(is_watched())) as bar:
            for _ in walk.steps():
                if time.monotonic() >= show_at:
                    bar.show("running", state.done, state.total, "records", None)
                    show_at = time.monotonic() + 0.25
        return walk.result()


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
