"""Memory under lasting load. WHYPHI_TEST_SOAK_SECONDS shortens the longest of these."""

import json
import os
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor

from tests.operations.support import ROW, explain_line, metric, register_line, resident_mb
from tests.support.examples import APPLICANT, credit, neighbours, register_all
from tests.support.server import ADMIN_KEY, Server, ok
from whyphi.models.package import pack
from whyphi.tables.table import as_table

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

SECONDS = float(os.environ.get("WHYPHI_TEST_SOAK_SECONDS", 600))


def mixed_requests(http):
    """Each with the status that it should get. Ids and names never repeat, to show up any cache."""
    fresh, one = uuid.uuid4().hex, {"model": "credit", "row": APPLICANT}
    for _ in range(20):
        answer = http.post("/explain", json={**one, "subject_id": fresh})
        yield answer, 200
    yield http.post("/explain", json=one, headers={"Idempotency-Key": fresh}), 200
    yield http.post("/explain", json={"model": "neighbours", "row": neighbours().row(0)}), 200
    inline = {"description": fresh, "rows": [credit().row(0)]}
    yield http.post("/explain", json={**one, "background": inline}), 200
    yield http.post("/explain/batch", json={"model": "grades", "rows": [APPLICANT] * 100}), 200
    table = credit().rows[:100].to_csv(index=False)
    yield (
        http.post("/explain/batch?model=credit", content=table, headers={"Accept": "text/csv"}),
        200,
    )
    yield http.post(f"/explanations/{answer.json()['id']}/replay"), 200
    yield http.get("/explanations", params={"subject_id": fresh}), 200
    job = http.post("/explain", json=one, headers={"Prefer": "respond-async"})
    yield job, 202
    yield http.get(job.headers["location"], params={"wait": 5}), 200
    yield http.post("/explain", json={**one, "model": fresh}), 404
    yield http.post("/explain", json={**one, "row": {fresh: 1}}), 422
    yield http.get("/models", headers={"Authorization": f"Bearer {fresh}"}), 401
    yield http.get(f"/{fresh}"), 404
    yield http.get("/metrics"), 200


def test_mixed_load_leaves_memory_flat(tmp_path):
    def load(http):
        while time.monotonic() < end:
            for response, status in mixed_requests(http):
                assert response.status_code == status, response.text

    with Server(tmp_path / "data") as server, ThreadPoolExecutor(4) as pool:
        register_all(server)
        end, samples = time.monotonic() + SECONDS, []
        callers = [pool.submit(load, server.client(ADMIN_KEY)) for _ in range(4)]
        while time.monotonic() < end:
            samples.append((resident_mb(server), metric(server.http, "process_open_fds")))
            time.sleep(SECONDS / 200)
        for caller in callers:
            caller.result()
        requests = metric(server.http, "whyphi_requests_total")
    # The first quarter fills pools and caches.
    _, early, _, late = (np.median(part, axis=0) for part in np.array_split(samples, 4))
    print(f"{requests:.0f} requests; resident MB and open files went from {early} to {late}")
    assert late[0] < 1.05 * early[0]
    assert late[1] < early[1] + 20


def test_a_flood_of_large_bodies_takes_bounded_memory(tmp_path):
    body = json.dumps({"model": "absent", "rows": [ROW] * 1_500_000}).encode()

    def send(_):
        try:
            return server.client(ADMIN_KEY).post("/explain/batch", content=body).status_code
        except httpx.TransportError:
            return None

    with Server(tmp_path / "data") as server, ThreadPoolExecutor(50) as pool:
        register_line(server)
        before = peak = resident_mb(server)
        flood = [pool.submit(send, number) for number in range(100)]
        while not all(each.done() for each in flood):
            ok(explain_line(server.http))
            peak = max(peak, resident_mb(server))
    statuses = Counter(each.result() for each in flood)
    print(f"{100 * len(body) / 2**20:.0f} MB sent, {peak - before:.0f} MB taken: {statuses}")
    assert statuses.keys() == {404, 429}
    assert peak - before < 1000


def test_two_hundred_models_share_a_small_cache(tmp_path):
    rng, budget_mb = np.random.default_rng(0), 32
    table = pd.DataFrame(rng.normal(size=(400, 6)), columns=list("abcdef"))
    row = table.iloc[0].to_dict()

    def explain_all(http):
        for number in range(200):
            ok(http.post("/explain", json={"model": f"m{number}", "row": row}))
            assert metric(http, "whyphi_cache_bytes") <= budget_mb * 2**20

    with Server(tmp_path / "data", cache_mb=budget_mb) as server:
        register_line(server)
        for number in range(200):
            forest = RandomForestRegressor(30, max_depth=6, random_state=number)
            package = pack(forest.fit(table, table.a * table.b + table.c), as_table(table[:50]))
            ok(server.register(f"m{number}", package, table[:50]), 201)
        server.restart()
        before, warm = resident_mb(server), []
        ok(explain_line(server.http))
        with ThreadPoolExecutor() as pool:
            cold = pool.submit(explain_all, server.client(ADMIN_KEY))
            while not cold.done():
                warm.append(ok(explain_line(server.http)))
            cold.result()
        cached, grown = (
            metric(server.http, "whyphi_cache_bytes") / 2**20,
            resident_mb(server) - before,
        )
    print(f"{cached:.0f} MB cached, {grown:.0f} MB grown, {len(warm)} warm answers")
    assert cached > budget_mb / 2, "the models must be enough to fill the cache"
    assert grown < budget_mb + 64
    # Had a warm model waited for each load, it would have been answered about once for each.
    assert len(warm) > 3 * 200
