"""The service, with keys and committed records, beside peers that have neither. Needs wrk.

python -m benchmarks.service [rows] [batches] [interfaces] [console] [OPTIONS]
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from io import BytesIO
from itertools import cycle
from pathlib import Path

import httpx
import numpy as np
import orjson
import pandas as pd

import whyphi
from benchmarks.output import figure, heading, line, ratio
from benchmarks.serving import KEY, load, running, timed, whyphi_server
from benchmarks.tree_cases import CASES, TUNED
from benchmarks.tree_peers import Task, Timing, fastest, measure_peer
from benchmarks.tree_referee import dispute
from tests.support.console import follow_link

_SECONDS = 3
_BATCH = 10_000
_TARGETS = {("xgboost", "JSON"): 8, ("xgboost", "Parquet"): 12}
_PATIENCE = 40  # seconds for a peer's batch


def _register(server, label, fitted, size):
    name = f"{label}-{size}"
    client = whyphi.Client(str(server.base_url), KEY)
    client.register(name, fitted.model, fitted.background(size), description="Benchmark rows")
    return name


def _task(label, fitted, size, count):
    case = CASES[label]
    rows = fitted.rows(count)
    return Task(fitted.model, fitted.background(size), rows, (count,), case.scale, case.target)


def _check(label, task, ours, theirs):
    """Says where the values differ, and exits if the model's own `predict` shows ours wrong."""
    if found := dispute(task, np.asarray(ours), np.asarray(theirs)):
        sentence, is_wrong = found
        print(f"{label}: the peer {sentence}.", file=sys.stderr)
        if is_wrong:
            sys.exit(1)


def _chosen(backgrounds, options):
    """The label, fitted model and background size of each case that the options leave in."""
    for label, sizes in backgrounds.items():
        if label in (options.cases or CASES):
            fitted = CASES[label].fit()
            for size in options.backgrounds or sizes:
                yield label, fitted, size


def _loaded(client, bodies):
    phi = [list(client.post("/explain", json=body).json()["phi"].values()) for body in bodies[:20]]
    return load(client, bodies, 1, _SECONDS), load(client, bodies, 16, _SECONDS), phi


def rows(server, folder, options):
    alone_columns = "Median ms, one connection", "Ratio"
    heading("`POST /explain`", "Background", *alone_columns, "Requests a second, 16", "Ratio")
    for label, fitted, size in _chosen({"xgboost": (100, 1000), "pipeline": (100,)}, options):
        name, task = _register(server, label, fitted, size), _task(label, fitted, size, 2000)
        bodies = [{"model": name, "row": row} for row in task.rows.to_dict("records")]
        results = {}
        for peer in () if options.no_peers else ("shap", "shapiq"):
            (folder / "task").write_bytes(pickle.dumps((peer, task)))
            command = ["uvicorn", "--factory", "benchmarks.peer_service:create_app"]
            environment = {"PEER_TASK": str(folder / "task")}
            with running([*command, "--no-access-log"], environment, "/docs") as theirs:
                results[peer] = _loaded(theirs, bodies)
        alone, crowded, phi = _loaded(server, bodies)
        cells = [figure(alone.median_ms), "", figure(crowded.per_second), ""]
        if results:
            peer, (their_alone, _, their_phi) = min(results.items(), key=lambda item: item[1][0])
            their_rate = max(result[1].per_second for result in results.values())
            _check(label, task, phi, their_phi)
            cells = [
                f"{cells[0]} / {peer} {figure(their_alone.median_ms)}",
                ratio(their_alone.median_ms / alone.median_ms),
                f"{cells[2]} / {figure(their_rate)}",
                ratio(crowded.per_second / their_rate),
            ]
        line(CASES[label].title, f"{size:,}", *cells)


def _post_json(server, name, table, repeats, **options):
    body = orjson.dumps({"model": name, "rows": table.to_dict("records"), **options})
    seconds, response = timed(lambda: server.post("/explain/batch", content=body), repeats)
    assert response.status_code == 200, response.text[:500]
    return seconds, [list(result["phi"].values()) for result in response.json()["results"]]


def _post_parquet(server, name, table, repeats, **options):
    query = {key: value for key, value in options.items() if value is not None}
    body, headers = table.to_parquet(index=False), {"Accept": "application/vnd.apache.parquet"}
    post = partial(server.post, "/explain/batch", content=body, headers=headers)
    seconds, response = timed(lambda: post(params={"model": name, **query}), repeats)
    assert response.status_code == 200, response.text[:500]
    return seconds, pd.read_parquet(BytesIO(response.content)).filter(regex="^phi_").to_numpy()


def _time_batches(post, folder, label, fitted, size, task):
    """The seconds with registration and the seconds warm, and the values."""
    # A server of its own, so that nothing of this model is prepared yet.
    with whyphi_server(folder) as fresh:
        _register(fresh, "first", TUNED["xgboost"].fit(), 10)  # starts the sandbox
        registering, name = timed(partial(_register, fresh, label, fitted, size))
        send = partial(post, fresh, name, task.rows, scale=task.scale, target=task.target)
        first, phi = send(1)
        return registering + first, send(1 if "deep" in label else 3)[0], phi


def batches(server, folder, options):
    """Our time includes registering the model, as the peer's includes its own preparation.

    The warm columns leave out both. A ratio that misses its target is in italics.
    """
    columns = "whyphi, s", "Fastest peer, s", "Ratio", "whyphi warm, s", "Warm ratio", "Target"
    heading("`POST /explain/batch`", "Background", "Format", *columns, text=(0, 2))
    backgrounds = {label: case.backgrounds for label, case in TUNED.items()}
    for label, fitted, size in _chosen(backgrounds, options):
        task = _task(label, fitted, size, _BATCH)._replace(batches=(1, _BATCH))
        results = {
            peer: measure_peer(peer, label, task, _PATIENCE)[_BATCH]
            for peer in (() if options.no_peers else ("shapiq", "woodelf"))
        }
        for format, post in (("JSON", _post_json), ("Parquet", _post_parquet)):
            data = folder / f"{label}-{size}-{format}"
            whole, warm, phi = _time_batches(post, data, label, fitted, size, task)
            for result in results.values():
                if isinstance(result, Timing):
                    _check(label, task, phi, result.phi)
            target = _TARGETS.get((label, format), 1.5 if CASES[label].is_deep else 3)
            cells = [figure(whole), "", "", figure(warm), "", f"{target}x"]
            if best := fastest(results, lambda timing: timing.total_seconds):
                peer, theirs, over = best
                cells[1:3] = f"{peer} {over}{figure(theirs)}", _judged(theirs / whole, over, target)
                _, theirs, over = fastest(results, lambda timing: _BATCH * timing.seconds_per_row)
                cells[4] = _judged(theirs / warm, over, target)
            line(CASES[label].title, f"{size:,}", format, *cells)


def _judged(times, over, target):
    return over + ratio(times) if times >= target else f"*{over}{ratio(times)}*"


def interfaces(server, folder, options):
    """One model through each way in, to show what each adds."""
    fitted = TUNED["xgboost"].fit()
    seconds, name = timed(lambda: _register(server, "interfaces", fitted, 100), 3)
    table = fitted.rows(_BATCH)
    row = table.iloc[0].to_dict()
    table.to_csv(folder / "rows.csv", index=False)
    explainer = whyphi.Explainer(fitted.model, fitted.background(100))
    client = whyphi.Client(str(server.base_url), KEY)

    def command(*arguments):
        environment = os.environ | {"WHYPHI_URL": str(server.base_url), "WHYPHI_KEY": KEY}
        program = [sys.executable, "-m", "whyphi", "explain", name, *arguments]
        subprocess.run(program, env=environment, check=True, capture_output=True)

    body = {"model": name, "row": row}
    times = {
        "`whyphi.Explainer`": (
            timed(lambda: explainer.explain(row), 500)[0],
            timed(lambda: explainer.explain(table), 3)[0],
        ),
        "HTTP, from httpx": (
            timed(lambda: server.post("/explain", json=body).raise_for_status(), 500)[0],
            _post_json(server, name, table, 3)[0],
        ),
        "`whyphi.Client`": (
            timed(lambda: client.explain(name, row), 500)[0],
            timed(lambda: client.explain_batch(name, table).to_frame(), 3)[0],
        ),
        "`whyphi explain`, with Python's start": (
            timed(lambda: command(json.dumps(row)), 3)[0],
            timed(lambda: command(folder / "rows.csv", "--output", folder / "out.csv"), 3)[0],
        ),
    }
    heading("Interface", "One row, ms", "10,000 rows, s")
    for interface, (one, many) in times.items():
        line(interface, figure(1000 * one), f"{many:.2f}")
    print(f"\nRegistering it through the client: {seconds:.2f} s.")
    started = time.perf_counter()
    with whyphi_server(folder / "second"):
        print(f"Another server is ready in {time.perf_counter() - started:.1f} s.")


def console(server, folder, options):
    """The server's time for each page and picture, with a different record each time."""
    fitted = TUNED["xgboost"].fit()
    name = _register(server, "console", fitted, 100)
    client = whyphi.Client(str(server.base_url), KEY)
    decisions = [f"decision-{number}" for number in range(21)]
    batch = client.explain_batch(name, fitted.rows(len(decisions)), decision_id=decisions)
    records = [f"/console/explanations/{result.id}" for result in batch.results]
    version = f"/console/models/{name}/1"
    pages = {
        "Home": ["/"],
        "From a decision's id to its page": [f"/?q={decision}" for decision in decisions],
        "Its waterfall": [f"{record}/waterfall.svg" for record in records],
        "Its report": [f"{record}/report" for record in records],
        "The list of records": ["/console/records"],
        "A model's page": [version],
        "Its importance": [f"{version}/bars.svg"],
        "Its beeswarm": [f"{version}/beeswarm.svg"],
    }
    heading("Page", "First time, ms", "Then, ms")
    with httpx.Client(base_url=server.base_url, follow_redirects=True, trust_env=False) as browser:
        follow_link(browser, client.sign_in_link().url).raise_for_status()

        def visit(paths):
            response = browser.get(next(paths)).raise_for_status()
            assert "sign-in" not in response.url.path

        for label, paths in pages.items():
            next_page = partial(visit, cycle(paths))
            line(label, *(f"{1000 * timed(next_page, repeats)[0]:.0f}" for repeats in (1, 20)))


def main():
    parts = {part.__name__: part for part in (rows, batches, interfaces, console)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--cases", nargs="+", choices=[*TUNED, "pipeline"])
    parser.add_argument("--backgrounds", nargs="+", type=int)
    parser.add_argument("--no-peers", action="store_true", help="time whyphi alone")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, whyphi_server(Path(folder, "data")) as server:
        for name in options.parts or parts:
            parts[name](server, Path(folder), options)
            print()


if __name__ == "__main__":
    main()
