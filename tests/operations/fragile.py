"""A user's own model, which shows its fault once the file `upgraded` exists."""

import os
from pathlib import Path

from sklearn.base import BaseEstimator, RegressorMixin


class Fragile(RegressorMixin, BaseEstimator):
    def __init__(self, fault, upgraded):
        self.fault = fault
        self.upgraded = upgraded

    def fit(self, rows, _):
        self.n_features_in_ = rows.shape[1]
        self.feature_names_in_ = rows.columns.to_numpy(dtype=object)
        return self

    def predict(self, rows):
        behaviour = Path(self.upgraded).exists() and self.fault
        if behaviour == "crash":
            os._exit(139)
        return (rows.a * rows.b).to_numpy() + (behaviour == "drift")
