"""Which server to call, and with which key."""

import os
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import httpx

from whyphi.schemas.errors import Unauthorized, invalid_field
from whyphi.schemas.keys import ADMIN_KEY_FILE, DEFAULT_DATA_DIR

DEFAULT_URL = "http://127.0.0.1:8000"


def find_url(given: str | None) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL((given or os.environ.get("WHYPHI_URL") or DEFAULT_URL).strip())
        is_plain = not (url.userinfo or url.query or url.fragment)
        if url.scheme in ("http", "https") and url.host and is_plain and (url.port or 0) < 2**16:
            return url
    raise invalid_field("url", f"Give the server's address in the form {DEFAULT_URL}.")


def is_loopback(url: httpx.URL) -> bool:
    try:
        return ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"


def find_key(given: str | None, url: httpx.URL, data_dir: Path | None = None) -> str:
    """The given key, or WHYPHI_KEY, or else the admin key if the server is on this machine."""
    # An empty key is a secret that failed to load, and no reason to act as someone else.
    key = os.environ.get("WHYPHI_KEY") or None if given is None else given
    if key is None:
        if not is_loopback(url):
            raise Unauthorized(f"No key was given for {url}. Pass one, or set WHYPHI_KEY.")
        key = os.environ.get("WHYPHI_ADMIN_KEY") or _stored_admin_key(data_dir)
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise Unauthorized("The key is empty, or has characters that no key has. Copy it again.")
    return key


def find_data_dir(given: Path | None) -> Path:
    return given or Path(os.environ.get("WHYPHI_DATA_DIR") or DEFAULT_DATA_DIR)


def _stored_admin_key(data_dir: Path | None) -> str:
    path = find_data_dir(data_dir) / ADMIN_KEY_FILE
    try:
        return path.read_text(errors="replace")
    except OSError as error:
        raise Unauthorized(
            f"No key was given, and {path} can't be read ({error.strerror}). Set WHYPHI_KEY, or "
            "set WHYPHI_DATA_DIR to the local server's data directory."
        ) from None
