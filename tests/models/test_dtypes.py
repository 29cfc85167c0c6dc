"""A model gets its columns in the dtypes that its owner's own calls give it."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from xgboost import XGBRegressor

import whyphi
from tests.support.models import assert_explained, assert_matches, fit, mixed, numbers
from tests.support.oracle import brute_force
from whyphi.client.encoding import table_file
from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.models.building import build_model
from whyphi.models.package import open_package, pack
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.schemas.explanations import Options
from whyphi.schemas.specs import ModelFacts
from whyphi.tables.files import read_table
from whyphi.tables.parser import RowParser

NARROW = {
    "float32": "float32",
    "float16": "float16",
    "beside small integers": {"a": "float32", "b": "float32", "c": "int8", "d": "float32"},
    "beside int64": {"a": "float32", "b": "float32", "c": "int64", "d": "float32"},
}


def tied(dtypes):
    """Few distinct values, so that many lie on a threshold."""
    table, score = numbers()
    return pd.DataFrame(table.round(1), columns=list("abcd")).astype(dtypes), score


def booster():
    return XGBRegressor(n_estimators=8, n_jobs=1)


def forest():
    return RandomForestRegressor(5, random_state=0)


def assert_packed(model, frame, file, **facts):
    """Through a package made from `file`, with rows in that format too."""
    write = {"csv": lambda rows: rows.to_csv().encode(), "parquet": pd.DataFrame.to_parquet}[file]
    table = read_table(write(frame[:40]))
    opened = open_package(pack(model, table, ModelFacts(**facts)), ModelPolicy())
    engine = Engine(opened, build_background(table, opened.signature.features), {})
    rows = engine.parser.parse_table(read_table(write(frame[40:43])))
    result = engine.explain(engine.plan(Options()), rows)
    for index in range(3):
        phi, _ = brute_force(model.predict, frame[40 + index :][:1], frame[:40])
        np.testing.assert_allclose(result.phi[index], phi, atol=1e-5)
    return result.explainer


@pytest.mark.parametrize("dtypes", NARROW.values(), ids=NARROW)
@pytest.mark.parametrize(
    "step",
    [
        pre.StandardScaler,
        pre.MinMaxScaler,
        pre.RobustScaler,
        lambda: pre.FunctionTransformer(np.cbrt),
    ],
)
def test_a_step_on_narrow_floats_before_trees(step, dtypes):
    frame, score = tied(dtypes)
    assert_explained(fit(make_pipeline(step(), booster()), frame, score), frame, "tree")


def test_float64_would_be_wrong_for_those_models():
    frame, score = tied("float32")
    model = fit(make_pipeline(pre.StandardScaler(), booster()), frame, score)
    assert np.abs(model.predict(frame) - model.predict(frame.astype(float))).max() > 0.1


def test_a_float32_array():
    frame, score = tied("float32")
    model = make_pipeline(SimpleImputer(), pre.StandardScaler(), forest())
    assert_explained(fit(model, frame.to_numpy(), score), frame.to_numpy(), "tree")


def test_a_smooth_model_on_float32_keeps_its_closed_form():
    frame, score = tied("float32")
    frame["a"] += 2000
    model = fit(Ridge(), frame, score)
    result = whyphi.Explainer(model, frame[:20]).explain(frame[20:21])
    assert result.explainer == "linear"
    np.testing.assert_allclose(result.prediction, model.predict(frame[20:21]), atol=1e-3)


@pytest.mark.parametrize("file", ["csv", "parquet"])
@pytest.mark.parametrize("dtypes", ["float32", "float64", NARROW["beside int64"]], ids=str)
@pytest.mark.parametrize("final", [booster, forest])
def test_float32_from_a_file(final, dtypes, file):
    frame, score = tied(dtypes)
    model = fit(make_pipeline(pre.StandardScaler(), final()), frame, score)
    assert assert_packed(model, frame, file) == "tree"


@pytest.mark.parametrize(
    "model", [HistGradientBoostingRegressor(max_iter=8), LGBMRegressor(n_estimators=8, verbose=-1)]
)
def test_a_number_is_rounded_as_in_training(model):
    """0.2 is the middle of 0.1 and 0.3 in float64, and lies to one side of it in float32."""
    for middle in (0.2, 0.4, 0.7):
        table = np.resize(np.float32([middle - 0.1, middle + 0.1]), (100, 1))
        fit(model, table, np.arange(100) % 2)
        result = whyphi.Explainer(model, table[:2]).explain([middle])
        np.testing.assert_allclose(result.prediction, model.predict(np.float32([[middle]])))


@pytest.mark.parametrize(
    ("decimals", "dtype"), [(20, "float32"), (20, "float64"), (6, "float64"), (8, "float64")]
)
def test_the_digits_of_a_file_show_float32_where_there_are_no_thresholds(decimals, dtype):
    table, score = numbers()
    frame = pd.DataFrame(table.round(decimals), columns=list("abcd"), dtype=dtype)
    model = fit(make_pipeline(pre.KBinsDiscretizer(3, strategy="uniform"), Ridge()), frame, score)
    features = build_model(model, read_table(frame[:30].to_csv().encode())).signature.features
    assert {feature.dtype or "float64" for feature in features} == {dtype}


def scaled(final):
    return lambda: make_pipeline(pre.StandardScaler(), final())


FITS = {
    "scaled booster": scaled(booster),
    "scaled forest": scaled(forest),
    "scaled neighbours": scaled(KNeighborsRegressor),
    "bins": lambda: make_pipeline(pre.KBinsDiscretizer(5), Ridge()),
    "xgboost": booster,
    "lightgbm": lambda: LGBMRegressor(n_estimators=8, n_jobs=1, verbose=-1),
    "catboost": lambda: CatBoostRegressor(20, verbose=0, allow_writing_files=False, thread_count=1),
}


def predictions(model, background, rows, **dtypes):
    """What whyphi predicts, with both tables as CSV."""
    table, rows = (read_table(each.to_csv().encode()) for each in (background, rows))
    built = build_model(model, table, ModelFacts(dtypes=dtypes))
    return built.scorers["raw"].predict(RowParser(built.signature.features).parse_whole(rows))[:, 0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("make", FITS.values(), ids=FITS)
def test_a_small_csv_background_gives_the_right_predictions_or_a_refusal(make, dtype):
    """On rows that the background doesn't hold, too. Only narrow floats may be refused."""
    rng = np.random.default_rng(0)
    read = pd.DataFrame(rng.normal(20, 9, (400, 3)).round(1), columns=list("abc"))
    frame = read.astype(dtype)
    model = fit(make(), frame[:200], np.sin(read[:200] / 4).sum(axis=1))
    try:
        found = predictions(model, read[-2:], read)
    except InvalidInput as error:
        found = predictions(model, read[-2:], read, **{"*": dtype})
        refusal = error.detail
        assert dtype != "float64"
        assert f'{{"*": "{dtype}"}}' in refusal
    np.testing.assert_allclose(found, model.predict(frame), atol=1e-5)


def doubled(frame):
    return 2 * frame


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_model_that_shows_no_dtype_is_refused_only_if_that_matters(dtype):
    frame, score = tied(dtype)
    steps = pre.FunctionTransformer(doubled), pre.FunctionTransformer(np.cbrt)
    smooth = fit(make_pipeline(*steps, Ridge()), frame, score)
    np.testing.assert_allclose(predictions(smooth, frame, frame), smooth.predict(frame), atol=1e-5)
    model = fit(make_pipeline(*steps, booster()), frame, score)
    with pytest.raises(InvalidInput, match="may have been fitted on float32"):
        predictions(model, frame, frame)
    found = predictions(model, frame, frame, **{"*": dtype})
    np.testing.assert_allclose(found, model.predict(frame), atol=1e-5)


def test_the_client_sends_a_frames_floats_as_they_are():
    frame, _ = tied({"a": "float16", "b": "float32", "c": "int8"})
    assert read_table(table_file(frame)).dtypes == frame.dtypes.astype(str).to_dict()


def test_float32_categories_as_a_file_writes_them():
    frame, score = tied("float32")
    steps = make_column_transformer(
        (pre.OneHotEncoder(handle_unknown="ignore"), ["b"]), remainder="passthrough"
    )
    assert_packed(fit(make_pipeline(steps, Ridge()), frame, score), frame, "csv")


def typed():
    frame, score = mixed(gaps=False)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(len(frame)) * 29, "h")
    return pd.DataFrame({"count": frame.grade, "flag": frame.age > 40, "day": days}), score


def engineered(frame):
    digits = frame["count"].astype(str).str.len()
    return np.column_stack([digits, ~frame.flag, frame.day.dt.day_of_week]).astype(float)


def test_a_step_of_the_users_gets_integers_booleans_and_dates():
    frame, score = typed()
    model = fit(make_pipeline(pre.FunctionTransformer(engineered), forest()), frame, score)
    assert_explained(model, frame, "tree")
    assert_packed(model, frame, "parquet")
    assert_packed(model, frame, "csv", dtypes={"day": "datetime64[us]"})


COLUMNS = {
    "int8": pd.Series([1, 2, 100, 4], dtype="int8"),
    "bool": pd.Series([True, False, False, True]),
    "float32": pd.Series([0.1, 0.2, np.nan, 0.7], dtype="float32"),
    "Int64": pd.Series([1, None, 3, 4], dtype="Int64"),
    "boolean": pd.Series([True, None, False, False], dtype="boolean"),
    "string": pd.Series(["a", None, "b", "NA"], dtype="string"),
    "category": pd.Series(pd.Categorical(["b", "a", None, "b"], ["z", "b", "a"])),
    "codes": pd.Series(pd.Categorical([7, 3, 3, 5], [7, 5, 3], ordered=True)),
    "intervals": pd.Series(pd.cut([5, 30, 70, np.nan], [0, 18, 65, np.inf])),
    "dates": pd.Series(pd.to_datetime(["2024-01-01", None, "2024-03-09", "2025-01-01"])),
    "zoned": pd.Series(pd.date_range("2024-03-30", periods=4, freq="17h", tz="Europe/Paris")),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
@pytest.mark.parametrize("names", [("x", "y"), (0, 1), (2020, 7)], ids=str)
def test_a_function_gets_the_backgrounds_dtypes_and_names(column, names):
    frame = pd.DataFrame(dict(zip(names, [column, [1.0, 2.0, 3.0, 5.0]], strict=True)))
    known = {str(cell): code for code, cell in enumerate(column.tolist())}

    def function(rows):
        assert rows.dtypes.tolist() == frame.dtypes.tolist()
        return np.array([known[str(cell)] for cell in rows[names[0]].tolist()]) * rows[names[1]]

    assert_matches(whyphi.Explainer(function, frame), frame, frame, function)


def test_one_rows_gap_leaves_the_integers_of_the_others():
    frame = pd.DataFrame({"a": [1, 20, 300], "b": [1, 2, 3]})
    explainer = whyphi.Explainer(lambda rows: rows.a.map(repr).str.len() * rows.b, frame)
    result = explainer.explain([[4000, 1], [None, 1], [0.25, 1]])
    assert result.prediction.tolist() == [len("4000"), len("nan"), len("0.25")]
    np.testing.assert_allclose(result.phi[0], explainer.explain([4000, 1]).phi[0])


def test_intervals_before_an_encoder():
    frame, score = mixed(gaps=False)
    frame["age"] = pd.cut(frame.age, [0, 30, 50, 100])
    steps = make_column_transformer(
        (pre.OneHotEncoder(handle_unknown="ignore"), ["age", "home"]), remainder="passthrough"
    )
    model = fit(make_pipeline(steps, forest()), frame, score)
    assert_explained(model, frame, "tree")
    assert_packed(model, frame, "csv")


def test_code_that_sees_more_than_a_row_carries_is_refused():
    frame = pd.DataFrame({"a": pd.Series(["x", None], dtype=object), "b": [1.0, 2.0]})
    with pytest.raises(ModelRefused, match="None for NaN"):
        whyphi.Explainer(lambda rows: rows.a.map(lambda cell: cell is None) * rows.b, frame)


@pytest.mark.parametrize(
    ("dtypes", "message"),
    [
        ({"agee": "float32"}, "Did you mean 'age'"),
        ({"age": "decimal"}, "dtypes.age"),
        ({"age": "datetime64[us, dateutil//zones/mine]"}, "dtypes.age"),
        ({"*": "int64"}, "float16, float32 or float64"),
        ({"home": "int64"}, "not a number"),
        ({"home": "category"}, "needs the labels"),
    ],
)
def test_stated_dtypes_are_checked(dtypes, message):
    with pytest.raises(InvalidInput, match=message):
        whyphi.Explainer(lambda rows: rows.age, mixed(gaps=False)[0], dtypes=dtypes)
