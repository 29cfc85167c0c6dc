"""Environments go once no version needs them."""

import os
import time

from tests.operations.support import ROW, TABLE, line
from tests.support.server import ADMIN_KEY, Server, ok
from whyphi.client import Client
from whyphi.models.package.manifest import read_manifest
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.worker.environments import _directory_of
from whyphi.service.operations.environments import EnvironmentSweeper
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database


def test_an_environment_stays_while_its_version_is_live_or_has_records(tmp_path):
    root = tmp_path / "environments"
    policy = ModelPolicy(environment_dir=root)
    with (
        Server(tmp_path / "data", model_code="unconfined") as server,
        Client(server.url, ADMIN_KEY) as client,
    ):
        database = Database(server.data_dir, None)
        version = client.register("own", lambda rows: rows["a"], TABLE, description="Test rows")
        requirements = read_manifest(get_blob(database, version.package_sha256)).requirements
        own, stray, recent = (
            _directory_of(requirements, policy),
            root / ("a" * 24),
            root / ("b" * 24),
        )

        def left_after_a_sweep():
            for directory, days in ((own, 8), (stray, 8), (recent, 6), (root / "other", 8)):
                (directory / "numpy").mkdir(parents=True, exist_ok=True)
                os.utime(directory, (time.time() - days * 86400,) * 2)
            EnvironmentSweeper(database, policy).sweep()
            return {each for each in root.iterdir() if each.is_dir()} - {root / "other"}

        assert left_after_a_sweep() == {own, recent}
        assert own.stat().st_mtime > time.time() - 3600  # for other servers to see
        record = server.explain("own", ROW)["id"]
        server.register("own", line(), TABLE)
        ok(server.http.put("/models/own/aliases/default", json={"version": 2}))
        assert server.http.delete("/models/own/versions/1").is_success
        assert left_after_a_sweep() == {own, recent}
        assert server.http.delete(f"/explanations/{record}").is_success
        assert left_after_a_sweep() == {recent}
        assert (root / "other").exists()
        database.close()
