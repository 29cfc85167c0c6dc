"""Where the service's own secrets are kept."""

from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from whyphi.service.settings import SIGNING_KEY_FILE, Settings

ID_HASHES = "id hashes"  # the name of a stored secret


def find_signing_key(
    settings: Settings, stored: Callable[[str], bytes], in_file: Callable[[Path], str]
) -> Ed25519PrivateKey:
    """`stored` and `in_file` give a secret, and may make it if there is none."""
    if settings.signing_key is not None:
        seed = bytes.fromhex(settings.signing_key.get_secret_value())
    elif settings.database_url is not None:
        seed = stored("signing key")  # replicas share nothing else
    else:
        seed = bytes.fromhex(in_file(settings.data_dir / SIGNING_KEY_FILE))
    return Ed25519PrivateKey.from_private_bytes(seed)


def trusted_keys(settings: Settings, own: Ed25519PrivateKey) -> list[bytes]:
    """The public keys whose seals count, the current one first."""
    return [own.public_key().public_bytes_raw(), *map(bytes.fromhex, settings.former_public_keys)]
