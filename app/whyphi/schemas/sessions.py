"""Signing in to the console."""

from datetime import datetime

from pydantic import Field

from whyphi.schemas.base import Response


class SignInLink(Response):
    url: str = Field(description="Whoever opens it first is signed in with the key that made it.")
    expires_at: datetime
