"""Restoring a backup, and what a server does on a store that is damaged or can't be sealed."""

import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from tests.operations.support import (
    ROW,
    explain_line,
    metric,
    postgresql_program,
    register_line,
    whyphi,
)
from tests.support.server import Server, eventually, new_store, ok, problem
from whyphi.audit import sealer
from whyphi.records.acts import SERVICE, record_act
from whyphi.schemas.errors import Conflict, InvalidInput, NotFound
from whyphi.service.operations.maintenance import prepare_store, serving_store, using_directory
from whyphi.service.operations.restore import restore
from whyphi.service.settings import Settings
from whyphi.store import damage
from whyphi.store.database import Database

NO_SEALS = "CREATE TRIGGER stuck BEFORE INSERT ON seals BEGIN SELECT RAISE(ABORT, 'no'); END"


def explain_many(server, count):
    ok(server.http.post("/explain/batch", json={"model": "line", "rows": [ROW] * count}))


def place_hold(server, **scope):
    return ok(server.http.post("/holds", json={"reason": "A lawsuit", **scope}), 201)


def restore_acts(server):
    acts = ok(server.http.get("/audit/acts"))["items"]
    return [act["details"] for act in acts if act["action"] == "store.restored"]


def contents(directory):
    return {each.name: each.read_bytes() for each in directory.iterdir() if "-shm" not in each.name}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A server that was backed up, did more, and was killed, leaving a write-ahead log."""
    root = tmp_path_factory.mktemp("history")
    with Server(root / "data") as server:
        register_line(server)
        server.kept, server.erased = (ok(explain_line(server.http, subject_id=s)) for s in "ab")
        ok(explain_line(server.http, subject_id="c"))
        server.key = server.new_key("explainer")
        released, server.old_hold = (place_hold(server, decision_id=each) for each in "xy")
        server.backup = root / "backup"
        assert whyphi("backup", server.backup, env=server.environment).returncode == 0
        with (
            closing(sqlite3.connect(server.data_dir / "whyphi.db")) as live,
            closing(sqlite3.connect(root / "plain.db")) as copy,
        ):
            live.backup(copy)
        server.refusal = whyphi("restore", server.backup, env=server.environment)
        explain_many(server, 3000)
        ok(server.http.delete("/subjects/b"))
        ok(server.http.delete(f"/holds/{released['id']}"), 204)
        server.new_hold = place_hold(server, subject_id="c")
        ok(server.http.delete(f"/keys/{server.key['id']}"), 204)
        server.later = ok(explain_line(server.http))
        server.checkpoint = ok(server.http.get("/audit/checkpoint"))["checkpoint"]
        server.stop(signal.SIGKILL)
    return server


@pytest.fixture
def killed(history, tmp_path):
    return Settings(data_dir=shutil.copytree(history.data_dir, tmp_path / "data"))


def test_a_restore_is_refused_while_the_store_is_in_use(history, killed):
    assert (history.refusal.returncode, "is using" in history.refusal.stderr) == (5, True)
    with using_directory(killed.data_dir, alone=True), pytest.raises(Conflict, match="A restore"):
        serving_store(killed).__enter__()
    with closing(sqlite3.connect(killed.data_dir / "whyphi.db")) as other_program:
        other_program.execute("SELECT * FROM models").fetchall()
        ended = whyphi("restore", history.backup, "--data-dir", killed.data_dir)
    assert (ended.returncode, "open" in ended.stderr) == (5, True)


def test_a_restore_is_recorded_loses_nothing_and_brings_back_nothing_erased(history, killed):
    old, backup = contents(killed.data_dir), contents(history.backup)
    ended = whyphi("restore", history.backup, "--data-dir", killed.data_dir)
    assert "Records erased again: 1. Keys revoked again: 1." in ended.stdout, ended.stderr
    assert "released again: 1.\nLegal holds placed again: 1." in ended.stdout
    [aside] = killed.data_dir.glob("replaced-*")
    assert contents(aside) == {name: data for name, data in old.items() if ".lock" not in name}
    assert contents(history.backup) == backup
    assert (killed.data_dir / "whyphi.db").stat().st_mode & 0o777 == 0o600

    with Server(killed.data_dir) as server:
        get = server.http.get
        assert ok(get(f"/explanations/{history.kept['id']}"))["phi"] == history.kept["phi"]
        problem(get(f"/explanations/{history.erased['id']}"), 404, "erased")
        problem(get(f"/explanations/{history.later['id']}"), 404, "not_found")
        problem(explain_line(server.client(history.key["key"])), 401)
        assert ok(get("/holds"))["items"] == [history.old_hold, history.new_hold]
        problem(server.http.delete("/subjects/c"), 409, "legal_hold")
        [act] = restore_acts(server)
        assert act["replaced_checkpoint"] == history.checkpoint
        ok(explain_line(server.http))
        assert ok(get("/audit/verify"))["ok"]
        assert not ok(get("/audit/verify", params={"checkpoint": history.checkpoint}))["ok"]

    restore(killed, aside)
    with closing(sqlite3.connect(killed.data_dir / "whyphi.db")) as undone:
        assert undone.execute(
            "SELECT 1 FROM records WHERE id = ?", [history.later["id"]]
        ).fetchall()


def test_a_mistaken_erasure_can_be_undone(history, killed):
    done = restore(killed, history.backup, repeat_erasures=False)
    assert (done.erased_again, done.revoked_again) == (0, 1)
    assert (done.released_again, done.held_again) == (0, 1)


def test_holds_are_carried_over_from_a_store_whose_records_are_lost(history, killed):
    with closing(sqlite3.connect(killed.data_dir / "whyphi.db")) as store:
        store.execute("DROP TABLE records")
    done = restore(killed, history.backup)
    assert (done.erased_again, done.held_again) == (None, 1)


@pytest.mark.parametrize("was_served", [False, True])
def test_a_restore_on_a_new_machine_takes_the_backups_key(history, tmp_path, was_served):
    settings = Settings(data_dir=tmp_path / "new")
    if was_served:
        prepare_store(settings)
    done = restore(settings, history.backup)
    assert (done.keys_taken, done.held_again) == (["signing.key"], None)
    prepare_store(settings)


def test_a_bad_backup_changes_nothing(history, killed, tmp_path):
    before, whole = contents(killed.data_dir), (history.backup / "whyphi.db").read_bytes()
    for data in (whole[: len(whole) // 2], b"not a database" * 100, b""):
        (tmp_path / "bad.db").write_bytes(data)
        with pytest.raises((InvalidInput, NotFound), match=r"backup is damaged|not a whyphi store"):
            restore(killed, tmp_path / "bad.db")
    with pytest.raises(InvalidInput, match="the store itself"):
        restore(killed, killed.data_dir)
    assert contents(killed.data_dir) == before


@pytest.mark.parametrize("limit", [0, damage.WHOLE_CHECK_BYTES], ids=["large", "small"])
@pytest.mark.parametrize("copy", ["backup/whyphi.db", "plain.db"])
def test_no_server_starts_on_a_copy_under_the_old_log(history, killed, monkeypatch, copy, limit):
    monkeypatch.setattr(damage, "WHOLE_CHECK_BYTES", limit)
    database = killed.data_dir / "whyphi.db"
    damage.require_sound(database)
    shutil.copyfile(history.backup.parent / copy, database)
    before = contents(killed.data_dir)
    with pytest.raises(damage.StoreDamaged, match="whyphi restore"):
        prepare_store(killed)
    assert contents(killed.data_dir) == before
    restore(killed, history.backup)
    prepare_store(killed)


def test_damage_that_one_worker_meets_stops_them_all(history, killed):
    with closing(sqlite3.connect(database := killed.data_dir / "whyphi.db")) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with Server(killed.data_dir, "--workers", "2") as server:
        with database.open("r+b") as file:
            file.seek(database.stat().st_size // 2 // 4096 * 4096)
            file.write(bytes(50 * 4096))
        problem(server.http.get("/audit/verify"), 503, "store_damaged")
        for _ in range(5):
            http = server.client(server.settings["admin_key"])
            assert "whyphi restore" in problem(http.get("/readyz"), 503, "store_damaged")["detail"]
            problem(explain_line(http), 503, "store_damaged")
            problem(http.get(f"/explanations/{history.kept['id']}"), 503, "store_damaged")
    ended = whyphi("serve", "--port", 0, env=server.environment)
    assert (ended.returncode, "The store is damaged" in ended.stderr) == (6, True)
    assert "damaged" in whyphi("backup", killed.data_dir / "copy", env=server.environment).stderr


def test_postgresql_is_restored_in_place_after_pg_restore(tmp_path):
    dump = tmp_path / "whyphi.dump"
    with (
        new_store("postgresql") as url,
        new_store("postgresql") as empty,
        Server(tmp_path / "data", database_url=url) as server,
    ):
        register_line(server)
        command = [postgresql_program("pg_dump"), "--format=custom", "--file", dump, url]
        subprocess.run(command, check=True)
        ok(explain_line(server.http))
        checkpoint = ok(server.http.get("/audit/checkpoint"))["checkpoint"]
        assert whyphi("restore", "--in-place", env=server.environment).returncode == 5
        server.stop()

        server.settings["database_url"] = empty
        assert whyphi("restore", "--in-place", env=server.environment).returncode == 4
        subprocess.run([postgresql_program("pg_restore"), "--dbname", empty, dump], check=True)
        ended = whyphi("restore", "--in-place", env=server.environment)
        assert ended.returncode == 0, ended.stderr
        server.start()
        assert [act["replaced_checkpoint"] for act in restore_acts(server)] == [checkpoint]
        assert ok(server.http.get("/audit/verify"))["ok"]


def test_sealing_that_makes_no_progress_is_trouble(killed, monkeypatch):
    monkeypatch.setattr(sealer, "STALLED_SECONDS", 0.5)
    key = Ed25519PrivateKey.from_private_bytes(
        bytes.fromhex((killed.data_dir / "signing.key").read_text())
    )
    with closing(Database(killed.data_dir)) as database:
        sealing = sealer.Sealer(
            database, killed.data_dir, key, [key.public_key().public_bytes_raw()]
        )
        with database.write() as connection:
            connection.execute(text(NO_SEALS))
            record_act(connection, SERVICE, "test", None)
        with pytest.raises(IntegrityError):
            sealing.seal_pending()
        assert eventually(sealing.trouble).code == "sealing_stalled"
        with database.write() as connection:
            assert sealer.count_unsealed(connection) == 1
            connection.execute(text("DROP TRIGGER stuck"))
        sealing.seal_pending()
        assert sealing.trouble() is None


@pytest.mark.soak
def test_a_server_whose_sealing_stalls_is_not_ready_until_it_resumes(killed):
    with Server(killed.data_dir) as server:
        with server.sql() as store:
            store.execute(text(NO_SEALS))
        ok(explain_line(server.http))
        eventually(lambda: metric(server.http, "whyphi_sealing_stopped"), seconds=60)
        problem(server.http.get("/readyz"), 503, "sealing_stalled")
        with server.sql() as store:
            store.execute(text("DROP TRIGGER stuck"))
        eventually(lambda: server.http.get("/readyz").is_success)


def test_an_erasure_names_the_store_that_a_restore_set_aside(history, killed):
    aside = restore(killed, history.backup).set_aside
    with Server(killed.data_dir) as server:
        assert aside.name in ok(server.http.delete("/subjects/a"))["not_reached"][-1]
        (aside / "whyphi.db").unlink()  # its log still holds records
        assert aside.name in ok(server.http.delete("/subjects/a"))["not_reached"][-1]
        shutil.rmtree(aside)
        assert "restore" not in str(ok(server.http.delete("/subjects/a"))["not_reached"])


def test_verifying_a_store_without_a_public_key_says_whose_key_it_trusted(history, killed):
    verify = "audit", "verify", "--data-dir", killed.data_dir
    ended = whyphi(*verify)
    assert (ended.returncode, str(killed.data_dir / "signing.key") in ended.stderr) == (0, True)
    ended = whyphi(*verify, "--public-key", history.checkpoint.split(".")[2])
    assert (ended.returncode, ended.stderr) == (0, "")
