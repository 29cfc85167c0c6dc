import io
import random
import re
import time
import uuid
import zipfile
from contextlib import closing
from datetime import datetime
from threading import Event

import pytest
from alembic import command
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from tests.support.examples import APPLICANT, credit, register
from tests.support.server import Server, ok, problem
from whyphi.audit.verification import Walk, plan_walk
from whyphi.jobs.job_store import add_part
from whyphi.records.acts import SERVICE
from whyphi.records.erasure import blank, erase, expire, list_holds, place_hold, release_hold
from whyphi.records.record import ERASABLE, IdHasher, Record, insert_records, salted
from whyphi.schemas.audit import HoldRequest, VerificationRequest
from whyphi.store import ids
from whyphi.store.database import Database
from whyphi.store.tables import INDEXED_BYTES, has_hash, models, records
from whyphi.store.upgrade import _config, upgrade

HASHER = IdHasher(b"secret")


def stored_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def status(server, answer):
    return server.http.get(f"/explanations/{answer['id']}").status_code


def test_erasing_a_subject_leaves_no_trace_and_harms_nobody_else(tmp_path, database_url):
    row = {**APPLICANT, "salary": 731731.125}
    traces = [
        b"731731.125",
        b"424242.5",
        b"ada-lovelace",
        b"ada-decision",
        b"ada-castle",
        b"987654321",
    ]
    key = {"Idempotency-Key": "first"}
    ada = {"model": "credit", "subject_id": "ada-lovelace", "decision_id": "ada-decision"}
    with Server(tmp_path / "data", database_url=database_url) as server:
        register(server, "credit", credit())
        first = ok(server.http.post("/explain", json={**ada, "row": row}, headers=key))
        earlier = {"description": "Last year", "rows": [{**row, "salary": 424242.5}]}
        inline = server.explain(**ada, row=row, background=earlier, seed=987654321)
        child = server.explain("credit", row, derived_from=first["id"], subject_id="an-engineer")
        grandchild = server.explain("credit", row, derived_from=child["id"])
        mixed = {
            "model": "credit",
            "rows": [row, APPLICANT, {**row, "home": "ada-castle"}],
            "subject_id": ["ada-lovelace", "bob", "ada-lovelace"],
        }
        batch = ok(server.http.post("/explain/batch", json=mixed, headers=key))
        exported = server.http.post("/audit/export", json={"subject_id": "ada-lovelace"})
        assert b"731731.125" in zipfile.ZipFile(io.BytesIO(exported.content)).read("records.jsonl")
        if database_url is None:
            assert [trace for trace in traces if trace not in stored_bytes(server.data_dir)] == []

        erasure = ok(server.http.delete("/subjects/ada-lovelace"))
        assert erasure["erased"] == 6
        assert any("PostgreSQL" in place for place in erasure["not_reached"]) == bool(database_url)
        with server.sql() as store:
            remains = repr(store.execute(select(records)).all()).encode()
        remains += stored_bytes(server.data_dir) + server.log_path.read_bytes()
        assert [trace for trace in traces if trace in remains] == []

        for answer in (first, inline, child, grandchild, batch["results"][0]):
            problem(server.http.get(f"/explanations/{answer['id']}"), 404, "erased")
        replayed = ok(server.http.post(f"/explanations/{first['id']}/replay"))
        assert (replayed["outcome"], "erased" in replayed["cause"]) == ("unavailable", True)
        after = ok(server.http.get(f"/batches/{batch['id']}"))["results"]
        assert (after[0]["error"]["code"], after[1]) == ("erased", batch["results"][1])
        verified = ok(server.http.get("/audit/verify"))
        assert (verified["ok"], verified["erased"]) == (True, 7)
        anew = ok(server.http.post("/explain", json={**ada, "row": APPLICANT}, headers=key))
        assert anew["id"] != first["id"]
        actions = [act["action"] for act in ok(server.http.get("/audit/acts"))["items"]]
        assert actions == ["records.erased", "records.exported", "version.registered"]


def test_a_hold_blocks_every_way_of_erasing(server):
    subject, decision, other = (f"a/{uuid.uuid4()}" for _ in range(3))
    held = server.explain("credit", APPLICANT, subject_id=subject, decision_id=decision)
    free = server.explain("credit", APPLICANT, subject_id=subject, decision_id=other)
    hold = ok(server.http.post("/holds", json={"reason": "Dispute", "decision_id": decision}), 201)
    assert hold in ok(server.http.get("/holds"))["items"]
    for path in (f"/subjects/{subject}", f"/decisions/{decision}", f"/explanations/{held['id']}"):
        problem(server.http.delete(path), 409, "legal_hold")
    assert status(server, held) == status(server, free) == 200
    assert ok(server.http.delete(f"/decisions/{other}"))["erased"] == 1
    ok(server.http.delete(f"/holds/{hold['id']}"), 204)
    assert ok(server.http.delete(f"/explanations/{held['id']}"))["erased"] == 1
    assert status(server, held) == status(server, free) == 404


def record(subject, model="credit", padding=0):
    answer = {"decision_id": None, "subject_id": subject, "derived_from": None}
    content = {"answer": answer, "request": {}, "padding": f"<{subject}>" * padding}
    record_id = ids.row_id(ids.new_id(), 0)
    hashes = {"subject_hash": HASHER.subject(subject)}
    return Record(record_id, "explanation", "admin", model, 1, "tree/1", *salted(content), **hashes)


@pytest.mark.parametrize("seed", range(2))
def test_sqlite_keeps_no_stale_copy_however_records_and_erasures_interleave(tmp_path, seed):
    rng = random.Random(seed)
    live, erased = [], []
    with closing(Database(tmp_path)) as database:
        upgrade(database)
        for turn in range(40):
            fresh = [f"person-{turn}-{index}-" for index in range(rng.randint(1, 60))]
            live += fresh
            with database.write() as connection:
                sizes = (rng.choice([1, 10, 60, 150, 900]) for _ in fresh)
                insert_records(connection, [record(name, padding=next(sizes)) for name in fresh])
            rng.shuffle(live)
            with database.write() as connection:
                for _ in range(len(live) // 3):
                    erased.append(live.pop())
                    which = records.c.subject_hash == HASHER.subject(erased[-1])
                    assert len(erase(connection, SERVICE, which, "test")) == 1
        database.forget_history()
        with_everything_open = stored_bytes(tmp_path)
    assert len(erased) > 500
    assert [name for name in erased if name.encode() in with_everything_open] == []
    assert all(name.encode() in with_everything_open for name in live)


def released_store(database):
    """Give a new store the tables of revision 2."""
    config = _config()
    with database.write() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "2")


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("column", INDEXED_BYTES)
def test_sqlite_keeps_no_stale_copy_of_a_hash(tmp_path, column, is_migrated):
    def remaining(some):
        stored = stored_bytes(tmp_path)
        found = {
            stored[at.end() - 14 : at.end() + 2] for at in re.finditer(b"(?=\xfa\xfb)", stored)
        }
        return [each for each in some if getattr(each, column) in found]

    rng = random.Random(0)
    made = [record("")._replace(**{column: rng.randbytes(14) + b"\xfa\xfb"}) for _ in range(30_000)]
    erased, kept = made[::2], made[1::2]
    with closing(Database(tmp_path)) as database, closing(Database(tmp_path)) as other:
        (released_store if is_migrated else upgrade)(database)
        with database.write() as connection:
            insert_records(connection, made)
            blank(connection, SERVICE, [each.id for each in erased], "test")
        with other.read() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            if is_migrated:
                assert remaining(erased), "A whole hash's index must leave some, or this is no test"
            connection.execute(select(records.c.position).where(records.c[column] > b"")).all()
        upgrade(database)
        database.forget_history()
        assert remaining(erased) == []
        # Neither connection writes back the pages as it last saw them.
        for writer in (other, database):
            with writer.write() as connection:
                more = [record("")._replace(**{column: rng.randbytes(16)}) for _ in kept[::20]]
                insert_records(connection, more)
        assert remaining(erased) == []
        assert remaining(kept) == kept
        with other.read() as connection:
            assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"


def test_sqlite_keeps_no_stale_copy_of_a_released_hold(tmp_path):
    rng = random.Random(0)
    subjects = [f"person-{index}" for index in range(300)]
    with closing(Database(tmp_path)) as database:
        upgrade(database)
        with database.write() as connection:
            requests = [
                HoldRequest(reason="x" * rng.randint(1, 400), subject_id=s) for s in subjects
            ]
            placed = {each.subject_id: place_hold(connection, each, HASHER) for each in requests}
            released = rng.sample(subjects, 220)
            for subject in released:
                release_hold(connection, placed.pop(subject).id)
            assert list_holds(connection) == list(placed.values())
        database.forget_history()
        stored = stored_bytes(tmp_path)
    assert [subject for subject in subjects if HASHER.subject(subject) in stored] == list(placed)


def test_hashes_that_begin_alike_are_told_apart(tmp_path, database_url):
    def alike(ending):
        return record("")._replace(**dict.fromkeys(INDEXED_BYTES, bytes(15) + ending))

    first, second = alike(b"1"), alike(b"2")
    with closing(Database(tmp_path, database_url)) as database:
        upgrade(database)
        with database.write() as connection:
            insert_records(connection, [first, second])
            for name in INDEXED_BYTES:
                found = select(records.c.id).where(has_hash(name, second.subject_hash))
                assert connection.scalars(found).all() == [second.id]
        for repeated in ([alike(b"1")], [alike(b"3"), alike(b"3")]):
            with pytest.raises(IntegrityError), database.write() as connection:
                insert_records(connection, repeated)


def test_postgresql_keeps_no_statistics_or_dead_rows_of_what_is_erased(tmp_path, database_url):
    if database_url is None:
        pytest.skip("SQLite has neither")

    def ask(statement):
        with database.read() as connection:
            result = connection.exec_driver_sql(statement)
            return set(result.scalars()) if result.returns_rows else None

    sampled = "SELECT attname FROM pg_stats WHERE tablename IN ('records', 'job_parts', 'holds')"
    personal = {*ERASABLE, "links", "data", "reason"}
    made = [record(f"person-{index % 10}") for index in range(100)]
    with closing(Database(tmp_path, database_url)) as database:
        released_store(database)
        with database.write() as connection:
            insert_records(connection, made)
            add_part(connection, made[0].id, "rows", b"data", links=b"links")
            place_hold(connection, HoldRequest(reason="Dispute", subject_id="held"), HASHER)
        ask("ANALYZE")
        assert ask(sampled) >= personal
        upgrade(database)
        assert not ask(sampled) & personal
        ask("ANALYZE")
        assert not ask(sampled) & personal
        with database.write() as connection:
            blank(connection, SERVICE, [made[0].id], "test")
        database.forget_history()
        assert ask("SELECT pg_stat_get_vacuum_count('records'::regclass)") == {1}
        assert verifies(database, tmp_path)


def verifies(database, data_dir):
    state = plan_walk(database, [], VerificationRequest(), data_dir)
    return Walk(database, HASHER, [], state).run().ok


def test_records_expire_by_model_unless_held(tmp_path, database_url, monkeypatch):
    def remaining():
        with database.read() as connection:
            live = select(records.c.id).where(records.c.subject_hash.is_not(None))
            return set(connection.scalars(live))

    with monkeypatch.context() as clock:
        long_ago = time.time_ns() - 31 * 86_400 * 10**9
        clock.setattr(ids.time, "time_ns", lambda: long_ago)
        old = [record(f"old-{index}") for index in range(1100)]
        held, unlimited = record("held"), record("kept", model="other")
    recent = record("recent")
    with closing(Database(tmp_path, database_url)) as database:
        upgrade(database)
        with database.write() as connection:
            connection.execute(models.insert().values(name="credit", retention_days=30))
            connection.execute(models.insert().values(name="other"))
            insert_records(connection, [*old, held, unlimited, recent])
            hold = place_hold(connection, HoldRequest(reason="Dispute", subject_id="held"), HASHER)
        assert expire(database, until=Event()) == 1100
        assert remaining() == {held.id, unlimited.id, recent.id}
        with database.write() as connection:
            release_hold(connection, hold.id)
        assert expire(database, until=Event()) == 1
        assert remaining() == {unlimited.id, recent.id}
        assert verifies(database, tmp_path)


def test_what_derives_from_a_record_expires_with_it_unless_held(tmp_path, database_url):
    old = record("ada")._replace(
        id=ids.first_id_at(datetime(2020, 1, 1)) + ids.new_id()[13:-1] + "1"
    )
    child = record("ada", model="other")._replace(derived_from=old.id)
    grandchild = record("ada")._replace(derived_from=child.id)
    held = record("held")._replace(derived_from=old.id)
    with closing(Database(tmp_path, database_url)) as database:
        upgrade(database)
        with database.write() as connection:
            connection.execute(models.insert().values(name="credit", retention_days=30))
            insert_records(connection, [old, child, grandchild, held])
            hold = place_hold(connection, HoldRequest(reason="Dispute", subject_id="held"), HASHER)
        assert expire(database, until=Event()) == 3
        with database.write() as connection:
            release_hold(connection, hold.id)
            assert erase(connection, SERVICE, records.c.id == old.id, "test") == [held.id]


def test_retention_is_off_until_it_is_set(any_server):
    register(any_server, "expiring", credit())
    assert ok(any_server.http.get("/models/expiring"))["retention_days"] is None
    updated = ok(any_server.http.put("/models/expiring/retention", json={"days": 30}))
    assert updated["retention_days"] == 30
    problem(any_server.http.put("/models/expiring/retention", json={"days": 0}), 422)
