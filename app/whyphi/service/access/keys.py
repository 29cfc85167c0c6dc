"""API keys."""

import hmac
from hashlib import sha256

import orjson
from sqlalchemy import Connection, insert, select, update

from whyphi.records.acts import record_act
from whyphi.records.search import StoredRow
from whyphi.records.trace import current_trace
from whyphi.schemas.errors import NotFound, Unauthorized
from whyphi.schemas.keys import Caller, Key, KeyList, KeyRequest, KeyTerms, NewKey, RateLimit
from whyphi.service.core import Service, use_case
from whyphi.service.credentials import new_key
from whyphi.store.ids import created_at, new_id, now
from whyphi.store.tables import keys

FIRST_ADMIN = Caller(id="admin", name="admin", role="admin")

_Holder = tuple[Caller, int | None]  # with its rate limit


def hash_key(key: str) -> str:
    # Keys are 256 random bits, so a slow hash would add nothing.
    return sha256(key.encode()).hexdigest()


async def authenticate(service: Service, key_hash: str) -> Caller:
    """Find who holds a key, and count the request towards that key's shares and rate limit."""
    caller, requests_per_minute = await _find_holder(service, key_hash)
    if trace := current_trace.get():
        trace.key_id = caller.id
    if requests_per_minute is not None:
        service.rate_limiter.admit(caller.id, requests_per_minute)
    return caller


async def _find_holder(service: Service, key_hash: str) -> _Holder:
    def read() -> _Holder:
        live = select(keys.c.caller).filter_by(sha256=key_hash, revoked_at=None)
        with service.database.read() as connection:
            stored = connection.scalar(live)
        if stored is None:
            raise Unauthorized("This key is unknown or revoked.")
        terms = KeyTerms.model_validate_json(stored)
        return Caller(**vars(terms)), terms.requests_per_minute

    if hmac.compare_digest(key_hash, hash_key(service.admin_key)):
        return FIRST_ADMIN, None
    known: _Holder | None = service.memory.recall(("key", key_hash))
    if known is not None:
        return known
    return await service.pools["light"].run(service.memory.learn, ("key", key_hash), read)


@use_case("administer")
def create_key(service: Service, caller: Caller, request: KeyRequest) -> NewKey:
    caller.require_model(None)
    key, holder = new_key(), KeyTerms(id=new_id(), **request.model_dump())
    with service.database.write() as connection:
        connection.execute(
            insert(keys).values(id=holder.id, sha256=hash_key(key), caller=holder.model_dump_json())
        )
        record_act(connection, caller, "key.created", None, key=vars(holder))
    return NewKey(**vars(holder), created_at=created_at(holder.id), revoked_at=None, key=key)


@use_case("administer")
def list_keys(service: Service, caller: Caller) -> KeyList:
    caller.require_model(None)
    with service.database.read() as connection:
        rows = connection.execute(select(keys).order_by(keys.c.id)).all()
    return KeyList(items=[*map(_as_key, rows)])


@use_case("administer")
def set_rate_limit(service: Service, caller: Caller, key_id: str, limit: RateLimit) -> Key:
    caller.require_model(None)
    with service.changing() as connection:
        terms = orjson.loads(_find(connection, key_id).caller) | vars(limit)
        stored = KeyTerms(**terms).model_dump_json()
        connection.execute(update(keys).filter_by(id=key_id).values(caller=stored))
        record_act(connection, caller, "key.rate_limit_set", None, key_id=key_id, **vars(limit))
        return _as_key(_find(connection, key_id))


@use_case("administer")
def revoke_key(service: Service, caller: Caller, key_id: str) -> None:
    caller.require_model(None)
    with service.changing() as connection:
        _find(connection, key_id)
        live = update(keys).filter_by(id=key_id, revoked_at=None)
        if connection.execute(live.values(revoked_at=now())).rowcount:
            record_act(connection, caller, "key.revoked", None, key_id=key_id)


def _find(connection: Connection, key_id: str) -> StoredRow:
    row = connection.execute(select(keys).filter_by(id=key_id)).first()
    if row is None:
        raise NotFound(
            f"There is no key with the id {key_id!r}. (The first admin key has no rate limit, and "
            "is replaced by restarting with another.)"
        )
    return row


def _as_key(row: StoredRow) -> Key:
    return Key(**orjson.loads(row.caller), created_at=created_at(row.id), revoked_at=row.revoked_at)
