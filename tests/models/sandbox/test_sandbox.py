import io
import json
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import joblib
import onnx.parser
import psutil
import pytest
import sklearn
import skops.io
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from xgboost import XGBRegressor

from tests.support.packages import (
    SPEC,
    Unruly,
    assert_explains,
    members_of,
    numbers,
    with_json,
    zipped,
)
from whyphi.models.adapters import catboost
from whyphi.models.package import open_package, pack, pack_file
from whyphi.models.package.contents import LibraryFile
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.sandbox import inspect_upload
from whyphi.schemas.errors import InvalidInput, ModelRefused, TooLarge
from whyphi.tables.files import read_table
from whyphi.tables.table import as_table

FRAME, LABELS = numbers()
TABLE = read_table(FRAME[:30].to_csv(index=False).encode())


def as_onnx(fitted):
    weights = ", ".join(map(str, fitted.coef_))
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        linear (float[N, 3] rows) => (float[N, 1] price)
        <float[3, 1] weights = {{{weights}}}, float[1] bias = {{{fitted.intercept_}}}>
        {{ price = Gemm(rows, weights, bias) }}
    """).SerializeToString()


FORMATS = {
    "package": (Ridge(), lambda fitted: pack(fitted, TABLE)),
    "skops": (Ridge(), skops.io.dumps),
    "skops black box": (KNeighborsRegressor(), skops.io.dumps),
    "xgboost json": (XGBRegressor(n_estimators=3), lambda m: m.get_booster().save_raw("json")),
    "xgboost ubjson": (XGBRegressor(n_estimators=3), lambda m: m.get_booster().save_raw("ubj")),
    "lightgbm": (
        LGBMRegressor(n_estimators=3, verbose=-1),
        lambda fitted: fitted.booster_.model_to_string().encode(),
    ),
    "catboost": (CatBoostRegressor(3, verbose=0, allow_writing_files=False), catboost.dump),
    "onnx": (Ridge(), as_onnx),
}


@cache
def saved(name):
    estimator, save = FORMATS[name]
    return bytes(save(estimator.fit(FRAME, LABELS)))


def inspect(upload, spec=SPEC, table=TABLE, **policy):
    return inspect_upload(upload, spec, table, ModelPolicy(**policy))


def unruly(fault=None, report_to=None):
    return skops.io.dumps(Unruly(fault, report_to and str(report_to)).fit(FRAME, LABELS))


def with_joblib(compress):
    buffer = io.BytesIO()
    joblib.dump(Ridge(), buffer, compress=compress)
    return buffer.getvalue()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_from_its_content(name):
    model = open_package(inspect(saved(name)), ModelPolicy())
    assert_explains(model, FORMATS[name][0].predict, FRAME)


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("name", FORMATS)
def test_a_truncated_file_is_refused(name, share):
    upload = saved(name)
    # LightGBM's file ends in notes on training, without which the model is still whole.
    whole = upload.index(b"end of trees") if name == "lightgbm" else len(upload)
    with pytest.raises(ModelRefused):
        inspect(upload[: int(share * whole)])


@pytest.mark.parametrize(
    ("upload", "words"),
    [
        (b"", "empty"),
        *[(pickle.dumps(Ridge(), protocol), "pickle") for protocol in range(6)],
        *[(with_joblib(compress), "joblib") for compress in (0, 3, "gzip", "bz2", "xz", "lzma")],
        (b"age,debt\n1,2\n", "no format"),
        (b'{"name": "tree", "tree_info": []}', "JSON, but not"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (zipped({"archive/data.pkl": b""}), "PyTorch"),
        (zipped({"model.json": b"{}"}), "zip archive"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_file_is_named_with_the_way_out(upload, words):
    with pytest.raises(ModelRefused, match=f"^The model file is [^.]*{words}.*whyphi register"):
        inspect(upload)


@pytest.mark.parametrize(("content", "words"), [({"a": 1}, "holds a dict"), (Ridge(), "fitted")])
def test_a_skops_file_of_something_else_is_refused(content, words):
    with pytest.raises(ModelRefused, match=words):
        inspect(skops.io.dumps(content))


def test_a_skops_file_must_come_from_the_same_minor_version():
    def from_version(version):
        members = members_of(saved("skops"))
        schema = members["schema.json"].replace(sklearn.__version__.encode(), version.encode())
        return zipped({**members, "schema.json": schema})

    inspect(from_version(".".join([*sklearn.__version__.split(".")[:2], "99"])))
    with pytest.raises(ModelRefused, match=r"scikit-learn 1\.2\.0.*whyphi register"):
        inspect(from_version("1.2.0"))


def test_errors_keep_their_fields():
    with pytest.raises(InvalidInput) as raised:
        inspect(saved("package"), table=as_table(FRAME.drop(columns="debt")))
    assert [error.field for error in raised.value.errors] == ["debt"]


def test_a_spec_may_not_contradict_a_package():
    inspect(saved("package"), SPEC.model_copy(update={"features": list(FRAME)}))
    with pytest.raises(InvalidInput, match="features: The package was made with"):
        inspect(saved("package"), SPEC.model_copy(update={"features": list(FRAME)[::-1]}))


def test_a_missing_extra_is_named(monkeypatch):
    file = LibraryFile("lightgbm", saved("lightgbm"))
    monkeypatch.delitem(sys.modules, "whyphi.models.adapters.lightgbm", raising=False)
    monkeypatch.setitem(sys.modules, "lightgbm", None)  # as if it were not installed
    with pytest.raises(ModelRefused, match=r"pip install 'whyphi\[lightgbm\]'"):
        pack_file(file, TABLE, SPEC, ModelPolicy())


def test_a_model_is_a_file_or_remote():
    with pytest.raises(InvalidInput, match="either"):
        inspect(None)


def test_a_crash_is_reported_and_the_next_upload_works():
    with pytest.raises(ModelRefused, match=r"crashed on this file \(Abort"):
        inspect(unruly("crashes"))
    inspect(unruly())


@pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux")
def test_the_check_is_confined(tmp_path):
    with pytest.raises(InvalidInput, match="PermissionError"):
        inspect(unruly(report_to=tmp_path / "report.json"))
    assert not any(tmp_path.iterdir())


def test_a_skops_file_with_code_is_not_loaded_where_code_is_forbidden():
    with pytest.raises(ModelRefused, match="WHYPHI_MODEL_CODE forbids"):
        inspect(unruly("crashes"), model_code="forbidden")


def test_a_stored_package_with_a_type_that_was_trusted_opens_in_a_worker():
    fitted = Unruly().fit(FRAME, LABELS)
    members = members_of(pack(fitted, TABLE))
    del members["library.pickle"]
    stored = zipped(members | {"library.skops": skops.io.dumps(fitted)})
    stored = with_json(stored, "model.json", lambda layout: layout.update(origin="skops"))
    stored = with_json(stored, "whyphi.json", lambda each: each.update(format=1, requirements=None))
    model = open_package(stored, ModelPolicy())
    assert model.has_workers
    assert_explains(model, fitted.predict, FRAME)


def test_time_is_limited():
    with pytest.raises(TooLarge, match="WHYPHI_LOAD_SECONDS"):
        inspect(unruly("hangs"), load_seconds=0.5)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_memory_is_limited():
    inspect(unruly(), load_memory_mb=256)
    with pytest.raises(TooLarge, match="WHYPHI_LOAD_MEMORY_MB"):
        inspect(unruly("is greedy"), load_memory_mb=256)


def test_uploads_may_overlap():
    uploads = [saved("skops"), saved("lightgbm")] * 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(inspect, uploads)) == [inspect(each) for each in uploads[:2]] * 3


def test_a_launcher_that_died_is_replaced():
    inspect(saved("package"))
    (launcher,) = [
        child
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE
        and "whyphi.models.runtimes.sandbox.launcher" in child.cmdline()
    ]
    launcher.kill()
    wait_until(lambda: has_ended(launcher))
    inspect(saved("package"))


def test_the_worker_has_no_secrets_and_ends_with_a_killed_server(tmp_path, monkeypatch):
    report = tmp_path / "report.json"
    (tmp_path / "model.skops").write_bytes(unruly("hangs", report))
    script = """
import pathlib, sys
from tests.support.packages import SPEC, as_table, numbers
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.sandbox import inspect_upload
policy = ModelPolicy(model_code="unconfined")  # so that it can report
inspect_upload(pathlib.Path(sys.argv[1]).read_bytes(), SPEC, as_table(numbers()[0]), policy)
"""
    monkeypatch.setenv("WHYPHI_ADMIN_KEY", "secret")
    monkeypatch.setenv("PGPASSWORD", "secret")
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "model.skops"]) as server:
        try:
            wait_until(lambda: report.exists() or server.poll() is not None)
            started = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.kill()
    worker = json.loads(report.read_text())
    assert {"WHYPHI_ADMIN_KEY", "PGPASSWORD"}.isdisjoint(worker["environment"])
    assert worker["pid"] in [process.pid for process in started]
    wait_until(lambda: all(map(has_ended, started)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
