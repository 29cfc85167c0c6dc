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
}


def source_for(fitted: Any) -> Source:
    packages = [kind.__module__.partition(".")[0] for kind in type(fitted).__mro__]
    module = next((_MODULES[package] for package in packages if package in _MODULES), None)
    if module is None:
        module = "scikit_learn" if hasattr(fitted, "predict") else "function"
    return cast(Source, import_module(f"{__name__}.{module}"))
