"""What the tests of running a server share."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from http.client import HTTPResponse
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sklearn.linear_model import LinearRegression

from tests.support.server import ADMIN_KEY, free_port, ok
from whyphi.models.package import pack
from whyphi.tables.table import as_table

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["a", "b"])
ROW = {"a": 1.0, "b": 2.0}


@cache
def line(slope=3.0):
    """The package of the model `slope * a`."""
    return pack(LinearRegression().fit(TABLE, slope * TABLE.a), as_table(TABLE))


def register_line(server, name="line", slope=3.0):
    return ok(server.register(name, line(slope), TABLE), 201)


def explain_line(http, **more):
    return http.post("/explain", json={"model": "line", "row": ROW, **more})


def whyphi(*arguments, env=os.environ, **variables):
    command = [sys.executable, "-m", "whyphi", *map(str, arguments)]
    return subprocess.run(command, env={**env, **variables}, capture_output=True, text=True)


def metric(http, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def log_of(server):
    return [json.loads(line) for line in server.log_path.read_text().split("\n")[:-1]]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def resident_mb(server):
    return psutil.Process(server.process.pid).memory_info().rss / 2**20


def begin_post(server, path, length, first_part=b"", headers=""):
    """A connection on which a request has begun, and whose body the test sends."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {ADMIN_KEY}\r\n"
    connection.sendall(f"{head}{headers}Content-Length: {length}\r\n\r\n".encode() + first_part)
    return connection


def answer_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.headers, json.loads(response.read())


def postgresql_program(name):
    found = [*sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))[-1:], shutil.which(name)]
    return found[0] or pytest.skip(f"PostgreSQL's {name} is not installed")


class OwnPostgresql:
    """A database server that a test may stop."""

    def __init__(self, directory):
        self._data, self.port = directory / "data", free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(directory, self._user)
        self._run("initdb", "--username=postgres", "--auth=trust", "--no-sync", "--encoding=UTF8")

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k ''"
        self._run("pg_ctl", "start", "-o", options, "-l", self._data / "log")

    def stop(self):
        if (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--mode=immediate")

    def follow(self, primary):
        """Start again as a streaming standby, with a copy of the primary's data and settings."""
        self.stop()
        shutil.rmtree(self._data)
        copying = "--write-recovery-conf", "--checkpoint=fast", "--no-sync"
        self._run("pg_basebackup", "--dbname", primary.url, *copying)
        self.start()

    def promote(self):
        self._run("pg_ctl", "promote")

    def _run(self, program, *arguments):
        command = [postgresql_program(program), *arguments, "-D", self._data]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)


@contextmanager
def own_postgresql():
    with tempfile.TemporaryDirectory() as directory:
        database = OwnPostgresql(Path(directory))
        database.start()
        try:
            yield database
        finally:
            database.stop()
