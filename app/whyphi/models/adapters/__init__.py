"""One module for each source of models. Each is a `Source`, imported only when it is needed."""

from importlib import import_module
from typing import Any, cast

from whyphi.models.source import Source

# The top-level package that defines a model's class, and the module that knows it.
_MODULES = {
    "xgboost": "xgboost",
    "lightgbm": "lightgbm",
    "catboost": "catboost",
    "onnx": "onnx",
    "sklearn": "scikit_learn",
    "statsmodels": "statsmodels",
}


def source_for(fitted: Any) -> Source:
    return cast(Source, import_module(f"{__name__}.{library_of(fitted)}"))


def library_of(fitted: Any) -> str:
    for kind in type(fitted).__mro__:
        if kind.__module__.startswith(f"{__name__}."):
            return kind.__module__.removeprefix(f"{__name__}.").partition(".")[0]
        package = kind.__module__.partition(".")[0]
        if package in _MODULES:
            return _MODULES[package]
        # A subclass that predicts in its own way is more than the booster inside it.
        if not {"predict", "predict_proba"}.isdisjoint(vars(kind)):
            return "scikit_learn"
    return "scikit_learn" if hasattr(fitted, "predict") else "function"
