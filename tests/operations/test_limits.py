"""Limits, and overload."""

import json
import socket
from contextlib import ExitStack

import pytest

from tests.operations.support import answer_on, begin_post, line
from tests.support.examples import APPLICANT
from tests.support.server import eventually, ok, problem

MB = 2**20


@pytest.mark.parametrize(
    ("path", "limit"), [("/explain", 8), ("/explain/batch", 64), ("/explain/batch?model=a", 1024)]
)
def test_a_body_past_its_limit_is_refused_unread(any_server, path, limit):
    with begin_post(any_server, path, limit * MB + 1) as connection:
        status, _, body = answer_on(connection)
    assert (status, body["detail"]) == (413, f"The body is larger than the limit of {limit} MB.")


def test_a_body_of_no_stated_length_is_limited_too(any_server):
    problem(any_server.http.post("/explain", content=(b" " * MB for _ in range(9))), 413)


@pytest.mark.parametrize("depth", [251, 100_000])
def test_nesting_is_limited(any_server, depth):
    problem(
        any_server.http.post("/explain", content="[" * depth + "]" * depth), 422, "invalid_json"
    )


def test_json_that_would_swell_is_refused(any_server):
    problem(any_server.http.post("/explain/batch", content=f"[{'[],' * 2_000_000}[]]"), 413)


def test_backgrounds_and_tables_are_limited(any_server):
    inline = {"description": "Many", "rows": [APPLICANT] * 10_001}
    question = {"model": "credit", "row": APPLICANT, "background": inline}
    assert "10000" in problem(any_server.http.post("/explain", json=question), 422)["detail"]
    tall = b"a,b\n" + b"1,2\n" * 1_000_001
    assert "1,000,000" in problem(any_server.register("tall", line(), tall), 413)["detail"]
    wide = json.dumps([dict.fromkeys(map(str, range(20_001)), 1)]).encode()
    assert "20,000" in problem(any_server.register("wide", line(), wide), 413)["detail"]


def test_an_endless_header_is_cut_off(any_server):
    with socket.create_connection(("127.0.0.1", any_server.port), timeout=60) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nPadding: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"x" * 64 * MB)
    # Neither a large body nor many requests on one connection count as a head.
    any_server.http.post("/explain", content=b" " * MB)
    for _ in range(10):
        ok(any_server.http.get("/healthz", headers={"Padding": "x" * 30_000}))


def test_large_bodies_share_a_budget_and_leave_small_ones_theirs(any_server):
    size, question = 48 * MB, {"model": "credit", "rows": [APPLICANT] * 2}

    def large_batch():
        body = json.dumps(question).ljust(40 * MB)
        return any_server.http.post("/explain/batch", content=body)

    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(begin_post(any_server, "/explain/batch", size + 1, b" " * size))
        refused = eventually(lambda: (each := large_batch()).status_code == 429 and each)
        assert refused.headers["retry-after"] == "1"
        any_server.explain("credit", APPLICANT)
        ok(any_server.http.post("/explain/batch", json=question))
    eventually(lambda: large_batch().status_code == 200)  # the room of those who hung up is free
