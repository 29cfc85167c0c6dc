"""Features that meet: engineered columns with reasons, and infinity with comparisons."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from whyphi import Explainer
from whyphi.schemas.explanations import Options
from whyphi.schemas.specs import ReasonCatalogue

TABLE = pd.DataFrame({"income": np.arange(1.0, 41), "debt": np.arange(40.0) % 7})


def top_reasons(model, codes, rows):
    engine = Explainer(model, TABLE, explain_after=model.steps[0][0])._engine
    plan = engine.plan(Options(reasons=1), ReasonCatalogue(adverse_direction="higher", codes=codes))
    result = engine.explain(plan, engine.parser.parse(rows))
    return [reason["text"] for [reason] in result.reasons]


@pytest.mark.parametrize("prefix", ["", "simpleimputer__"])
def test_a_gap_that_a_step_fills_is_not_called_low(prefix):
    fill = SimpleImputer(strategy="constant", fill_value=0)
    step = make_column_transformer((fill, ["income", "debt"])) if prefix else fill
    model = Pipeline([("fill", step), ("last", LinearRegression())]).fit(TABLE, -TABLE.income)
    low, absent = {"code": "LOW", "text": "Too low"}, {"code": "NONE", "text": "Not stated"}
    codes = {
        f"{prefix}income": {"code": "R1", "text": "Income", "below": low, "missing": absent},
        f"{prefix}debt": {"code": "R2", "text": "Debt"},
    }
    assert top_reasons(model, codes, [[None, 1], [0, 1]]) == ["Not stated", "Too low"]


def test_a_gap_that_a_step_makes_is_not_blamed_on_the_applicant():
    step = FunctionTransformer(lambda t: (t.debt / t.income).to_frame("ratio"))
    fill = SimpleImputer(strategy="constant", fill_value=99)
    model = Pipeline([("made", step), ("fill", fill), ("last", LinearRegression())])
    model.fit(TABLE, TABLE.debt / TABLE.income)
    texts = top_reasons(model, {"ratio": {"code": "R1", "text": "Ratio"}}, [[0, 0], [None, 1]])
    assert texts == ["Ratio", "No value was provided for ratio"]


def test_a_comparison_spells_infinity_as_records_do():
    model = LGBMRegressor(n_estimators=5, min_child_samples=2, verbose=-1).fit(TABLE, TABLE.income)
    found = Explainer(model, TABLE).compare(TABLE, TABLE.assign(income=np.inf))
    [income] = found.players[0].features
    assert (income.current.median, income.current.commonest) == ("Infinity", "Infinity")
    assert found.headline.startswith("income is Infinity in 100% of rows")


def test_a_group_shifts_by_its_engineered_column_while_another_feature_shifts_too():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.uniform(1, 2, (200, 3)), columns=["debt", "income", "age"])
    step = FunctionTransformer(lambda t: t.assign(ratio=t.debt / t.income).drop(columns="debt"))
    model = Pipeline([("made", step), ("last", LinearRegression())])
    model.fit(table, table.debt / table.income + table.age)
    groups = {"money": ["ratio", "income"]}
    explainer = Explainer(model, table[:20], explain_after="made", groups=groups)
    found = explainer.compare(table, table.assign(debt=table.debt * 10, age=table.age + 1))
    assert {each.player for each in found.players if each.shifted} == {"money", "age"}
