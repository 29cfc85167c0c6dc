"""Models from a scikit-learn that is several minor versions behind the server's."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sklearn

from tests.support.packages import SPEC, mixed, phi_of
from whyphi.models.model import BlackBox
from whyphi.models.package import open_package, read_manifest
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.sandbox import inspect_upload
from whyphi.schemas.errors import ModelRefused
from whyphi.tables.table import as_table

OLD_PYTHON = os.environ.get("WHYPHI_TEST_OLD_PYTHON")
ROOT = Path(__file__).parents[3]
FRAME, _ = mixed()

pytestmark = pytest.mark.skipif(
    not OLD_PYTHON,
    reason="WHYPHI_TEST_OLD_PYTHON names no Python with scikit-learn 1.6, skops, pandas, numba "
    "and pydantic",
)

SCRIPT = """
import json, pathlib, sys
import skops.io
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import *
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from tests.support.oracle import brute_force
from tests.support.packages import mixed, prepared
from whyphi.models.package import pack
from whyphi.tables.table import as_table

def scaled(estimator):
    complete = [name for name in frame.select_dtypes("number") if frame[name].notna().all()]
    return make_pipeline(make_column_transformer((StandardScaler(), complete)), estimator)

frame, labels = mixed()
for name, estimator in {
    "linear": prepared(LogisticRegression()),
    "forest": prepared(RandomForestClassifier(3, random_state=0)),
    "boosting": prepared(GradientBoostingClassifier(n_estimators=3)),
    "histogram": HistGradientBoostingClassifier(max_iter=3, categorical_features=["home"]),
    "network": prepared(MLPClassifier((4,), tol=1, random_state=0)),
    "machine": prepared(SVR()),
    "isotonic": prepared(CalibratedClassifierCV(method="isotonic", cv=2)),
    "neighbours": prepared(KNeighborsClassifier()),
    "bayes": prepared(GaussianNB()),
    "scaled_bayes": scaled(GaussianNB()),
    "scaled_neighbours": scaled(KNeighborsClassifier()),
}.items():
    fitted = estimator.fit(frame, labels)
    predict = fitted.predict if name == "machine" else lambda x: fitted.predict_proba(x)[:, 1]
    phi, _ = brute_force(predict, frame.iloc[[50]], frame[:10])
    path = pathlib.Path(sys.argv[1], name)
    path.with_suffix(".json").write_text(json.dumps(phi.tolist()))
    path.with_suffix(".whyphi").write_bytes(pack(fitted, as_table(frame[:30])))
    path.with_suffix(".skops").write_bytes(skops.io.dumps(fitted))
"""
PORTABLE = ["linear", "forest", "boosting", "histogram", "network", "machine", "isotonic"]
# Black boxes. An old SimpleImputer lacks an attribute that today's needs.
STILL_RUN = ["scaled_bayes", "scaled_neighbours"]
BROKEN = ["bayes", "neighbours"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    directory = tmp_path_factory.mktemp("old")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "app")])}
    subprocess.run([OLD_PYTHON, "-c", SCRIPT, directory], env=environment, check=True)
    old = read_manifest((directory / "linear.whyphi").read_bytes()).library_versions["scikit-learn"]
    assert int(sklearn.__version__.split(".")[1]) - int(old.split(".")[1]) >= 3
    return directory


def register(path):
    return inspect_upload(path.read_bytes(), SPEC, as_table(FRAME[:10]), ModelPolicy())


def assert_right(model, made, name):
    scale = "raw" if name == "machine" else "probability"
    phi = phi_of(model, FRAME.iloc[[50]], FRAME[:10], scale)
    np.testing.assert_allclose(phi, json.loads((made / f"{name}.json").read_text()), atol=1e-9)


@pytest.mark.parametrize("name", PORTABLE)
def test_a_portable_package_gives_the_old_librarys_values(made, name):
    assert_right(open_package(register(made / f"{name}.whyphi"), ModelPolicy()), made, name)


@pytest.mark.parametrize("name", STILL_RUN)
def test_a_black_box_that_still_runs_gives_the_old_librarys_values(made, name):
    model = open_package(register(made / f"{name}.whyphi"), ModelPolicy())
    assert isinstance(model.scorers["probability"].head, BlackBox)
    assert not model.has_workers
    assert_right(model, made, name)


@pytest.mark.parametrize("name", BROKEN)
def test_a_black_box_that_no_longer_runs_gets_its_own_libraries(made, name, environment_dir):
    model = open_package(
        register(made / f"{name}.whyphi"), ModelPolicy(environment_dir=environment_dir)
    )
    assert model.has_workers
    assert_right(model, made, name)


@pytest.mark.parametrize("name", PORTABLE + STILL_RUN + BROKEN)
def test_the_bare_skops_file_is_refused(made, name):
    with pytest.raises(ModelRefused, match=r"saved by scikit-learn 1\..*whyphi register"):
        register(made / f"{name}.skops")
