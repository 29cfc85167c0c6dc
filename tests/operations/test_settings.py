"""Defaults. The signing key stays out of the store, and replicas agree on it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import select

from tests.support.server import new_store
from whyphi.records.acts import OPERATOR, list_acts
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.records import Paging
from whyphi.service.credentials import find_signing_key
from whyphi.service.operations.maintenance import prepare_store
from whyphi.service.settings import Settings
from whyphi.store.database import Database
from whyphi.store.tables import secrets


def acts(database):
    with database.read() as connection:
        return [(a.action, a.details) for a in list_acts(connection, OPERATOR, Paging()).items]


def test_postgresql_needs_a_given_key_and_the_same_one_until_it_is_changed(tmp_path):
    def start(name, **more):
        settings = Settings(data_dir=tmp_path / name, database_url=url, admin_key="a", **more)
        prepare_store(settings)
        return find_signing_key(settings).public_key().public_bytes_raw().hex()

    with new_store("postgresql") as url, closing(Database(tmp_path, url)) as database:
        with pytest.raises(InvalidInput, match=r"needs WHYPHI_SIGNING_KEY.*openssl"):
            start("one")
        assert not any((tmp_path / "one").iterdir())
        (tmp_path / "one/signing.key").write_text("01" * 32 + "\n")  # as earlier releases made it
        public = start("one")
        with database.read() as connection:
            stored = connection.scalars(select(secrets.c.value)).all()
        assert bytes.fromhex(public) in stored
        assert bytes.fromhex("01" * 32) not in stored

        for more in ({}, {"signing_key": "ab" * 32}):
            with pytest.raises(InvalidInput, match=r"the content of signing\.key"):
                start("two", **more)
        assert start("two", signing_key="01" * 32) == public

        with pytest.raises(InvalidInput, match="needs WHYPHI_SIGNING_KEY"):
            start("three", former_public_keys=[public])
        for _ in range(2):
            new = start("three", signing_key="ab" * 32, former_public_keys=[public])
        change = {"public_key": new, "former_public_key": public}
        assert acts(database) == [("signing_key.changed", change)]
        with pytest.raises(InvalidInput, match="doesn't have"):
            start("one")


def test_a_new_admin_key_is_recorded_once_by_replicas_that_start_together(tmp_path, database_url):
    def start(admin_key):
        given = {"database_url": database_url, "signing_key": "ab" * 32, "admin_key": admin_key}
        prepare_store(Settings(data_dir=tmp_path, **given))

    start("first")
    with closing(Database(tmp_path, database_url)) as database, ThreadPoolExecutor() as replicas:
        start("first")
        assert acts(database) == []
        list(replicas.map(start, ["second"] * 4))
        assert acts(database) == [("admin_key.changed", {"source": "WHYPHI_ADMIN_KEY"})]
        start("first")  # a key that comes back is a change too
        list(replicas.map(start, [None] * 2))
        assert len(acts(database)) == 3
        assert ("admin_key.changed", {"source": "admin.key"}) in acts(database)


def test_a_damaged_key_file_is_named(tmp_path):
    (tmp_path / "signing.key").write_text("abc")
    with pytest.raises(InvalidInput, match="64 hex digits"):
        prepare_store(Settings(data_dir=tmp_path))


def test_the_port_that_kubernetes_sets_is_ignored(monkeypatch):
    monkeypatch.setenv("WHYPHI_PORT", "tcp://10.0.0.11:80")
    assert Settings().port == 8000
