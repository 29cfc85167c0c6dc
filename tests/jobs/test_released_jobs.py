"""Jobs that an earlier release left open are resumed.

Each archive in `released` was written by the release that names it, and is never made again. Its
server was killed in the middle of an explanation, and a batch and a replay were still queued.
Its signing key was made for it and signs nothing else.
"""

import json
import tarfile
from pathlib import Path

import pytest

from tests.jobs.support import JobServer, finish
from tests.support.server import ok

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_the_open_jobs_of_a_released_store_finish(tmp_path, archive):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    jobs = json.loads((tmp_path / "jobs.json").read_text())
    server = JobServer(tmp_path / "data", job_workers=1)
    with server.sql() as store:
        found = store.exec_driver_sql("SELECT kind, status, done > 0 FROM jobs ORDER BY id").all()
        store.exec_driver_sql("UPDATE jobs SET lease_until = 0")  # whatever today's clock says
    assert found == [("explanation", "running", 1), ("batch", "queued", 0), ("replay", "queued", 0)]

    with server:
        results = {kind: finish(server.http, job)["result"] for kind, job in jobs.items()}
        background = jobs["explanation"]["request"]["background"]
        server.check_equals_tree(results["explanation"], background=background)
        inline = ok(server.http.post("/explain/batch", json=jobs["batch"]["request"]))
        for resumed, fresh in zip(results["batch"]["results"], inline["results"], strict=True):
            assert (resumed["phi"], resumed["reasons"]) == (fresh["phi"], fresh["reasons"])
        assert results["replay"]["outcome"] == "match"
        assert ok(server.http.get("/audit/verify"))["ok"]
