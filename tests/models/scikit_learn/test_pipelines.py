import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import decomposition, feature_selection
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, VotingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier, XGBRegressor

import whyphi
from tests.support.models import (
    LABELS,
    NUMBERS,
    assert_explained,
    fit,
    mixed,
    numbers,
    outcome,
    quietly,
)
from whyphi.models.adapters import scikit_learn
from whyphi.models.package import open_package, pack
from whyphi.models.package.contents import is_portable
from whyphi.models.policy import ModelPolicy
from whyphi.models.source import Hints, NoFastPath
from whyphi.schemas.errors import InvalidInput
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import as_table

ONE_HOT = pre.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
ORDINAL = pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
HISTOGRAM = HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=5)
FOREST = RandomForestRegressor(3, max_depth=6, random_state=0)
LIGHT = {"n_estimators": 5, "min_child_samples": 5, "verbose": -1}
CAT = {"iterations": 5, "depth": 3, "verbose": False, "allow_writing_files": False}

NUMERIC_STEPS = [
    pre.StandardScaler(),
    pre.StandardScaler(with_mean=False),
    pre.RobustScaler(unit_variance=True),
    pre.MinMaxScaler((-1, 3), clip=True),
    pre.MaxAbsScaler(),
    pre.Binarizer(threshold=30),
    pre.FunctionTransformer(np.log1p),
    pre.FunctionTransformer(np.sqrt),
    pre.PowerTransformer(),
    pre.PowerTransformer("box-cox", standardize=False),
    make_pipeline(pre.StandardScaler(), pre.PowerTransformer()),
    pre.QuantileTransformer(n_quantiles=40),
    pre.QuantileTransformer(n_quantiles=200, output_distribution="normal"),
    pre.KBinsDiscretizer(4, encode="ordinal", strategy="uniform"),
    pre.KBinsDiscretizer([3, 6], encode="onehot-dense"),
    pre.SplineTransformer(),
    pre.SplineTransformer(4, 2, extrapolation="linear", include_bias=False),
    pre.SplineTransformer(extrapolation="periodic"),
    pre.SplineTransformer(degree=1, extrapolation="continue"),
    feature_selection.SelectKBest(feature_selection.f_regression, k=1),
    make_union(pre.MinMaxScaler(), pre.FunctionTransformer(np.log)),
    make_column_transformer((pre.PolynomialFeatures(3), [1]), remainder="passthrough"),
]
LABEL_STEPS = [
    ONE_HOT,
    clone(ONE_HOT).set_params(drop="first"),
    clone(ONE_HOT).set_params(drop="if_binary", max_categories=2),
    clone(ONE_HOT).set_params(handle_unknown="infrequent_if_exist", min_frequency=25),
    clone(ONE_HOT).set_params(handle_unknown="warn", max_categories=3, drop="first"),
    clone(ONE_HOT).set_params(categories=[["own", "rent"], [3, 10]]),
    clone(ORDINAL).set_params(encoded_missing_value=-5),
    clone(ORDINAL).set_params(encoded_missing_value=9, max_categories=3),
    pre.TargetEncoder(target_type="continuous"),
    make_pipeline(SimpleImputer(strategy="most_frequent", add_indicator=True), ONE_HOT),
    make_pipeline(SimpleImputer(strategy="most_frequent"), ORDINAL, pre.StandardScaler()),
    make_pipeline(ORDINAL, SimpleImputer(strategy="median"), ONE_HOT),
    MissingIndicator(features="all"),
]


def name_of(step):
    return "+".join(type(part).__name__ for _, part in getattr(step, "steps", [(0, step)]))


def pipeline(on_numbers, on_labels, *steps, **options):
    parts = [("n", make_pipeline(SimpleImputer(), on_numbers), NUMBERS), ("c", on_labels, LABELS)]
    return clone(make_pipeline(ColumnTransformer(parts, **options), *steps))


def strangers(frame):
    """Rows with unseen labels, gaps, and numbers beyond the training range."""
    return frame[20:23].assign(
        home=pd.Series(["castle", np.nan, "007"], frame.index[20:23], object),
        grade=[3, 7, 40],
        age=[95.0, 2.0, np.nan],
    )


def check(model, method, kind="value", **options):
    frame, score = mixed()
    model = fit(model, frame, outcome(score, kind))
    return assert_explained(model, frame, method, rows=strangers(frame), **options)


@pytest.mark.parametrize("step", NUMERIC_STEPS, ids=name_of)
@pytest.mark.parametrize(
    ("final", "method"),
    [(Ridge(), "linear"), pytest.param(HISTOGRAM, "tree", marks=pytest.mark.soak)],
)
def test_numeric_steps(step, final, method):
    check(pipeline(step, ONE_HOT, final), method)


@pytest.mark.parametrize("step", LABEL_STEPS, ids=name_of)
def test_label_steps(step):
    check(pipeline("passthrough", step, Ridge()), "linear")


def test_a_target_encoder_gives_a_column_for_each_class():
    model = pipeline(pre.StandardScaler(), pre.TargetEncoder(), LogisticRegression())
    check(model, "linear", "multiclass")


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_nested_transformers_with_remainders_and_weights(output):
    inner = make_column_transformer(
        (SimpleImputer(add_indicator=True), make_column_selector(dtype_include=float)),
        (SimpleImputer(strategy="constant", fill_value="unstated"), ["home"]),
        remainder="passthrough",
    )
    outer = ColumnTransformer(
        [("labels", ONE_HOT, [-2, -1]), ("nothing", ORDINAL, []), ("gone", "drop", [2])],
        remainder=pre.StandardScaler(),
        transformer_weights={"labels": 3.0},
    )
    model = make_pipeline(inner, "passthrough", make_pipeline(outer, Ridge()))
    signature = check(clone(model).set_output(transform=output), "linear").signature
    assert [feature.type for feature in signature.features] == ["number", "category"] * 2


def test_a_column_read_both_as_a_number_and_as_a_category():
    steps = make_column_transformer((ONE_HOT, LABELS), ("passthrough", ["grade"]))
    assert check(make_pipeline(steps, Ridge()), "linear").signature.features[3].type == "number"


def test_an_imputer_drops_a_column_that_was_always_empty():
    table, score = numbers(gaps=True)
    table[:, 1] = np.nan
    model = fit(make_pipeline(SimpleImputer(add_indicator=True), Ridge()), table, score)
    assert_explained(model, table, "linear")


def test_markers_of_missing_values_other_than_nan():
    frame, score = mixed()
    frame = frame.fillna({"home": "?", "age": -1, "income": -1})
    steps = make_column_transformer(
        (SimpleImputer(missing_values=-1, add_indicator=True), NUMBERS),
        (
            make_pipeline(
                SimpleImputer(missing_values="?", strategy="most_frequent"), pre.OneHotEncoder()
            ),
            ["home"],
        ),
    )
    assert_explained(fit(make_pipeline(steps, Ridge()), frame, score), frame, "linear")


@pytest.mark.parametrize("first", ["passthrough", SimpleImputer(strategy="constant")], ids=name_of)
def test_gaps_that_were_none_in_training(first):
    frame, score = mixed()
    frame["home"] = frame.home.where(frame.home.notna(), None)
    steps = make_column_transformer((make_pipeline(first, ONE_HOT), ["home"]))
    assert_explained(fit(clone(make_pipeline(steps, Ridge())), frame, score), frame, "linear")


def test_booleans_and_pandas_dtypes():
    frame, score = mixed()
    frame = frame.assign(home=frame.home.astype("category"), grade=frame.grade == 3)
    model = fit(pipeline("passthrough", ONE_HOT, Ridge()), frame, score)
    assert assert_explained(model, frame, "linear").signature.features[3].categories == (
        False,
        True,
    )


def test_an_array_of_objects_without_names():
    frame, score = mixed()
    steps = make_column_transformer((SimpleImputer(), [0, 2]), (ONE_HOT, [1]))
    model = fit(make_pipeline(steps, FOREST), frame.to_numpy(), score)
    assert_explained(model, frame, "tree", output=lambda rows: model.predict(rows.to_numpy()))


def test_codes_from_an_encoder_as_native_categories():
    final = clone(HISTOGRAM).set_params(categorical_features=[2, 3])
    encoder = clone(ORDINAL).set_params(unknown_value=np.nan)
    check(pipeline(pre.StandardScaler(), encoder, final), "tree")


def test_sparse_output_through_a_scaler():
    encoder = pre.OneHotEncoder(handle_unknown="ignore")
    steps = (pre.StandardScaler(with_mean=False), FOREST)
    check(pipeline(pre.KBinsDiscretizer(4), encoder, *steps, sparse_threshold=1), "tree")


@pytest.mark.parametrize(
    "mixer",
    [
        decomposition.PCA(4, whiten=True),
        decomposition.TruncatedSVD(3, random_state=0),
        decomposition.FastICA(3, random_state=0),
        decomposition.FactorAnalysis(2),
        make_pipeline(decomposition.PCA(5), pre.MinMaxScaler(), decomposition.PCA(3)),
        make_union(decomposition.PCA(2), feature_selection.VarianceThreshold(0.2)),
    ],
    ids=name_of,
)
def test_an_affine_step_folds_into_a_linear_model(mixer):
    check(pipeline(pre.StandardScaler(), ONE_HOT, mixer, LogisticRegression()), "linear", "binary")


class MixesRarely(TransformerMixin, BaseEstimator):
    """The identity on every row that a probe would try."""

    def fit(self, table, target=None):
        return self

    def transform(self, table):
        return np.where(table[:, :1] == 95, 2 * table, table)


@pytest.mark.parametrize(
    ("steps", "words", "method"),
    [
        ((decomposition.PCA(3), FOREST), "PCA mixes", "exact"),
        ((pre.PolynomialFeatures(), Ridge()), "PolynomialFeatures mixes", "linear"),
        ((pre.Normalizer(), Ridge()), "Normalizer mixes", "exact"),
        ((KNNImputer(), Ridge()), "KNNImputer mixes", "linear"),
        ((decomposition.PCA(3), pre.Binarizer(), Ridge()), "PCA mixes", "exact"),
        ((pre.FunctionTransformer(np.fliplr), Ridge()), "fliplr", "linear"),
        ((MixesRarely(), Ridge()), "MixesRarely", "linear"),
    ],
)
def test_mixing_and_unknown_steps_have_no_portable_form(steps, words, method):
    model = pipeline("passthrough", ONE_HOT, *steps)
    signature = check(model, method).signature
    with pytest.raises(NoFastPath, match=words):
        scikit_learn.convert(model, signature)


def test_ensembles_of_pipelines():
    first, second = pipeline("passthrough", ONE_HOT, FOREST), pipeline(None, ORDINAL, HISTOGRAM)
    check(VotingRegressor([("a", first), ("b", second)]), "tree")
    check(GridSearchCV(first, {"randomforestregressor__max_depth": [2, 4]}, cv=2), "tree")
    inner = pipeline(pre.StandardScaler(), ONE_HOT, LogisticRegression())
    check(CalibratedClassifierCV(inner, cv=2), "exact", "multiclass")


def test_free_text():
    frame, score = mixed(gaps=False)
    frame["home"] = frame.home + " near " + frame.home.shift(fill_value="town")
    steps = make_column_transformer((TfidfVectorizer(), "home"), remainder="passthrough")
    explainer = assert_explained(fit(make_pipeline(steps, Ridge()), frame, score), frame, "linear")
    assert explainer.signature.features[1].type == "text"
    alone = fit(make_pipeline(TfidfVectorizer(), Ridge()), frame.home, score)
    assert_explained(alone, frame[["home"]], "exact", output=lambda rows: alone.predict(rows.home))


def test_a_users_step_gets_the_frame_with_its_text():
    ratio = pre.FunctionTransformer(lambda frame: frame.assign(age=frame.income / frame.age))
    model = make_pipeline(ratio, pipeline("passthrough", ONE_HOT, Ridge()))
    assert check(model, "linear").signature.features[1].type == "text"


def test_integers_that_a_users_step_spells_out_are_never_spelt_as_floats():
    frame, score = mixed(gaps=False)
    spell = make_pipeline(pre.FunctionTransformer(lambda part: part.astype(str)), ONE_HOT)
    model = fit(pipeline("passthrough", spell, Ridge()), frame, score)
    with pytest.raises(InvalidInput, match="turns 'grade' into text"):
        whyphi.Explainer(model, frame.astype({"grade": float}).to_dict("records"))
    result = whyphi.Explainer(model, frame.to_dict("records")).explain(frame[:5])
    np.testing.assert_allclose(result.prediction, model.predict(frame[:5]))
    assert_explained(model, frame, "linear")
    assert_explained(model, frame, "linear", categories={"grade": [10, 3, -2, 40]})


@pytest.mark.parametrize("step", [pre.FunctionTransformer(np.log), pre.PowerTransformer("box-cox")])
def test_a_value_on_which_the_model_raises_is_refused(step):
    frame, score = mixed()
    model = fit(pipeline(step, ONE_HOT, FOREST), frame, score)
    row = frame[:1].assign(income=0.0)
    with pytest.raises(ValueError, match=r"infinity|positive"):
        quietly(model.predict, row)
    explainer = assert_explained(model, frame, "tree")
    with pytest.raises(InvalidInput, match="income"):
        explainer.explain(row)


def margins(model, **options):
    return lambda rows: model[-1].predict(model[:-1].transform(rows), **options)


@pytest.mark.parametrize("sparse_threshold", [0, 1])
@pytest.mark.parametrize(
    ("final", "kind", "options"),
    [
        (XGBRegressor(n_estimators=5), "value", {}),
        (XGBRegressor(n_estimators=5, objective="count:poisson"), "positive", {"output_margin": 1}),
        (XGBClassifier(n_estimators=5), 3, {"output_margin": True}),
        (LGBMRegressor(zero_as_missing=True, **LIGHT), "value", {}),
        (LGBMClassifier(**LIGHT), "binary", {"raw_score": True}),
        (CatBoostRegressor(**CAT), "value", {}),
        (CatBoostClassifier(**CAT), "multiclass", {"prediction_type": "RawFormulaVal"}),
    ],
    ids=name_of,
)
def test_boosters_after_preprocessing(final, kind, options, sparse_threshold):
    encoder = pre.OneHotEncoder(handle_unknown="ignore")
    model = pipeline(pre.MinMaxScaler(), encoder, final, sparse_threshold=sparse_threshold)
    check(model, "tree", kind, output=margins(model, **options))


@pytest.mark.parametrize(
    "final",
    [
        XGBRegressor(n_estimators=5, enable_categorical=True),
        LGBMRegressor(min_data_per_group=5, cat_smooth=1, **LIGHT),
        CatBoostRegressor(cat_features=("home",), one_hot_max_size=10, **CAT),
    ],
    ids=name_of,
)
def test_native_categories_passed_through_to_a_booster(final):
    frame, score = mixed(gaps=False)
    frame["home"] = frame.home.astype("category")
    steps = ColumnTransformer(
        [("n", pre.StandardScaler(), NUMBERS)],
        remainder="passthrough",
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    assert_explained(fit(make_pipeline(steps, final), frame, score), frame, "tree")


def test_a_search_over_a_booster():
    frame, score = mixed()
    frame = frame.assign(home=frame.home.astype("category")).rename(columns={"age": "age now"})
    search = GridSearchCV(LGBMRegressor(**LIGHT), {"num_leaves": [3, 8]}, cv=2)
    assert_explained(fit(search, frame, score), frame, "tree")


def test_predict_leaves_its_rows_alone_and_is_safe_from_threads():
    table, score = numbers()
    model = fit(make_pipeline(pre.StandardScaler(copy=False), Ridge()), table.copy(), score)
    signature = scikit_learn.signature(model, Hints())
    expected = model.predict(table.copy())[:, None]
    with ThreadPoolExecutor(4) as pool:
        calls = pool.map(
            lambda _: scikit_learn.predict(model, signature, Rows(table), "raw"), range(16)
        )
        for outputs in calls:
            np.testing.assert_array_equal(outputs, expected)


def test_a_users_model_is_called_by_one_thread_at_a_time():
    class Stateful:
        n_features_in_ = 1

        def predict(self, rows):
            self.held = rows[:, 0]
            time.sleep(0.002)  # lets another thread in
            return self.held

    model = Stateful()
    signature = scikit_learn.signature(model, Hints())
    rows = [Rows(np.full((1, 1), float(value))) for value in range(12)]
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda row: scikit_learn.predict(model, signature, row, "raw"), rows)
        assert [output.item() for output in outputs] == list(range(12))


def test_every_kind_of_step_survives_the_portable_form():
    frame, score = mixed()
    labels = make_union(*LABEL_STEPS[:-1])
    model = fit(pipeline(make_union(*NUMERIC_STEPS), labels, Ridge()), frame, score)
    opened = open_package(pack(model, as_table(frame)), ModelPolicy())
    assert is_portable(opened.scorers["raw"])
    rows = RowParser(opened.signature.features).parse_any(strangers(frame)).rows
    expected = quietly(model.predict, strangers(frame))
    np.testing.assert_allclose(opened.scorers["raw"].predict(rows)[:, 0], expected, rtol=1e-9)
