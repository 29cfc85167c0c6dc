"""The demo's server: an ordinary `whyphi serve`, in a child process that logs to a file."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import httpx

from whyphi.schemas.errors import Conflict, Unavailable

HOST = "127.0.0.1"
LOG_FILE = "demo.log"

_STOP_SECONDS = 20


class DemoServer:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.url = f"http://{HOST}:{port}"
        self.log = log
        self._process = process

    def wait_for(self, path: str) -> None:
        with httpx.Client(trust_env=False) as http:
            while self._process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get(self.url + path).status_code == 200:
                        return
                time.sleep(0.2)
        self.serve()

    def serve(self) -> NoReturn:
        """Returns only by an exception: an interrupt, or that the server has stopped."""
        status = self._process.wait()
        last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise Unavailable(f"The server stopped, with status {status}. {self.log} ends: {last_line}")


@contextmanager
def running(port: int, data_dir: Path) -> Iterator[DemoServer]:
    port = _free(port)
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    command = [sys.executable, "-P", "-m", "whyphi", "serve", "--host", HOST, "--port", str(port)]
    # Example models must never land in a shared database.
    environment = {**os.environ, "WHYPHI_DATA_DIR": str(data_dir), "WHYPHI_DATABASE_URL": ""}
    with (data_dir / LOG_FILE).open("wb") as log:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield DemoServer(process, port, data_dir / LOG_FILE)
    finally:
        _stop(process)


def _free(port: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise Conflict(
                f"Port {port} can't be used ({error.strerror}). Choose another with --port."
            ) from None
        return int(probe.getsockname()[1])


def _stop(process: subprocess.Popen[bytes]) -> None:
    # `make` and terminals send a signal twice, and the second must not cut this short.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
