"""Each kind of table, and infinity and times in it, in process and through a server."""

from datetime import date

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, OneHotEncoder

import whyphi
from tests.support.oracle import brute_force
from tests.support.server import ADMIN_KEY
from whyphi.schemas.errors import InvalidInput, WhyphiError

RANDOM = np.random.default_rng(0)
N = 120
LOANS = pd.DataFrame(
    {
        "debt": RANDOM.integers(1, 50, N),
        "income": RANDOM.uniform(1, 9, N).round(2),
        "home": RANDOM.choice(["own", "rent", "other"], N),
    }
)
SCORE = (LOANS.debt / LOANS.income + 5 * (LOANS.home == "rent")).to_numpy()
MATRIX = RANDOM.normal(size=(N, 4)) * (RANDOM.random((N, 4)) < 0.5)
# An absent entry has an effect of its own, unlike that of the numbers on either side of zero.
SPARSE_SCORE = MATRIX @ [1, 2, 3, 4] + 9 * (MATRIX[:, 0] == 0)


@pytest.fixture
def client(any_server):
    with whyphi.Client(any_server.url, ADMIN_KEY) as opened:
        yield opened


@pytest.fixture
def check(client, request):
    """Explains `rows` against `background`, here and on a server, and compares with brute force.

    `plain` has both again as pandas or numpy, which is what `predict` takes.
    """

    def run(model, background, rows, plain, predict, method=None, **options):
        references, wanted = plain
        expected = [
            brute_force(predict, wanted[at : at + 1], references)[0] for at in range(len(wanted))
        ]
        close = {"rtol": 1e-5, "atol": 1e-5}
        result = whyphi.Explainer(model, background, **options).explain(rows)
        np.testing.assert_allclose(result.phi, expected, **close)
        assert method in (None, result.explainer)
        name = f"m{abs(hash(request.node.name))}"
        client.register(name, model, background, description="A few rows", **options)
        batch = client.explain_batch(name, rows)
        assert not batch.failures
        np.testing.assert_allclose(
            [[*each.phi.values()] for each in batch.results], expected, **close
        )
        one = client.explain(name, rows[:1])
        np.testing.assert_allclose([*one.phi.values()], expected[0], **close)
        assert client.replay(one.id).outcome == "match"
        return name, one

    return run


def forest():
    return RandomForestRegressor(5, max_depth=4, random_state=0)


def encoding(*steps):
    encoder = OneHotEncoder(sparse_output=False)
    return make_pipeline(
        *steps, make_column_transformer((encoder, ["home"]), remainder="passthrough"), forest()
    )


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_polars_and_arrow_tables(check, convert):
    model = encoding().fit(pl.from_pandas(LOANS), SCORE)
    plain = LOANS[:8], LOANS[20:23]
    tables = [convert(each.reset_index(drop=True)) for each in plain]
    check(model, *tables, plain, lambda rows: model.predict(pl.from_pandas(rows)), "tree")


def test_a_step_that_is_written_for_polars(check):
    step = FunctionTransformer(lambda rows: rows.with_columns(ratio=rows["debt"] / rows["income"]))
    table = pl.from_pandas(LOANS).with_columns(pl.col("home").cast(pl.Categorical))
    model = encoding(step).fit(table, SCORE)
    plain = LOANS[:8], LOANS[20:23]
    check(model, table[:8], table[20:23], plain, lambda rows: model.predict(pl.from_pandas(rows)))


def test_a_function_gets_polars_types_back():
    table = pl.DataFrame(
        {
            "id": [2**60 + 1, None, 2**60 + 3],
            "day": [date(2027, 1, 1), date(2027, 1, 9), None],
            "grade": pl.Series(["b", "a", None], dtype=pl.Categorical),
            "flag": [True, None, False],
        }
    )

    def function(rows):
        assert rows.schema == table.schema
        score = pl.col("id").fill_null(0) % 8 * pl.col("day").dt.day().fill_null(5)
        return rows.select(score + pl.col("grade").is_null()).to_series()

    explainer = whyphi.Explainer(function, table)
    assert explainer.explain(table).prediction.tolist() == [1, 0, 16]
    assert explainer.explain(table[2]).prediction.tolist() == [16]


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        xgboost.XGBRegressor(n_estimators=8),
        make_pipeline(MaxAbsScaler(), xgboost.XGBRegressor(n_estimators=8)),
        lightgbm.LGBMRegressor(n_estimators=8, min_child_samples=5, verbose=-1),
    ],
    ids=["linear", "xgboost", "scaled-xgboost", "lightgbm"],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_sparse_matrices(check, model):
    matrix = sparse.csr_matrix(MATRIX)
    model.fit(matrix, SPARSE_SCORE)
    method = "linear" if isinstance(model, Ridge) else "tree"
    plain = MATRIX[:9], MATRIX[20:24]

    def predict(rows):
        return model.predict(sparse.csr_matrix(rows))

    check(model, matrix[:9].tocsc(), sparse.csr_array(matrix[20:24]), plain, predict, method)


def test_a_file_of_xgboost_with_a_sparse_background(client, tmp_path):
    matrix = sparse.csr_matrix(MATRIX)
    model = xgboost.XGBRegressor(n_estimators=8).fit(matrix, SPARSE_SCORE)
    model.save_model(path := tmp_path / "model.json")
    client.register("sparse-file", path, matrix[:9], description="A few rows")
    results = client.explain_batch("sparse-file", matrix[:30]).results
    predictions = [each.prediction for each in results]
    np.testing.assert_allclose(predictions, model.predict(matrix[:30]), atol=1e-5)


def test_xgboost_takes_absent_entries_for_missing_and_stored_zeros_for_zeros():
    model = xgboost.XGBRegressor(n_estimators=8).fit(MATRIX, SPARSE_SCORE)
    rows = sparse.csr_matrix(MATRIX[:20])
    rows.data[::3] = 0
    assert not np.allclose(model.predict(rows), model.predict(rows.toarray()), atol=0.1)
    result = whyphi.Explainer(model, MATRIX[:9]).explain(rows)
    np.testing.assert_allclose(result.prediction, model.predict(rows), atol=1e-5)
    with pytest.raises(InvalidInput, match="eliminate_zeros"):
        whyphi.Explainer(model, rows)
    with pytest.raises(InvalidInput, match="eliminate_zeros"):
        whyphi.Explainer(model, sparse.csr_matrix(MATRIX)).explain(rows)
    scaled = make_pipeline(MaxAbsScaler(), model).fit(MATRIX, SPARSE_SCORE)
    with pytest.raises(InvalidInput, match="toarray"):
        whyphi.Explainer(scaled, MATRIX[:9]).explain(rows)


LEVELS = pd.DataFrame(
    MATRIX[:, :3], columns=pd.MultiIndex.from_tuples([("loan", "a"), ("loan", "b"), ("age", "")])
)


@pytest.mark.parametrize(
    "model",
    [
        forest(),
        xgboost.XGBRegressor(n_estimators=5),
        catboost.CatBoostRegressor(5, verbose=0, allow_writing_files=False),
        make_pipeline(FunctionTransformer(lambda rows: rows["loan"]), forest()),
    ],
    ids=["forest", "xgboost", "catboost", "own-step"],
)
def test_multiindex_columns(check, client, model):
    model.fit(LEVELS, SPARSE_SCORE)

    def predict(rows):
        return model.predict(pd.DataFrame(rows, columns=LEVELS.columns))

    plain = MATRIX[:8, :3], MATRIX[20:23, :3]
    name, one = check(model, LEVELS[:8], LEVELS[20:23], plain, predict)
    assert list(one.phi) == ["loan a", "loan b", "age"]
    assert client.explain(name, LEVELS.iloc[20]).phi == one.phi


WORDS = ["late", "paid", "default", "salary", "bonus"]
NOTES = pd.Series([" ".join(RANDOM.choice(WORDS, 3)) for _ in range(N)], name="note")


@pytest.mark.parametrize("convert", [pd.Series, list, np.array, pl.Series])
def test_documents(check, convert):
    model = make_pipeline(TfidfVectorizer(), Ridge()).fit(NOTES, NOTES.str.count("late"))
    plain = NOTES[:8].to_frame(), NOTES[20:23].to_frame()
    given = convert(NOTES[:8]), convert(NOTES[20:23])
    check(model, *given, plain, lambda rows: model.predict(rows.note))


def test_a_function_of_documents_gets_a_series():
    explainer = whyphi.Explainer(lambda notes: notes.str.count("late"), NOTES)
    assert explainer.explain(["late late", "paid"]).prediction.tolist() == [2, 0]


RATIOS = pd.DataFrame(
    {
        "ratio": RANDOM.choice([np.inf, -np.inf, np.nan, 0.5, 2.0, 7.0], N),
        "other": RANDOM.normal(size=N),
    }
)
RATIO_SCORE = np.nan_to_num(RATIOS.ratio, nan=3, posinf=20, neginf=-9) * (2 + RATIOS.other)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (lightgbm.LGBMRegressor(n_estimators=9, min_child_samples=3, verbose=-1), "tree"),
        (HistGradientBoostingRegressor(max_iter=9, min_samples_leaf=3), "tree"),
        (catboost.CatBoostRegressor(9, verbose=0, allow_writing_files=False), None),
        (make_pipeline(FunctionTransformer(lambda rows: rows.clip(-5, 9)), forest()), None),
    ],
    ids=["lightgbm", "histogram", "catboost", "own-step"],
)
def test_infinity_where_the_model_takes_it(check, client, model, method):
    model.fit(RATIOS, RATIO_SCORE)
    rows = pd.DataFrame({"ratio": [np.inf, -np.inf, np.nan, 2], "other": [1, 1, np.inf, -np.inf]})
    plain = RATIOS[:20], rows
    name, one = check(model, *plain, plain, model.predict, method)
    assert one.values["ratio"] == client.record(one.id).values["ratio"] == "Infinity"
    assert client.explain(name, one.values).phi == one.phi
    for explainer in ("exact", "kernel", "permutation"):
        again = client.explain(name, one.values, explainer=explainer)
        assert again.phi == pytest.approx(one.phi, abs=1e-5)


@pytest.mark.parametrize("form", ["csv", "json", "mean", "median", "kmeans"])
def test_infinity_in_files_and_summaries(form, tmp_path):
    model = HistGradientBoostingRegressor(max_iter=9, min_samples_leaf=3).fit(RATIOS, RATIO_SCORE)
    path, summary = tmp_path / "rows", None
    if form == "json":
        RATIOS.replace({np.inf: "Infinity", -np.inf: "-Infinity"}).to_json(path, orient="records")
    else:
        RATIOS.to_csv(path, index=False)
        summary = {"kmeans": {"method": form, "size": 8}, "csv": None}.get(form, {"method": form})
    result = whyphi.Explainer(model, path, summary=summary).explain(path)
    np.testing.assert_allclose(result.prediction, model.predict(RATIOS))
    if form in ("csv", "json"):
        assert result.base_value[0] == pytest.approx(model.predict(RATIOS).mean())
    if form == "mean":
        mean = RATIOS.replace([np.inf, -np.inf], np.nan).mean().to_frame().T
        assert result.base_value[0] == pytest.approx(model.predict(mean)[0])


@pytest.mark.parametrize("model", [forest(), Ridge()])
def test_infinity_is_refused_where_the_model_refuses_it(model):
    explainer = whyphi.Explainer(model.fit(MATRIX, SPARSE_SCORE), MATRIX)
    with pytest.raises(InvalidInput, match="x1: The model takes only a finite number"):
        explainer.explain([0, np.inf, 0, 0])
    with pytest.raises(WhyphiError, match="infinity"):
        whyphi.Explainer(model, np.where(MATRIX > 1, np.inf, MATRIX))


HOURS = pd.to_timedelta(RANDOM.integers(-50, 9000, N), unit="h")
TIMES = pd.DataFrame(
    {
        "opened": (pd.Timestamp("2026-03-01") + HOURS).as_unit("us"),
        "seen": (pd.Timestamp("2026-03-01", tz="Europe/Paris") + 3 * HOURS).as_unit("us"),
        "wait": (HOURS / 7).as_unit("s").as_unit("us"),
    }
).mask(RANDOM.random((N, 3)) < 0.1)


def timed_model(columns):
    def read(rows):
        parts = {"opened": "day", "seen": "hour", "wait": "seconds"}
        return pd.DataFrame({name: getattr(rows[name].dt, parts[name]) for name in rows})

    score = read(TIMES[columns]).rank().fillna(0).prod(axis=1) / 1e4
    return make_pipeline(FunctionTransformer(read), forest()).fit(TIMES[columns], score)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_dates_and_durations(check, client, convert):
    model, plain = timed_model(list(TIMES)), (TIMES[:12], TIMES[20:26])
    name, _ = check(model, *map(convert, plain), plain, model.predict)
    row = {"opened": "2026-05-04", "seen": "2026-07-01T22:30:00Z", "wait": "P1DT2H"}
    typed = (
        pd.DataFrame([row])
        .apply(
            lambda column: pd.Series(
                [pd.Timedelta(column[0]) if column.name == "wait" else pd.Timestamp(column[0])]
            )
        )
        .astype(TIMES.dtypes)
    )
    assert client.explain(name, row).prediction == pytest.approx(model.predict(typed)[0])
    for feature, value in [
        ("seen", "2026-07-01 22:30"),
        ("opened", "01/02/2026"),
        ("wait", 5),
        ("wait", "P1M"),
    ]:
        with pytest.raises(WhyphiError, match=f"{feature}: Expected a"):
            client.explain(name, row | {feature: value})


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_dates_and_durations_in_files(form, tmp_path):
    path, model = tmp_path / "rows", timed_model(list(TIMES))
    options = {"json": {"orient": "records", "date_format": "iso"}}.get(form, {"index": False})
    getattr(TIMES, f"to_{form}")(path, **options)
    dtypes = {}
    if form != "parquet":
        with pytest.raises(InvalidInput, match=r"dtypes\.seen.*zone"):
            whyphi.Explainer(model, path)
        dtypes = {"seen": "datetime64[us, Europe/Paris]"}
    result = whyphi.Explainer(model, path, dtypes=dtypes).explain(path)
    np.testing.assert_allclose(result.prediction, model.predict(TIMES))
    assert result.base_value[0] == pytest.approx(model.predict(TIMES).mean())


def test_a_unit_of_time_that_matters_is_asked_for(tmp_path):
    TIMES[["opened"]].dropna().to_csv(path := tmp_path / "rows.csv", index=False)
    with pytest.raises(InvalidInput, match=r"dtypes\.opened.*unit"):
        whyphi.Explainer(lambda rows: rows.opened.astype("int64"), path)


def file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_a_padded_code_is_refused_if_its_type_was_never_shown(tmp_path):
    background = file(tmp_path, "background.csv", "zip,month\n10001,1\n94110,2\n60601,11\n")
    rows = file(tmp_path, "rows.csv", "zip,month\n02139,03\n")

    def function(rows):
        return rows.zip.map(lambda code: int(str(code)[:2])) * rows.month.astype(float)

    explainer = whyphi.Explainer(function, background)
    with pytest.raises(InvalidInput, match="zip: '02139' loses its spelling"):
        explainer.explain(rows)
    unpadded = file(tmp_path, "unpadded.csv", "zip,month\n12139,03\n")
    assert explainer.explain(unpadded).prediction.tolist() == [12 * 3]
    stated = whyphi.Explainer(function, background, dtypes={"zip": "str"})
    assert stated.explain(rows).prediction.tolist() == [2 * 3]


@pytest.mark.parametrize("form", ["csv", "json"])
def test_long_ids_with_gaps_keep_every_digit(form, tmp_path):
    def written(*ids):
        rows = [f'{{"id": {each}, "x": 1.5}}' for each in ids]
        lines = "".join(f"{each},1.5\n" for each in ids)
        return file(tmp_path, "rows", f"[{','.join(rows)}]" if form == "json" else "id,x\n" + lines)

    def function(rows):
        return rows.id.map(lambda id: -1 if pd.isna(id) else int(id) % 10)

    explainer = whyphi.Explainer(function, written(2**60 + 1, "null", 2**60 + 2))
    result = explainer.explain([[2**60 + 3, 0], [None, 0]])
    assert result.prediction.tolist() == [(2**60 + 3) % 10, -1]
    assert result.base_value[0] == pytest.approx((7 - 1 + 8) / 3)
    with pytest.raises(InvalidInput, match="would be rounded"):
        whyphi.Explainer(function, written(1, "null", 2)).explain([2**60 + 3, 0])
