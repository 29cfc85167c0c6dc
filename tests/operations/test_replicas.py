"""Replicas under load that are killed, and whose database fails over to a standby."""

import random
import signal
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from threading import Event

import httpx
import psycopg
import pytest
from sqlalchemy import select

from tests.operations.support import ROW, own_postgresql, register_line
from tests.support.proxy import DelayProxy
from tests.support.server import Server, eventually, new_store, ok
from whyphi.audit.seals import Seal
from whyphi.store.tables import records, seals

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

KILLS = 9


def start_replicas(stack, directory, url, count):
    settings = {"database_url": url, "signing_key": "ab" * 32}
    replicas = [stack.enter_context(Server(directory / str(n), **settings)) for n in range(count)]
    register_line(replicas[0])
    return replicas


def try_any(replicas, path, body, headers):
    with suppress(httpx.TransportError):
        response = random.choice(replicas).http.post(path, json=body, headers=headers)
        return response.status_code != 503 and ok(response)


def ask(replicas, rows, stop, answers):
    """Send requests to any replica, each under its idempotency key until it is answered."""
    while not stop.is_set():
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        # All callers choose among the same few decisions at a time, so they race for the first.
        decisions = [f"{time.time() * 5:.0f}-{random.randrange(4 * rows)}" for _ in range(rows)]
        path, body = "/explain", {"model": "line", "row": ROW, "decision_id": decisions[0]}
        if rows > 1:
            path = "/explain/batch"
            body = {"model": "line", "rows": [ROW] * rows, "decision_id": decisions}
        answer = eventually(partial(try_any, replicas, path, body, headers), seconds=120)
        answers.append(answer.get("results", [answer]))


@contextmanager
def traffic(replicas, answers):
    """Adds to `answers`, and yields a function that waits for many more."""

    def wait_for_more():
        enough = len(answers) + 100
        eventually(lambda: len(answers) > enough or any(each.done() for each in askers), 120)

    stop, sizes = Event(), (1, 1, 1, 1, 1, 7, 600)
    with ThreadPoolExecutor(len(sizes)) as pool:
        askers = [pool.submit(ask, replicas, rows, stop, answers) for rows in sizes]
        try:
            yield wait_for_more
        finally:
            stop.set()
    for asker in askers:
        asker.result()


def check_the_store(replica, url, answers):
    """Every answer has its record, every decision one first, and every record one seal."""
    ok(replica.http.get("/audit/checkpoint"))
    with replica.sql(url) as store:
        columns = records.c["position", "id", "kind", "decision_hash"]
        stored = store.execute(select(*columns).order_by("position")).all()
        chain = map(Seal._make, store.execute(select(seals).order_by("number")))
        sealed = [position for seal in chain for position in seal.hashes_by_position()]
    assert sealed == [row.position for row in stored]
    verified = ok(replica.http.get("/audit/verify"))
    assert (verified["ok"], verified["unsealed"]) == (True, 0), verified

    firsts, expected = {}, {}
    for row in stored:
        if row.decision_hash:
            first = firsts.setdefault(row.decision_hash, row.id)
            expected[row.id] = None if first == row.id else first
    received = {each["id"]: each["repeat_of"] for results in answers for each in results}
    assert received.items() <= expected.items()
    assert any(received.values())
    assert ok(replica.http.post("/models/line/summary", json={}))["count"] == len(firsts)
    # A batch of several commits that was cut short leaves its first rows. Nothing else is left.
    unanswered = Counter(each[:-6] for each in expected.keys() - received.keys())
    assert set(unanswered.values()) <= {500}


def test_replicas_that_are_killed_lose_and_repeat_nothing(tmp_path):
    with new_store("postgresql") as url, ExitStack() as stack:
        proxy = stack.enter_context(closing(DelayProxy(url, 0.004)))
        replicas = start_replicas(stack, tmp_path, proxy.url, 3)
        answers = []
        for turn in range(KILLS):
            victims = random.sample(replicas, 2 if turn % 3 == 2 else 1)
            with traffic(replicas, answers) as wait_for_more:
                wait_for_more()
                ok(replicas[0].http.post("/models/line/summary", json={}))
                for victim in victims:
                    victim.stop(signal.SIGKILL)
                wait_for_more()
            for victim in victims:
                victim.start()
        check_the_store(replicas[0], url, answers)


def test_replicas_follow_a_failover_and_back(tmp_path):
    with own_postgresql() as primary, own_postgresql() as standby, ExitStack() as stack:
        with psycopg.connect(primary.url, autocommit=True) as admin:
            admin.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            admin.execute("SELECT pg_reload_conf()")
        standby.follow(primary)
        url = f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
        replicas = start_replicas(stack, tmp_path, url, 2)
        answers = []
        with traffic(replicas, answers) as wait_for_more:
            for _ in range(4):
                wait_for_more()
                ok(replicas[0].http.post("/models/line/summary", json={}))
                primary.stop()
                for replica in replicas:  # the standby can be read, but that is not enough
                    assert replica.http.get("/readyz").status_code == 503
                standby.promote()
                primary, standby = standby, primary
                standby.follow(primary)
            wait_for_more()
        for replica in replicas:
            ok(replica.http.get("/readyz"))
        check_the_store(replicas[0], primary.url, answers)
