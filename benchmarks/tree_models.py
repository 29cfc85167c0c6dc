"""The four tree ensembles that the benchmarks explain, fitted on real tables."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

from benchmarks.data import as_numbers, load


class Fitted(NamedTuple):
    model: Any
    features: pd.DataFrame

    def background(self, size):
        return draw(self.features, size, seed=0)

    def rows(self, count):
        return draw(self.features, count, seed=1)


def draw(features, count, seed):
    """Rows of the table, in random order, and made-up ones once the table runs out.

    Repeated rows would flatter any explainer that shares work between equal rows. So a made-up
    row is a real one with a fifth of its cells taken from other rows, and all are distinct.
    """
    rng = np.random.default_rng(seed)
    rows = features.drop_duplicates().sample(frac=1, random_state=rng)
    while len(rows) < count:
        own = rng.integers(len(features), size=(count, 1))
        others = rng.integers(len(features), size=(count, features.shape[1]))
        origin = np.where(rng.random(others.shape) < 0.2, others, own)
        mixed = {
            name: features[name].array[origin[:, column]] for column, name in enumerate(features)
        }
        rows = pd.concat([rows, pd.DataFrame(mixed)]).drop_duplicates()
    return rows.head(count).reset_index(drop=True)


def fit(model, table):
    """Fit on a table of `benchmarks.data`, with its categories as integer codes."""
    features, target = load(table)
    features = as_numbers(features)
    return Fitted(model.fit(features, as_numbers(target.to_frame()).squeeze()), features)


def _lightgbm(trees, leaves):
    return LGBMRegressor(
        n_estimators=trees, num_leaves=leaves, random_state=0, n_jobs=1, verbose=-1
    )


_FITS = {
    "xgboost": lambda: fit(
        XGBClassifier(n_estimators=300, max_depth=6, random_state=0, n_jobs=1), "lending_club"
    ),
    "lightgbm": lambda: fit(_lightgbm(500, 31), "diamonds"),
    "lightgbm-deep": lambda: fit(_lightgbm(300, 127), "ames"),
    "forest": lambda: fit(RandomForestClassifier(100, random_state=0), "mlc_churn"),
}
# name: a function that returns the fitted model, and fits it only the first time
MODELS = {name: cache(function) for name, function in _FITS.items()}
