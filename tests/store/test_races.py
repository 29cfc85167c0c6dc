"""Replicas that commit side by side on PostgreSQL. Each test holds one commit in flight."""

import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from hashlib import sha256
from threading import Event

import msgspec
import orjson
import pytest
from alembic import command
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import func, insert, select
from sqlalchemy.exc import IntegrityError

from tests.support.cohorts import new_model, summary
from tests.support.examples import APPLICANT
from tests.support.proxy import DelayProxy
from tests.support.server import eventually, new_store, ok
from whyphi.audit.sealer import Sealer
from whyphi.audit.seals import Seal, make_seal
from whyphi.audit.verification import Walk, plan_walk
from whyphi.records.acts import SERVICE
from whyphi.records.appending import BatchPart, append, insert_marking_repeats
from whyphi.records.erasure import being_stored, blank, erase, expire, place_hold
from whyphi.records.record import (
    COLUMNS,
    IdHasher,
    Packed,
    Record,
    Shared,
    hash_payload,
    insert_records,
    pack,
    salted,
)
from whyphi.records.recorder import AlreadyRecorded, Recorder
from whyphi.schemas.audit import HoldRequest, VerificationRequest
from whyphi.schemas.errors import Conflict
from whyphi.store import ids
from whyphi.store.blobs import put_blob
from whyphi.store.database import Database
from whyphi.store.tables import has_hash, models, records, seals
from whyphi.store.upgrade import _config, upgrade

HASHER = IdHasher(b"secret")
KEY = Ed25519PrivateKey.generate()
SHARED = msgspec.json.encode(
    Shared({}, False, {"name": "m"}, None, "raw", "", [], [], [], None, None, None, None, {})
)


def record(decision=None, subject=None, **fields):
    row = Packed(sha256(SHARED).digest(), b"{}", 0, decision, subject, fields.get("derived_from"))
    row.prediction, salt = 1.0, os.urandom(16)
    payload = hash_payload(salt, pack(row)), salt, pack(row)
    hashes = HASHER.decision(decision), HASHER.subject(subject)
    made = Record(ids.row_id(ids.new_id(), 0), "explanation", "admin", "m", 1, None, *payload)
    return made._replace(decision_hash=hashes[0], subject_hash=hashes[1], shared=SHARED, **fields)


def earlier_record(decision=None, **fields):
    """With a payload in JSON, as stores of revisions 2 and 4 have."""
    answer = {"decision_id": decision, "subject_id": None, "derived_from": None}
    digest, salt, payload = salted({"answer": answer, "request": {}})
    made = record(decision, **fields)
    return made._replace(payload_hash=digest, salt=salt, payload=payload, shared=None)


class Replica:
    def __init__(self, directory, url, stack):
        directory.mkdir()
        self.url = url
        self.database = stack.enter_context(closing(Database(directory, url)))
        self.recorder = stack.enter_context(closing(Recorder(self.database)))
        self.sealer = Sealer(self.database, directory, KEY, [KEY.public_key().public_bytes_raw()])

    def commit(self, *some, part=None):
        return self.recorder.submit(some, part).result(20)

    def scalars(self, query):
        with self.database.read() as connection:
            return connection.scalars(query).all()

    def sealed(self):
        """The positions that the seals list, in the chain's order."""
        with self.database.read() as connection:
            chain = connection.execute(select(seals).order_by("number")).all()
        return [position for row in chain for position in Seal(*row).hashes_by_position()]

    def erase(self, subject):
        with self.database.write() as connection:
            which = has_hash("subject_hash", HASHER.subject(subject))
            return erase(connection, SERVICE, which, "test")


@contextmanager
def in_flight(database, *some, commits=True):
    """An append that has its positions and locks, and ends only with the block."""
    with database.read() as connection:
        connection.exec_driver_sql("BEGIN")
        append(connection.exec_driver_sql, False, some)
        yield
        connection.exec_driver_sql("COMMIT" if commits else "ROLLBACK")


def until_waiting(database, count=1):
    """Return once so many connections wait for a lock."""
    waiting = (
        "SELECT count(*) FROM pg_stat_activity"
        " WHERE datname = current_database() AND wait_event_type = 'Lock'"
    )
    with database.read() as connection:
        eventually(lambda: connection.exec_driver_sql(waiting).scalar() >= count, seconds=8)


@pytest.fixture
def replicas(tmp_path):
    with new_store("postgresql") as url, ExitStack() as stack:
        made = [Replica(tmp_path / name, url, stack) for name in ("one", "two")]
        upgrade(made[0].database)
        put_blob(made[0].database, SHARED)
        yield made


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def test_a_commit_takes_one_round_trip_and_a_repeat_two(replicas, tmp_path):
    def round_trips(*some, part=None):
        before = proxy.round_trips
        far.commit(*some, part=part)
        return proxy.round_trips - before

    with ExitStack() as stack:
        proxy = stack.enter_context(closing(DelayProxy(replicas[0].url)))
        far, parent = Replica(tmp_path / "far", proxy.url, stack), record("first")
        for each in [parent, *(record() for _ in range(10))]:  # connects, and prepares
            far.commit(each)
        assert round_trips(record("new", "ada", idempotency_hash=os.urandom(16))) == 1
        assert round_trips(record(derived_from=parent.id)) == 1
        rows = [record(str(number)) for number in range(500)]
        assert round_trips(*rows, part=BatchPart(ids.new_id(), 0, 500, 1000)) == 1
        assert round_trips(record("first")) == 2


def test_a_batch_commits_while_another_replicas_is_in_flight(replicas):
    one, two = replicas
    batch_id = ids.new_id()
    with in_flight(one.database, *(record() for _ in range(500))):
        for start in (0, 500):
            rows = [record(str(start + row)) for row in range(500)]
            two.commit(*rows, part=BatchPart(batch_id, start, start + 500, 1000))
            with two.database.read() as connection:
                assert being_stored(connection) == ({} if start else {batch_id: 500})
        assert two.scalars(select(func.count(records.c.id))) == [1000]


@pytest.mark.parametrize("commits", [True, False])
def test_sealers_wait_for_an_earlier_position_and_hold_up_no_commit(replicas, pool, commits):
    one, two = replicas
    with in_flight(one.database, record(), commits=commits):
        two.commit(record())
        sealing = [pool.submit(each.sealer.seal_pending) for each in replicas]
        until_waiting(one.database, 2)
        two.commit(record())
        assert one.sealed() == []
    assert sealing[0].result() == sealing[1].result()
    assert one.sealed() == ([1, 2] if commits else [2])
    one.sealer.seal_pending()
    assert one.sealed() == ([1, 2, 3] if commits else [2, 3])


def test_a_sealer_stops_before_what_began_while_it_waited(replicas, pool):
    one, two = replicas
    with ExitStack() as later:
        with in_flight(one.database, record()):
            two.commit(record())
            sealing = pool.submit(two.sealer.seal_pending)
            until_waiting(one.database)
            later.enter_context(in_flight(two.database, record()))
            two.commit(record())
        assert sealing.result(5).last_position == 2
    assert one.sealer.seal_pending().last_position == 4
    assert one.sealed() == [1, 2, 3, 4]


def test_the_seal_of_an_earlier_release_that_passed_over_a_record_is_refused(replicas):
    one, two = replicas
    with in_flight(one.database, record()):
        two.commit(record())
        seal = make_seal(None, [(2, bytes(32))], KEY)
    with pytest.raises(IntegrityError, match="leaves out"), two.database.write() as connection:
        connection.execute(insert(seals), seal._asdict())


def test_an_erasure_reaches_a_commit_in_flight(replicas, pool):
    one, two = replicas
    parent = record(subject="ada")
    one.commit(parent)
    late = [record(subject="ada"), record(derived_from=parent.id)]
    with in_flight(one.database, *late):
        erasure = pool.submit(two.erase, "ada")
        until_waiting(one.database)
    assert set(erasure.result()) == {each.id for each in (parent, *late)}


def test_a_hold_on_a_commit_in_flight_stops_the_erasure_of_its_parent(replicas, pool):
    one, two = replicas
    parent = record(subject="ada")
    one.commit(parent)
    with two.database.write() as connection:
        place_hold(connection, HoldRequest(decision_id="held", reason="A claim"), HASHER)
    with in_flight(one.database, record("held", derived_from=parent.id)):
        erasure = pool.submit(two.erase, "ada")
        until_waiting(one.database)
    with pytest.raises(Conflict, match="covers 1 of these 2"):
        erasure.result()


def test_retention_reaches_what_a_commit_in_flight_derives(replicas, pool):
    one, two = replicas
    old = record(id="00000000-0001-7000-8000-000000000001")
    one.commit(old)
    with two.database.write() as connection:
        connection.execute(insert(models).values(name="m", retention_days=1))
    with in_flight(one.database, record(derived_from=old.id)):
        expiry = pool.submit(expire, two.database, until=Event())
        until_waiting(one.database)
    assert expiry.result() == 2


@pytest.mark.parametrize("commits", [True, False])
def test_only_one_record_of_a_decision_is_its_first(replicas, commits):
    one, two = replicas
    rival, mine, again = record("d"), record("d"), record("d")
    with in_flight(one.database, rival, commits=commits):
        done = two.recorder.submit([record("other"), mine, again])
        until_waiting(one.database)
    marked = {record_id: row.repeat_of for record_id, row in done.result().items()}
    assert marked == ({mine.id: rival.id, again.id: rival.id} if commits else {again.id: mine.id})


def test_a_first_record_that_is_erased_between_two_attempts_is_not_named(replicas):
    def execute(statement, parameters):
        found = list(mine.exec_driver_sql(statement, parameters))
        with two.database.write() as connection:
            blank(connection, SERVICE, [first.id], "test")
        return found

    one, two = replicas
    first, second = record("d"), record("d")
    one.commit(first)
    with one.database.read() as mine:
        assert append(execute, False, [second]) == {}
    assert one.scalars(select(records.c.payload).filter_by(id=second.id)) == [second.payload]


def test_a_decisions_records_appear_in_the_order_that_its_pages_follow(replicas):
    one, two = replicas
    with in_flight(one.database, record("d", kind="mismatch", model="other")):
        done = two.recorder.submit([record("d")])
        until_waiting(one.database)
    assert done.result() == {}


@pytest.mark.parametrize("commits", [True, False])
def test_an_idempotency_key_is_taken_once(replicas, commits):
    one, two = replicas
    key = os.urandom(16)
    with in_flight(one.database, record(idempotency_hash=key), commits=commits):
        retry = two.recorder.submit([record(idempotency_hash=key)])
        until_waiting(one.database)
        other = two.recorder.submit([record()])
    assert isinstance(retry.exception(), AlreadyRecorded if commits else type(None))
    other.result()
    assert len(one.scalars(select(records.c.id))) == 2


def test_commits_with_the_same_keys_in_opposite_orders_dont_deadlock(replicas):
    one, two = replicas
    keys = [bytes([0, number]) * 8 for number in range(3)]
    with in_flight(one.database, record(idempotency_hash=keys[1]), commits=False):
        done = [
            replica.recorder.submit([record(idempotency_hash=key) for key in keys[::step]])
            for replica, step in ((one, 1), (two, -1))
        ]
        until_waiting(one.database, 2)
    assert {type(each.exception()) for each in done} == {AlreadyRecorded, type(None)}


@pytest.mark.parametrize("server", ["postgresql"], indirect=True)
def test_cohorts_and_exports_miss_no_record_that_commits_out_of_order(server, tmp_path, pool):
    name = new_model(server)
    first = server.explain(name, APPLICANT)
    with closing(Database(tmp_path, server.settings["database_url"])) as database:
        with database.read() as connection:
            row = connection.execute(select(*records.c[COLUMNS]).filter_by(id=first["id"]))
            late = Record(*row.one())._replace(id=ids.row_id(ids.new_id(), 0))
        with in_flight(database, late):
            last = server.explain(name, APPLICANT)
            until_waiting(database)  # the sealer
            counted = pool.submit(summary, server, name)
            until_waiting(database, 2)
            scope = {"model": name, "since": first["created_at"], "until": "2200-01-01T00:00:00Z"}
            exported = pool.submit(server.http.post, "/audit/export", json=scope)
    assert counted.result()["count"] == summary(server, name)["count"] == 3
    lines = zipfile.ZipFile(io.BytesIO(exported.result().content)).read("records.jsonl")
    in_bundle = [orjson.loads(line)["id"] for line in lines.splitlines()]
    assert in_bundle[-3:] == [first["id"], late.id, last["id"]]
    assert ok(server.http.get("/audit/verify"))["ok"]


@pytest.mark.parametrize("revision", ["2", "4"])
def test_an_earlier_store_carries_on(tmp_path, database_url, revision):
    with ExitStack() as stack:
        replica, config = Replica(tmp_path / "one", database_url, stack), _config()
        old = [earlier_record("d", idempotency_hash=b"key"), earlier_record("d"), earlier_record()]
        with replica.database.write() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, revision)
            insert_records(connection, old[:2])
        checkpoint = replica.sealer.seal_pending().mark()
        with replica.database.write() as connection:
            insert_records(connection, old[2:])

        upgrade(replica.database)
        [repeat] = replica.commit(record("d"), record("e")).values()
        assert repeat.repeat_of == old[0].id
        with pytest.raises(AlreadyRecorded):
            replica.commit(record(idempotency_hash=b"key"))
        replica.sealer.seal_pending()
        assert replica.sealed() == [1, 2, 3, 4, 5]
        trusted, asked = replica.sealer.public_keys, VerificationRequest(checkpoint=str(checkpoint))
        plan = plan_walk(replica.database, trusted, asked, tmp_path / "one")
        verified = Walk(replica.database, HASHER, trusted, plan).run()
        assert (verified.ok, verified.unsealed) == (True, 0), verified.findings


def test_a_job_stores_rows_beside_other_commits_and_before_an_erasure(replicas, pool):
    one, two = replicas
    row = record(subject="ada")
    with one.database.write(alone=False) as connection:
        insert_marking_repeats(connection, [row])
        two.commit(record())
        sealing = pool.submit(two.sealer.seal_pending)
        until_waiting(one.database)
        erasure = pool.submit(two.erase, "ada")
        until_waiting(one.database, 2)
    assert erasure.result() == [row.id]
    sealing.result()
    assert one.sealed() == [1, 2]
