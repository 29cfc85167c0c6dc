"""Models with their owners' code, on a real server that can't import that code."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from tests.models.runtimes import owners
from tests.models.runtimes.owners import BAD, FRAME, NUMBERS, trees
from tests.operations.support import whyphi
from tests.support.oracle import brute_force
from tests.support.server import ADMIN_KEY, Server, ok, problem
from whyphi import Client
from whyphi.models.package import pack
from whyphi.schemas.errors import ModelRefused
from whyphi.tables.table import as_table

ROOT = Path(__file__).parents[3]
OLD_PYTHON = os.environ.get("WHYPHI_TEST_OLD_PYTHON")
ROW = {"debt": 3.0, "income": 4.0, "age": 30}
CRASHING, HANGING, RAISING = 666, 777, 888


@pytest.fixture(scope="module")
def served(tmp_path_factory, environment_dir):
    folder = tmp_path_factory.mktemp("code")
    settings = {"code_seconds": 5, "job_workers": 1, "environment_dir": environment_dir}
    with Server(folder / "data", **settings) as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    with Client(served.url, ADMIN_KEY) as client:
        yield client


@pytest.mark.parametrize(
    "name",
    [
        *("a_lambda", "own_class", "a_function", "a_function_of_arrays", "a_wrapper", "dates"),
        *("encoders", "imbalanced", "formula"),
    ],
)
def test_it_registers_and_matches_brute_force(client, name):
    if name == "imbalanced":
        pytest.importorskip("imblearn")
    owners.check(client, name)


def register_from(python, server, *names):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "app")])
    command = [python, owners.__file__, server.url, ADMIN_KEY, *names]
    variables = {"PYTHONPATH": paths, "MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run(command, env=os.environ | variables, check=True)


@pytest.mark.skipif(not OLD_PYTHON, reason="WHYPHI_TEST_OLD_PYTHON is not set")
def test_a_notebooks_model_from_other_versions_gets_an_environment(served):
    register_from(OLD_PYTHON, served, "own_class")
    [built] = served.settings["environment_dir"].glob("*/scikit_learn-*")
    assert built.name.startswith("scikit_learn-1.6.")


def new_python(python, folder, *requirements):
    subprocess.run([python, "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "--quiet", "--editable", ROOT, *requirements]
    subprocess.run(install, check=True)
    return folder / "bin/python"


@pytest.mark.soak
def test_heavy_libraries_from_another_python(served, tmp_path):
    if not (other := os.environ.get("WHYPHI_TEST_OTHER_PYTHON")):
        other = shutil.which("python3.13" if sys.version_info[:2] == (3, 12) else "python3.12")
        # A version manager keeps a name on PATH even where that version is not selected.
        if other is None or subprocess.run([other, "-V"], capture_output=True).returncode:
            pytest.skip("WHYPHI_TEST_OTHER_PYTHON names no Python of another minor version")
    python = new_python(other, tmp_path, "optbinning", "interpret-core", "mlflow-skinny")
    names = ("binning", "scorecard", "ebm", "mlflow_flavor", "mlflow_pyfunc", "neighbours")
    register_from(python, served, *names)


@pytest.mark.soak
def test_a_pytorch_module(served, tmp_path):
    register_from(new_python(sys.executable, tmp_path, "torch==2.13.0"), served, "pytorch")


def test_the_command_registers_a_joblib_file_beside_its_module(served, client, tmp_path):
    (tmp_path / "steps.py").write_text(
        "class Ratio:\n    def predict(self, frame):\n        return frame.debt / frame.income"
    )
    save = "import joblib, steps; joblib.dump(steps.Ratio(), 'model.joblib')"
    subprocess.run([sys.executable, "-c", save], cwd=tmp_path, check=True)
    NUMBERS[:20].to_csv(tmp_path / "rows.csv", index=False)
    ended = whyphi(
        *("register", tmp_path / "model.joblib", "--name", "ratio"),
        *("--background", tmp_path / "rows.csv", "--description", "Made up"),
        WHYPHI_URL=served.url,
        WHYPHI_KEY=ADMIN_KEY,
    )
    assert ended.returncode == 0, ended.stderr
    assert client.explain("ratio", ROW).prediction == 0.75


def moody(frame):
    if (frame.age == CRASHING).any():
        ctypes.string_at(0)
    if (frame.age == HANGING).any():
        time.sleep(600)
    if (frame.age == RAISING).any():
        raise ArithmeticError("too old")
    return frame.assign(ratio=frame.debt / frame.income)


@pytest.fixture(scope="module")
def risky(client):
    model = Pipeline([("ratios", FunctionTransformer(moody)), ("trees", trees())])
    client.register("risky", model.fit(NUMBERS, BAD), NUMBERS[:20], description="Made up")
    return model


def ask(server, age):
    return server.http.post("/explain", json={"model": "risky", "row": ROW | {"age": age}})


def test_an_error_names_its_step(served, risky):
    detail = problem(ask(served, RAISING), 422, "model_rejected_input")["detail"]
    assert "step 'ratios'" in detail
    assert "too old" in detail


def test_a_crash_or_a_hang_costs_that_request_alone(served, risky):
    first = ok(ask(served, 30))
    problem(ask(served, CRASHING), 502, "model_crashed")
    assert ok(ask(served, 30))["phi"] == first["phi"]
    with ThreadPoolExecutor(1) as threads:
        hanging = threads.submit(ask, served, HANGING)
        time.sleep(0.2)
        ok(served.http.get("/healthz"))
        assert not hanging.done()
        assert ok(ask(served, 30))["phi"] == first["phi"]
        problem(hanging.result(), 504, "model_timed_out")


def test_a_job_runs_the_code_too(served, client, risky):
    body = {"model": "risky", "rows": NUMBERS[50:52].to_dict("records")}
    job = ok(
        served.http.post("/explain/batch", json=body, headers={"Prefer": "respond-async"}), 202
    )
    expected, _ = brute_force(risky.decision_function, NUMBERS[50:51], NUMBERS[:20])
    phi = client.wait(job["id"]).results[0].phi
    assert list(phi.values()) == pytest.approx(expected, abs=1e-9)


def test_a_bundle_runs_code_only_when_asked(served, client, risky, tmp_path):
    client.explain("risky", ROW, decision_id="bundled")
    client.export(tmp_path / "bundle.zip", decision_id="bundled", include_data=True)
    key = client.checkpoint().public_key
    verify = ("audit", "verify", tmp_path / "bundle.zip", "--public-key", key)
    unasked = whyphi(*verify)
    assert "1 unavailable" in unasked.stdout
    assert "--run-code" in unasked.stdout
    assert "Replayed: 1 match" in whyphi(*verify, "--run-code").stdout


def test_a_step_that_cannot_be_saved_is_named():
    lock = threading.Lock()

    def guarded(frame):
        with lock:
            return frame * frame.debt.to_numpy()[:, None]

    model = Pipeline([("guard", FunctionTransformer(guarded)), ("trees", trees())])
    with pytest.raises(ModelRefused, match=r"step 'guard'.*lock"):
        pack(model.fit(NUMBERS, BAD), as_table(NUMBERS[:20]))


def test_code_that_reads_its_owners_files_is_refused(client, tmp_path):
    (tmp_path / "rate").write_text("2")

    def score(frame):
        return frame.debt * float((tmp_path / "rate").read_text())

    with pytest.raises(ModelRefused, match=r"PermissionError.*no files"):
        client.register("reader", score, FRAME[:20], description="Made up")
