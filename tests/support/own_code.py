"""Loans with labels and gaps, and pipelines whose first steps are their owner's code."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from tests.support.oracle import brute_force


def loans(count=400, seed=0, *, gaps=True):
    """The features, and each loan's risk."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "income": rng.lognormal(4, 0.5, count).round(1),
            "debt": rng.lognormal(3, 1, count).round(1),
            "amount": rng.integers(100, 2000, count),
            "term": rng.choice([12, 24, 36], count),
            "age": rng.uniform(18, 70, count).round(),
            "home": rng.choice(["rent", "own", "other"], count, p=[0.5, 0.4, 0.1]),
        }
    )
    risk = table.debt / table.income + table.amount / table.term / table.income - table.age / 50
    risk += 0.5 * (table.home == "rent") + rng.normal(0, 0.2, count)
    if gaps:
        table.loc[rng.random(count) < 0.15, "debt"] = np.nan
    return table, risk.to_numpy()


def add_ratios(table):
    return table.assign(
        burden=table["debt"] / table["income"],
        instalment=table["amount"] / table["term"] / table["income"],
        renting_age=table["age"].where(table["home"] == "rent", 0),
    )


def encoded(front, estimator):
    """The owner's function, then the usual encoding, then the estimator."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer((one_hot, ["home"]), remainder=numbers)
    return make_pipeline(FunctionTransformer(front), encoder, estimator)


def assert_matches(result, predict, rows, background, *, atol=1e-9, **options):
    """Every row's values are labelled exact, and are those of brute force through `predict`."""
    assert result.exact.all()
    for index in range(len(rows)):
        phi, base_value = brute_force(predict, rows.iloc[[index]], background, **options)
        np.testing.assert_allclose(result.phi[index], phi, atol=atol, rtol=0)
        np.testing.assert_allclose(result.base_value[index], base_value, atol=atol, rtol=0)
