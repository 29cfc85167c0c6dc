import os
import signal

# The tests run in parallel, and their models are too small to gain from threads.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# A job's workers would starve behind the other tests. jobs/test_priority.py has the shipped value.
os.environ.setdefault("WHYPHI_JOB_NICENESS", "0")
# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support")

STORES = ["sqlite", "postgresql"]


@pytest.fixture(scope="session")
def _shared_servers(tmp_path_factory):
    from contextlib import ExitStack
    from functools import cache

    from tests.support.examples import register_all
    from tests.support.server import Server, new_store

    with ExitStack() as stack:

        @cache
        def server_on(kind):
            url = stack.enter_context(new_store(kind))
            data_dir = tmp_path_factory.mktemp(kind) / "data"
            started = stack.enter_context(Server(data_dir, database_url=url))
            register_all(started)
            return started

        yield server_on


@pytest.fixture(params=STORES)
def server(request, _shared_servers):
    """A server on each store, with the example models. It is shared, so use fresh names and ids."""
    return _shared_servers(request.param)


@pytest.fixture
def any_server(_shared_servers):
    """The same, for a test that doesn't depend on the store."""
    return _shared_servers("sqlite")


@pytest.fixture(params=STORES)
def database_url(request):
    """An empty store of each kind, for a server of the test's own."""
    from tests.support.server import new_store

    with new_store(request.param) as url:
        yield url
