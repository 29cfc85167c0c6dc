"""The demo's models: three on scikit-learn's bundled data, and one on generated loans."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

APPLICANT = {
    "income": 31000,
    "loan_amount": 18000,
    "debt": 13000,
    "credit_years": 3,
    "late_payments": 1,
    "years_employed": None,
    "home": "rent",
}
_REASONS = {
    "income": ("R01", "Income too low for the amount requested"),
    "loan_amount": ("R01", "Income too low for the amount requested"),
    "debt_to_income": ("R02", "Existing debts too high in relation to income"),
    "debt": ("R02", "Existing debts too high in relation to income"),
    "credit_years": ("R03", "Credit history too short"),
    "late_payments": ("R04", "Late payments on past or present accounts"),
    "years_employed": ("R05", "Length of employment"),
    "home": ("R06", "Type of residence"),
}
# An application is declined if its chance of default is at least this.
_CUTOFF = 0.3


class ExampleBackground(NamedTuple):
    name: str
    description: str
    rows: pd.DataFrame


class Example(NamedTuple):
    model: Any
    backgrounds: list[ExampleBackground]  # the default first
    reasons: dict[str, Any] | None = None
    decision: dict[str, Any] | None = None
    explain_after: str | None = None


def _loans(runs_code: bool) -> Example:
    """Where no code of a model's may run, it does without its ratio."""
    applicants, outcomes = _generated_loans(2000)
    players = [name for name in _REASONS if name != ("debt" if runs_code else "debt_to_income")]
    # A lambda is pickled whole, so the stored model doesn't depend on this module.
    ratio = FunctionTransformer(
        lambda table: table.assign(debt_to_income=table.debt / table.income).drop(columns="debt")
    )
    numbers = make_column_transformer(
        (SimpleImputer(strategy="median"), [name for name in players if name != "home"]),
        (OneHotEncoder(handle_unknown="ignore"), ["home"]),
    )
    steps = [("numbers", numbers), ("trees", GradientBoostingClassifier(random_state=0))]
    model = Pipeline([("ratio", ratio), *steps] if runs_code else steps).fit(applicants, outcomes)
    risk = model.predict_proba(applicants)[:, list(model.classes_).index("default")]
    backgrounds = [
        ExampleBackground("all", "Synthetic data: all applicants", applicants),
        ExampleBackground(
            "near-cutoff",
            "Synthetic data: applicants who scored just above the cutoff, and were approved",
            applicants[(risk < _CUTOFF) & (risk > _CUTOFF - 0.05)],
        ),
    ]
    codes = {name: {"code": _REASONS[name][0], "text": _REASONS[name][1]} for name in players}
    unstated = {"code": "R07", "text": "Length of employment not stated"}
    catalogue = {
        "adverse_class": "default",
        "codes": {**codes, "years_employed": {**codes["years_employed"], "missing": unstated}},
    }
    changeable = {
        "loan_amount": {"direction": "down", "step": 500},
        "debt": {"direction": "down", "step": 500},
    }
    rule = {"adverse_class": "default", "cutoff": _CUTOFF, "changeable": changeable}
    return Example(model, backgrounds, catalogue, rule, "ratio" if runs_code else None)


def _generated_loans(count: int) -> tuple[pd.DataFrame, Any]:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "income": rng.lognormal(10.8, 0.4, count).round(-2),
            "loan_amount": rng.lognormal(9.3, 0.5, count).round(-2),
            "debt": rng.beta(2.5, 7, count),  # as a share of income, until below
            "credit_years": rng.gamma(3, 3.5, count).round(),
            "late_payments": rng.poisson(0.5, count),
            "years_employed": np.where(rng.random(count) < 0.1, np.nan, rng.poisson(6, count)),
            "home": rng.choice(["rent", "mortgage", "own"], count, p=[0.4, 0.4, 0.2]),
        }
    )
    table["debt"] = (table.debt * table.income).round(-2)
    log_odds = (
        3.5 * table.loan_amount / table.income
        + 4 * table.debt / table.income
        - 0.09 * table.credit_years
        + 0.7 * table.late_payments
        - 0.08 * table.years_employed.fillna(3)
        + 0.4 * (table.home == "rent")
        - 2.8
    )
    return table, np.where(log_odds + rng.logistic(size=count) > 0, "default", "repaid")


def _bundled(load: Callable[..., Any], model: Any, description: str) -> Example:
    data = load(as_frame=True)
    target = data.target_names[data.target] if "target_names" in data else data.target
    return Example(model.fit(data.data, target), [ExampleBackground("all", description, data.data)])


def examples(runs_code: bool) -> dict[str, Example]:
    return {
        "loans": _loans(runs_code),
        "diabetes": _bundled(
            lambda **how: datasets.load_diabetes(scaled=False, **how),
            make_pipeline(StandardScaler(), Ridge()),
            "All 442 patients of scikit-learn's diabetes data",
        ),
        "wine": _bundled(
            datasets.load_wine,
            RandomForestClassifier(50, max_depth=4, random_state=0),
            "All 178 wines of scikit-learn's wine data",
        ),
        "breast-cancer": _bundled(
            datasets.load_breast_cancer,
            make_pipeline(StandardScaler(), LogisticRegression()),
            "All 569 samples of scikit-learn's breast cancer data",
        ),
    }
