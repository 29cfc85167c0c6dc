"""The service, with keys and committed records, beside peers that have neither. Needs wrk.

python -m benchmarks.service [rows] [batches] [interfaces] [console]
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path

import httpx
import numpy as np
import orjson

import whyphi
from benchmarks.serving import KEY, heading, line, load, running, timed, whyphi_server
from benchmarks.tree_cases import TUNED, UNTUNED
from benchmarks.tree_peers import Task, Timing, measure
from benchmarks.tree_referee import dispute
from tests.support.console import follow_link

_SECONDS = 3
_BATCH = 10_000
_PATIENCE = 40  # seconds for a peer's batch


def _register(server, label, fitted, size):
    name = f"{label}-{size}"
    client = whyphi.Client(str(server.base_url), KEY)
    client.register(name, fitted.model, fitted.background(size), description="Benchmark rows")
    return name


def _task(label, fitted, size, count):
    case = (TUNED | UNTUNED)[label]
    rows = fitted.rows(count)
    return Task(fitted.model, fitted.background(size), rows, (count,), case.scale, case.target)


def _agreement(task, ours, theirs):
    """Exits if the model's own `predict` shows whyphi's values to be wrong."""
    sentence, is_wrong = dispute(task, np.asarray(ours), np.asarray(theirs)) or ("agrees", False)
    if is_wrong:
        sys.exit(f"The peer {sentence}.")
    return sentence


def _loaded(client, bodies):
    phi = [list(client.post("/explain", json=body).json()["phi"].values()) for body in bodies[:20]]
    return load(client, bodies, 1, _SECONDS), load(client, bodies, 16, _SECONDS), phi


def rows(server, folder):
    load_columns = "Median ms, 1 connection", "Ratio", "Requests a second, 16", "Ratio"
    heading("Model", "Background", *load_columns, "The peer")
    for label, sizes in (("xgboost", (100, 1000)), ("pipeline", (100,))):
        fitted = (TUNED | UNTUNED)[label].fit()
        for size in sizes:
            name, task = _register(server, label, fitted, size), _task(label, fitted, size, 2000)
            bodies = [{"model": name, "row": row} for row in task.rows.to_dict("records")]
            results = {}
            for peer in ("shap", "shapiq"):
                (folder / "task").write_bytes(pickle.dumps((peer, task)))
                command = ["uvicorn", "--factory", "benchmarks.peer_service:create_app"]
                environment = {"PEER_TASK": str(folder / "task")}
                with running([*command, "--no-access-log"], environment, "/docs") as theirs:
                    results[peer] = _loaded(theirs, bodies)
            alone, crowded, phi = _loaded(server, bodies)
            peer, (their_alone, _, their_phi) = min(results.items(), key=lambda item: item[1][0])
            their_rate = max(result[1].per_second for result in results.values())
            line(
                label,
                f"{size:,}",
                f"{alone.median_ms:.2f}; {peer} {their_alone.median_ms:.2f}",
                f"**{their_alone.median_ms / alone.median_ms:.1f}x**",
                f"{crowded.per_second:,.0f}; {their_rate:,.0f}",
                f"**{crowded.per_second / their_rate:.1f}x**",
                _agreement(task, phi, their_phi),
            )


def _post_batch(server, name, table, repeats, **options):
    body = orjson.dumps({"model": name, "rows": table.to_dict("records"), **options})
    seconds, response = timed(lambda: server.post("/explain/batch", content=body), repeats)
    assert response.status_code == 200, response.text[:500]
    return seconds, [list(result["phi"].values()) for result in response.json()["results"]]


def batches(server, folder):
    heading("Model", "Background", "/explain/batch, s", "Peer's call, s", "Ratio", "The peer")
    for label, case in TUNED.items():
        fitted = case.fit()
        for size in case.backgrounds:
            name, task = _register(server, label, fitted, size), _task(label, fitted, size, _BATCH)
            repeats, output = (
                1 if "deep" in label else 3,
                {"scale": task.scale, "target": task.target},
            )
            seconds, phi = _post_batch(server, name, task.rows, repeats, **output)
            timings = {
                peer: measure(peer, task._replace(batches=sizes), _PATIENCE)[_BATCH]
                for peer, sizes in (("shapiq", (1, _BATCH)), ("woodelf", (_BATCH,)))
            }
            peer, best = min(
                (item for item in timings.items() if isinstance(item[1], Timing)),
                key=lambda item: item[1].seconds_per_row,
            )
            theirs, over = best.seconds_per_row * _BATCH, ""
            if theirs > _PATIENCE and "no answer" in str(timings["woodelf"]):
                peer, theirs, over = "woodelf", _PATIENCE, "over "
            line(
                label,
                f"{size:,}",
                f"{seconds:.2f}",
                f"{peer} {over}{theirs:.2f}",
                f"**{over}{theirs / seconds:.1f}x**",
                _agreement(task, phi, best.phi),
            )


def interfaces(server, folder):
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
        "Library": (
            timed(lambda: explainer.explain(row), 500)[0],
            timed(lambda: explainer.explain(table), 3)[0],
        ),
        "HTTP, from httpx": (
            timed(lambda: server.post("/explain", json=body).raise_for_status(), 500)[0],
            _post_batch(server, name, table, 3)[0],
        ),
        "Client": (
            timed(lambda: client.explain(name, row), 500)[0],
            timed(lambda: client.explain_batch(name, table).to_frame(), 3)[0],
        ),
        "Command line": (
            timed(lambda: command(json.dumps(row)), 3)[0],
            timed(lambda: command(folder / "rows.csv", "--output", folder / "out.csv"), 3)[0],
        ),
    }
    heading("Interface", "One row, ms", "10,000 rows, s")
    for interface, (one, many) in times.items():
        line(interface, f"{1000 * one:.3g}", f"{many:.2f}")
    print(f"\nRegistering it through the client: {seconds:.2f} s.")
    started = time.perf_counter()
    with whyphi_server(folder / "second"):
        print(f"Another server is ready in {time.perf_counter() - started:.1f} s.")


def console(server, folder):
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
    heading("Console", "First, ms", "Then, ms")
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
    with tempfile.TemporaryDirectory() as folder, whyphi_server(Path(folder, "data")) as server:
        for name in sys.argv[1:] or parts:
            parts[name](server, Path(folder))
            print()


if __name__ == "__main__":
    main()
