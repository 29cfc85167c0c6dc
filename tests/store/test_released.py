"""What an earlier release stored opens whole.

Each archive in `released` was written by the release that names it, from `tests.support.examples`,
and is never made again. It holds a data directory, a bundle, and what the server answered then.
Its keys were made for it and open nothing else.
"""

import json
import tarfile
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_released_store_and_bundle_open_verify_and_replay(tmp_path, archive):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    then = json.loads((tmp_path / "answers.json").read_text())
    with Server(tmp_path / "data") as server:
        for path, answer in then["reads"].items():
            assert holds(ok(server.http.get(path)), answer), path
        for record_id in then["exact"]:
            assert ok(server.http.post(f"/explanations/{record_id}/replay"))["outcome"] == "match"
        problem(server.http.get(f"/explanations/{then['erased']}"), 404, "erased")
        repeated = ok(server.client(then["key"]).post("/explain", **then["request"]))
        assert repeated["id"] == then["exact"][0]
        assert ok(server.http.get("/audit/verify", params={"checkpoint": then["checkpoint"]}))["ok"]

    signer = Mark.parse(then["checkpoint"]).public_key
    bundle = verify_bundle(tmp_path / "bundle.zip", [signer], ModelPolicy())
    assert (bundle.ok, bundle.replayed["match"] >= len(then["exact"])) == (True, True)
