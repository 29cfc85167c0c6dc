"""Exact values of raw columns through the owner's steps, against the model's own `predict`."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PolynomialFeatures
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from tests.support.oracle import brute_force
from tests.support.own_code import add_ratios, assert_matches, encoded, loans
from whyphi import Explainer
from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.explanations import Options
from whyphi.shapley import enumeration
from whyphi.tables.table import as_table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TABLE, RISK = loans()
BACKGROUND = TABLE.head(20)
ROWS = loans(3, seed=1)[0].assign(debt=[np.nan, 5.0, 900.0], home=["own", "boat", "rent"])
NUMBERS = loans(gaps=False)[0].drop(columns="home").astype(float)


def lightgbm(kind=LGBMRegressor, **options):
    return kind(n_estimators=15, min_child_samples=5, n_jobs=1, verbose=-1, **options)


class Counted:
    """A front that notes the size of each call."""

    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, table):
        self.calls.append(len(table))
        return self.function(table)


def methods(result):
    return [each.method for each in result.stats]


@pytest.mark.parametrize(
    ("estimator", "method", "atol"),
    [
        (lightgbm(), "tree", 1e-9),
        (XGBRegressor(n_estimators=10, n_jobs=1), "tree", 1e-5),
        (DecisionTreeRegressor(random_state=0), "tree", 1e-9),
        (Ridge(), "linear", 1e-9),
        (SVR(), "exact", 1e-9),
        (MLPRegressor(hidden_layer_sizes=(8,), max_iter=20, random_state=0), "exact", 1e-9),
    ],
    ids=lambda each: type(each).__name__,
)
def test_ratios_before_each_kind_of_head_take_one_call(estimator, method, atol):
    front = Counted(add_ratios)
    model = encoded(front, estimator).fit(TABLE, RISK)
    explainer = Explainer(model, BACKGROUND)
    explainer.why()
    front.calls.clear()
    result = explainer.explain(ROWS)
    assert len(front.calls) == 1
    assert (methods(result), result.structure) == ([method] * 3, ["observed"] * 3)
    assert_matches(result, model.predict, ROWS, BACKGROUND, atol=atol)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [lightgbm(LGBMClassifier), LogisticRegression(), RandomForestClassifier(5, random_state=0)],
    ids=lambda each: type(each).__name__,
)
def test_each_class_and_scale_with_groups_and_weights(estimator, n_classes):
    model = encoded(add_ratios, estimator).fit(TABLE, pd.qcut(RISK, n_classes, labels=False))
    weights = np.arange(1.0, 21)
    explainer = Explainer(model, BACKGROUND, groups={"loan": ["amount", "term"]}, weights=weights)
    options = {"weights": weights, "players": [[0], [1], [2, 3], [4], [5]]}
    for scale in explainer.signature.units:
        for target in (0, n_classes - 1):

            def predict(rows, scale=scale, target=target):
                if scale == "probability":
                    return model.predict_proba(rows)[:, target]
                margins = model.decision_function(rows)
                return margins[:, target] if n_classes > 2 else margins * (2 * target - 1)

            result = explainer.explain(ROWS[:2], scale=scale, target=target)
            assert result.structure == ["observed"] * 2
            assert_matches(result, predict, ROWS[:2], BACKGROUND, **options)


def with_native_categories(table):
    band = np.where(table["debt"] > table["income"] / 2, "high", table["home"])
    known = pd.CategoricalDtype(["high", "other", "own", "rent"])
    labels = pd.DataFrame({"home": table["home"], "band": band}, index=table.index)
    return add_ratios(table).assign(**labels.where(labels.isin(known.categories)).astype(known))


def with_text(table):
    return add_ratios(table).assign(home=table["home"].fillna("none"))


@pytest.mark.parametrize(
    ("front", "estimator"),
    [
        (with_native_categories, lightgbm(min_data_per_group=5, cat_smooth=1)),
        (with_native_categories, XGBRegressor(n_estimators=10, enable_categorical=True, n_jobs=1)),
        (with_native_categories, HistGradientBoostingRegressor(max_iter=10)),
        (
            with_text,
            CatBoostRegressor(10, cat_features=("home",), silent=True, allow_writing_files=False),
        ),
    ],
    ids=lambda each: type(each).__name__,
)
def test_native_categories_and_infinite_ratios(front, estimator):
    model = make_pipeline(FunctionTransformer(front), estimator).fit(TABLE, RISK)
    is_xgboost = isinstance(estimator, XGBRegressor)
    rows = ROWS if is_xgboost else ROWS.assign(income=[0.0, 50.0, 0.0])
    result = Explainer(model, BACKGROUND).explain(rows)
    assert methods(result) == ["tree"] * 3
    assert_matches(result, model.predict, rows, BACKGROUND, atol=1e-5 if is_xgboost else 1e-9)


def test_xgboost_takes_the_zeros_of_a_sparse_matrix_for_missing():
    steps = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["home"]),
        (
            FunctionTransformer(lambda t: t[["amount"]] // 1000 / t[["term"]].to_numpy()),
            ["amount", "term"],
        ),
        remainder="passthrough",
        sparse_threshold=1,
    )
    model = make_pipeline(steps, XGBRegressor(n_estimators=10, n_jobs=1)).fit(TABLE, RISK)
    result = Explainer(model, BACKGROUND).explain(ROWS)
    assert (methods(result), result.structure) == (["tree"] * 3, ["known"] * 3)
    assert_matches(result, model.predict, ROWS, BACKGROUND, atol=1e-5)


def test_a_ratio_may_be_infinite_in_most_of_the_background():
    def front(table):
        return table.assign(cover=table["income"] / (table["debt"] // 60))

    model = make_pipeline(FunctionTransformer(front), lightgbm()).fit(NUMBERS, RISK)
    result = Explainer(model, NUMBERS[:20]).explain(NUMBERS[20:22])
    assert methods(result) == ["tree"] * 2
    assert_matches(result, model.predict, NUMBERS[20:22], NUMBERS[:20])


def test_a_front_may_take_and_give_a_sparse_matrix():
    def front(matrix):
        return sparse.hstack([matrix, matrix[:, :1].multiply(matrix[:, 1:2])]).tocsr()

    table = NUMBERS.where(NUMBERS.median() < NUMBERS, 0)
    matrix = sparse.csr_matrix(table)
    model = make_pipeline(FunctionTransformer(front), Ridge()).fit(matrix, RISK)
    result = Explainer(model, matrix[:20]).explain(matrix[20:22])
    assert methods(result) == ["linear"] * 2
    assert_matches(result, lambda t: model.predict(sparse.csr_matrix(t)), table[20:22], table[:20])


def test_polynomial_terms_are_known():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 9))).add_prefix("x")
    model = make_pipeline(PolynomialFeatures(3), Ridge()).fit(table, table.prod(axis=1))
    result = Explainer(model, table[:10]).explain(table[10:12])
    assert (methods(result), result.structure) == (["linear"] * 2, ["known"] * 2)
    assert_matches(result, model.predict, table[10:12], table[:10])


def test_a_dense_step_before_trees_stays_a_black_box():
    model = make_pipeline(PCA(3), lightgbm()).fit(NUMBERS, RISK)
    explainer = Explainer(model, NUMBERS[:10])
    assert explainer.explain(NUMBERS[10:11]).structure == [None]
    assert "PCA" in explainer.why()


@pytest.mark.parametrize("estimator", [lightgbm(), Ridge()], ids=lambda each: type(each).__name__)
def test_known_column_wise_code_is_sent_only_the_rows(estimator):
    front = Counted(lambda table: np.log1p(table))
    steps = make_column_transformer((FunctionTransformer(front), ["debt"]), remainder="passthrough")
    model = make_pipeline(steps, estimator).fit(NUMBERS, RISK)
    explainer, rows = Explainer(model, NUMBERS[:20]), NUMBERS[20:23]
    explainer.why()
    calls = steps.transformers_[0][1].func.calls
    calls.clear()
    result = explainer.explain(rows)
    assert (calls, result.structure) == ([3], ["known"] * 3)
    assert_matches(result, model.predict, rows, NUMBERS[:20])


def rare_branches(table):
    """No probe has these ages, so only a request can show what the branches read."""
    age, debt = table["age"], table["debt"]
    debt = debt.mask(age == 41.5, debt * 50 / table["income"])
    return table.assign(debt=debt.mask(age == 42.5, table.sum(axis=1) / 20))


@pytest.mark.parametrize("estimator", [lightgbm(), Ridge()], ids=lambda each: type(each).__name__)
def test_a_rare_branch_widens_the_sets_for_its_row_or_makes_it_a_black_box(estimator):
    table = NUMBERS.join(NUMBERS[::-1].reset_index(drop=True).iloc[:, :4].add_suffix("_before"))
    model = make_pipeline(FunctionTransformer(rare_branches), estimator).fit(table, RISK)
    background, rows = table[:12], table[20:23].assign(age=[40, 41.5, 42.5])
    explainer = Explainer(model, background)
    result = explainer.explain(rows)
    method = result.explainer
    assert methods(result) == [method, method, "exact"]
    assert result.structure == ["observed", "observed", None]
    assert_matches(result, model.predict, rows, background)
    with pytest.raises(InvalidInput, match="can't be exact for this row; use 'auto'"):
        explainer.explain(rows[2:], explainer=method)

    # The games that a job would split among its workers.
    engine = explainer._engine
    games = engine.games(
        engine.plan(Options(explainer="exact")), engine.parser.parse_any(rows).rows
    )
    np.testing.assert_allclose([enumeration.solve(g).phi for g in games], result.phi, atol=1e-9)


def test_labels_that_the_first_background_lacked():
    def one_hot(table):
        homes = {name: table["home"] == name for name in ("own", "other")}
        return table.drop(columns="home").fillna(0).assign(**homes)

    front = Counted(one_hot)
    model = make_pipeline(FunctionTransformer(front), Ridge()).fit(TABLE, RISK)
    usual, others = TABLE[TABLE.home != "other"], TABLE[TABLE.home == "other"]
    explainer = Explainer(model, usual[:20])
    explainer.why()
    front.calls.clear()
    result = explainer.explain(others)
    assert (len(front.calls), set(methods(result))) == (3, {"linear"})
    assert_matches(result, model.predict, others[:2], usual[:20])

    later, first = pd.concat([usual[:350], others[:1]]), explainer._engine
    engine = Engine(first.model, build_background(as_table(later), first.signature.features), {})
    result = engine.explain(engine.plan(Options()), engine.parser.parse_any(usual[:1]))
    assert_matches(result, model.predict, usual[:1], later)


def test_a_row_has_one_answer_in_any_batch_and_a_batch_takes_few_calls():
    front = Counted(add_ratios)
    model = encoded(front, lightgbm()).fit(TABLE, RISK)
    explainer, rows = Explainer(model, TABLE[:100]), loans(200, seed=2)[0]
    explainer.why()
    front.calls.clear()
    batch = explainer.explain(rows)
    assert 1 < len(front.calls) <= 5
    assert len(explainer.explain(rows[:0])) == 0
    np.testing.assert_allclose(batch.prediction, model.predict(rows), atol=1e-12)
    for index in (0, 81, 199):
        np.testing.assert_array_equal(explainer.explain(rows[index:][:1]).phi[0], batch.phi[index])


def picky(table):
    if ((table["age"] == 17.25) & (table["term"] == 36)).any():
        raise ValueError("too young for this term")
    return add_ratios(table)


def test_a_row_that_the_model_refuses_costs_only_itself():
    model = encoded(picky, lightgbm()).fit(TABLE, RISK)
    engine, rows = Explainer(model, TABLE[:100])._engine, loans(120, seed=2, gaps=False)[0]
    rows.loc[3, ["age", "term"]] = 17.25, 36  # refused itself
    rows.loc[5, ["age", "term"]] = 17.25, 12  # refused only with a background row's term
    rows.loc[110, "income"] = 0.0  # an infinite ratio, which the imputer refuses
    result = engine.explain(engine.plan(Options()), engine.parser.parse_any(rows))
    assert sorted(result.errors) == [3, 5, 110]
    assert "too young" in result.errors[5].detail
    assert "infinity in the column 'burden'" in result.errors[110].detail
    phi, _ = brute_force(model.predict, rows.iloc[[111]], TABLE[:100])
    np.testing.assert_allclose(result.phi[111], phi, atol=1e-9)


@pytest.mark.parametrize("method", ["kernel", "permutation", "sampling"])
def test_estimates_look_their_hybrids_up(method):
    front = Counted(add_ratios)
    model = encoded(front, lightgbm()).fit(TABLE, RISK)
    explainer = Explainer(model, TABLE[:100])
    exact = explainer.explain(ROWS[2:]).phi
    front.calls.clear()
    result = explainer.explain(ROWS[2:], explainer=method, max_evaluations=2500)
    assert (len(front.calls), result.exact[0]) == (1, False)
    assert (np.abs(result.phi - exact) <= 5 * result.sampling_error + 1e-9).all()


def test_an_offset_stays_exact_behind_ratios():
    def front(table):
        return table.assign(burden=table["debt"] / table["income"])

    exposure = np.random.default_rng(0).uniform(0.1, 1, len(NUMBERS))
    model = make_pipeline(FunctionTransformer(front), lightgbm(objective="poisson"))
    model.fit(NUMBERS, np.exp(RISK / 3) * exposure, lgbmregressor__init_score=np.log(exposure))
    table = NUMBERS.assign(exposure=exposure)
    offset = {"feature": "exposure", "transform": "log"}
    result = Explainer(model, table[:20], offset=offset).explain(table[20:22])

    def predict(rows):
        return model.predict(rows[NUMBERS.columns], raw_score=True) + np.log(rows["exposure"])

    assert methods(result) == ["tree"] * 2
    assert_matches(result, predict, table[20:22], table[:20])


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(4, 150))]
)
def test_random_feature_engineering(seed):
    rng = np.random.default_rng(seed)
    operations = [
        lambda a, b, c: a / (b.abs() + 1),
        lambda a, b, c: a * b - c,
        lambda a, b, c: a.where(b > c, 0),
        lambda a, b, c: a.fillna(b),
        lambda a, b, c: np.fmax(a, b),
        lambda a, b, c: a.mask(b > 2.2, c),
        lambda a, b, c: a.round(),
    ]
    table = pd.DataFrame(rng.normal(size=(300, 8)).round(1)).add_prefix("x")
    table = table.mask(rng.random(table.shape) < 0.05)
    recipes = [(rng.choice(operations), rng.choice(table.columns, 3)) for _ in range(6)]

    def front(rows):
        made = {f"made{at}": f(*(rows[n] for n in names)) for at, (f, names) in enumerate(recipes)}
        return rows.assign(**made).fillna(-3)

    estimator = [lightgbm(), DecisionTreeRegressor(random_state=0), Ridge()][seed % 3]
    model = make_pipeline(FunctionTransformer(front), estimator)
    model.fit(table, np.tanh(front(table) @ rng.normal(size=14)))
    background, rows = table[: rng.choice([1, 10, 70])], table[-2:] * rng.choice([1, 3])
    result = Explainer(model, background).explain(rows)
    assert result.structure == ["observed"] * 2
    assert_matches(result, model.predict, rows, background)
