import json
import shutil
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.examples import APPLICANT
from tests.support.server import free_port

OTHER_KEY = "ab" * 32


@pytest.fixture
def decision(any_server):
    return any_server.explain("credit", APPLICANT, decision_id=uuid.uuid4().hex)


@pytest.fixture
def taken(run, decision):
    return json.loads(run("audit", "checkpoint", "--json").out)


def test_keys(run):
    name = uuid.uuid4().hex
    key = run("keys", "create", name, "--role", "auditor", "--model", "credit").out.strip()
    assert "grades" not in run("models", "--key", key).out
    run("keys", "--key", key, status=3)
    [line] = [line for line in run("keys", "list").out.splitlines() if name in line]
    assert line.split()[1:] == [name, "auditor", "credit", "none", "active"]
    run("keys", "revoke", line.split()[0])
    run("models", "--key", key, status=3)


def test_the_server_verifies_itself(run, taken):
    Path("kept").write_text(run("audit", "checkpoint").out)
    assert "Without --checkpoint" in run("audit", "verify").out
    out = run("audit", "verify", "--checkpoint", "kept", "--public-key", taken["public_key"]).out
    assert out.startswith("The chain verifies.")
    assert "not given" in run("audit", "verify", "--public-key", OTHER_KEY, status=1).out


def test_a_bundle_needs_no_server(run, decision, taken, monkeypatch):
    export = ("audit", "export", "--decision-id", decision["decision_id"], "-o")
    assert "Records: 1." in run(*export, "full.zip", "--include-data").out
    run(*export, "bare.zip")
    monkeypatch.setenv("WHYPHI_URL", f"http://127.0.0.1:{free_port()}")
    out = run("audit", "verify", "full.zip", "--public-key", taken["public_key"]).out
    assert out == "The bundle verifies. Records: 1.\nReplayed: 1 match.\n"
    out = run("audit", "verify", "bare.zip", "--public-key", taken["public_key"]).out
    assert "1 unavailable" in out
    unchecked = run("audit", "verify", "full.zip", status=1)
    assert unchecked.out.startswith("The bundle FAILS.")
    assert "--public-key" in unchecked.err
    assert json.loads(run("audit", "verify", "full.zip", "--json", status=1).out)["ok"] is False
    assert "FAILS" in run("audit", "verify", "full.zip", "--public-key", OTHER_KEY, status=1).out


def test_a_store_is_checked_without_its_server(run, any_server, decision, taken, monkeypatch):
    monkeypatch.setenv("WHYPHI_URL", f"http://127.0.0.1:{free_port()}")
    Path("copy").mkdir()
    with (
        closing(sqlite3.connect(any_server.data_dir / "whyphi.db")) as live,
        closing(sqlite3.connect("copy/whyphi.db")) as copy,
    ):
        live.backup(copy)
    verify = ("audit", "verify", "--data-dir", "copy", "--checkpoint", taken["checkpoint"])
    assert "--public-key" in run(*verify, status=4).err
    run(*verify, "--public-key", taken["public_key"])
    run(*verify, "--public-key", OTHER_KEY, status=1)
    assert list(Path("copy").glob("*.key")) == []

    shutil.copy(any_server.data_dir / "signing.key", "copy")
    run(*verify)
    with closing(sqlite3.connect("copy/whyphi.db")) as copy, copy:
        copy.execute("UPDATE records SET version = 9 WHERE id = ?", [decision["id"]])
    assert f"edited, record {decision['id']}" in run(*verify, status=1).out


def test_each_kind_of_store_is_opened_directly(run, server, monkeypatch):
    monkeypatch.setenv("WHYPHI_DATABASE_URL", server.settings["database_url"] or "")
    public_key = server.http.get("/audit/checkpoint").json()["public_key"]
    result = json.loads(run("audit", "verify", "--data-dir", server.data_dir, "--json").out)
    assert (result["ok"], result["public_keys"]) == (True, [public_key])
    assert result["records"] >= 4
