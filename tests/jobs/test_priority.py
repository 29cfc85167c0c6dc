"""The other tests' workers run at normal priority. This one's run as they are shipped."""

import psutil

from tests.jobs.support import JobServer, finish, row, start


def test_by_default_a_worker_runs_ten_below_the_server_and_finishes(tmp_path, monkeypatch):
    monkeypatch.delenv("WHYPHI_JOB_NICENESS")
    defaults = dict.fromkeys(("job_workers", "job_niceness", "job_lease_seconds"))
    with JobServer(tmp_path / "data", **defaults) as server:
        server.register_models()
        job = start(server.http, {"model": "forest", "row": row(), "explainer": "exact"})
        # Beside busy tests, the worker gets about a tenth of a core.
        server.check_equals_tree(finish(server.http, job, seconds=600)["result"])
        expected = min(psutil.Process(server.process.pid).nice() + 10, 19)
        assert {worker.nice() for worker in server.workers()} == {expected}
