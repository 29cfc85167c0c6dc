"""A step of a model's owner. The server imports it from here."""

from sklearn.base import BaseEstimator, TransformerMixin


class Opaque(TransformerMixin, BaseEstimator):
    """Changes nothing, but makes a black box of its pipeline."""

    def fit(self, rows, target=None):
        self.is_fitted_ = True
        return self

    def transform(self, rows):
        return rows
