"""What an earlier release stored opens whole.

Each archive in `released` was written by the release that names it, from `tests.support.examples`,
and is never made again. It holds a data directory, a bundle, and what the server answered then.
Its keys were made for it and open nothing else.
"""

import json
import tarfile
from pathlib import Path

import pytest

from tests.operations.support import whyphi
from tests.support.server import Server, ok, problem
from whyphi.audit.bundle_check import verify_bundle
from whyphi.audit.seals import Mark
from whyphi.models.policy import ModelPolicy

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))


def holds(now, then):
    """Whether everything that was there still is. A later release may add keys."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def then(tmp_path, request):
    """Unpack an archive into `tmp_path`, and give what its server answered."""
    with tarfile.open(request.param) as files:
        files.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "answers.json").read_text())


def test_the_operators_commands_work_on_a_store_that_is_not_yet_migrated(tmp_path, then):
    def run(*arguments):
        ended = whyphi(*arguments, "--data-dir", tmp_path / "data")
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    before = (tmp_path / "data" / "whyphi.db").read_bytes()
    assert run("upgrade-check").startswith("ok ")
    run("audit", "verify", "--checkpoint", then["checkpoint"])
    run("backup", tmp_path / "backup")
    assert (tmp_path / "data" / "whyphi.db").read_bytes() == before
    run("compact")
    run("restore", tmp_path / "backup")
    run("audit", "verify", "--checkpoint", then["checkpoint"])


def test_a_released_store_and_bundle_open_verify_and_replay(tmp_path, then):
    with Server(tmp_path / "data") as server:
        for path, answer in then["reads"].items():
            assert holds(ok(server.http.get(path)), answer), path
        for record_id in then["exact"]:
            assert ok(server.http.post(f"/explanations/{record_id}/replay"))["outcome"] == "match"
        problem(server.http.get(f"/explanations/{then['erased']}"), 404, "erased")
        repeated = ok(server.client(then["key"]).post("/explain", **then["request"]))
        assert repeated["id"] == then["exact"][0]
        assert ok(server.http.get("/audit/verify", params={"checkpoint": then["checkpoint"]}))["ok"]
        exported = server.http.post("/audit/export", json={"since": "2020-01-01T00:00Z"})
        assert exported.status_code == 200, exported.text

    signer = Mark.parse(then["checkpoint"]).public_key
    bundle = verify_bundle(tmp_path / "bundle.zip", [signer], ModelPolicy())
    assert (bundle.ok, bundle.replayed["match"] >= len(then["exact"])) == (True, True)
