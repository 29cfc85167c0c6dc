"""An exact job on one worker and on two, and what it does to /explain meanwhile.

    python -m benchmarks.jobs [--features 20] [--background 100]
    python -m benchmarks.jobs --batch 1000000
    python -m benchmarks.jobs --json 200000

The job's model is a forest that the server can only call, since its pipeline starts with a step of
its owner's. The same forest is also registered bare, so `tree` gives the true values.
"""

import argparse
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import skops.io
from sklearn.ensemble import RandomForestRegressor

from benchmarks.opaque import Opaque
from benchmarks.serving import peak_megabytes, whyphi_server

ASYNC = {"Prefer": "respond-async"}


def made_up(rows, features, seed):
    values = np.random.default_rng(seed).normal(size=(rows, features)).round(4)
    return pd.DataFrame(values).add_prefix("x")


@contextmanager
def serving(options, workers):
    table = made_up(2000, options.features, seed=0)
    forest = RandomForestRegressor(10, max_depth=6, max_features=0.3, random_state=0)
    forest.fit(table, table.x0 * table.x1 + np.sin(table).sum(axis=1))
    models = {"forest": forest, "black-box": Opaque(forest).fit(table)}
    with (
        tempfile.TemporaryDirectory() as directory,
        whyphi_server(directory, job_workers=workers) as server,
    ):
        background = table[: options.background].to_csv(index=False)
        for name, model in models.items():
            spec = json.dumps({"name": name, "background": {"description": "Made up"}})
            files = {"model": skops.io.dumps(model), "background": background}
            post(server, "/models", files=files, data={"spec": spec})
        yield server


def post(server, path, **request):
    return server.post(path, **request).raise_for_status().json()


def explain(server, row):
    return post(server, "/explain", json={"model": "forest", "row": row})


def start(server, body):
    path = "/explain/batch" if "rows" in body else "/explain"
    return post(server, path, json=body, headers=ASYNC)


def finish(server, job):
    while job["status"] in ("queued", "running"):
        job = server.get(f"/jobs/{job['id']}?wait=60").raise_for_status().json()
    assert job["status"] == "succeeded", job
    return job


def explain_times(server, row, seconds):
    """In milliseconds, from one connection that asks a hundred times a second."""
    times, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        began = time.perf_counter()
        explain(server, row)
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.01)
    return times


def explain_p99(server, row, seconds):
    return np.quantile(explain_times(server, row, seconds), 0.99)


def exact_job(options):
    row = made_up(1, options.features, seed=1).iloc[0].to_dict()
    body = {"model": "black-box", "explainer": "exact", "row": row}
    seconds, values = {}, {}
    for workers in (1, 2):
        with serving(options, workers) as server:
            warm_up(server, body)
            began = time.perf_counter()
            result = finish(server, start(server, body))["result"]
            seconds[workers], values[workers] = time.perf_counter() - began, result["phi"]
            truth = explain(server, row)["phi"]
            gap = max(abs(result["phi"][name] - truth[name]) for name in truth)
            print(
                f"{workers} worker(s): {result['explainer']['evaluations']:,} evaluations in "
                f"{seconds[workers]:.1f} s; largest difference from tree {gap:.1e}",
                flush=True,
            )
            if workers == 2:
                print(f"Speed-up: {seconds[1] / seconds[2]:.2f}x")
                print(f"Identical values: {values[1] == values[2]}")
                latency(server, body, min(10, seconds[2] / 2))


def warm_up(server, body):
    """Leaves every worker started, with the model loaded."""
    for _ in range(2):
        rows = made_up(8, len(body["row"]), seed=2).values.tolist()
        finish(server, start(server, {"model": body["model"], "rows": rows}))


def latency(server, body, seconds):
    explain_p99(server, body["row"], 1)
    idle = explain_p99(server, body["row"], seconds)
    job = start(server, body)
    busy = explain_p99(server, body["row"], seconds)
    assert server.get(f"/jobs/{job['id']}").json()["status"] == "running"
    print(f"/explain p99: {idle:.2f} ms idle, {busy:.2f} ms during the job ({busy / idle:.2f}x)")


@contextmanager
def peak_memory(server):
    before = server.process.memory_info().rss / 2**20
    with peak_megabytes(server) as peak:
        yield
    print(
        f"Peak memory: server {peak.server:.0f} MB ({before:.0f} before), "
        f"worker {peak.largest_child:.0f} MB"
    )


def batch_job(options):
    with serving(options, workers=2) as server, tempfile.TemporaryFile() as file:
        table = made_up(options.batch, options.features, seed=1)
        table.assign(case=table.index).to_csv(file, index=False)
        file.seek(0)
        with peak_memory(server):
            marks = [time.perf_counter()]
            path = "/explain/batch?model=forest&decision_id_column=case"
            job = post(server, path, content=file, headers=ASYNC)
            marks.append(time.perf_counter())
            finish(server, job)
            marks.append(time.perf_counter())
            path = f"/jobs/{job['id']}/result"
            with server.stream("GET", path, headers={"Accept": "text/csv"}) as response:
                rows = sum(piece.count(b"\n") for piece in response.iter_bytes()) - 1
            marks.append(time.perf_counter())
            upload, run, download = np.diff(marks)
            print(
                f"{rows:,} rows: upload {upload:.1f} s, job {run:.1f} s, download {download:.1f} s"
            )


def json_batches(options):
    """/explain while JSON batches arrive one after another. Any that becomes a job is cancelled."""
    table = made_up(options.json, options.features, seed=1)
    body = f'{{"model": "forest", "rows": {table.to_json(orient="records")}}}'.encode()
    row, stop = table.iloc[0].to_dict(), threading.Event()

    def send():
        while not stop.is_set():
            # Not parsed here, where it would hold up the timing.
            if (
                job := server.post("/explain/batch", content=body)
                .raise_for_status()
                .headers.get("location")
            ):
                server.delete(job)

    with serving(options, workers=1) as server, ThreadPoolExecutor() as pool, peak_memory(server):
        explain_times(server, row, 1)
        idle, sending = explain_p99(server, row, 5), pool.submit(send)
        try:
            times = explain_times(server, row, 20)
        finally:
            stop.set()
        sending.result()
    busy = np.quantile(times, 0.99)
    print(
        f"/explain p99: {idle:.1f} ms idle, {busy:.1f} ms beside batches of "
        f"{len(body) / 2**20:.0f} MB ({busy / idle:.1f}x; the target is 4x). "
        f"The longest took {max(times):.0f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--features", type=int, default=20)
    parser.add_argument("--background", type=int, default=100)
    parser.add_argument("--batch", type=int, metavar="ROWS", help="time a batch job instead")
    parser.add_argument("--json", type=int, metavar="ROWS", help="or /explain beside JSON batches")
    arguments = parser.parse_args()
    (batch_job if arguments.batch else json_batches if arguments.json else exact_job)(arguments)
