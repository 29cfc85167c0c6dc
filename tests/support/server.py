"""A real whyphi server, in its own process, on a real store."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import httpx
import psycopg
import pytest
from sqlalchemy import create_engine, make_url

ADMIN_KEY = "test-admin-key"
POSTGRES_URL = os.environ.get("WHYPHI_TEST_POSTGRES_URL")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(check, seconds=20):
    """Wait for `check` to give something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (outcome := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return outcome


@contextmanager
def new_store(kind):
    """The `database_url` of an empty store: None for SQLite."""
    if kind == "sqlite":
        yield None
        return
    if POSTGRES_URL is None:
        pytest.skip("PostgreSQL is not set up: see WHYPHI_TEST_POSTGRES_URL")
    name = f"whyphi_{uuid.uuid4().hex}"
    with psycopg.connect(POSTGRES_URL, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield make_url(POSTGRES_URL).set(database=name).render_as_string(hide_password=False)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Server:
    """Keyword arguments are settings. `http` is a client that holds the admin key."""

    def __init__(self, data_dir, *arguments, **settings):
        self.data_dir = data_dir
        self.arguments = arguments
        self.settings = {"admin_key": ADMIN_KEY, **settings}
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = data_dir.with_name(f"{data_dir.name}-{self.port}.log")
        self.process = None
        self.launcher = []  # a command that the server's own is passed to
        self._clients = []
        self.http = self.client(self.settings["admin_key"])

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        for client in self._clients:
            client.close()

    @property
    def environment(self):
        ours = {f"WHYPHI_{k.upper()}": str(v) for k, v in self.settings.items() if v is not None}
        return {**os.environ, **ours, "WHYPHI_DATA_DIR": str(self.data_dir)}

    def start(self):
        key_file = self.data_dir / "signing.key"
        needs_key = self.settings.get("database_url") and "signing_key" not in self.settings
        if needs_key and not key_file.exists():  # only a server on SQLite makes its own
            self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            key_file.write_text(secrets.token_hex())
        command = [sys.executable, "-m", "whyphi", "serve", "--port", str(self.port)]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.launcher, *command, *self.arguments],
                env=self.environment,
                stdout=log,
                stderr=log,
            )
        eventually(self._is_ready, seconds=400)
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.wait(60)

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        return self.start()

    def client(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._clients.append(
            httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)
        )
        return self._clients[-1]

    def new_key(self, role, **more):
        return ok(self.http.post("/keys", json={"name": role, "role": role, **more}), 201)

    def client_as(self, role, **more):
        return self.client(self.new_key(role, **more)["key"])

    def register(self, name, model_file, rows, background=None, **spec):
        """`rows` is a frame or a file's bytes. Returns the response."""
        spec = {
            "name": name,
            "background": {"description": "Test rows", **(background or {})},
            **spec,
        }
        data = rows if isinstance(rows, bytes) else rows.to_csv(index=False).encode()
        files = {"model": model_file, "background": data} if model_file else {"background": data}
        return self.http.post("/models", files=files, data={"spec": json.dumps(spec)})

    def explain(self, model, row, **more):
        return ok(self.http.post("/explain", json={"model": model, "row": row, **more}))

    @contextmanager
    def sql(self, url=None):
        """A transaction straight on the store, as its owner could open one."""
        url = url or self.settings.get("database_url") or f"sqlite:///{self.data_dir}/whyphi.db"
        engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        try:
            with engine.begin() as connection:
                yield connection
        finally:
            engine.dispose()

    def _is_ready(self):
        assert self.process.poll() is None, self.log_path.read_text()
        try:
            return self.http.get("/readyz").status_code == 200
        except httpx.TransportError:
            return False


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def problem(response, status, code=None):
    body = ok(response, status)
    assert response.headers["content-type"] == "application/problem+json"
    assert body["status"] == status
    assert code in (None, body["code"]), body
    return body
