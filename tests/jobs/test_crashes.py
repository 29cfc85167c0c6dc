"""Whatever is killed in mid-job, the job goes on from its checkpoint and is recorded once."""

import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager

import numpy as np
import pandas as pd
import pytest

from tests.jobs.support import (
    CRASHING,
    FEATURES,
    JobServer,
    against,
    are_gone,
    finish,
    reach,
    records_of,
    row,
    slow,
    start,
)
from tests.operations.support import own_postgresql
from tests.support.server import eventually, free_port, new_store, ok, problem


@contextmanager
def half_done(server, *replicas):
    """Enters with a job half done, and on leaving checks how it ends. Gives its list of results."""
    decision, before = str(uuid.uuid4()), server.evaluations()
    job = start(server.http, slow(decision_id=decision))
    checkpointed = reach(server.http, job, share=0.5)["progress"]["done"]
    ended = []
    yield ended
    reader = next(each for each in (server, *replicas) if each.process.poll() is None)
    ended.append(finish(reader.http, job)["result"])
    reader.check_equals_tree(ended[0])
    assert [each["id"] for each in records_of(reader.http, decision_id=decision)] == [
        ended[0]["id"]
    ]
    repeated = server.evaluations() - before - job["progress"]["total"]
    assert repeated < checkpointed
    assert ok(reader.http.get("/audit/verify"))["ok"]


def kill(server):
    descendants = server.descendants()
    assert server.workers()
    server.stop(signal.SIGKILL)
    eventually(lambda: are_gone(descendants))


def test_a_killed_worker_and_a_killed_server(pool):
    with half_done(pool) as first:
        pool.workers()[0].kill()
    with half_done(pool) as second:
        kill(pool)
        pool.start()
    assert first[0]["phi"] == second[0]["phi"]  # to the last bit, however the blocks fell


def check_a_crash_fails_only_its_own_job(server):
    innocent = start(server.http, slow(background=against(50)))
    guilty = start(server.http, slow(row=row(f0=CRASHING), background=against(50)))
    assert finish(server.http, guilty, "failed", 600)["error"]["code"] == "worker_crashed"
    server.check_equals_tree(finish(server.http, innocent)["result"], background=against(50))


def test_a_block_that_always_crashes_fails_only_its_own_job(pool):
    check_a_crash_fails_only_its_own_job(pool)


def test_a_replica_takes_over_from_one_that_is_killed(tmp_path):
    settings = {"job_workers": 1, "job_niceness": 1, "signing_key": "ab" * 32}
    with (
        new_store("postgresql") as url,
        JobServer(tmp_path / "one", database_url=url, **settings) as one,
        JobServer(tmp_path / "two", database_url=url, **settings) as two,
    ):
        one.register_models()
        assert not one.workers() + two.workers()  # nothing is started before the first job
        with half_done(one, two):
            [holder] = [server for server in (one, two) if server.workers()]
            assert holder.workers()[0].nice() > 0
            kill(holder)


@pytest.mark.soak
def test_a_store_that_stops_in_mid_job(tmp_path):
    with (
        own_postgresql() as database,
        JobServer(tmp_path / "data", database_url=database.url) as server,
        half_done(server.register_models()),
    ):
        database.stop()
        problem(server.http.get("/jobs"), 503, "store_unavailable")
        time.sleep(2 * server.settings["job_lease_seconds"])
        database.start()
        eventually(lambda: server.http.get("/jobs").is_success)


@contextmanager
def running(log, module, *arguments):
    with log.open("ab") as output:
        command = [sys.executable, "-m", f"distributed.cli.{module}", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def dask_cluster(directory, port, *tls, nanny=False):
    """A scheduler and a worker with two threads, on loopback."""
    log, protocol = directory / "dask.log", "tls" if tls else "tcp"
    common = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", *tls)
    worker = ("--nthreads", 2, "--nanny" if nanny else "--no-nanny", "--local-directory", directory)
    with (
        running(log, "dask_scheduler", "--port", port, *common) as scheduler,
        running(log, "dask_worker", f"{protocol}://127.0.0.1:{port}", *worker, *common),
    ):
        yield scheduler


def test_a_job_on_dask_over_tls_outlives_the_scheduler(tmp_path):
    port, key, certificate = free_port(), tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ("--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key)
    files = {"dask_tls_ca_file": certificate, "dask_tls_cert": certificate, "dask_tls_key": key}
    with (
        ExitStack() as clusters,
        JobServer(tmp_path / "data", dask_address=f"tls://127.0.0.1:{port}", **files) as server,
    ):
        scheduler = clusters.enter_context(dask_cluster(tmp_path, port, *tls))
        with half_done(server.register_models()):
            scheduler.kill()
            clusters.close()
            clusters.enter_context(dask_cluster(tmp_path, port, *tls))
        assert not server.workers()
    assert repr(row()["f0"])[:8] not in (tmp_path / "dask.log").read_text()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_block_that_always_crashes_on_dask_spares_the_job_on_its_worker(tmp_path):
    port = free_port()
    with (
        dask_cluster(tmp_path, port, nanny=True),
        JobServer(tmp_path / "data", dask_address=f"tcp://127.0.0.1:{port}") as server,
    ):
        check_a_crash_fails_only_its_own_job(server.register_models())


@pytest.mark.soak
def test_server_processes_share_one_pool_and_hand_it_on(tmp_path):
    with JobServer(tmp_path / "data", "--workers", "3") as server:
        with half_done(server.register_models()):
            workers = server.workers()
            [leader] = {worker.parent() for worker in workers}
            assert len(workers) == 2
            leader.kill()
            eventually(lambda: are_gone(workers))
            server.http = server.client(server.settings["admin_key"])
        descendants = server.descendants()
    eventually(lambda: are_gone(descendants))


@pytest.mark.soak
def test_a_batch_is_recorded_once_through_repeated_kills(tmp_path, database_url):
    count, rng = 60_000, np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(count, 12)), columns=FEATURES).assign(case=range(count))
    with JobServer(tmp_path / "data", database_url=database_url) as server:
        path = "/explain/batch?model=forest&decision_id_column=case"
        job = ok(server.register_models().http.post(path, content=table.to_parquet()), 202)
        for step in range(6):
            reach(server.http, job, share=step / 8)
            if step % 2:
                kill(server)
                server.start()
            else:
                server.workers()[0].kill()
        finish(server.http, job)
        results = ok(server.http.get(f"/jobs/{job['id']}/result"))["results"]
        assert [result["decision_id"] for result in results] == list(map(str, range(count)))
        with server.sql() as store:
            query = "SELECT count(*) FROM records WHERE kind = 'explanation'"
            assert store.exec_driver_sql(query).scalar() == count
        for index in rng.integers(count, size=20):
            alone = server.explain("forest", table[FEATURES].iloc[index].to_dict())
            assert results[index]["phi"] == pytest.approx(alone["phi"], abs=1e-12)
        assert ok(server.http.get("/audit/verify"))["ok"]
        eventually(lambda: not server.live_parts())
