"""A model that hangs, or a key that floods, leaves room for the others."""

import json
import select
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import skops.io
from sklearn.neighbors import KNeighborsRegressor

from tests.jobs.support import ASYNC, cancel, finish, start
from tests.operations.support import (
    ROW,
    TABLE,
    answer_on,
    begin_post,
    explain_line,
    metric,
    register_line,
    whyphi,
)
from tests.support.oracle import brute_force
from tests.support.server import ADMIN_KEY, Server, eventually, ok, problem
from whyphi.client import Client

QUESTION = {"model": "remote", "row": ROW}


class Product(BaseHTTPRequestHandler):
    def do_POST(self):
        rows = json.loads(self.rfile.read(int(self.headers["content-length"])))["instances"]
        self.server.calls.append(len(rows))
        self.server.is_answering.wait()
        time.sleep(self.server.delay)
        rows = [[*row.values()] if isinstance(row, dict) else row for row in rows]
        body = json.dumps({"predictions": [(a or 0) * (b or 0) for a, b in rows]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    """Multiplies two numbers. It can be made slow, or hang."""

    request_queue_size = 100

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Product)
        self.host = f"127.0.0.1:{self.server_port}"
        self.spec = {"url": f"http://{self.host}/v1/models/m:predict", "protocol": "kserve_v1"}
        self.calls, self.delay, self.is_answering = [], 0, threading.Event()
        self.is_answering.set()
        threading.Thread(target=self.serve_forever).start()

    def __exit__(self, *_):
        self.is_answering.set()
        self.shutdown()
        self.server_close()

    @contextmanager
    def hanging(self):
        self.calls.clear()
        self.is_answering.clear()
        try:
            yield
        finally:
            self.is_answering.set()


@pytest.fixture(scope="module")
def remote():
    with ModelServer() as remote:
        yield remote


@pytest.fixture(scope="module")
def server(tmp_path_factory, remote):
    settings = {"remote_hosts": remote.host, "remote_timeout_seconds": 300, "max_json_mb": 8}
    settings |= {"job_workers": 1, "max_open_jobs": 10, "job_lease_seconds": 1}
    with Server(tmp_path_factory.mktemp("containment") / "data", **settings) as server:
        register_line(server)
        neighbours = skops.io.dumps(KNeighborsRegressor().fit(TABLE, TABLE.a))
        ok(server.register("local", neighbours, TABLE), 201)
        rule = {"adverse_direction": "higher", "cutoff": 1, "changeable": {"a": {}}}
        ok(server.register("remote", None, TABLE, remote=remote.spec, decision=rule), 201)
        yield server


def send(server, path, body, **more):
    data = json.dumps(body).encode()
    return begin_post(server, path, len(data), data, **more)


def depth(server, queue="remote"):
    return metric(server.http, "whyphi_queue_depth", queue=queue)


def test_a_hung_model_stalls_no_other_and_its_work_ends_with_its_callers(server, remote):
    record = server.explain(**QUESTION)["id"]
    asked = [
        ("/explain", QUESTION),
        ("/explain/batch", {"model": "remote", "rows": [ROW] * 40}),
        ("/recourse", QUESTION),
        (f"/explanations/{record}/replay", {}),
    ]
    with remote.hanging():
        with ExitStack() as callers:
            for path, body in asked * 10:
                callers.enter_context(send(server, path, body))
            eventually(lambda: depth(server) == 40)
            for rows in (1, 100):
                body = {"model": "local", "rows": [ROW] * rows}
                ok(server.http.post("/explain/batch", json=body, timeout=20))
        eventually(lambda: depth(server) == len(remote.calls) < 40)
        hung = len(remote.calls)
    eventually(lambda: depth(server) == 0)
    assert len(remote.calls) == hung
    eventually(lambda: metric(server.http, "whyphi_requests_total", status="499") == 40)
    found = ok(server.http.get("/explanations", params={"model": "remote"}))["items"]
    assert [each["id"] for each in found] == [record]


def test_a_retry_keeps_the_first_tries_work_going(server, remote):
    remote.calls.clear()
    server.explain(**QUESTION)
    calls, once = len(remote.calls), {"headers": "Idempotency-Key: again\r\n"}
    with remote.hanging():
        with send(server, "/explain", QUESTION, **once):
            eventually(lambda: remote.calls)
        retry = send(server, "/explain", QUESTION, **once)
    with retry:
        assert answer_on(retry)[0] == 200
    assert len(remote.calls) == calls


def test_work_that_proves_slow_becomes_a_job_with_the_same_answer(server, remote):
    body = {"model": "remote", "rows": TABLE.to_dict("records") * 10}
    inline = ok(server.http.post("/explain/batch", json=body))["results"]
    remote.calls, remote.delay = [], 2
    job = ok(server.http.post("/explain/batch", json=body), 202)
    remote.delay = 0
    assert len(remote.calls) < 12  # it went by the pace, and didn't wait for 15 seconds
    results = finish(server.http, job)["result"]["results"]
    assert [each["phi"] for each in results] == [each["phi"] for each in inline]
    expected, _ = brute_force(lambda rows: rows.a * rows.b, TABLE[:1], TABLE)
    np.testing.assert_allclose([*results[0]["phi"].values()], expected)


def test_one_keys_unfinished_bodies_leave_room_for_anothers_largest(server):
    size, other = 8 * 2**20, server.client_as("explainer")
    body = json.dumps({"model": "line", "rows": [ROW]}).encode().ljust(size)

    def is_refused_at_once():
        with begin_post(server, "/explain/batch", size) as head:  # which takes no room
            return select.select([head], [], [], 0.1)[0]

    def begin():
        return begin_post(server, "/explain/batch", size, body[:-1])

    with begin() as first, begin() as second:  # a lone key has room for two
        for each in (second, first):
            each.sendall(body[-1:])
            assert answer_on(each)[0] == 200
    with begin(), begin():
        eventually(is_refused_at_once)
        ok(other.post("/explain/batch", content=body))
    eventually(lambda: server.http.post("/explain/batch", content=body).is_success)


def test_hung_jobs_leave_slots_and_a_worker_for_another_key(server, remote):
    other = server.client_as("explainer")
    with remote.hanging():
        held = [start(server.http, QUESTION) for _ in range(8)]
        problem(server.http.post("/explain", json=QUESTION, headers=ASYNC), 429)
        eventually(lambda: remote.calls, seconds=120)
        finish(other, start(other, {"model": "line", "row": ROW}))
        assert len(remote.calls) == 1
        for job in held:
            cancel(server.http, job)


def test_a_keys_rate_limit(server):
    with Client(server.url, ADMIN_KEY) as admin:
        made = admin.create_key("slow", "explainer", requests_per_minute=3)
        http = server.client(made.key)
        record, _, _ = (ok(explain_line(http)) for _ in range(3))
        refused = explain_line(http)
        problem(refused, 429, "rate_limited")
        assert 1 < int(refused.headers["retry-after"]) <= 20
        ok(explain_line(server.http))
        assert "requests_per_minute" not in server.http.get(f"/explanations/{record['id']}").text

        assert admin.set_rate_limit(made.id, None).requests_per_minute is None
        ok(explain_line(http))
        path = f"/keys/{made.id}/rate-limit"
        for bad in ({}, *({"requests_per_minute": each} for each in (0, 1.5, True, "3"))):
            problem(server.http.put(path, json=bad), 422)
        problem(server.http.put("/keys/admin/rate-limit", json={"requests_per_minute": 1}), 404)

        access = {"WHYPHI_URL": server.url, "WHYPHI_KEY": ADMIN_KEY}
        done = whyphi("keys", "limit", made.id, "--requests-per-minute", 1, **access)
        assert done.returncode == 0, done.stderr
        problem(explain_line(http), 429, "rate_limited")
        assert [key.requests_per_minute for key in admin.list_keys() if key.id == made.id] == [1]


def test_a_dead_replicas_leases_end_though_the_clock_has_stepped_back(server, remote):
    with remote.hanging():
        job = start(server.http, QUESTION)
        with server.sql() as store:
            store.exec_driver_sql(
                "UPDATE jobs SET holder = 'dead', lease_until = 4e9, epoch = epoch + 1 "
                "WHERE status IN ('queued', 'running')"
            )
    finish(server.http, job, seconds=60)
