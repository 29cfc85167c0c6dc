"""Search, cohorts, erasure and verification in a large store of real records.

python -m benchmarks.records [RECORDS]
"""

import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

import whyphi
from benchmarks.serving import KEY, whyphi_server

_BATCH = 10_000


def _fill(server, count):
    """Five decisions for each subject. One record is of a second, rarely used model."""
    table, target = load_diabetes(return_X_y=True, as_frame=True)
    client = whyphi.Client(str(server.base_url), KEY)
    for name in ("rare", "busy"):
        client.register(name, Ridge().fit(table, target), table, description="All patients")
    rows = table.sample(_BATCH, replace=True, random_state=0).to_numpy().tolist()
    first = server.post("/explain", json={"model": "rare", "row": rows[0]}).json()
    for start in range(0, count, _BATCH):
        numbers = range(start, start + _BATCH)
        ids = {
            "decision_id": [f"decision-{number}" for number in numbers],
            "subject_id": [f"subject-{number % (count // 5)}" for number in numbers],
            "tags": [{"half": "ab"[2 * number // count]} for number in numbers],
        }
        server.post(
            "/explain/batch", json={"model": "busy", "rows": rows, **ids}
        ).raise_for_status()
    return first


def _verify(server):
    job = server.get("/audit/verify", headers={"Prefer": "respond-async"})
    while job.json()["status"] in ("queued", "running"):
        job = server.get(f"/jobs/{job.json()['id']}", params={"wait": 60})
    return job


def _report(label, call, repeats):
    seconds = []
    for turn in range(repeats):
        started = time.perf_counter()
        response = call(turn).raise_for_status()
        seconds.append(time.perf_counter() - started)
    print(f"| {label} | {1000 * statistics.median(seconds):,.2f} |", flush=True)
    return response


def _ask(server, route, body):
    return lambda turn: server.post(f"/models/busy/{route}", json=body, timeout=None)


def _cohorts(server):
    halves = {"baseline": {"tags": {"half": "a"}}, "current": {"tags": {"half": "b"}}}

    ask = partial(_ask, server)
    _report("A summary of all, the first after a start", ask("summary", {}), 1)
    _report("A summary of all", ask("summary", {}), 5)
    _report("A summary of all, by a tag", ask("summary", {"by": "tags.half"}), 5)
    _report("A summary of all, by hour", ask("summary", {"by": "hour"}), 5)
    _report("A comparison of its halves", ask("compare", halves), 5)

    def explain(turn):
        return server.post("/explain", json={"model": "busy", "row": [0.0] * 10})

    def keep_comparing():
        while not done.is_set():
            ask("compare", halves)(0).raise_for_status()

    _report("`/explain`", explain, 2000)
    done = threading.Event()
    (asking := threading.Thread(target=keep_comparing)).start()
    _report("`/explain`, beside unbroken comparisons", explain, 2000)
    done.set()
    asking.join()


def main():
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    drawn = np.random.default_rng(0).integers(count // 5, size=50).tolist()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        server = running.enter_context(whyphi_server(Path(folder)))
        started = time.perf_counter()
        first = _fill(server, count)
        seconds = time.perf_counter() - started
        size = sum(path.stat().st_size for path in Path(folder).glob("*.db"))
        print(f"{count:,} records took {seconds:.0f} s and {size / count:,.0f} bytes each.\n")
        print("| Request | Median, ms |\n|---|--:|")
        _report("A summary of all, the first ever", _ask(server, "summary", {}), 1)
        running.close()
        server = running.enter_context(whyphi_server(Path(folder)))

        def search(label, query):
            found = _report(label, lambda turn: server.get("/explanations", params=query(turn)), 50)
            assert found.json()["items"]

        search("By decision", lambda turn: {"decision_id": f"decision-{drawn[turn]}"})
        search(
            "By subject and model",
            lambda turn: {"subject_id": f"subject-{drawn[turn]}", "model": "busy"},
        )
        search("By a rarely used model", lambda turn: {"model": "rare"})
        search(
            "By model and time, 50 records", lambda turn: {"model": "busy", "since": "2020-01-01"}
        )
        search("The oldest page, by cursor", lambda turn: {"cursor": first["id"][:-1] + "f"})
        _cohorts(server)
        _report(
            "Export a subject",
            lambda turn: server.post(
                "/audit/export", json={"subject_id": f"subject-{drawn[turn]}"}
            ),
            10,
        )
        _report(
            "Erase a subject",
            lambda turn: server.post("/erasures", json={"subject_id": f"subject-{drawn[turn]}"}),
            10,
        )
        assert _report("Verify the chain", lambda turn: _verify(server), 1).json()["result"]["ok"]


if __name__ == "__main__":
    main()
