"""Typed clients for the service. They load neither numba nor the server."""

from whyphi.client.drivers import AsyncClient, Client
from whyphi.client.results import BatchExplanation, Explanation, ExplanationRecord

__all__ = ["AsyncClient", "BatchExplanation", "Client", "Explanation", "ExplanationRecord"]
