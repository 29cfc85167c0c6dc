"""scikit-learn estimators and pipelines, and any other object with a `predict` method."""

from whyphi.models.libraries.scikit_learn.conversion import convert
from whyphi.models.libraries.scikit_learn.prediction import predict
from whyphi.models.libraries.scikit_learn.signatures import signature

__all__ = ["convert", "predict", "signature"]
