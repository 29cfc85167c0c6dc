"""Boosters fitted with `base_margin`, `init_score` or `baseline`, against their own `predict`."""

from functools import partial

import catboost
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import whyphi
from tests.support.boosters import saved
from tests.support.models import assert_matches, quietly
from tests.support.oracle import brute_force
from tests.support.server import ADMIN_KEY, ok, problem
from whyphi.models.adapters import source_for
from whyphi.models.package import open_package, pack
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.specs import ModelFacts
from whyphi.tables.parser import RowParser
from whyphi.tables.table import as_table

LOG = {"feature": "exposure", "transform": "log"}
INPUTS = ["age", "power"]


def policies():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(size=400).round(2),
            "exposure": rng.uniform(0.05, 6, 400).round(2),
            "power": rng.normal(size=400).round(2),
            "area": rng.choice(["town", "city", "coast"], 400),
        }
    )
    rate = np.exp(0.5 * frame.age * (frame.power > 0) + 0.7 * (frame.area == "city") - 0.5)
    return frame, rng.poisson(rate * frame.exposure)


WHOLE, CLAIMS = policies()
FRAME, MARGIN = WHOLE.drop(columns="area"), np.log(WHOLE.exposure.to_numpy())
OBJECTIVES = {
    "xgboost": {"count": "count:poisson", "binary": "binary:logistic", "value": "reg:squarederror"},
    "lightgbm": {"count": "tweedie", "binary": "binary", "value": "regression"},
    "catboost": {"count": "Poisson", "binary": "Logloss", "value": "RMSE"},
}


def boosted(library, inputs, task="count", **options):
    objective, is_binary = OBJECTIVES[library][task], task == "binary"
    target = (CLAIMS > 1).astype(int) if is_binary else CLAIMS
    if library == "xgboost":
        kind = xgb.XGBClassifier if is_binary else xgb.XGBRegressor
        model = kind(n_estimators=8, objective=objective, n_jobs=1, **options)
        return quietly(partial(model.fit, base_margin=MARGIN), inputs, target)
    if library == "lightgbm":
        kind = lgb.LGBMClassifier if is_binary else lgb.LGBMRegressor
        model = kind(n_estimators=8, objective=objective, n_jobs=1, verbose=-1, **options)
        return model.fit(inputs, target, init_score=MARGIN)
    kind = catboost.CatBoostClassifier if is_binary else catboost.CatBoostRegressor
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = kind(iterations=8, depth=3, loss_function=objective, **quiet, **options)
    return model.fit(inputs, target, baseline=MARGIN)


def own(model, inputs, margin, scale):
    """What the library predicts with this margin. A classifier gives its second class's."""
    if isinstance(model, xgb.XGBModel):
        matrix = xgb.DMatrix(inputs, base_margin=margin)
        return model.get_booster().predict(matrix, output_margin=scale == "raw")
    if isinstance(model, lgb.LGBMModel):
        raw = model.predict(inputs, raw_score=True) + margin
        return {"raw": raw, "response": np.exp(raw), "probability": expit(raw)}[scale]
    labels = model.get_cat_feature_indices()
    pool = catboost.Pool(inputs, baseline=np.asarray(margin), cat_features=labels)
    kind = {"raw": "RawFormulaVal", "response": "Exponent", "probability": "Probability"}[scale]
    return model.predict(pool, prediction_type=kind).reshape(len(margin), -1)[:, -1]


def check(fitted, model, frame, inputs_of, method="tree"):
    """Every scale against brute force, and the package against the library."""
    explainer = whyphi.Explainer(fitted, frame[:10], offset=LOG, threads=1)
    assert explainer.why().startswith(method)
    assert list(explainer.players) == list(frame)
    packed = open_package(pack(fitted, as_table(frame), ModelFacts(offset=LOG)), ModelPolicy())
    rows = RowParser(packed.signature.features).parse_whole(as_table(frame))
    # CatBoost keeps a baseline as float32.
    explainer.signature = explainer.signature.model_copy(update={"precision": "float32"})
    for scale in explainer.signature.units:

        def output(rows, scale=scale):
            outputs = own(model, inputs_of(rows), np.log(rows.exposure.to_numpy()), scale)
            return np.column_stack([1 - outputs, outputs]) if scale == "probability" else outputs

        assert_matches(explainer, frame[:10], frame[10:13], output, scale=scale)
        expected = quietly(output, frame).reshape(len(frame), -1)[:, -1]
        actual = packed.scorers[scale].predict(rows)[:, -1]
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("task", ["count", "binary", "value"])
@pytest.mark.parametrize("library", OBJECTIVES)
def test_a_wrapper_and_its_file(library, task):
    model = boosted(library, FRAME[INPUTS], task)
    for fitted in (model, source_for(model).load(saved(model))):
        check(fitted, model, FRAME, lambda rows: rows[INPUTS])


@pytest.mark.parametrize("library", OBJECTIVES)
def test_an_offset_that_is_also_a_feature(library):
    model = boosted(library, FRAME)
    check(model, model, FRAME, lambda rows: rows)


@pytest.mark.parametrize(
    ("library", "task", "options", "method"),
    [
        ("xgboost", "count", {"booster": "gblinear"}, "linear"),
        ("xgboost", "count", {"booster": "dart", "rate_drop": 0.3, "base_score": 7}, "tree"),
        ("lightgbm", "count", {"linear_tree": True}, "exact"),
        ("lightgbm", "binary", {"linear_tree": True}, "exact"),
    ],
)
def test_other_boosters(library, task, options, method):
    model = boosted(library, FRAME[INPUTS], task, **options)
    check(model, model, FRAME, lambda rows: rows[INPUTS], method)


def test_catboost_with_labels():
    inputs = [*INPUTS, "area"]
    model = boosted("catboost", WHOLE[inputs], cat_features=["area"], max_ctr_complexity=1)
    check(model, model, WHOLE, lambda rows: rows[inputs])


@pytest.mark.parametrize("library", OBJECTIVES)
@pytest.mark.parametrize("step", [StandardScaler, PCA])
def test_the_end_of_a_pipeline(library, step):
    # One pipeline is given the exposure and drops it, and the other never sees it.
    columns = list(WHOLE) if step is PCA else [*INPUTS, "area"]
    steps = make_column_transformer((step(), INPUTS), (OneHotEncoder(), ["area"]))
    model = boosted(library, steps.fit_transform(WHOLE[columns]))
    pipeline = make_pipeline(steps, model)
    check(pipeline, model, WHOLE, lambda rows: steps.transform(rows[columns]), "tree")


@pytest.mark.parametrize("features", [None, ["a", "prior", "b"]])
def test_arrays_without_names(features):
    inputs = FRAME[INPUTS].to_numpy()
    model, place = boosted("xgboost", inputs), 2 if features is None else 1
    table = np.insert(inputs, place, MARGIN, axis=1)
    offset = {"feature": "prior", "transform": "identity"}
    explainer = whyphi.Explainer(model.get_booster(), table[:10], offset=offset, features=features)

    def output(rows):
        return model.predict(np.delete(rows, place, axis=1), base_margin=rows[:, place])

    assert_matches(explainer, table[:10], table[10:13], output, scale="response")
    with pytest.raises(InvalidInput, match="Add 'prior' to the background"):
        whyphi.Explainer(model, inputs, offset=offset)


@pytest.mark.parametrize(("value", "cause"), [(0, "above 0"), (-1, "above 0"), (None, "missing")])
def test_an_exposure_without_a_logarithm_is_an_error(value, cause):
    model = boosted("xgboost", FRAME)
    bad = FRAME[:10].copy()
    bad.loc[3, "exposure"] = value
    with pytest.raises(InvalidInput, match=f"exposure.*{cause}"):
        whyphi.Explainer(model, FRAME[:10], offset=LOG).explain(bad)
    with pytest.raises(InvalidInput, match=f"exposure.*{cause}"):
        whyphi.Explainer(model, bad, offset=LOG)


def test_models_that_take_no_offset():
    inputs = FRAME[INPUTS]
    for model, cause in [
        (PoissonRegressor().fit(inputs, CLAIMS), "only for XGBoost"),
        (lambda rows: rows.age, "only for XGBoost"),
        (xgb.XGBClassifier(n_estimators=2).fit(inputs, CLAIMS % 3), "several scores"),
        (boosted("lightgbm", inputs, "value", reg_sqrt=True), "link"),
    ]:
        with pytest.raises(InvalidInput, match=f"offset: .*{cause}"):
            whyphi.Explainer(model, FRAME[:10], offset=LOG)
    with pytest.raises(InvalidInput, match="exposure: The table has no such column"):
        whyphi.Explainer(boosted("xgboost", inputs), inputs, offset=LOG)


def test_a_server_applies_the_offset_or_says_that_there_is_none(any_server):
    model = boosted("xgboost", FRAME[INPUTS])
    plain = ok(any_server.register("claims-plain", saved(model), FRAME[INPUTS][:10]), 201)
    assert "no_offset" in [warning["code"] for warning in plain["warnings"]]
    version = ok(any_server.register("claims", saved(model), FRAME[:10], offset=LOG), 201)
    assert version["offset"] == LOG
    assert "no_offset" not in [warning["code"] for warning in version["warnings"]]

    row = FRAME.iloc[10].to_dict()
    answer = any_server.explain("claims", row, scale="response")
    phi, base = brute_force(
        lambda rows: model.predict(rows[INPUTS], base_margin=np.log(rows.exposure)),
        FRAME[10:11],
        FRAME[:10],
    )
    assert answer["phi"] == pytest.approx(dict(zip(FRAME, phi, strict=True)), abs=1e-5)
    assert answer["base_value"] == pytest.approx(base, rel=1e-5)
    refused = any_server.http.post(
        "/explain", json={"model": "claims", "row": row | {"exposure": 0}}
    )
    problem(refused, 422, "outside_domain")

    with whyphi.Client(any_server.url, ADMIN_KEY) as client:
        client.register("claims-fitted", model, FRAME[:10], description="Policies", offset=LOG)
        batch = {"model": "claims-fitted", "rows": [row], "scale": "response"}
        headers = {"Prefer": "respond-async"}
        job = ok(any_server.http.post("/explain/batch", json=batch, headers=headers), 202)
        (result,) = client.wait(job["id"]).results
        assert result.phi == pytest.approx(answer["phi"])
        assert client.replay(result.id).outcome == "match"

    package = pack(model, as_table(FRAME[INPUTS]))
    problem(any_server.register("claims-packed", package, FRAME[:10], offset=LOG), 422)
