import pytest

from tests.jobs.support import JobServer, cancel
from tests.support.server import eventually, ok


@pytest.fixture(scope="session")
def _job_server(tmp_path_factory):
    with JobServer(tmp_path_factory.mktemp("jobs") / "data", max_open_jobs=5) as server:
        yield server.register_models()


@pytest.fixture
def pool(_job_server):
    """A `JobServer` on SQLite with no open job. Whatever jobs a test leaves must be wiped."""
    yield _job_server
    for job in ok(_job_server.http.get("/jobs"))["items"]:
        cancel(_job_server.http, job)
    eventually(lambda: not _job_server.live_parts())
