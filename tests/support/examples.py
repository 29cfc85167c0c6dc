"""Small fitted models that the service's tests share."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import skops.io
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support.server import ok

CATALOGUE = {
    "adverse_class": "bad",
    "codes": {
        "salary": {"code": "R01", "text": "Income too low"},
        "bonus": {"code": "R01", "text": "Income too low"},
        "debt": {"code": "R02", "text": "Debt too high"},
        "home": {"code": "R03", "text": "Type of residence"},
    },
}
APPLICANT = {"salary": 21000, "bonus": None, "debt": 14000.5, "home": "rent"}


class Example(NamedTuple):
    model: Any
    background: pd.DataFrame
    rows: pd.DataFrame

    @property
    def file(self):
        return skops.io.dumps(self.model)

    def row(self, index):
        return {k: None if pd.isna(v) else v for k, v in self.rows.iloc[index].to_dict().items()}

    def frame(self, row):
        return pd.DataFrame([row]).astype(self.background.dtypes.to_dict())


def _applicants(labels):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "salary": rng.normal(40000, 12000, 400).round(),
            "bonus": np.where(rng.random(400) < 0.2, np.nan, rng.gamma(2, 1500, 400).round()),
            "debt": rng.gamma(2, 4000, 400).round(2),
            "home": rng.choice(["rent", "own", "other"], 400),
        }
    )
    income = table.salary + 3 * table.bonus.fillna(0)
    risk = table.debt / income * 4 + 0.4 * (table.home == "rent") + rng.normal(0, 0.2, 400)
    model = make_pipeline(
        make_column_transformer(
            (SimpleImputer(), ["salary", "bonus", "debt"]), (OneHotEncoder(), ["home"])
        ),
        GradientBoostingClassifier(n_estimators=15, random_state=0),
    )
    model.fit(table, pd.qcut(risk, len(labels), labels=labels).astype(str))
    return Example(model, table[:30], table[30:])


@cache
def credit():
    """A pipeline with a string column and gaps, for the classes "bad" and "good"."""
    return _applicants(["good", "bad"])


@cache
def grades():
    """The same, for three classes."""
    return _applicants(["good", "fair", "bad"])


@cache
def neighbours():
    """A black box with twelve features: too many to enumerate by default."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(120, 12)), columns=[f"f{i}" for i in range(12)])
    model = KNeighborsRegressor(weights="distance").fit(table[:60], table.f0[:60] * table.f1[:60])
    return Example(model, table[60:80], table[80:])


def register(server, name, example, **spec):
    return ok(server.register(name, example.file, example.background, **spec), 201)


def register_all(server):
    register(server, "credit", credit())
    register(server, "coded", credit(), reasons=CATALOGUE)
    register(server, "grades", grades(), reasons=CATALOGUE)
    register(server, "neighbours", neighbours())
