"""The search for plans, against trying every allowed row on the model's own `predict`."""

import itertools
from decimal import Decimal

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from catboost import CatBoostClassifier
from scipy.optimize import linprog
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    SplineTransformer,
    StandardScaler,
)
from sklearn.tree import DecisionTreeRegressor

import whyphi
from tests.support import forests
from tests.support.models import fit, mixed, outcome, quietly
from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.models.encoders import unchanged
from whyphi.models.model import Model, Scorer
from whyphi.recourse.search import RecourseSearch
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.recourse import RecourseQuestion
from whyphi.schemas.signature import Feature, Signature
from whyphi.tables.rows import Rows
from whyphi.tables.table import as_table

SEEDS = [0, pytest.param(range(1, 30), marks=pytest.mark.soak, id="many")]


def ask(explainer, row, changeable, cutoff, *, direction="higher", **options):
    rule = {"adverse_direction": direction, "cutoff": cutoff}
    if classes := explainer.signature.targets:
        rule = {"adverse_class": classes[1], "cutoff": cutoff}
    return explainer.recourse(row, changeable, decision=rule, **options)


def spread(column):
    column = column.dropna()
    deviation = (column - column.median()).abs().median()
    return deviation or column.quantile(0.75) - column.quantile(0.25) or np.ptp(column)


def allowed_values(present, rule, column):
    """The present value, and every other that the rule allows."""
    if pd.isna(present):
        return [present]
    if "step" not in rule:
        return [present, *(v for v in rule.get("categories", column.unique()) if v != present)]
    low, high = rule.get("min", column.min()), rule.get("max", column.max())
    ways = {"up": [1], "down": [-1]}.get(rule.get("direction"), [1, -1])
    start, step = Decimal(str(present)), Decimal(str(rule["step"]))
    steps = range(1, int(max(high - present, present - low) / rule["step"]) + 2)
    values = (float(start + way * n * step) for way in ways for n in steps)
    return [present, *(value for value in values if low <= value <= high)]


def every_plan(output, table, row, changeable, cutoff, sign, max_changes):
    """The least cost for each set of features, by trying every allowed row."""
    names = list(changeable)
    choices = [allowed_values(row[n].iloc[0], changeable[n], table[n]) for n in names]
    places = np.indices([len(each) for each in choices]).reshape(len(names), -1).T
    places = places[(places > 0).sum(axis=1) <= max_changes]
    rows, costs = row.iloc[np.zeros(len(places), int)].reset_index(drop=True), 0.0
    for name, values, at in zip(names, choices, places.T, strict=True):
        rows[name] = pd.Series(values, dtype=table[name].dtype).take(at).array
        is_label = "step" not in changeable[name]
        change = 1 if is_label else np.abs(np.array(values)[at] - values[0]) / spread(table[name])
        costs = costs + np.where(at > 0, change, 0)
    is_favourable = sign * (np.asarray(output(rows), float) - cutoff) > 1e-9
    cheapest = pd.Series(costs)[is_favourable].groupby(list((places > 0)[is_favourable].T)).min()
    return {
        frozenset(itertools.compress(names, np.atleast_1d(changed))): cost
        for changed, cost in cheapest.items()
    }


def assert_valid(result, output, table, row, changeable, cutoff, sign, max_changes=3):
    assert [plan.cost for plan in result.plans] == sorted(plan.cost for plan in result.plans)
    assert len({frozenset(plan.changes) for plan in result.plans}) == len(result.plans)
    for plan in result.plans:
        assert 0 < len(plan.changes) <= max_changes
        changed = row.copy()
        for name, change in plan.changes.items():
            assert change.from_ == row[name].iloc[0]
            if changeable[name].get("step") != 0:
                assert change.to in allowed_values(change.from_, changeable[name], table[name])[1:]
            changed[name] = pd.Series([change.to], row.index, table[name].dtype)
        assert sign * (output(changed)[0] - cutoff) > 0


def assert_as_exhaustive(explainer, output, table, row, changeable, cutoff, **options):
    sign = 1 if options.get("direction") == "lower" else -1
    question = output, table, row, changeable, cutoff, sign, options.get("max_changes", 3)
    result, cheapest = ask(explainer, row, changeable, cutoff, **options), every_plan(*question)
    if frozenset() in cheapest:
        assert (result.status, result.plans) == ("already_favourable", [])
        return result
    assert result.status == ("found" if cheapest else "none_exists")
    assert_valid(result, *question)
    for plan in result.plans:
        assert plan.optimal
        assert plan.cost == pytest.approx(min(cheapest.values()), rel=1e-9)
        assert plan.cost == pytest.approx(cheapest[frozenset(plan.changes)], rel=1e-9)
        cheapest = {key: cost for key, cost in cheapest.items() if not key >= set(plan.changes)}
    assert len(result.plans) == options.get("plans", 3) or not cheapest
    return result


def random_rules(rng, table):
    rules = {
        "age": {"step": rng.choice([3.0, 7.0])},
        "income": {"step": rng.choice([0.7, 2.5]), "min": 4.0, "max": 60.0},
        "home": {} if rng.random() < 0.5 else {"categories": ["own", "007"]},
        "grade": {"step": 13},
    }
    for name in ("age", "income"):
        rules[name]["direction"] = rng.choice(["up", "down", "any", "any"])
    return {name: rules[name] for name in rng.permutation(list(rules))[: rng.integers(2, 5)]}


def encoded(numbers, final):
    steps = (numbers, ["age", "income", "grade"]), (OneHotEncoder(sparse_output=False), ["home"])
    return make_pipeline(make_column_transformer(*steps), final)


def bent():
    """Not monotone, so that a split's two sides are not two ranges of the raw number."""
    return make_pipeline(StandardScaler(), FunctionTransformer(np.square))


def booster(**options):
    return lightgbm.LGBMClassifier(n_estimators=25, min_child_samples=5, verbose=-1, **options)


MODELS = {
    "xgboost": (lambda: xgboost.XGBClassifier(n_estimators=25, enable_categorical=True), 2),
    "lightgbm": (lambda: booster(min_data_per_group=5, zero_as_missing=True), 2),
    "catboost": (
        lambda: CatBoostClassifier(
            20,
            depth=4,
            cat_features=["home"],
            one_hot_max_size=9,
            verbose=0,
            allow_writing_files=False,
        ),
        2,
    ),
    "forest": (lambda: encoded(StandardScaler(), RandomForestClassifier(8, random_state=0)), 3),
    "bent": (lambda: encoded(bent(), GradientBoostingRegressor(n_estimators=25)), "value"),
    "logistic": (lambda: encoded(StandardScaler(), LogisticRegression()), 2),
    "bent_linear": (lambda: encoded(bent(), LinearRegression()), "value"),
    "splines": (lambda: encoded(SplineTransformer(), PoissonRegressor(alpha=0.01)), "positive"),
    "bins": (lambda: encoded(KBinsDiscretizer(strategy="uniform"), LinearRegression()), "value"),
    "softmax": (booster, 3),
    "network": (lambda: encoded(StandardScaler(), MLPClassifier(8, max_iter=60)), 2),
}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_plans_and_proofs_are_those_of_exhaustive_search(name, seeds):
    for seed in seeds or [0]:
        make, kind = MODELS[name]
        table, score = mixed(seed, gaps=name in ("xgboost", "lightgbm"))
        table["home"] = table.home.fillna("rent")
        if name in ("xgboost", "lightgbm", "softmax"):
            table["home"] = table.home.astype("category")
        model, rng = fit(make(), table, outcome(score, kind)), np.random.default_rng(seed)
        is_classifier = isinstance(kind, int)
        explainer, statuses = whyphi.Explainer(model, table), set()

        def output(rows, model=model, is_classifier=is_classifier):
            return model.predict_proba(rows)[:, 1] if is_classifier else model.predict(rows)

        for index in range(12):
            result = assert_as_exhaustive(
                explainer,
                output,
                table,
                table[index : index + 1],
                random_rules(rng, table),
                float(np.quantile(output(table), rng.uniform(0.05, 0.6))) + 1e-4,
                direction="higher" if is_classifier or index % 2 else "lower",
                max_changes=int(rng.integers(1, 4)),
            )
            statuses.add(result.status)
        assert "found" in statuses or seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_random_forests_with_every_kind_of_split(seeds):
    names = [f"x{column}" for column in range(5)]
    features = tuple(Feature(name=name) for name in names)
    signature = Signature(features=features, task="regression", targets=(), units={"raw": "score"})
    statuses = []
    for seed in itertools.product(seeds or [0], range(40)):
        rng = np.random.default_rng(seed)
        forest = forests.random_forest(rng, 5, rng.integers(1, 30), rng.integers(1, 7))
        table = pd.DataFrame(rng.integers(-1, 6, (20, 5)), columns=names, dtype=float)
        model = Model(signature, {"raw": Scorer(unchanged(5), forest)})
        engine = Engine(model, build_background(as_table(table), features), {})
        row = table[:1].mask(rng.random((1, 5)) < 0.1)
        rules = {name: {"step": 1} for name in names[rng.integers(1, 3) :]}
        rules["x4"] = {"step": 0.0625 if len(rules) == 3 else 0.5}

        def output(rows, forest=forest):
            return forests.predict(forest, rows.to_numpy())[:, 0]

        cutoff, most = output(row)[0] - rng.exponential(5), int(rng.integers(1, 5))
        rule = DecisionRule(adverse_direction="higher", cutoff=cutoff, changeable=rules)
        question = RecourseQuestion(rule=rule, max_changes=most, plans=4, max_evaluations=10**6)
        result = RecourseSearch(engine, question).find(Rows(row.to_numpy().copy()))
        cheapest = every_plan(output, table, row, rules, cutoff, -1, most)
        for plan in result.plans:
            assert plan.optimal
            assert plan.cost == pytest.approx(min(cheapest.values()))
            cheapest = {key: cost for key, cost in cheapest.items() if not key >= set(plan.changes)}
        assert len(result.plans) == 4 or not cheapest
        statuses.append(result.status)
    assert set(statuses) == {"found", "none_exists"}


def numbers(seed=0, columns=6):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.lognormal(3, 0.5, (200, columns)).round(2)).add_prefix("x")
    return table, table.to_numpy() @ rng.normal(size=columns)


@pytest.mark.parametrize("seed", range(6))
def test_a_continuous_linear_plan_is_the_linear_programs(seed):
    table, score = numbers(seed)
    model = LinearRegression().fit(table, score)
    row, need = table[:1], (1 + seed) * score.std()
    rules = {name: {"step": 0} for name in table}
    cutoff = model.predict(row)[0] - need
    result = ask(whyphi.Explainer(model, table), row, rules, cutoff, max_changes=6, plans=1)
    room = np.where(model.coef_ > 0, row.iloc[0] - table.min(), table.max() - row.iloc[0])
    prices = [1 / spread(table[name]) for name in table]
    best = linprog(prices, [-np.abs(model.coef_)], [-need], bounds=[(0, each) for each in room])
    assert result.status == ("found" if best.success else "none_exists")
    assert_valid(result, model.predict, table, row, rules, cutoff, -1, 6)
    for plan in result.plans:
        assert plan.optimal
        assert plan.cost == pytest.approx(best.fun, abs=1e-6)
        assert set(plan.changes) == set(table.columns[best.x > 0])


def test_a_linear_plan_is_exact_among_millions_of_rows():
    table, score = numbers(columns=2)
    model = make_pipeline(FunctionTransformer(np.log), LinearRegression()).fit(table, score)
    rules = {"x0": {"step": 0.05, "min": 0.01}, "x1": {"step": 0.05}}
    cutoff = model.predict(table[:1])[0] - 2 * score.std()
    explainer = whyphi.Explainer(model, table)
    result = assert_as_exhaustive(explainer, model.predict, table, table[:1], rules, cutoff)
    assert result.evaluations < 20_000
    # The logarithm has no value below 0, and that is no reason to fail.
    rules["x0"]["min"] = -5
    assert ask(explainer, table[:1], rules, cutoff).plans == result.plans


def test_a_continuous_plan_is_the_first_number_past_a_split():
    table, score = numbers(columns=1)
    model = make_pipeline(StandardScaler(), xgboost.XGBRegressor(n_estimators=20)).fit(table, score)
    row = table.iloc[[score.argmax()]]
    result = ask(whyphi.Explainer(model, table), row, {"x0": {"step": 0}}, np.median(score))
    [plan] = result.plans
    to = plan.changes["x0"].to
    beside = pd.DataFrame({"x0": [to, np.nextafter(to, row.x0.iloc[0])]})
    assert (model.predict(beside) < np.median(score)).tolist() == [True, False]
    assert plan.optimal


def test_an_offset_may_change():
    table, score = numbers(columns=2)
    exposure = np.random.default_rng(0).uniform(0.1, 2, len(table)).round(3)
    counts = np.exp(score / score.std() / 3) * exposure
    model = lightgbm.LGBMRegressor(objective="poisson", n_estimators=20, verbose=-1)
    model.fit(table, counts, init_score=np.log(exposure))
    table, rules = (
        table.assign(exposure=exposure),
        {"exposure": {"step": 0.001}, "x0": {"step": 2.0}},
    )
    explainer = whyphi.Explainer(model, table, offset={"feature": "exposure", "transform": "log"})

    def output(rows):
        return model.predict(rows[["x0", "x1"]]) * rows.exposure.to_numpy()

    for index in range(3):
        row = table[index : index + 1]
        result = assert_as_exhaustive(explainer, output, table, row, rules, 0.55 * output(row)[0])
        assert result.plans


class Watched:
    """A black box that keeps every row that it is asked about."""

    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, rows):
        self.calls.append(rows.copy())
        return self.function(rows)


def risk(rows):
    return (rows.age / rows.income).fillna(1).to_numpy() + (rows.home == "rent") + rows.grade / 40


def test_a_black_box_is_never_even_asked_about_a_forbidden_row():
    """DiCE returns plans in which frozen features have changed."""
    table, _ = mixed()
    explainer = whyphi.Explainer(model := Watched(risk), table)
    row = table[:1].assign(age=50.0, home=None, income=9.3, grade=10)
    rules = {"income": {"direction": "up"}, "grade": {}, "home": {}}
    model.calls.clear()
    result = ask(explainer, row, rules, 3.0, max_evaluations=3000)
    asked = pd.concat(model.calls)
    assert result.status == "found"
    assert (asked.age == 50).all()
    assert asked.home.isna().all()
    assert asked.income.between(9.3, table.income.max()).all()
    assert (asked.income == asked.income.round(1)).all()
    assert (asked.grade % 1 == 0).all()
    assert all(type(p.changes["grade"].to) is int for p in result.plans if "grade" in p.changes)


@pytest.mark.parametrize("budget", [100, 3000, 40_000])
def test_a_hopeless_search_ends_with_its_budget(budget):
    """DiCE's searches can run for ever where there is no plan."""
    table, _ = numbers()
    explainer = whyphi.Explainer(model := Watched(lambda rows: rows.sum(axis=1)), table)
    model.calls.clear()
    result = ask(explainer, table[:1], {n: {} for n in table}, -1, max_evaluations=budget)
    assert (result.status, result.plans) == ("not_found", [])
    assert sum(map(len, model.calls)) <= result.evaluations + 1 <= budget + 1
    assert len(model.calls) < 100


def test_a_black_box_comes_close_to_the_proved_cost_and_repeats_itself():
    table, score = numbers()
    model = lightgbm.LGBMRegressor(n_estimators=40, verbose=-1).fit(table, score)
    seen = whyphi.Explainer(model, table)
    hidden = whyphi.Explainer(lambda rows: model.predict(rows), table)
    rules, cutoff, ratios = {n: {"step": 0.01} for n in table}, np.quantile(score, 0.2), []
    for index in np.argsort(-score)[10:60:10]:
        row = table.iloc[[index]]
        [best, *_] = ask(seen, row, rules, cutoff).plans
        result = ask(hidden, row, rules, cutoff, max_evaluations=10_000)
        assert_valid(result, model.predict, table, row, rules, cutoff, -1)
        assert best.optimal
        assert not result.plans[0].optimal
        ratios.append(result.plans[0].cost / best.cost)
    assert result == ask(hidden, row, rules, cutoff, max_evaluations=10_000)
    assert min(ratios) >= 1 - 1e-9
    assert np.mean(ratios) < 1.05


def test_a_proof_that_the_budget_cut_short_is_not_claimed():
    table, score = numbers(columns=12)
    model = xgboost.XGBRegressor(n_estimators=60, max_depth=5, learning_rate=0.1).fit(table, score)
    explainer, rules = whyphi.Explainer(model, table), {n: {"step": 0} for n in table}
    row, cutoff = table.iloc[[score.argmax()]], np.quantile(score, 0.3)
    results = [
        ask(explainer, row, rules, cutoff, max_changes=12, plans=1, max_evaluations=budget)
        for budget in (100, 1000, 10**7)
    ]
    assert results[0].status in ("found", "not_found")
    assert [any(plan.optimal for plan in each.plans) for each in results] == [False, False, True]
    assert results[1].plans[0].cost >= results[2].plans[0].cost
    assert results[1].evaluations <= 1000
    assert_valid(results[1], model.predict, table, row, rules, cutoff, -1, 12)


def test_a_number_that_stands_for_a_gap_is_one():
    table, score = numbers(columns=2)
    table.loc[:40, "x0"], score[:41] = -999, score.min() - 50
    model = xgboost.XGBRegressor(n_estimators=10, missing=-999).fit(table, score)
    explainer = whyphi.Explainer(model, table)
    rules = {"x0": {"min": -2000, "step": 1}}
    assert (
        ask(explainer, table[:1], rules, score.min() + 20, direction="lower").status
        == "none_exists"
    )
    row = table[-1:].assign(x0=20.0)
    assert ask(explainer, row, rules, score.min() + 20).status == "none_exists"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"incme": {}}, "Did you mean 'income'"),
        ({"home": {"direction": "up"}}, "no direction"),
        ({"home": {"categories": ["Own"]}}, "Did you mean 'own'"),
        ({"age": {"categories": ["old"]}}, "Expected a number"),
    ],
)
def test_rules_that_do_not_fit_the_model_are_refused(rules, message):
    table, score = mixed(gaps=False)
    model = quietly(encoded(StandardScaler(), LinearRegression()).fit, table, score)
    with pytest.raises(InvalidInput, match=message):
        ask(whyphi.Explainer(model, table), table[:1], rules, 0)


@pytest.mark.parametrize(("at_cutoff", "to"), [("adverse", 4), ("favourable", 5)])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_score_at_the_cutoff_counts_as_the_rule_says(at_cutoff, to, is_hidden):
    table = pd.DataFrame({"x": np.arange(10.0)})
    model = DecisionTreeRegressor().fit(table, table.x / 10)
    explainer = whyphi.Explainer((lambda rows: model.predict(rows)) if is_hidden else model, table)
    rule = {"adverse_direction": "higher", "cutoff": 0.5, "at_cutoff": at_cutoff}
    [plan] = explainer.recourse({"x": 8}, {"x": {}}, decision=rule).plans
    assert (plan.changes["x"].to, plan.optimal) == (to, True)
    assert plan.describe() == f"x {to} instead of 8"


@pytest.mark.parametrize("summary", [{"method": "mean"}, {"method": "kmeans", "size": 5}])
@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # by scikit-learn 1.10
def test_whole_numbers_stay_whole_behind_a_summary_and_a_models_own_threshold(summary):
    table = pd.DataFrame({"x": np.random.default_rng(0).integers(0, 100, 80).astype(float)})
    model = FixedThresholdClassifier(LogisticRegression(C=0.01), threshold=0.35)
    model.fit(table, table.x > 50)
    explainer = whyphi.Explainer(model, table, summary=summary)
    [plan] = explainer.recourse({"x": 90}, {"x": {}}, decision={"adverse_class": True}).plans
    to = plan.changes["x"].to
    assert type(to) is int
    assert model.predict(pd.DataFrame({"x": [to, to + 1]})).tolist() == [False, True]
