"""Against MLflow and MLServer themselves. Each needs its command, and scikit-learn beside it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import joblib
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.models.adapters.serving import assert_served, register
from tests.support.models import mixed, numbers, outcome
from whyphi.schemas.errors import ModelRefused

pytestmark = pytest.mark.soak

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
SAVE_FOR_MLFLOW = """
import sys, joblib, mlflow.sklearn
mlflow.sklearn.save_model(
    joblib.load("model.joblib"), "saved", pyfunc_predict_fn=sys.argv[1], pip_requirements=[],
    serialization_format="cloudpickle",
)
"""


def installed(command):
    found = shutil.which(command)
    if found is None:
        pytest.skip(f"`{command}` is not installed")
    return Path(found).resolve()


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def serving(command, directory, ready_url):
    environment = os.environ | NO_TELEMETRY
    environment["PATH"] = f"{command[0].parent}{os.pathsep}{environment['PATH']}"
    with subprocess.Popen(command, cwd=directory, env=environment, process_group=0) as process:
        try:
            while not is_ready(ready_url):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.5)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def pipeline():
    frame, score = mixed(gaps=False)
    columns = make_column_transformer((OneHotEncoder(), ["home"]), remainder=StandardScaler())
    return make_pipeline(columns, LogisticRegression()).fit(frame, outcome(score, "binary")), frame


@pytest.mark.parametrize("method", ["predict_proba", "predict"])
def test_mlflow(tmp_path, method):
    mlflow, (port,) = installed("mlflow"), free_ports(1)
    model, frame = pipeline()
    joblib.dump(model, tmp_path / "model.joblib")
    save = [mlflow.with_name("python"), "-c", SAVE_FOR_MLFLOW, method]
    subprocess.run(save, cwd=tmp_path, env=os.environ | NO_TELEMETRY, check=True)
    url = f"http://127.0.0.1:{port}"
    options = f"models serve -m saved --env-manager local -h 127.0.0.1 -p {port}".split()
    with serving([mlflow, *options], tmp_path, f"{url}/ping"):
        if method == "predict":
            with pytest.raises(ModelRefused, match="class labels"):
                register(f"{url}/invocations", "mlflow", frame)
        else:
            served = register(f"{url}/invocations", "mlflow", frame, classes=["bad", "good"])
            assert_served(served, frame, model.predict_proba)


def test_mlserver(tmp_path):
    mlserver, ports = installed("mlserver"), free_ports(2)
    table, score = numbers()
    plain = LogisticRegression().fit(table, outcome(score, 3))
    models = {"plain": (plain, pd.DataFrame(table, columns=list("abcd"))), "mixed": pipeline()}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "metrics_endpoint": None}
    settings |= {"http_port": ports[0], "grpc_port": ports[1]}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    for name, (model, _) in models.items():
        (tmp_path / name).mkdir()
        joblib.dump(model, tmp_path / name / "model.joblib")
        runtime = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
        runtime["parameters"] = {"uri": "model.joblib"}
        (tmp_path / name / "model-settings.json").write_text(json.dumps(runtime))
    url = f"http://127.0.0.1:{ports[0]}/v2/models"
    with serving([mlserver, "start", "."], tmp_path, f"{url}/plain/ready"):
        frame = models["plain"][1]
        served = register(f"{url}/plain/infer", "oip_v2", frame, classes=[0, 1, 2])
        assert_served(served, frame, lambda rows: plain.predict_proba(rows.to_numpy()))
        with pytest.raises(ModelRefused, match="class labels"):
            register(f"{url}/plain/infer", "oip_v2", frame)
        model, frame = models["mixed"]
        served = register(f"{url}/mixed/infer", "oip_v2", frame, classes=["bad", "good"])
        assert_served(served, frame, model.predict_proba)
