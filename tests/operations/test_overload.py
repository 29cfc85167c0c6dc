"""Queues that fill because a remote model has stopped answering."""

import json
import select
from contextlib import ExitStack

from tests.operations.support import (
    ROW,
    TABLE,
    answer_on,
    begin_post,
    explain_line,
    metric,
    register_line,
)
from tests.operations.test_containment import ModelServer
from tests.support.server import Server, eventually, ok


def test_a_full_queue_refuses_cheap_work_passes_and_sigterm_drains(tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    capacity, excess, remote = 72, 10, ModelServer()
    settings = {"remote_hosts": remote.host, "remote_timeout_seconds": 300, "drain_seconds": 300}
    with remote, Server(tmp_path / "data", **settings) as server, ExitStack() as stack:
        register_line(server)
        ok(server.register("slow", None, TABLE, remote=remote.spec), 201)
        server.explain("slow", ROW)

        remote.is_answering.clear()
        stack.callback(remote.is_answering.set)
        body = json.dumps({"model": "slow", "row": ROW}).encode()
        callers = [
            stack.enter_context(begin_post(server, "/explain", len(body), body))
            for _ in range(capacity + excess)
        ]
        eventually(lambda: len(select.select(callers, [], [], 0)[0]) == excess, seconds=60)
        assert metric(server.http, "whyphi_queue_depth", queue="remote") == capacity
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
