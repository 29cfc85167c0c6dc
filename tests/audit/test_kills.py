"""Whatever a client was told survives the server's sudden death."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sqlalchemy import select

from tests.support.examples import APPLICANT, credit, register
from tests.support.server import ADMIN_KEY, Server, eventually, ok
from whyphi.store.tables import records


def ask_until_it_dies(client, rows, received):
    try:
        while True:
            if rows == 1:
                answer = ok(client.post("/explain", json={"model": "credit", "row": APPLICANT}))
                received.append(answer["id"])
            else:
                body = {"model": "credit", "rows": [APPLICANT] * rows}
                batch = ok(client.post("/explain/batch", json=body))
                received.extend(result["id"] for result in batch["results"])
    except httpx.TransportError:
        return


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.soak)])
def test_every_id_that_a_client_received_is_there(tmp_path, database_url, kills):
    rng = random.Random(kills)
    received = []
    with Server(tmp_path / "data", database_url=database_url) as server:
        register(server, "credit", credit())
        for _ in range(kills):
            with ThreadPoolExecutor(7) as pool:
                enough = len(received) + 700
                askers = [
                    pool.submit(ask_until_it_dies, server.client(ADMIN_KEY), rows, received)
                    for rows in (1, 1, 1, 1, 1, 7, 600)
                ]
                try:
                    eventually(lambda: len(received) > enough, seconds=60)  # noqa: B023
                    time.sleep(rng.uniform(0, 0.5))
                finally:
                    server.stop(signal.SIGKILL)
                for asker in askers:
                    asker.result()
            server.start()
        with server.sql() as store:
            assert set(received) <= set(store.scalars(select(records.c.id)))
        eventually(lambda: ok(server.http.get("/audit/verify"))["unsealed"] == 0)
        verified = ok(server.http.get("/audit/verify"))
        assert (verified["ok"], verified["records"] >= len(received)) == (True, True)
