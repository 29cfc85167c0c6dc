"""What replicas add when PostgreSQL is far away. Needs wrk, and PostgreSQL's programs.

python -m benchmarks.replicas [rows] [batches]

A proxy adds the delay to each round trip. Every row has a `decision_id` of its own, so each commit
also looks for repeats. It exits with 1 if a target is missed or the chain doesn't verify.
"""

import argparse
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import orjson

import whyphi
from benchmarks.output import figure, heading, line
from benchmarks.serving import KEY, load, timed, whyphi_server
from benchmarks.tree_cases import CASES
from tests.operations.support import own_postgresql
from tests.support.proxy import DelayProxy

_SECONDS = 4
_BODIES = 20_000  # more than a replica answers in that time
# By milliseconds: how many replicas, and how many connections to each.
_DELAYS = {10: [(1, 1), (2, 1), (4, 1)], 2.4: [(1, 16), (2, 8), (2, 16)]}


@contextmanager
def _replicas(count):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        proxy = stack.enter_context(closing(DelayProxy(stack.enter_context(own_postgresql()).url)))
        settings = {"database_url": proxy.url, "signing_key": "ab" * 32}
        servers = [whyphi_server(folder / str(number), **settings) for number in range(count)]
        yield proxy, [*map(stack.enter_context, servers)]


def _at_once(works):
    with ThreadPoolExecutor(len(works)) as pool:
        return list(pool.map(lambda work: work(), works))


def _rows_a_second(servers, rows, connections):
    def bodies():
        return [
            {"model": "model", "row": rows[index % len(rows)], "decision_id": uuid.uuid4().hex}
            for index in range(_BODIES if connections > 1 else _BODIES // 20)
        ]

    loads = _at_once([partial(load, each, bodies(), connections, _SECONDS) for each in servers])
    return sum(each.per_second for each in loads)


def single_rows(proxy, servers, rows):
    heading("Delay, ms", "Replicas", "Connections to each", "Requests a second", "Ratio", text=())
    ratios = []
    for milliseconds, cases in _DELAYS.items():
        proxy.seconds, rates = milliseconds / 1000, []
        for count, connections in cases:
            rates.append(_rows_a_second(servers[:count], rows, connections))
            gain = rates[-1] / rates[0]
            line(milliseconds, count, connections, figure(rates[-1]), f"{gain:.2f}x")
        ratios.append(gain)
    return ratios[0] >= 3.5


def _batch_rows_a_second(servers, rows, size, repeats):
    def body():
        decisions = [uuid.uuid4().hex for _ in range(size)]
        some = [rows[index % len(rows)] for index in range(size)]
        return orjson.dumps({"model": "model", "rows": some, "decision_id": decisions})

    def send(server, bodies):
        for content in bodies:
            headers = {"Content-Type": "application/json"}
            response = server.post("/explain/batch", content=content, headers=headers)
            assert response.status_code == 200, response.text

    works = [partial(send, each, [body() for _ in range(repeats)]) for each in servers]
    return len(servers) * size * repeats / timed(partial(_at_once, works))[0]


def batches(proxy, servers, rows):
    """Batches that took turns would give a ratio of 1. Large ones soon need more than two cores."""
    heading("Rows in a batch, 10 ms away", "Rows a second, one replica", "Two", "Ratio", text=())
    proxy.seconds, ratios = 0.01, []
    for size, repeats in ((20, 150), (500, 16), (10_000, 1)):
        one, two = (_batch_rows_a_second(servers[:n], rows, size, repeats) for n in (1, 2))
        line(f"{size:,}", figure(one), figure(two), f"{two / one:.2f}x")
        ratios.append(two / one)
    return ratios[0] >= 1.5


def main():
    parts = {"rows": single_rows, "batches": batches}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", help=" or ".join(parts))
    chosen = parser.parse_args().parts or list(parts)
    if not set(chosen) <= set(parts):
        parser.error(f"The parts are {' and '.join(parts)}.")
    fitted = CASES["xgboost"].fit()
    rows = fitted.rows(1000).to_dict("records")
    with _replicas(4) as (proxy, servers):
        with whyphi.Client(str(servers[0].base_url), KEY) as client:
            client.register("model", fitted.model, fitted.background(100), description="Benchmark")
        for server in servers * 20:  # loads the model, and prepares the commit's statement
            server.post("/explain", json={"model": "model", "row": rows[0]}).raise_for_status()
        missed = []
        for name in chosen:
            if not parts[name](proxy, servers, rows):
                missed.append(name)
            print()
        proxy.seconds = 0
        time.sleep(1)
        verified = servers[0].get("/audit/verify").json()
    if not verified["ok"]:
        sys.exit(f"The chain doesn't verify: {verified['findings']}")
    if missed:
        sys.exit(f"Below the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
