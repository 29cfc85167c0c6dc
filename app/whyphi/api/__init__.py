"""Thin FastAPI routes, authentication and problem responses."""
