"""Connections to the server and to its store that stall, pile up or change their role."""

import socket
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from sqlalchemy import make_url

from tests.operations.support import begin_post, explain_line, own_postgresql, register_line
from tests.support.server import Server, eventually, free_port, ok
from whyphi.api.connections import MAX_HEAD_SECONDS
from whyphi.http.bodies import MAX_PAUSE_SECONDS
from whyphi.schemas.errors import InvalidInput, Unavailable
from whyphi.store.database import Database
from whyphi.store.upgrade import upgrade


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def read_until_closed(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(4096), b""))


def test_a_connection_without_a_whole_head_is_closed(any_server):
    start, half = time.monotonic(), b"GET /healthz HTTP/1.1\r\nHost: test\r\n"
    silent, halved, reused = (connect(any_server, data) for data in (b"", half, half + b"\r\n"))
    assert reused.recv(4096).startswith(b"HTTP/1.1 200")
    reused.sendall(half)
    assert read_until_closed(silent) == read_until_closed(halved) == b""
    assert b"HTTP" not in read_until_closed(reused)
    assert time.monotonic() - start >= MAX_HEAD_SECONDS


@pytest.mark.soak
def test_a_connection_whose_body_never_begins_is_closed(any_server):
    start = time.monotonic()
    assert read_until_closed(begin_post(any_server, "/explain", 100)) == b""
    assert time.monotonic() - start >= MAX_PAUSE_SECONDS


@pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")
def test_more_silent_connections_than_open_files_stop_nothing(tmp_path):
    server = Server(tmp_path / "data")
    server.launcher = ["prlimit", "--nofile=300:300"]
    with server, ExitStack() as silent:
        register_line(server)
        for _ in range(400):
            silent.enter_context(connect(server))
        ok(explain_line(server.client(server.settings["admin_key"])))
        eventually(
            lambda: ok(server.http.get("/audit/verify"))["unsealed"] == 0, MAX_HEAD_SECONDS / 2
        )
    assert "Too many open files" not in server.log_path.read_text()


def test_a_failover_is_followed_and_closed_connections_are_replaced(tmp_path):
    with own_postgresql() as database, psycopg.connect(database.url, autocommit=True) as admin:

        def set_read_only(state):
            admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {state}")
            admin.execute("SELECT pg_reload_conf()")

        admin.execute("SET default_transaction_read_only = off")
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{make_url(database.url).port}"
        url = f"postgresql://postgres@{hosts}/postgres"
        with Server(tmp_path / "data", database_url=url) as server:
            register_line(server)
            others = "FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND usename = 'postgres'"
            for _ in range(3):
                admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {others} AND state = 'idle'")
                ok(explain_line(server.http))

            set_read_only("on")
            eventually(lambda: explain_line(server.http).status_code == 503)
            eventually(lambda: server.http.get("/readyz").status_code == 503)
            set_read_only("off")
            eventually(lambda: server.http.get("/readyz").status_code == 200)
            ok(explain_line(server.http))


def test_an_erasure_that_waits_for_a_backup_lets_writers_through(tmp_path):
    with closing(Database(tmp_path)) as database, ThreadPoolExecutor() as pool:
        upgrade(database)

        def write():
            with database.write() as connection:
                connection.exec_driver_sql("UPDATE generation SET number = number + 1")

        with closing(sqlite3.connect(tmp_path / "whyphi.db")) as backup:
            backup.execute("BEGIN")
            backup.execute("SELECT * FROM generation").fetchall()
            write()
            erasure = pool.submit(database.forget_history)
            for _ in range(10):
                time.sleep(0.02)
                write()
            assert not erasure.done()
        erasure.result()
        assert (tmp_path / "whyphi.db-wal").stat().st_size == 0


def test_an_old_sqlite_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(Unavailable, match=r"SQLite 3\.35"):
        Database(tmp_path)


def test_a_bad_list_of_hosts_does_not_show_the_password(tmp_path):
    with pytest.raises(InvalidInput, match="not of the form") as raised:
        Database(tmp_path, "postgresql://me:secret@one:x,two/db")
    assert "secret" not in raised.value.detail
