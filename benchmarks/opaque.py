"""A class of a model's owner. The server imports it from here."""

from sklearn.base import BaseEstimator, RegressorMixin


class Opaque(RegressorMixin, BaseEstimator):
    """Changes nothing, but makes a black box of a model."""

    def __init__(self, model=None):
        self.model = model

    def fit(self, rows, target=None):
        self.is_fitted_ = True
        return self

    def predict(self, rows):
        return self.model.predict(rows)
