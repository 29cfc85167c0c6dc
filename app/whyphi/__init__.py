"""Say why a model made one prediction."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whyphi.explain.explainer import Explainer
    from whyphi.explain.results import Explanations
    from whyphi.schemas.errors import WhyphiError

__version__ = "0.1.0"
__all__ = ["Explainer", "Explanations", "WhyphiError"]

# Imported on first use, so that the client and the CLI start without numba.
_HOMES = {
    "Explainer": "whyphi.explain.explainer",
    "Explanations": "whyphi.explain.results",
    "WhyphiError": "whyphi.schemas.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'whyphi' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
