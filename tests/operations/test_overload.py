"""Queues that fill because a remote model has stopped answering."""

import json
import select
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.operations.support import (
    ROW,
    TABLE,
    answer_on,
    begin_post,
    explain_line,
    metric,
    register_line,
)
from tests.support.server import Server, eventually, ok


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        rows = json.loads(self.rfile.read(int(self.headers["content-length"])))["instances"]
        self.server.is_answering.wait()
        rows = [[*row.values()] if isinstance(row, dict) else row for row in rows]
        body = json.dumps({"predictions": [(a or 0) * (b or 0) for a, b in rows]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def remote():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as remote:
        remote.is_answering = threading.Event()
        remote.is_answering.set()
        threading.Thread(target=remote.serve_forever).start()
        yield remote
        remote.is_answering.set()
        remote.shutdown()


def test_a_full_queue_refuses_cheap_work_passes_and_sigterm_drains(tmp_path, remote, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    capacity, excess, host = 66, 10, f"127.0.0.1:{remote.server_port}"
    settings = {"remote_hosts": host, "remote_timeout_seconds": 300, "drain_seconds": 300}
    with Server(tmp_path / "data", **settings) as server, ExitStack() as stack:
        register_line(server)
        address = {"url": f"http://{host}/v1/models/slow:predict", "protocol": "kserve_v1"}
        ok(server.register("slow", None, TABLE, remote=address), 201)
        server.explain("slow", ROW)

        remote.is_answering.clear()
        stack.callback(remote.is_answering.set)
        body = json.dumps({"model": "slow", "row": ROW}).encode()
        callers = [
            stack.enter_context(begin_post(server, "/explain", len(body), body))
            for _ in range(capacity + excess)
        ]
        eventually(lambda: len(select.select(callers, [], [], 0)[0]) == excess, seconds=60)
        assert metric(server.http, "whyphi_queue_depth", queue="heavy") == capacity
        ok(explain_line(server.http))
        ok(server.http.get("/explanations"))
        ok(server.http.get("/readyz"))

        server.process.terminate()
        remote.is_answering.set()
        answers = [answer_on(caller) for caller in callers]
        assert server.process.wait(120) == 0
    assert sorted(status for status, _, _ in answers) == [200] * capacity + [429] * excess
    assert all(headers["retry-after"] == "1" for status, headers, _ in answers if status == 429)
    with server.sql() as store:
        sealed = "position <= (SELECT max(last_position) FROM seals)"
        recorded = set(store.exec_driver_sql(f"SELECT id FROM records WHERE {sealed}").scalars())
    assert {body["id"] for status, _, body in answers if status == 200} <= recorded
