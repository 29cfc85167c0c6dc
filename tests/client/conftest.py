import pytest

import whyphi
from tests.support.server import ADMIN_KEY


@pytest.fixture
def client(any_server):
    with whyphi.Client(any_server.url, ADMIN_KEY) as opened:
        yield opened
