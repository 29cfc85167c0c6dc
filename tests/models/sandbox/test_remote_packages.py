import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.packages import SPEC, assert_explains, members_of, numbers
from whyphi.models.package import open_package, read_manifest
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.sandbox import inspect_upload
from whyphi.schemas.errors import InvalidInput, RemoteFailure
from whyphi.schemas.specs import RemoteSpec
from whyphi.tables.table import as_table

FRAME, _ = numbers()


class Handler(BaseHTTPRequestHandler):
    """KServe v1 for age * debt + shift. It takes a gap only in the feature that it ignores."""

    def do_POST(self):
        rows = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["instances"]
        status, answer = 200, {}
        if self.headers["Authorization"] != "Bearer secret":
            status = 401
        elif any(None in row[:2] for row in rows):
            status = self.server.status_for_gaps
        else:
            answer = {"predictions": [age * debt + self.server.shift for age, debt, _ in rows]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.shift, server.status_for_gaps = 0.0, 400
        address = f"127.0.0.1:{server.server_port}"
        url = f"http://{address}/v1/models/loans:predict"
        remote = RemoteSpec(url=url, protocol="kserve_v1", credential="loans")
        server.spec = SPEC.model_copy(update={"remote": remote})
        server.policy = ModelPolicy(
            remote_hosts=[address], remote_credentials={"loans": "Bearer secret"}
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def register(server):
    return inspect_upload(None, server.spec, as_table(FRAME[:30]), server.policy)


def test_a_remote_model_is_packed_without_its_credential(server):
    package = register(server)
    assert not any(b"secret" in content for content in members_of(package).values())
    assert read_manifest(package).source == "remote kserve_v1"
    model = open_package(package, server.policy)
    assert [feature.accepts_missing for feature in model.signature.features] == [False, False, True]
    assert_explains(model, lambda rows: rows.age * rows.debt, FRAME)


def test_a_change_is_noticed_on_loading(server):
    package = register(server)
    server.shift = 0.01
    with pytest.raises(RemoteFailure, match="no longer answers as it did"):
        open_package(package, server.policy)


def test_an_outage_is_not_taken_for_a_refusal_of_gaps(server):
    server.status_for_gaps = 503
    with pytest.raises(RemoteFailure, match="503"):
        register(server)


def test_an_uploaded_package_may_not_call_a_host_that_is_not_listed(server):
    package = register(server)
    with pytest.raises(InvalidInput, match="not a permitted model server"):
        inspect_upload(package, SPEC, as_table(FRAME[:30]), ModelPolicy())
