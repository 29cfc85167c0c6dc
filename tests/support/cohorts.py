"""Decisions to make cohorts of, and the calls that ask about them."""

import uuid

from tests.support.examples import CATALOGUE, credit, register
from tests.support.server import ok

MONDAY, TUESDAY = "2026-03-02T10:30:00Z", "2026-03-03T00:00:00Z"
BEFORE, AFTER = {"until": TUESDAY}, {"since": TUESDAY}
RULE = {"adverse_class": "bad", "cutoff": 0.5}


def new_model(server):
    name = f"m{uuid.uuid4().hex[:8]}"
    register(server, name, credit(), reasons=CATALOGUE, decision=RULE)
    return name


def send(server, name, rows, when=None, **more):
    times = {"decided_at": [when] * len(rows)} if when else {}
    body = {"model": name, "rows": rows, **times, **more}
    return ok(server.http.post("/explain/batch", json=body))["results"]


def applicants(start, stop, **changes):
    return [credit().row(index) | changes for index in range(start, stop)]


def summary(server, name, **body):
    return ok(server.http.post(f"/models/{name}/summary", json=body))


def compare(server, name, baseline, current):
    body = {"baseline": baseline, "current": current}
    return server.http.post(f"/models/{name}/compare", json=body)
