"""The commands backup, compact and upgrade-check."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.operations.fragile import Fragile
from tests.operations.support import ROW, TABLE, explain_line, register_line, whyphi
from tests.support.server import ADMIN_KEY, Server, ok
from whyphi.models.package import pack
from whyphi.tables.table import as_table


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served") / "data") as server:
        for fault in ("crash", "drift"):
            model = Fragile(fault, f"{server.data_dir}-upgraded").fit(TABLE, 0)
            ok(server.register(fault, pack(model, as_table(TABLE)), TABLE), 201)
        register_line(server)
        yield server


def test_a_backup_made_under_load_can_be_served(served, tmp_path):
    first, is_done = ok(explain_line(served.http)), threading.Event()

    def keep_explaining():
        http = served.client(ADMIN_KEY)
        while not is_done.wait(0.01):
            ok(explain_line(http))

    with ThreadPoolExecutor() as pool:
        load = pool.submit(keep_explaining)
        made = whyphi("backup", tmp_path / "copy", env=served.environment)
        is_done.set()
    load.result()
    assert made.returncode == 0, made.stderr
    modes = {file.name: file.stat().st_mode & 0o777 for file in (tmp_path / "copy").iterdir()}
    assert modes == {"whyphi.db": 0o600, "signing.key": 0o600}
    assert "not empty" in whyphi("backup", tmp_path / "copy", env=served.environment).stderr

    with Server(tmp_path / "copy") as restored:
        assert ok(restored.http.post(f"/explanations/{first['id']}/replay"))["outcome"] == "match"
        assert ok(explain_line(restored.http))["phi"] == first["phi"]
        assert ok(restored.http.get("/audit/verify"))["ok"]


def test_compacting_gives_back_the_space_of_erased_records(served):
    batch = {"model": "line", "rows": [ROW] * 2000, "subject_id": ["ann"] * 2000}
    ok(served.http.post("/explain/batch", json=batch))
    ok(served.http.delete("/subjects/ann"))
    file = served.data_dir / "whyphi.db"
    before = file.stat().st_size
    assert whyphi("compact", env=served.environment).returncode == 0
    assert file.stat().st_size < before / 2
    ok(explain_line(served.http))
    assert ok(served.http.get("/audit/verify"))["ok"]


@pytest.mark.parametrize("command", [["backup", "copy"], ["compact"], ["upgrade-check"]])
def test_no_command_makes_a_store(tmp_path, command):
    ended = whyphi(*command, "--data-dir", tmp_path)
    assert ended.returncode not in (0, 1)
    assert "There is no store" in ended.stderr
    assert not any(tmp_path.iterdir())


def test_upgrade_check_tells_which_versions_no_longer_run(served, tmp_path):
    assert whyphi("backup", tmp_path, env=served.environment).returncode == 0
    before = (tmp_path / "whyphi.db").read_bytes()
    Path(f"{served.data_dir}-upgraded").touch()
    ended = whyphi("upgrade-check", "--data-dir", tmp_path, env=served.environment)
    assert ended.returncode == 1, ended.stderr
    crash, drift, line, total = ended.stdout.splitlines()
    assert crash.startswith("FAILS crash version 1 (default): The model's code crashed")
    assert drift.startswith("FAILS drift version 1 (default): The model doesn't predict what it")
    assert line == "ok    line version 1 (default)"
    assert total == "1 of 3 versions run in this environment."
    assert (tmp_path / "whyphi.db").read_bytes() == before
