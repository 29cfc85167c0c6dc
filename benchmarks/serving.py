"""Starts servers for the benchmarks, puts them under load with wrk, and measures them."""

import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

KEY = "benchmark"

_SCRIPT = """
local requests, turn = {}, 0
init = function()
  for body in io.lines(%s) do
    requests[#requests + 1] = wrk.format("POST", "/explain", nil, body)
  end
end
request = function() turn = turn + 1; return requests[turn %% #requests + 1] end
done = function(summary, latency)
  local e = summary.errors
  print("RESULT", latency:percentile(50), latency:percentile(99), summary.requests,
        summary.duration, e.status + e.connect + e.read + e.write + e.timeout)
end
"""


class Load(NamedTuple):
    median_ms: float
    p99_ms: float
    per_second: float


@dataclass
class Megabytes:
    server: float = 0
    largest_child: float = 0
    total: float = 0


def timed(work, repeats=1):
    """The median seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), result


@contextmanager
def peak_megabytes(server):
    """The most resident memory that a server and its children have during the block."""
    peak, stop = Megabytes(), threading.Event()

    def look():
        with suppress(psutil.NoSuchProcess):
            family = [server.process, *server.process.children(recursive=True)]
            own, *children = (each.memory_info().rss / 2**20 for each in family)
            peak.server = max(peak.server, own)
            peak.largest_child = max([peak.largest_child, *children])
            peak.total = max(peak.total, own + sum(children))

    def watch():
        while not stop.wait(0.1):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        stop.set()
        watcher.join()
    look()


@contextmanager
def running(arguments, environment, ready_path):
    """A client of `python -m ARGUMENTS --port PORT`, which is its `process`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=600,
            trust_env=False,
        ) as client,
    ):
        try:
            while not _answers(client, ready_path):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(log.read().decode())
                time.sleep(0.05)
            client.process = psutil.Process(process.pid)
            yield client
        finally:
            process.terminate()


def whyphi_server(data_dir, **settings):
    """With every default: keys, validation, durable records, sealing, logs and metrics."""
    settings |= {"admin_key": KEY, "data_dir": data_dir}
    environment = {f"WHYPHI_{name.upper()}": str(value) for name, value in settings.items()}
    return running(["whyphi", "serve"], environment, "/readyz")


def _answers(client, path):
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False


def load(client, bodies, connections, seconds):
    """POST the bodies to /explain in turn. Raises if any request fails."""
    with tempfile.TemporaryDirectory() as folder:
        lines, script = Path(folder, "bodies"), Path(folder, "script.lua")
        lines.write_text("\n".join(map(json.dumps, bodies)))
        script.write_text(_SCRIPT % json.dumps(str(lines)))
        headers = ["-H", f"Authorization: Bearer {KEY}", "-H", "Content-Type: application/json"]
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", script]
        output = subprocess.check_output(
            ["wrk", *options, *headers, str(client.base_url)], text=True
        )
    median, p99, requests, duration, errors = map(float, re.search("RESULT(.*)", output)[1].split())
    if errors:
        raise RuntimeError(output)
    return Load(median / 1000, p99 / 1000, 1e6 * requests / duration)
