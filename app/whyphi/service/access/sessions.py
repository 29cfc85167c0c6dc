"""The console's sessions, and the links that start one. Only their tokens' hashes are stored."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, case, delete, insert, select

from whyphi.schemas.errors import Unauthorized
from whyphi.schemas.keys import Caller
from whyphi.service.access.keys import FIRST_ADMIN, authenticate, hash_key
from whyphi.service.core import Service, use_case
from whyphi.store.tables import keys, sessions

Kind = Literal["session", "link"]

LIFETIMES: dict[Kind, timedelta] = {"session": timedelta(hours=12), "link": timedelta(minutes=15)}

# Of each kind. Past this the oldest go, so that no key can fill the table.
_MOST_PER_KEY = 1000
_CLOCK_SKEW = timedelta(minutes=5)  # allowed between replicas


class Token(NamedTuple):
    secret: str
    expires_at: datetime


@use_case("read")
def create_link(service: Service, caller: Caller) -> Token:
    with service.database.write() as connection:
        if caller.id == FIRST_ADMIN.id:
            return _grant(connection, "link", hash_key(service.admin_key))
        key_hash = connection.execute(select(keys.c.sha256).filter_by(id=caller.id)).scalar_one()
        return _grant(connection, "link", key_hash)


async def sign_in_with_key(service: Service, key: str) -> Token:
    return await _start(service, hash_key(key.strip()))


async def sign_in_with_link(service: Service, token: str) -> Token:
    key_hash = await service.pools["light"].run(_spend, service, "link", token)
    if key_hash is None:
        raise Unauthorized("This link has expired or was already used. Sign in with a key.")
    return await _start(service, key_hash)


async def signed_in(service: Service, token: str) -> Caller:
    """A session's caller. The key is checked each time, so revoking it ends the session."""
    key_hash = await service.pools["light"].run(_key_of, service, "session", token)
    if key_hash is None:
        raise Unauthorized("Sign in first.")
    return await authenticate(service, key_hash)


async def sign_out(service: Service, token: str) -> None:
    await service.pools["light"].run(_spend, service, "session", token)


async def _start(service: Service, key_hash: str) -> Token:
    def store() -> Token:
        with service.database.write() as connection:
            return _grant(connection, "session", key_hash)

    await authenticate(service, key_hash)
    return await service.pools["light"].run(store)


def _grant(connection: Connection, kind: Kind, key_hash: str) -> Token:
    now = datetime.now(UTC).replace(microsecond=0)
    token = Token(secrets.token_urlsafe(32), now + LIFETIMES[kind])
    surplus = (
        select(sessions.c.sha256)
        .filter_by(kind=kind, key_sha256=key_hash)
        .order_by(sessions.c.expires_at.desc())
        .offset(_MOST_PER_KEY - 1)
    )
    connection.execute(delete(sessions).where(_has_expired() | sessions.c.sha256.in_(surplus)))
    connection.execute(
        insert(sessions).values(
            sha256=hash_key(token.secret),
            kind=kind,
            key_sha256=key_hash,
            expires_at=token.expires_at.isoformat(),
        )
    )
    return token


def _key_of(service: Service, kind: Kind, token: str) -> str | None:
    live = select(sessions.c.key_sha256).where(~_has_expired())
    with service.database.read() as connection:
        key_hash: str | None = connection.scalar(live.filter_by(sha256=hash_key(token), kind=kind))
    return key_hash


def _spend(service: Service, kind: Kind, token: str) -> str | None:
    """The hash of the token's key, for the one caller that removed the token."""
    # Read first, so that guesses by strangers never take the writer's turn.
    if (key_hash := _key_of(service, kind, token)) is None:
        return None
    with service.database.write() as connection:
        removed = connection.execute(delete(sessions).filter_by(sha256=hash_key(token))).rowcount
    return key_hash if removed else None


def _has_expired() -> ColumnElement[bool]:
    """A token from the future has too, or a clock that stepped back would prolong it."""
    now = datetime.now(UTC).replace(microsecond=0)
    latest = {kind: (now + life + _CLOCK_SKEW).isoformat() for kind, life in LIFETIMES.items()}
    expiry = sessions.c.expires_at
    return (expiry <= now.isoformat()) | (expiry > case(latest, value=sessions.c.kind))
