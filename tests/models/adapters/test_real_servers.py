"""Against KServe, MLServer, MLflow and Triton themselves, which `make soak` installs."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.models.adapters.servers.pipelines import CLASSES, NAMES, build
from tests.models.adapters.serving import assert_served, register
from tests.support.oracle import brute_force
from tests.support.server import Server, ok
from whyphi.schemas.errors import ModelRefused

pytestmark = pytest.mark.soak

SCRIPTS = Path(__file__).with_name("servers")
VENVS = Path(__file__).parents[3] / ".venv-servers"
NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "OTEL_SDK_DISABLED": "true",
}


def python_of(product):
    if not (VENVS / product / ".installed").exists():
        pytest.skip(f"{product} is not installed: `make soak` does that")
    return VENVS / product / "bin" / "python"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def serving(product, directory, ready_path, *arguments, n_ports=1):
    """Runs the product's script in its own environment, and yields the server's URL."""
    python, ports = python_of(product), free_ports(n_ports)
    command = [python, SCRIPTS / f"run_{product}.py", *map(str, ports), *arguments]
    environment = os.environ | NO_TELEMETRY | {"PYTRITON_HOME": str(directory)}
    environment["PATH"] = f"{python.parent}{os.pathsep}{environment['PATH']}"
    url = f"http://127.0.0.1:{ports[0]}"
    with subprocess.Popen(command, cwd=directory, env=environment, process_group=0) as process:
        try:
            while not is_ready(url + ready_path):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.2)
            yield url
        finally:
            # Triton runs in a process group of its own, and only its parent can stop it.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


@pytest.fixture(scope="module")
def whyphi(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("whyphi") / "data", remote_hosts="127.0.0.1") as server:
        yield server


@pytest.fixture(scope="module")
def kserve(tmp_path_factory, whyphi):
    explainer_host = whyphi.http.base_url.netloc.decode()
    directory = tmp_path_factory.mktemp("kserve")
    with serving("kserve", directory, "/v1/models/mixed", explainer_host) as url:
        yield url


@pytest.fixture(scope="module")
def mlserver(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlserver")
    with serving("mlserver", directory, "/v2/health/ready", n_ports=2) as url:
        for name in NAMES:
            while not is_ready(f"{url}/v2/models/{name}/ready"):
                time.sleep(0.2)
        yield url


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with serving("triton", tmp_path_factory.mktemp("triton"), "/v2/models/columns/ready") as url:
        while not is_ready(f"{url}/v2/models/matrix/ready"):
            time.sleep(0.2)
        yield url


def assert_explains(url, protocol, name):
    model, frame = build(name)
    served = register(url, protocol, frame, classes=CLASSES)
    given = (lambda rows: rows.to_numpy()) if name == "plain" else (lambda rows: rows)
    assert_served(served, frame, lambda rows: model.predict_proba(given(rows)))


@pytest.mark.parametrize("name", NAMES)
def test_kserve_v1(kserve, name):
    assert_explains(f"{kserve}/v1/models/{name}:predict", "kserve_v1", name)


@pytest.mark.parametrize("name", NAMES)
def test_kserve_v2(kserve, name):
    assert_explains(f"{kserve}/v2/models/{name}/infer", "oip_v2", name)


@pytest.mark.parametrize("name", NAMES)
def test_mlserver(mlserver, name):
    assert_explains(f"{mlserver}/v2/models/{name}/infer", "oip_v2", name)


def test_mlservers_labels_are_refused(mlserver):
    with pytest.raises(ModelRefused, match="class labels"):
        register(f"{mlserver}/v2/models/named/infer", "oip_v2", build("named")[1])


def test_mlflow(tmp_path):
    with serving("mlflow", tmp_path, "/ping", "mixed", "predict_proba") as url:
        assert_explains(f"{url}/invocations", "mlflow", "mixed")


def test_mlflows_labels_are_refused(tmp_path):
    with (
        serving("mlflow", tmp_path, "/ping", "named", "predict") as url,
        pytest.raises(ModelRefused, match="class labels"),
    ):
        register(f"{url}/invocations", "mlflow", build("named")[1])


def test_triton_gets_small_batches_and_gaps(triton):
    frame = build("plain")[1]
    served = register(f"{triton}/v2/models/matrix/infer", "oip_v2", frame)
    assert_served(served, frame, lambda rows: 2 * rows.a.fillna(7) + rows.b * rows.c)


def test_triton_gets_typed_columns_and_gives_the_named_output(triton):
    frame, url = build("mixed")[1].drop(columns="c"), f"{triton}/v2/models/columns/infer"
    with pytest.raises(ModelRefused, match=r"2 outputs.*remote\.output"):
        register(url, "oip_v2", frame)
    served = register(url, "oip_v2", frame, remote={"output": "score"})
    assert_served(served, frame, lambda rows: rows.a.fillna(7) * (rows.home == "007") + rows.b / 3)


def test_kserve_calls_whyphi_to_explain_a_model_that_it_hosts(whyphi, kserve):
    model, frame = build("mixed")
    remote = {"url": f"{kserve}/v1/models/mixed:predict", "protocol": "kserve_v1"}
    ok(whyphi.register("mixed", None, frame[:10], remote=remote, classes=CLASSES), 201)
    # What the predictor takes, the explainer takes too.
    body = {"inputs": [frame[10:12].to_dict("list")], "parameters": {"target": "good"}}
    predicted = httpx.post(remote["url"], json=body, trust_env=False).json()["predictions"]
    key = whyphi.http.headers["Authorization"]

    # KServe's client calls whyphi, and then KServe's server, which passes the request on.
    for url in (str(whyphi.http.base_url), kserve):
        script = [python_of("kserve"), SCRIPTS / "call_with_kserve.py"]
        printed = subprocess.check_output([*script, url, "mixed", key, json.dumps(body)])
        ready, answer = json.loads(printed)
        assert ready is True
        np.testing.assert_allclose(answer["predictions"], np.array(predicted)[:, 2])
        for at, explanation in zip((10, 11), answer["explanations"], strict=True):
            phi, _ = brute_force(model.predict_proba, frame[at : at + 1], frame[:10])
            values = [explanation["phi"][name] for name in frame]
            np.testing.assert_allclose(values, phi[:, 2], atol=1e-9)
