import pickle
import uuid
from hashlib import sha256

import joblib
import numpy as np
import pytest
import sklearn.base
import skops.io
from sklearn.linear_model import LinearRegression

from tests.support.examples import APPLICANT, CATALOGUE, credit
from tests.support.packages import Unruly
from whyphi.client.uploads import registration_parts
from whyphi.models.formats import format_of
from whyphi.schemas.errors import InvalidInput, ModelRefused, NotFound


def model_part(model, **options):
    return registration_parts("m", model, credit().background, "Rows", options)["model"]


def test_the_life_of_a_model(client):
    name, example = uuid.uuid4().hex, credit()
    first = client.register(
        name,
        example.model,
        example.background.assign(weight=np.arange(30), label="x"),
        description="Weighted",
        background_name="all",
        weight_column="weight",
        groups={"income": ("salary", "bonus")},
    )
    assert first.backgrounds[0].left_out_columns == ["label"]
    explanation = client.explain(name, APPLICANT)
    margins = example.model.decision_function(example.background)
    assert explanation.base_value == pytest.approx(np.average(margins, weights=np.arange(30)))
    assert list(explanation.phi) == ["income", "debt", "home"]

    client.add_background(name, "one", [APPLICANT], description="Her")
    assert set(client.explain(name, APPLICANT, background="one").phi.values()) == {0}
    codes = dict.fromkeys(explanation.phi, CATALOGUE["codes"]["debt"])
    assert client.set_reasons(name, {**CATALOGUE, "codes": codes}).revision == 1
    assert client.explain(name, APPLICANT, reasons=3).reasons[0].code == "R02"
    assert client.set_alias(name, "live", 1).aliases == {"default": 1, "live": 1}
    assert client.set_retention(name, 30).retention_days == 30
    for alias in ("live", "default"):
        client.remove_alias(name, alias)
    client.retire(name, 1)
    assert client.version(name, 1).retired_at is not None
    assert name in [listing.name for listing in client.models()]


def test_a_model_without_names_takes_an_array(client):
    name, rows = uuid.uuid4().hex, np.random.default_rng(0).normal(size=(20, 2))
    model = LinearRegression().fit(rows, rows @ [3, -2])
    client.register(name, model, rows, description="Rows", features=["a", "b"])
    phi = client.explain_batch(name, rows).to_frame()[["phi_a", "phi_b"]]
    assert phi.to_numpy() == pytest.approx((rows - rows.mean(axis=0)) * [3, -2])


def test_pickles_and_skops_files_become_the_same_package_as_the_model(tmp_path):
    joblib.dump(credit().model, tmp_path / "plain")
    joblib.dump(credit().model, tmp_path / "compressed", compress=3)
    (tmp_path / "oldest").write_bytes(pickle.dumps(credit().model, protocol=0))
    (tmp_path / "skops").write_bytes(credit().file)
    package = model_part(credit().model)
    assert format_of(package) == "package"
    assert {path.name: model_part(path) == package for path in tmp_path.iterdir()} == dict.fromkeys(
        ("plain", "compressed", "oldest", "skops"), True
    )


def test_a_skops_file_with_unreviewed_types_is_not_opened(tmp_path):
    skops.io.dump(Unruly(), tmp_path / "model")
    assert model_part(tmp_path / "model") == (tmp_path / "model").read_bytes()


def test_a_librarys_own_file_goes_as_it_is(client, tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    rows = credit().rows[["salary", "debt"]]
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, rows.debt), 3)
    booster.save_model(path := tmp_path / "model.txt")
    version = client.register(uuid.uuid4().hex, path, rows, description="Rows")
    assert version.sha256 == sha256(path.read_bytes()).hexdigest()


def test_a_pickle_from_another_scikit_learn_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(sklearn.base, "__version__", "1.2.0")
        joblib.dump(credit().model, tmp_path / "model")
    with pytest.raises(ModelRefused, match=r"saved by scikit-learn 1\.2\.0"):
        model_part(tmp_path / "model")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps(LinearRegression())[:40], "can't be opened"),
        (b"cabsent_module\nModel\n.", "No module named 'absent_module'"),
        (pickle.dumps({"model": 1}), "A dict is not a model"),
        (b"credit,age\n1,2\n", "no format that whyphi reads"),
        (b"", "empty"),
    ],
)
def test_a_file_that_holds_no_model(tmp_path, content, cause):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(ModelRefused, match=cause):
        model_part(tmp_path / "model")


def test_slips_are_named(client):
    with pytest.raises(InvalidInput, match="Did you mean 'groups'"):
        model_part(credit().model, group={})
    with pytest.raises(InvalidInput, match="empty"):
        client.model("")
    with pytest.raises(NotFound):
        client.model("..")
