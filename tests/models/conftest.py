import pytest


@pytest.fixture(scope="session")
def environment_dir(tmp_path_factory, worker_id):
    """One for the whole run, so that tests in any process share what is installed there."""
    base = tmp_path_factory.getbasetemp()
    return (base if worker_id == "master" else base.parent) / "environments"
