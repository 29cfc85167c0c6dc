import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from packaging.version import Version
from scipy import sparse
from scipy.special import softmax
from sklearn.pipeline import make_pipeline

import whyphi
from tests.support import boosters
from tests.support.boosters import as_codes, assert_explained, categorical, pick, saved
from tests.support.models import assert_predicts, fit, numbers, outcome, quietly
from whyphi.models.adapters import xgboost as source
from whyphi.models.package import pack_file
from whyphi.models.package.contents import LibraryFile, module_for
from whyphi.models.policy import ModelPolicy
from whyphi.models.source import Hints
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.schemas.specs import ModelFacts
from whyphi.tables.rows import Rows
from whyphi.tables.table import as_table

SMALL = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1}
LOG_LINK = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "reg:logistic")


def outputs(model):
    found = {"raw": partial(model.predict, output_margin=True)}
    if isinstance(model, xgb.XGBClassifier):
        if model.objective not in ("binary:hinge", "binary:logitraw"):
            found["probability"] = model.predict_proba
    elif model.objective in LOG_LINK:
        found["response"] = model.predict
    return found


def check(model, table, method="tree", name="model.json", **options):
    file = quietly(saved, model, name)
    return assert_explained(model, table, outputs(model), method, file=file, **options)


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        (xgb.XGBRegressor, "value", {"booster": "dart", "rate_drop": 0.4}),
        (xgb.XGBRegressor, "value", {"tree_method": "exact", "gamma": 3, "max_depth": 6}),
        (
            xgb.XGBRegressor,
            "value",
            {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]},
        ),
        (xgb.XGBRegressor, "positive", {"objective": "count:poisson"}),
        (xgb.XGBRegressor, "positive", {"objective": "survival:cox"}),
        (xgb.XGBRegressor, 2, {"objective": "reg:logistic"}),
        (xgb.XGBRegressor, "several", {}),
        (xgb.XGBRegressor, "several", {"multi_strategy": "multi_output_tree"}),
        (xgb.XGBRFRegressor, "value", {}),
        (xgb.XGBClassifier, 2, {"base_score": 0.2}),
        (xgb.XGBClassifier, 2, {"objective": "binary:logitraw", "base_score": 0.2}),
        (xgb.XGBClassifier, 2, {"objective": "binary:hinge"}),
        (xgb.XGBClassifier, 3, {}),
        (xgb.XGBClassifier, 3, {"objective": "multi:softmax"}),
        (xgb.XGBClassifier, 3, {"multi_strategy": "multi_output_tree"}),
        (xgb.XGBRFClassifier, 3, {}),
    ],
)
def test_options(kind, target, options):
    table, score = numbers(gaps=True)
    check(fit(quietly(kind, **SMALL | options), table, outcome(score, target)), table)


@pytest.mark.parametrize(("kind", "target"), [(xgb.XGBRegressor, "value"), (xgb.XGBClassifier, 3)])
def test_the_linear_booster_reads_a_gap_as_zero(kind, target):
    table, score = numbers(gaps=True)
    model = fit(kind(booster="gblinear", n_estimators=5), table, outcome(score, target))
    check(model, table, "linear")


def test_several_labels_are_separate_outputs():
    table, score = numbers()
    model = fit(xgb.XGBClassifier(**SMALL), table, np.column_stack([score > 1, table[:, 1] > 0]))
    own = outputs(model)
    assert_explained(model, table, {"raw": own["raw"], "response": own["probability"]})


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
@pytest.mark.parametrize("target", [2, 3])
def test_categories_as_labels(name, target):
    frame, score = categorical()
    model = xgb.XGBClassifier(**SMALL, enable_categorical=True, max_cat_to_onehot=target * 2 - 3)
    fit(model, frame, outcome(score, target))
    explainer = check(model, frame, name=name)
    boosters.assert_row_alone_equals_batch(model, frame)
    with pytest.raises(InvalidInput, match="no category 'tent'"):
        explainer.explain({"age": 30, "home": "tent", "income": 9, "grade": 3})


def test_categories_as_codes_take_their_labels_from_the_spec():
    frame, score = categorical()
    codes, labels = as_codes(frame)
    model = xgb.XGBRegressor(**SMALL, enable_categorical=True, feature_types=["q", "c", "q", "c"])
    fit(model, codes.to_numpy(), score)
    odd = np.array([[30, 17, 9, -1], [30, -0.5, 9, 1.5]])
    check(model, codes.to_numpy(), rows=odd)
    own = {"raw": lambda rows: model.predict(as_codes(rows)[0].to_numpy())}
    assert_explained(model, frame, own, categories=labels)
    with pytest.raises(InvalidInput, match=r"categories\.home.*order of their codes"):
        whyphi.Explainer(model, frame)


def test_the_spec_cannot_reorder_categories():
    frame, score = categorical()
    model = fit(xgb.XGBRegressor(**SMALL, enable_categorical=True), frame, score)
    with pytest.raises(InvalidInput, match="codes stand for"):
        whyphi.Explainer(model, frame, categories={"grade": [40, 10, 3, -2]})


def test_labels_beyond_ascii_are_never_garbled():
    frame, score = categorical()
    frame["home"] = frame.home.cat.rename_categories({"007": "éa"})
    model = fit(xgb.XGBRegressor(**SMALL, enable_categorical=True), frame, score)
    stated = {}
    if Version(xgb.__version__) < Version("3.4"):
        with pytest.raises(InvalidInput, match="not ASCII"):
            whyphi.Explainer(model, frame)
        stated = {"home": frame.home.cat.categories.tolist()}
    check(model, frame, categories=stated)


def test_a_wrapper_stops_at_its_best_iteration_and_a_booster_does_not():
    table, score = numbers()
    model = xgb.XGBRegressor(n_estimators=60, learning_rate=0.9, early_stopping_rounds=5, n_jobs=1)
    model.fit(table[:150], score[:150], eval_set=[(table[150:], score[150:])], verbose=False)
    booster = model.get_booster()
    assert np.abs(booster.inplace_predict(table) - model.predict(table)).max() > 0.01
    check(model, table)
    assert_explained(model, table, outputs(model))
    assert_explained(booster, table, {"raw": booster.inplace_predict}, file=saved(booster))


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("marker", [-1, 0, 77])
def test_a_file_or_booster_with_any_marker_is_refused_until_it_is_stated(marker, method):
    table, score = numbers(gaps=True)
    table = np.nan_to_num(table, nan=marker)
    model = fit(xgb.XGBRegressor(n_estimators=20, missing=marker, tree_method=method), table, score)
    for fitted in (model.get_booster(), source.load(saved(model))):
        with pytest.raises(InvalidInput, match="missing: The model"):
            whyphi.Explainer(fitted, table[:2])
        assert_predicts(whyphi.Explainer(fitted, table[:2], missing=marker), table, model.predict)


def marked_and_nan(marked_column_has_nan=False):
    table, score = numbers(gaps=True)
    table[:, :3] = np.abs(table[:, :3])
    first = 150 if marked_column_has_nan else None
    table[:first, 0] = np.nan_to_num(table[:first, 0], nan=-1)
    table[:, 2] = np.nan_to_num(table[:, 2], nan=-1) if first is None else table[:, 2]
    return fit(xgb.XGBRegressor(n_estimators=20, missing=-1), table, score), table


@pytest.mark.parametrize("n_rows", [20, 300])
@pytest.mark.parametrize("in_one_column", [False, True])
def test_a_nan_does_not_hide_a_marker(in_one_column, n_rows):
    model, table = marked_and_nan(in_one_column)
    for fitted in (model.get_booster(), source.load(saved(model))):
        with pytest.raises(InvalidInput, match=r"missing: .*-1"):
            whyphi.Explainer(fitted, table[:n_rows])
        assert_predicts(whyphi.Explainer(fitted, table, missing=-1), table, model.predict)


def test_a_marker_that_the_background_lacks_is_asked_for():
    model, table = marked_and_nan()
    with pytest.raises(InvalidInput, match="missing values in 'x0' and the background shows none"):
        whyphi.Explainer(model.get_booster(), table[(table != -1).all(axis=1)])


def test_a_wrappers_file_from_xgboost_1_holds_its_marker():
    model, table = marked_and_nan()
    booster = model.get_booster().copy()
    booster.set_attr(scikit_learn='{"missing": -1, "_estimator_type": "regressor"}')
    for fitted in (booster, source.load(saved(booster)), source.load(source.dump(booster))):
        assert_predicts(whyphi.Explainer(fitted, table[:20]), table, model.predict)
        with pytest.raises(InvalidInput, match="own `missing` is -1"):
            whyphi.Explainer(fitted, table[:20], missing=0)


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize("are_flags", [True, False])
def test_a_model_fitted_on_a_sparse_matrix_is_refused_until_that_is_stated(are_flags, method):
    table, score = numbers()
    table = np.where(table > 0.8, 1.0 if are_flags else table, 0.0)
    model = xgb.XGBRegressor(n_estimators=20, tree_method=method)
    fit(model, sparse.csr_matrix(table), score)
    with pytest.raises(InvalidInput, match="sparse matrix"):
        whyphi.Explainer(model, table[:30])
    with pytest.raises(InvalidInput, match="sparse matrix"):
        whyphi.Explainer(make_pipeline(model), table[:30])
    explainer = whyphi.Explainer(model, table[:30], missing=0)
    assert_predicts(explainer, table, lambda rows: model.predict(sparse.csr_matrix(rows)))
    dense = fit(model, table, score)
    assert_predicts(whyphi.Explainer(dense.get_booster(), table[:30]), table, dense.predict)


@pytest.mark.parametrize("missing", [0.0, -999.1])
def test_a_wrappers_missing_value(missing):
    table, score = numbers(gaps=True)
    table = np.nan_to_num(table, nan=missing)
    model = fit(xgb.XGBRegressor(**SMALL, missing=missing), table, score)
    assert_explained(model, table, outputs(model))


def test_a_booster_that_predicts_labels_still_has_probabilities():
    table, score = numbers()
    options = {"objective": "multi:softmax", "num_class": 3}
    booster = xgb.train(options, xgb.DMatrix(table, outcome(score, 3)), 4)
    raw = partial(booster.inplace_predict, predict_type="margin")
    own = {"raw": raw, "probability": lambda rows: softmax(raw(rows), axis=1)}
    explainer = assert_explained(booster, table, own, classes=["low", "mid", "high"])
    assert explainer.signature.targets == ("low", "mid", "high")


def test_a_subclass_is_explained_by_its_own_predict():
    class Floored(xgb.XGBRegressor):
        def predict(self, rows):
            return np.maximum(super().predict(rows), 1)

    table, score = numbers()
    model = fit(Floored(**SMALL), table, score)
    result = whyphi.Explainer(model, table[:10]).explain(table[:30])
    np.testing.assert_allclose(result.prediction, model.predict(table[:30]), rtol=1e-5)


@pytest.mark.parametrize("booster", ["gbtree", "dart", "gblinear"])
def test_threads_get_the_same_predictions(booster):
    table, score = numbers()
    model = fit(xgb.XGBRegressor(n_estimators=5, booster=booster), table, score)
    predict = partial(source.predict, model, source.signature(model, Hints()), scale="raw")
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(predict, map(Rows, np.split(table, 30))))
    np.testing.assert_array_equal(np.vstack(parts)[:, 0], quietly(model.predict, table))


@pytest.mark.parametrize("rng", boosters.generators())
def test_drawn_options_on_awkward_data(rng):
    table, score = boosters.awkward(rng)
    kind, target, objective = pick(
        rng,
        (xgb.XGBRegressor, "value", pick(rng, "reg:absoluteerror", "reg:pseudohubererror")),
        (xgb.XGBRegressor, "positive", pick(rng, "reg:gamma", "reg:tweedie")),
        (xgb.XGBRegressor, "several", "reg:squarederror"),
        (xgb.XGBClassifier, 2, "binary:logistic"),
        (xgb.XGBClassifier, 4, "multi:softprob"),
    )
    options = pick(
        rng,
        {"tree_method": pick(rng, "exact", "approx"), "gamma": pick(rng, 0, 1)},
        {"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0},
        {"booster": "dart", "rate_drop": 0.5, "normalize_type": pick(rng, "tree", "forest")},
        {"num_parallel_tree": 2, "subsample": 0.7},
    )
    model = kind(**SMALL | options, objective=objective, missing=pick(rng, np.nan, np.nan, 0.0))
    training = table[:-30] if np.isnan(model.missing) else np.nan_to_num(table[:-30])
    fit(model, training, outcome(score, target)[:-30])
    assert_explained(model, table, outputs(model))


@pytest.fixture(scope="module")
def fitted():
    frame, score = categorical()
    return fit(xgb.XGBRegressor(**SMALL, enable_categorical=True), frame, score)


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.6, 0.99])
def test_a_truncated_file_is_refused(fitted, name, share):
    data = saved(fitted, name)
    with pytest.raises(ModelRefused, match="cut short"):
        source.load(data[: int(share * len(data))])


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_a_newer_versions_file_is_refused_naming_both_versions(name):
    table, score = numbers()
    fitted = xgb.XGBRegressor(**SMALL).fit(table, score)

    def written_by(*version):
        data = saved(fitted, name)
        if name == "model.json":
            return json.dumps(json.loads(data) | {"version": version}).encode()
        return data[:-7] + b"i%ci%ci%c}" % version

    def upload(data):
        background = as_table(table[:10])
        pack_file(LibraryFile("xgboost", data), background, ModelFacts(), ModelPolicy())

    major, minor, _ = Version(xgb.__version__).release
    upload(written_by(major, minor, 9))
    both = rf"XGBoost {major}\.10\.0 and the server has {re.escape(xgb.__version__)}"
    with pytest.raises(ModelRefused, match=both):
        upload(written_by(major, 10, 0))
    with pytest.raises(ModelRefused, match=both):  # as inside a package, and unreadable
        source.load(written_by(major, 10, 0).replace(b"gbtree", b"future"))


def test_macos_and_linux_pin_the_same_versions():
    constraints = (Path(__file__).parents[3] / "constraints.txt").read_text()
    macos, linux = (
        re.findall(rf"^{name}==(.*) and sys_platform", constraints, re.MULTILINE)
        for name in ("xgboost", "xgboost-cpu")
    )
    assert macos
    assert macos == linux


def test_a_mac_without_openmp_is_told_what_to_install(monkeypatch):
    def fail(name):
        raise xgb.core.XGBoostError("Library not loaded: @rpath/libomp.dylib")

    monkeypatch.setattr("whyphi.models.package.contents.import_module", fail)
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(ModelRefused, match="brew install libomp"):
        module_for("xgboost")


@pytest.mark.parametrize(
    ("field", "value"),
    [("left_children", 10**6), ("right_children", -7), ("left_children", 0), ("split_indices", 4)],
)
def test_a_bad_index_is_refused(fitted, field, value):
    document = json.loads(saved(fitted))
    document["learner"]["gradient_booster"]["model"]["trees"][1][field][0] = value
    with pytest.raises(ModelRefused, match="damaged"):
        source.load(json.dumps(document).encode())


def test_an_unfitted_model_is_refused():
    with pytest.raises(ModelRefused, match="not fitted"):
        whyphi.Explainer(xgb.XGBRegressor(), pd.DataFrame({"a": [1.0]}))
