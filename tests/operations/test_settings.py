"""Defaults. The signing key stays out of the store, and replicas agree on it."""

from contextlib import closing

import pytest
from sqlalchemy import select

from tests.support.server import new_store
from whyphi.schemas.errors import InvalidInput
from whyphi.service.credentials import find_signing_key
from whyphi.service.operations.maintenance import prepare_store
from whyphi.service.settings import Settings
from whyphi.store.database import Database
from whyphi.store.tables import secrets


def test_replicas_start_only_with_the_same_key_until_it_is_changed(tmp_path):
    def start(name, **more):
        settings = Settings(data_dir=tmp_path / name, database_url=url, **more)
        prepare_store(settings)
        return find_signing_key(settings)

    with new_store("postgresql") as url:
        first = start("one")
        seed, public = first.private_bytes_raw(), first.public_key().public_bytes_raw()
        with closing(Database(tmp_path, url)) as database, database.read() as connection:
            assert connection.scalars(select(secrets.c.value)).all() == [public]

        for more in ({}, {"signing_key": "ab" * 32}):
            with pytest.raises(InvalidInput, match=r"Copy signing\.key"):
                start("two", **more)
        assert not any((tmp_path / "two").iterdir())
        start("two", signing_key=seed.hex())

        assert start("three", former_public_keys=[public.hex()]).private_bytes_raw() != seed
        start("three")
        with pytest.raises(InvalidInput, match="doesn't have"):
            start("one")


def test_a_damaged_key_file_is_named(tmp_path):
    (tmp_path / "signing.key").write_text("abc")
    with pytest.raises(InvalidInput, match="64 hex digits"):
        prepare_store(Settings(data_dir=tmp_path))


def test_the_port_that_kubernetes_sets_is_ignored(monkeypatch):
    monkeypatch.setenv("WHYPHI_PORT", "tcp://10.0.0.11:80")
    assert Settings().port == 8000
