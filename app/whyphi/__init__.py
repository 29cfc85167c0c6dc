"""Say why a model made one prediction."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"
__all__ = ["AsyncClient", "Client", "Explainer", "Explanations", "WhyphiError"]

# Imported on first use, so that the client and the CLI start without numba. Type checkers
# read `__init__.pyi`.
_HOMES = {
    "AsyncClient": "whyphi.client",
    "Client": "whyphi.client",
    "Explainer": "whyphi.explainer",
    "Explanations": "whyphi.explain.result",
    "WhyphiError": "whyphi.schemas.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'whyphi' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
