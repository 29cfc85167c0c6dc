import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from tests.support.server import eventually
from whyphi.schemas.errors import Unavailable
from whyphi.store import ids
from whyphi.store.blobs import get_blob, put_blob
from whyphi.store.database import Database
from whyphi.store.tables import INDEXED_BYTES, has_hash, metadata, records
from whyphi.store.upgrade import upgrade


@pytest.fixture
def database(tmp_path, database_url):
    with closing(Database(tmp_path, database_url)) as opened:
        upgrade(opened)
        yield opened


@pytest.mark.filterwarnings("ignore:Skipped unsupported reflection of expression-based index")
def test_the_migrations_make_todays_tables(database):
    upgrade(database)
    with database.read() as connection:
        differences = compare_metadata(MigrationContext.configure(connection), metadata)
    # Alembic can't read SQLite's indexes of prefixes. The next test covers them.
    unread = ["decision", "idempotency", "subject"] if database.is_sqlite else []
    assert [(change, each.name) for change, each in differences] == [
        ("add_index", f"records_{name}") for name in unread
    ]


@pytest.mark.parametrize("name", INDEXED_BYTES)
def test_a_hash_is_found_through_its_index(database, name):
    query = select(records).where(has_hash(name, b"0123456789abcdef"))
    with database.read() as connection:
        compiled = query.compile(connection)
        values = tuple(compiled.params.values()) if database.is_sqlite else compiled.params
        explain = "EXPLAIN QUERY PLAN" if database.is_sqlite else "EXPLAIN"
        plan = str(connection.exec_driver_sql(f"{explain} {compiled}", values).all())
    assert f"records_{name.removesuffix('_hash')}" in plan
    assert "SEARCH" in plan or "Index Cond" in plan


def test_a_store_from_a_later_release_is_refused(database):
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(Unavailable, match="newer whyphi"):
        upgrade(database)


def test_a_failed_transaction_leaves_nothing(database):
    def fail_halfway():
        with database.write() as connection:
            connection.exec_driver_sql("UPDATE generation SET number = 7")
            raise KeyError

    with pytest.raises(KeyError):
        fail_halfway()
    with database.write() as connection:
        assert connection.exec_driver_sql("SELECT number FROM generation").scalar() == 0


def test_a_waiting_writer_goes_before_one_that_writes_again(database):
    def write_seven():
        with database.write() as connection:
            connection.exec_driver_sql("UPDATE generation SET number = 7")

    with ThreadPoolExecutor() as pool:
        with database.write():
            waiting = pool.submit(write_seven)
            eventually(database._next_turn.locked)
        with database.write() as connection:
            assert connection.exec_driver_sql("SELECT number FROM generation").scalar() == 7
    waiting.result()


def test_a_blob_comes_back_whole_or_not_at_all(database):
    data = bytes(range(251)) * 10_000
    digest = put_blob(database, data)
    assert put_blob(database, data) == digest
    assert get_blob(database, digest) == data
    with database.write() as connection:
        connection.exec_driver_sql("DELETE FROM blobs WHERE part = 1")
    with pytest.raises(Unavailable, match="altered"):
        get_blob(database, digest)


def test_ids_sort_by_time_and_state_it():
    made = [ids.new_id() for _ in range(1000)]
    assert made == sorted(set(made))
    assert {uuid.UUID(each).version for each in made} == {7}
    moment = datetime.fromisoformat(ids.created_at(made[0]))
    assert abs(moment - datetime.now(UTC)) < timedelta(minutes=5)
    assert ids.first_id_at(moment) < made[0] < ids.first_id_at(moment + timedelta(microseconds=1))
    assert ids.request_id_of(ids.row_id(made[0], 70_000)) == made[0]
