"""An exact job on one worker and on two, and what it does to /explain meanwhile.

    python -m benchmarks.jobs [--features 20] [--background 100]
    python -m benchmarks.jobs --batch 1000000

The job's model is a forest that the server can only call, since its pipeline starts with a step of
its owner's. The same forest is also registered bare, so `tree` gives the true values.
"""

import argparse
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import skops.io
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline

from tests.jobs.support import ASYNC, Opaque, finish, look, start
from tests.support.server import Server, ok


def made_up(rows, features, seed):
    values = np.random.default_rng(seed).normal(size=(rows, features)).round(4)
    return pd.DataFrame(values).add_prefix("x")


@contextmanager
def serving(options, workers):
    table = made_up(2000, options.features, seed=0)
    forest = RandomForestRegressor(10, max_depth=6, max_features=0.3, random_state=0)
    forest.fit(table, table.x0 * table.x1 + np.sin(table).sum(axis=1))
    models = {"forest": forest, "black-box": make_pipeline(Opaque().fit(table), forest)}
    trusted = f"{Opaque.__module__}.{Opaque.__name__}"
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory, "data"), job_workers=workers, trusted_types=trusted) as server,
    ):
        for name, model in models.items():
            ok(server.register(name, skops.io.dumps(model), table[: options.background]), 201)
        yield server


def explain_p99(server, row, seconds):
    """In milliseconds, from one connection that asks a hundred times a second."""
    times, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        began = time.perf_counter()
        server.explain("forest", row)
        times.append(time.perf_counter() - began)
        time.sleep(0.01)
    return 1000 * np.quantile(times, 0.99)


def exact_job(options):
    row = made_up(1, options.features, seed=1).iloc[0].to_dict()
    body = {"model": "black-box", "explainer": "exact", "row": row}
    seconds, values = {}, {}
    for workers in (1, 2):
        with serving(options, workers) as server:
            warm_up(server, body)
            began = time.perf_counter()
            result = finish(server.http, start(server.http, body), seconds=3600)["result"]
            seconds[workers], values[workers] = time.perf_counter() - began, result["phi"]
            truth = server.explain("forest", row)["phi"]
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
        finish(server.http, start(server.http, {"model": body["model"], "rows": rows}))


def latency(server, body, seconds):
    explain_p99(server, body["row"], 1)
    idle = explain_p99(server, body["row"], seconds)
    job = start(server.http, body)
    busy = explain_p99(server, body["row"], seconds)
    assert look(server.http, job)["status"] == "running"
    print(f"/explain p99: {idle:.2f} ms idle, {busy:.2f} ms during the job ({busy / idle:.2f}x)")


@contextmanager
def peak_memory(server):
    """Prints the most resident memory of the server, and of any one of its children."""
    parent, stop, peaks = psutil.Process(server.process.pid), threading.Event(), [0, 0]

    def watch():
        while not stop.wait(0.1):
            children = [child.memory_info().rss for child in parent.children()]
            peaks[:] = np.maximum(peaks, [parent.memory_info().rss, max(children, default=0)])

    before, watcher = parent.memory_info().rss, threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
    server_mb, worker_mb = (peak >> 20 for peak in peaks)
    print(f"Peak memory: server {server_mb} MB ({before >> 20} before), worker {worker_mb} MB")


def batch_job(options):
    with serving(options, workers=2) as server, tempfile.TemporaryFile() as file:
        table = made_up(options.batch, options.features, seed=1)
        table.assign(case=table.index).to_csv(file, index=False)
        file.seek(0)
        with peak_memory(server):
            marks = [time.perf_counter()]
            path = "/explain/batch?model=forest&decision_id_column=case"
            job = ok(server.http.post(path, content=file, headers=ASYNC), 202)
            marks.append(time.perf_counter())
            finish(server.http, job, seconds=3600)
            marks.append(time.perf_counter())
            path = f"/jobs/{job['id']}/result"
            with server.http.stream("GET", path, headers={"Accept": "text/csv"}) as response:
                rows = sum(piece.count(b"\n") for piece in response.iter_bytes()) - 1
            marks.append(time.perf_counter())
            upload, run, download = np.diff(marks)
            print(
                f"{rows:,} rows: upload {upload:.1f} s, job {run:.1f} s, download {download:.1f} s"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--features", type=int, default=20)
    parser.add_argument("--background", type=int, default=100)
    parser.add_argument("--batch", type=int, metavar="ROWS", help="time a batch job instead")
    arguments = parser.parse_args()
    (batch_job if arguments.batch else exact_job)(arguments)
