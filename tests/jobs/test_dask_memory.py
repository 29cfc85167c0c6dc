"""Dask pauses a worker that is short of memory. No job may wait for it unseen, or for ever."""

import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pandas as pd
import pytest
import xgboost
from distributed import Client

from tests.jobs.support import finish, start
from tests.jobs.test_crashes import running
from tests.operations.support import ROW, TABLE, log_of, register_line
from tests.operations.test_containment import QUESTION, ModelServer
from tests.support.server import Server, eventually, free_port, ok
from whyphi.jobs import dask_pool
from whyphi.jobs.settings import JobSettings
from whyphi.models.package import pack
from whyphi.tables.table import as_table


@contextmanager
def cluster(directory, memory_limit):
    """The address of a scheduler that has one worker."""
    log, port = directory / "dask.log", free_port()
    address = f"tcp://127.0.0.1:{port}"
    common = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    own = ("--nthreads", 1, "--no-nanny", "--memory-limit", memory_limit)
    with (
        running(log, "dask_scheduler", "--port", port, *common),
        running(log, "dask_worker", address, *own, *common, "--local-directory", directory),
    ):
        yield address


def test_a_paused_worker_is_logged_loses_its_blocks_and_then_fails_jobs(
    tmp_path, monkeypatch, caplog
):
    for name, seconds in (("_LOOK", 0.1), ("_RECALL", 0.2), ("_GIVE_UP", 0.5)):
        monkeypatch.setattr(dask_pool, f"{name}_SECONDS", seconds)

    def set_limit(limit, dask_worker):
        dask_worker.memory_manager.memory_limit = limit

    def until_paused():
        from distributed import get_worker

        while get_worker().status.name != "paused":
            time.sleep(0.05)

    with ExitStack() as stack:
        address = stack.enter_context(cluster(tmp_path, "4GB"))
        pool = stack.enter_context(closing(dask_pool.DaskPool(JobSettings(dask_address=address))))
        eventually(lambda: pool.size, seconds=120)
        other = stack.enter_context(Client(address, set_as_default=False))
        ahead = other.submit(until_paused)
        eventually(lambda: any(other.call_stack().values()), seconds=120)
        waiting = pool.submit("never run")
        eventually(lambda: [len(keys) for keys in other.processing().values()] == [2])
        other.run(set_limit, 2**20)
        ahead.result(60)

        assert eventually(lambda: pool.failure, seconds=120).code == "workers_out_of_memory"
        assert (pool.size, waiting.cancelled()) == (0, True)
        assert caplog.text.count("is paused, at") == 1
        log = (tmp_path / "dask.log").read_text()
        assert "'forget_models'" in log
        assert "Run Failed" not in log
        other.run(set_limit, 2**32)
        eventually(lambda: pool.size == 1 and pool.failure is None)


@pytest.mark.soak
def test_a_hung_block_gives_up_the_only_workers_slot(tmp_path):
    remote = ModelServer()
    settings = {"remote_hosts": remote.host, "remote_timeout_seconds": 300}
    with (
        remote,
        cluster(tmp_path, "4GB") as address,
        Server(tmp_path / "data", dask_address=address, **settings) as server,
    ):
        register_line(server)
        ok(server.register("remote", None, TABLE, remote=remote.spec), 201)
        with remote.hanging():
            hung = start(server.http, QUESTION)
            eventually(lambda: remote.calls, seconds=120)
            finish(server.http, start(server.http, {"model": "line", "row": ROW}), seconds=60)
        finish(server.http, hung)


@pytest.mark.soak
def test_a_job_fails_when_every_worker_stays_paused(tmp_path):
    with (
        cluster(tmp_path, "50MB") as address,
        Server(tmp_path / "data", dask_address=address) as server,
    ):
        register_line(server)
        job = finish(server.http, start(server.http, {"model": "line", "row": ROW}), "failed")
        assert job["error"]["code"] == "workers_out_of_memory"
        assert any("is paused" in line["message"] for line in log_of(server))


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_models_that_together_exceed_a_workers_limit_never_pause_it(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 12))).add_prefix("x")
    booster = xgboost.XGBRegressor(n_estimators=200, max_depth=8)
    package = pack(
        booster.fit(table, table.prod(axis=1) + table.sum(axis=1)), as_table(table[:100])
    )
    with (
        cluster(tmp_path, "900MB") as address,
        Server(tmp_path / "data", dask_address=address) as server,
    ):
        for index in range(12):
            question = {"model": f"m{index}", "row": table.iloc[500].to_dict()}
            ok(server.register(question["model"], package, table[index : 100 + index]), 201)
            result = finish(server.http, start(server.http, question))["result"]
            assert result["phi"] == pytest.approx(server.explain(**question)["phi"], abs=1e-9)
    assert "Pausing" not in (tmp_path / "dask.log").read_text()
