"""A job waits for a model server that is down, and ends with the right values."""

from contextlib import contextmanager

import numpy as np
import pytest

from tests.jobs.support import finish, look, start
from tests.models.adapters.test_remote import FRAME, running, score, status
from tests.support.oracle import brute_force
from tests.support.server import Server, ok

pytestmark = pytest.mark.soak

ROW = FRAME[30:31]
QUESTION = {"model": "remote", "row": ROW.iloc[0].to_dict()}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server, and the model server that it calls."""
    data_dir = tmp_path_factory.mktemp("remote") / "data"
    with (
        contextmanager(running)() as remote,
        Server(data_dir, remote_hosts=remote.host, job_workers=1) as server,
    ):
        spec = {"url": remote.url, "protocol": "kserve_v1"}
        ok(server.register("remote", None, FRAME[:10], remote=spec), 201)
        server.explain(**QUESTION)
        yield server, remote


def test_a_model_server_that_fails_for_a_while(served):
    server, remote = served
    # First as the worker loads the model, and then as it explains. Each call is tried three times.
    for _ in range(2):
        remote.faults = [status(503)] * 3
        result = finish(server.http, start(server.http, QUESTION))["result"]
        assert not remote.faults
        np.testing.assert_allclose(
            [*result["phi"].values()], brute_force(score, ROW, FRAME[:10])[0]
        )


def test_a_model_server_that_stays_down_fails_the_job_and_records_nothing(served):
    server, remote = served
    remote.faults = [status(503)] * 100
    job = start(server.http, {"model": "remote", "rows": [QUESTION["row"]] * 5})
    assert finish(server.http, job, "failed")["error"]["status"] == 502
    assert (len(remote.faults), look(server.http, job)["progress"]["done"]) == (100 - 6 * 3, 0)
    remote.faults = []
