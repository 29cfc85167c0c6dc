import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from tests.models.adapters.serving import assert_served, register
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes import remote
from whyphi.models.runtimes.remote import connection
from whyphi.schemas.errors import InvalidInput, ModelRefused, RemoteFailure, RemoteTimeout
from whyphi.schemas.specs import RemoteSpec
from whyphi.tables.rows import Rows

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(RANDOM.normal(size=(40, 3)), columns=["a", "b", "c"])
SECRET = "Bearer 5ecret"


def score(rows):
    a, b, c = np.array(rows, float).T
    return 2 * a + b * c


def chances(rows):
    return expit(np.outer(score(rows), [-1, 1]))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.reply(*((200, self.server.metadata) if self.server.metadata else (404, {})))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.calls.append((self.client_address, self.headers, body))
        with suppress(ConnectionError):
            if server.faults:
                return server.faults.pop(0)(self)
            try:
                self.reply(200, server.answer(body))
            except (TypeError, ValueError) as error:
                self.reply(400, {"error": str(error)})

    def reply(self, status, body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Speaks all three protocols for `model`. Each of `faults` takes the place of one answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.metadata, self.calls, self.faults = score, None, [], []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/v2/models/m/infer"
        self.closing = threading.Event()

    def answer(self, body):
        if "instances" in body or "dataframe_split" in body:
            rows = body.get("instances") or body["dataframe_split"]["data"]
            return {"predictions": np.asarray(self.model(rows)).tolist()}
        tensors = [np.array(each["data"], object).reshape(each["shape"]) for each in body["inputs"]]
        outputs = np.asarray(self.model(np.column_stack(tensors)))
        tensor = {"name": "out", "shape": outputs.shape, "data": outputs.ravel().tolist()}
        return {"outputs": [tensor]}

    def register(self, protocol="kserve_v1", frame=FRAME, **options):
        return register(self.url, protocol, frame, **options)


def running():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


server, other = pytest.fixture(running, name="server"), pytest.fixture(running, name="other")


def predict(model, count=2):
    return model.scorers["raw"].predict(Rows(np.ones((count, 3))))


def status(code, body=b"", **headers):
    return lambda handler: handler.reply(code, body, **headers)


@pytest.mark.parametrize("protocol", ["kserve_v1", "oip_v2", "mlflow"])
def test_each_protocol_against_brute_force(server, protocol):
    assert_served(server.register(protocol), FRAME, score)
    server.model = chances
    assert_served(server.register(protocol, classes=["no", "yes"]), FRAME, chances)
    server.model = lambda rows: chances(rows)[:, 1]
    assert_served(server.register(protocol, classes=["no", "yes"]), FRAME, chances)


@pytest.mark.parametrize("protocol", ["kserve_v1", "oip_v2", "mlflow"])
def test_text_and_gaps(server, protocol):
    def model(rows):
        frame = pd.DataFrame(np.asarray(rows, object), columns=list("abc"))
        return (frame.a.astype(float).fillna(7) * (frame.c == "007") + frame.b).to_numpy(float)

    frame = FRAME.assign(a=FRAME.a.where(FRAME.b < 0.5), c=["007", "NA"] * 20)
    server.model = model
    assert_served(server.register(protocol, frame), frame, model)


def test_records_are_matched_to_classes_by_name(server):
    server.model = lambda rows: [{"yes": yes, "no": no} for no, yes in chances(rows)]
    assert_served(server.register("mlflow", classes=["no", "yes"]), FRAME, chances)


def test_inputs_follow_the_servers_metadata(server):
    kinds = {"c": "FP32", "b": "INT64", "a": "FP32"}
    server.metadata = {
        "inputs": [{"name": n, "datatype": t, "shape": [-1]} for n, t in kinds.items()]
    }
    server.model = lambda rows: score(np.asarray(rows)[:, ::-1])
    frame = FRAME.assign(b=np.arange(40))
    assert_served(server.register("oip_v2", frame), frame, score)
    assert {each["name"]: each["datatype"] for each in server.calls[0][2]["inputs"]} == kinds


def test_rows_go_in_blocks_over_one_connection(server):
    model = server.register()
    server.calls.clear()
    np.testing.assert_array_equal(predict(model, 5000), np.full((5000, 1), 3.0))
    assert len(server.calls) == 3
    assert len({address for address, _, _ in server.calls}) == 1


@pytest.mark.parametrize("classes", [None, [0, 1]])
@pytest.mark.parametrize("kind", [int, float, bool, str])
def test_labels_are_refused(server, kind, classes):
    server.model = lambda rows: (score(rows) > 0).astype(kind)
    with pytest.raises(ModelRefused, match="class labels"):
        server.register(classes=classes)


@pytest.mark.parametrize(
    ("model", "classes", "cause"),
    [
        (lambda rows: RANDOM.normal(score(rows), 0.01), None, "differently"),
        (lambda rows: score(rows) - score(rows).mean(), None, "differently"),
        (lambda rows: score(rows)[:-1], None, "each of 40 rows"),
        (chances, None, "2 numbers for each row"),
        (chances, [0, 1, 2], "2 numbers for each row"),
        (score, [0, 1], "not probabilities"),
        (lambda rows: int("three columns"), None, "400 Bad Request.*three columns"),
    ],
)
def test_a_model_that_has_no_shapley_values_is_refused(server, model, classes, cause):
    server.model = model
    with pytest.raises(ModelRefused, match=cause):
        server.register(classes=classes)


def test_a_changed_model_is_noticed_at_the_next_call(server):
    model = server.register()
    server.model = lambda rows: 1.001 * score(rows)
    with pytest.raises(RemoteFailure) as caught:
        assert_served(model, FRAME, score)
    assert caught.value.code == "remote_model_changed"
    server.model = score
    assert predict(model)[0, 0] == 3


def test_passing_faults_are_retried_a_few_times(server):
    model = server.register()
    server.faults = [status(503), lambda handler: setattr(handler, "close_connection", True)]
    assert predict(model)[0, 0] == 3
    server.faults = [status(429)] * 5
    with pytest.raises(RemoteFailure, match="429"):
        predict(model)
    assert len(server.faults) == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (status(500, b"row [1, 2, 3]"), r"answered 500 Internal Server Error\.$"),
        (status(200, b"<html>"), "not JSON"),
        (status(200, b'{"predictions": [NaN]}'), "not JSON"),
        (status(200, b"[1, 2]"), "stated protocol"),
        (status(200, b'{"predictions": [[1], 2]}'), "stated protocol"),
        (status(200, b" " * (connection.MAX_ANSWER_BYTES + 1)), "over 32 MB"),
    ],
)
def test_a_bad_answer_is_not_retried(server, fault, cause):
    model = server.register()
    server.faults = [fault]
    with pytest.raises(RemoteFailure, match=cause):
        predict(model)


def drip(handler):
    handler.send_response(200)
    handler.send_header("Content-Length", "1000000")
    handler.end_headers()
    while not handler.server.closing.wait(0.01):
        handler.wfile.write(b" ")


@pytest.mark.parametrize("fault", [lambda handler: handler.server.closing.wait(), drip])
def test_a_silent_or_endless_server_times_out(server, fault):
    server.faults = [fault]
    with pytest.raises(RemoteTimeout):
        server.register(policy={"remote_timeout_seconds": 0.2})


def test_neither_a_redirect_nor_a_proxy_is_followed(server, other, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://{other.host}")
    monkeypatch.setenv("no_proxy", "")
    server.faults = [status(307, Location=other.url)]
    with pytest.raises(ModelRefused, match="Redirects are not followed"):
        server.register()
    assert not other.calls


def test_only_listed_hosts_are_permitted(server, other):
    def connect(url, *hosts):
        remote.connect(RemoteSpec(url=url, protocol="mlflow"), ModelPolicy(remote_hosts=hosts))

    connect(server.url, "127.0.0.1")
    for url, hosts in [
        (server.url, ()),
        (other.url, (server.host,)),
        (f"http://{server.host}@{other.host}/", (server.host,)),
        (f"http://user:word@{server.host}/", (server.host,)),
        (f"{server.url}?token=word", (server.host,)),
        (f"ftp://{server.host}/", (server.host,)),
        (f"http://{server.host}x/", (server.host,)),
    ]:
        with pytest.raises(InvalidInput, match=r"remote\.url") as caught:
            connect(url, *hosts)
        assert "word@" not in caught.value.detail


def test_a_credential_is_sent_and_never_repeated(server):
    options = {"credential": "team", "policy": {"remote_credentials": {"team": SECRET}}}
    server.register(**options)
    assert {headers["Authorization"] for _, headers, _ in server.calls} == {SECRET}
    server.faults = [status(401, f"{SECRET} has expired".encode())]
    with pytest.raises(ModelRefused, match="401") as caught:
        server.register(**options)
    assert "5ecret" not in caught.value.detail
    with pytest.raises(RemoteFailure) as caught:
        server.register(credential="team", policy={"remote_credentials": {"team": f"{SECRET}\n"}})
    assert "5ecret" not in caught.value.detail
    assert caught.value.__suppress_context__
    with pytest.raises(InvalidInput, match=r"remote\.credential"):
        server.register(credential="team")
