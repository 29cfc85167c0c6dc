"""Starting, stopping, and several workers."""

import json
import signal
import socket
import sqlite3
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest

from tests.operations.support import (
    ROW,
    begin_post,
    explain_line,
    is_gone,
    log_of,
    metric,
    register_line,
    whyphi,
)
from tests.support.server import ADMIN_KEY, Server, eventually, ok


def refusal(tmp_path, *arguments, **variables):
    ended = whyphi("serve", "--data-dir", tmp_path / "data", "--port", 0, *arguments, **variables)
    assert ended.returncode != 0
    [line] = ended.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("WHYPHI_CACHE_MB", "plenty", "WHYPHI_CACHE_MB: Input should be a valid integer"),
        ("WHYPHI_SIGNING_KEY", "secret", "64 hex digits"),
        ("WHYPHI_REMOTE_CREDENTIALS", "secret", "remote_credentials"),
        ("WHYPHI_DATABASE_URL", "postgresql://me:secret@127.0.0.1:port/db", "not of the form"),
    ],
)
def test_a_bad_setting_is_one_line_without_its_value(tmp_path, name, value, told):
    line = refusal(tmp_path, **{name: value})
    assert told in line
    assert "secret" not in line


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(tmp_path, "--port", taken.getsockname()[1])


def test_an_unreachable_database_is_one_line(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"postgresql://me:secret@127.0.0.1:{deaf.getsockname()[1]}/db"
        line = refusal(tmp_path, "--workers", 2, WHYPHI_DATABASE_URL=url)
    assert "refused" in line
    assert "secret" not in line


def test_a_store_from_a_newer_release_is_one_line(tmp_path):
    (tmp_path / "data").mkdir()
    with closing(sqlite3.connect(tmp_path / "data/whyphi.db")) as store:
        store.executescript("CREATE TABLE alembic_version AS SELECT 'later' AS version_num")
    assert "newer whyphi" in refusal(tmp_path)


def test_sigterm_while_the_kernels_compile(tmp_path):
    server = Server(tmp_path / "data", admin_key=None, kernel_cache=tmp_path / "kernels")
    server._is_ready = lambda: any((tmp_path / "kernels").rglob("*.nbi"))
    with server:
        assert ok(server.http.get("/readyz"), 503)["code"] == "starting"
        server.stop()
    assert server.process.returncode == 0
    log, key_file = log_of(server), tmp_path / "data/admin.key"
    assert log[0]["message"] == f"Listening on {server.url}. The admin key is in {key_file}"
    assert key_file.read_text().strip() not in server.log_path.read_text()
    assert not [line for line in log if "exceptions" in line]


def is_refusing(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_several_workers_count_together_drain_and_follow_their_parent(tmp_path):
    with Server(tmp_path / "data", "--workers", "2") as server, ExitStack() as stack:
        register_line(server)
        eventually(lambda: metric(server.http, "whyphi_workers") == 2, seconds=120)
        children = psutil.Process(server.process.pid).children()
        workers = [each for each in children if "--multiprocessing-fork" in each.cmdline()]
        assert len(workers) == 2

        # A connection that is made while one worker is suspended belongs to the other.
        clients = []
        for worker in workers:
            worker.suspend()
            clients.append(server.client(ADMIN_KEY))
            try:
                for _ in range(5):
                    ok(explain_line(clients[-1]))
            finally:
                worker.resume()
        for client in clients:
            eventually(lambda: metric(client, "whyphi_explanations_total") == 10)  # noqa: B023
            assert metric(client, "whyphi_request_seconds_count", route="/explain") == 10
            assert metric(client, "whyphi_decisions_total", model="line") == 10
        assert 'model="line"' not in server.client_as("admin", models=["x"]).get("/metrics").text

        # A dead worker is replaced, and what it counted stays.
        workers[0].kill()
        eventually(lambda: is_gone(workers[0]))
        assert metric(clients[0], "whyphi_explanations_total") == 10
        parent = psutil.Process(server.process.pid)
        eventually(lambda: set(parent.children()) - set(children))

        body = json.dumps({"model": "line", "row": ROW}).encode()
        unfinished = stack.enter_context(begin_post(server, "/explain", len(body), body[:5]))
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as later:
            ok(later.get("/healthz"))  # so the earlier connection has been taken too
        family = parent.children(recursive=True)
        server.stop(signal.SIGKILL)
        eventually(lambda: is_refusing(server), seconds=120)
        unfinished.sendall(body[5:])
        assert unfinished.recv(100).startswith(b"HTTP/1.1 200")
        eventually(lambda: all(map(is_gone, family)), seconds=120)
