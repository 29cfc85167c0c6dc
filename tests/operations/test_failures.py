"""A store that fails, a disk that fills, and replicas."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.operations.support import (
    ROW,
    explain_line,
    log_of,
    metric,
    own_postgresql,
    postgresql_program,
    register_line,
    whyphi,
)
from tests.support.server import Server, eventually, ok, problem

# The limit that the docs state for a change to reach every replica.
PROPAGATION_SECONDS = 2


def assert_all_recorded(server, answers):
    for answer in answers:
        assert ok(server.http.get(f"/explanations/{answer['id']}"))["phi"] == answer["phi"]
    assert ok(server.http.get("/audit/verify"))["ok"]


def assert_unavailable(server):
    for response in (
        explain_line(server.http),
        server.http.post("/explain/batch", json={"model": "line", "rows": [ROW] * 600}),
    ):
        problem(response, 503, "store_unavailable")
        assert response.headers["retry-after"] == "1"
    ok(server.http.get("/healthz"))
    assert metric(server.http, "whyphi_requests_total", status="503") >= 2


def key_of(server):
    return (server.data_dir / "signing.key").read_text()


def recovered(server):
    return eventually(lambda: (each := explain_line(server.http)).is_success and each.json())


@pytest.mark.skipif(sys.platform != "linux", reason="It sets another process's limits")
def test_files_that_cannot_grow(tmp_path):
    with Server(tmp_path / "data") as server:
        register_line(server)
        answers = [ok(explain_line(server.http))]
        process = psutil.Process(server.process.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
        assert_unavailable(server)
        large = b"a,b\n" + b"1,2\n" * 3_000_000
        for response in (
            server.http.post("/explain/batch?model=line", content=large),
            server.register("other", large, large),
        ):
            problem(response, 503, "disk_full")

        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        assert_all_recorded(server, [*answers, recovered(server)])
        assert len(ok(server.http.get("/explanations"))["items"]) == 2


@pytest.mark.soak
def test_a_full_disk(tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode:
        pytest.skip("Mounting a file system is not allowed")
    try:
        monkeypatch.setenv("TMPDIR", str(disk))
        with Server(disk / "data") as server:
            register_line(server)
            with suppress(OSError):
                (disk / "filler").write_bytes(bytes(2**24))
            answers = []
            while (response := explain_line(server.http)).is_success:
                answers.append(response.json())
            assert_unavailable(server)
            large = b"a,b\n" + b"1,2\n" * 3_000_000
            problem(server.http.post("/explain/batch?model=line", content=large), 503, "disk_full")
            assert server.http.get("/metrics").is_success
            (disk / "filler").unlink()
            assert_all_recorded(server, [*answers, recovered(server)])
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_replicas_agree_and_outlive_their_database_and_a_restore(tmp_path):
    with (
        own_postgresql() as database,
        Server(tmp_path / "one", database_url=database.url) as one,
        Server(tmp_path / "two", database_url=database.url, signing_key=key_of(one)) as two,
    ):
        register_line(one)
        key = one.new_key("explainer")
        caller = two.client(key["key"])
        answers = [ok(explain_line(one.http)), ok(explain_line(caller))]

        register_line(one, slope=5.0)
        answers.append(ok(explain_line(caller, version=2)))
        assert answers[-1]["prediction"] == pytest.approx(5)
        ok(one.http.put("/models/line/aliases/default", json={"version": 2}))
        eventually(lambda: ok(explain_line(caller))["model"]["version"] == 2, PROPAGATION_SECONDS)
        ok(one.http.delete(f"/keys/{key['id']}"), 204)
        eventually(lambda: explain_line(caller).status_code == 401, PROPAGATION_SECONDS)

        database.stop()
        for replica in (one, two):
            assert_unavailable(replica)
            problem(replica.http.get("/readyz"), 503)
        database.start()
        answers += [recovered(one), recovered(two)]
        for replica in (one, two):
            assert_all_recorded(replica, answers)
        assert any(line["message"].startswith("The store failed") for line in log_of(one))

        # The commands of docs/deployment.md.
        dump, restored = tmp_path / "whyphi.dump", f"{database.url}_restored"
        for program, *arguments in (
            ("pg_dump", "--format=custom", "--file", dump, database.url),
            ("createdb", "--maintenance-db", database.url, "postgres_restored"),
            ("pg_restore", "--no-owner", "--single-transaction", "--dbname", restored, dump),
        ):
            subprocess.run([postgresql_program(program), *arguments], check=True)
        checked = whyphi("upgrade-check", WHYPHI_DATABASE_URL=restored)
        assert checked.returncode == 0, checked.stderr
        assert checked.stdout.endswith("2 of 2 versions run in this environment.\n")
        with Server(tmp_path / "three", database_url=restored, signing_key=key_of(one)) as three:
            assert_all_recorded(three, [*answers, ok(explain_line(three.http))])
            replay = ok(three.http.post(f"/explanations/{answers[0]['id']}/replay"))
            assert replay["outcome"] == "match"
