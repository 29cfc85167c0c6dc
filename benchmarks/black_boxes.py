"""Real models that are explained through their predictions alone, with enumeration as the truth."""

import warnings
from typing import NamedTuple

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone, is_classifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import whyphi
from benchmarks import data

# The estimators' constants were set on these tables, with MLPs and LightGBM, and on no others.
TUNED_ON = ("credit_data", "mlc_churn", "lending_club")

_NETWORK = {"hidden_layer_sizes": (32, 16), "max_iter": 60, "random_state": 0}
_BOOSTER = {"n_estimators": 50, "n_jobs": 1, "random_state": 0}
MODELS = {
    "MLP": make_pipeline(StandardScaler(), MLPClassifier(**_NETWORK)),
    "MLP regression": make_pipeline(StandardScaler(), MLPRegressor(**_NETWORK)),
    "LightGBM": LGBMClassifier(**_BOOSTER, verbose=-1),
    "LightGBM regression": LGBMRegressor(**_BOOSTER, verbose=-1),
    "XGBoost": XGBClassifier(**_BOOSTER, max_depth=5),
    "random forest": RandomForestClassifier(30, max_depth=8, random_state=0),
}
_MOST_TRAINING_ROWS = 10_000


class Case(NamedTuple):
    table: str
    model: str
    n_features: int  # the table's first

    def __str__(self):
        return f"{self.table}, {self.model}" + ("" if self.table in TUNED_ON else " (held out)")


class BlackBox:
    """A fitted case: a probability or a standardised target, and a count of the rows asked for."""

    def __init__(self, case):
        features, target = data.load(case.table)
        table = data.as_numbers(features).to_numpy()[:, : case.n_features]
        order = np.random.default_rng(0).permutation(len(table))
        self.table, target = np.ascontiguousarray(table[order]), target.to_numpy()[order]
        self._model = clone(MODELS[case.model])
        if is_classifier(self._model):
            target = target == target[0]
        else:
            target = (target - target.mean()) / target.std()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._model.fit(self.table[:_MOST_TRAINING_ROWS], target[:_MOST_TRAINING_ROWS])
        self.rows_asked = 0

    def predict(self, rows):
        rows = np.asarray(rows)
        self.rows_asked += len(rows)
        if is_classifier(self._model):
            return self._model.predict_proba(rows)[:, 1].astype(float)
        return self._model.predict(rows)

    def question(self, n_rows, n_references, *, skip=0):
        """Rows, an explainer and the true values. The background is from the table's other end."""
        rows, background = self.table[skip : skip + n_rows], self.table[::-1][skip:][:n_references]
        explainer = whyphi.Explainer(self.predict, background, threads=1)
        return rows, background, explainer, explainer.explain(rows, explainer="exact").phi
