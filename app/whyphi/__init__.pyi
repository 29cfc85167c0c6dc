from whyphi.client import AsyncClient, Client
from whyphi.explain.result import Explanations
from whyphi.explainer import Explainer
from whyphi.schemas.errors import WhyphiError

__version__: str
__all__ = ["AsyncClient", "Client", "Explainer", "Explanations", "WhyphiError"]
