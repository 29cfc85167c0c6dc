"""API keys, and what each role may do."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from whyphi.schemas.base import Name, Request, Response
from whyphi.schemas.errors import Forbidden

# The client looks for the first key where the server keeps it.
DEFAULT_DATA_DIR = Path("whyphi-data")
ADMIN_KEY_FILE = "admin.key"

Role = Literal["admin", "explainer", "investigator", "auditor"]

Ability = Literal["read", "explain", "investigate", "audit", "administer"]

ROLES_WITH: dict[Ability, tuple[Role, ...]] = {
    # Models, and records and jobs: an explainer's own only.
    "read": ("admin", "explainer", "investigator", "auditor"),
    "explain": ("admin", "explainer", "investigator"),
    # Anyone's records and jobs, replay, and charts that show background rows.
    "investigate": ("admin", "investigator", "auditor"),
    "audit": ("admin", "auditor"),
    "administer": ("admin",),
}


RequestsPerMinute = Annotated[
    int | None,
    Field(gt=0, le=10**9, strict=True, description="In each server process. `null` is no limit."),
]


class RateLimit(Request):
    requests_per_minute: RequestsPerMinute


class KeyRequest(Request):
    name: Name
    role: Role
    models: list[Name] | None = Field(
        default=None, min_length=1, max_length=1000, description="By default, every model."
    )
    requests_per_minute: RequestsPerMinute = None


class Caller(Response):
    id: str
    name: str
    role: Role
    models: list[str] | None = None

    def can(self, ability: Ability) -> bool:
        return self.role in ROLES_WITH[ability]

    def reaches(self, model: str | None) -> bool:
        """Whether the key may use this model. `None` stands for what belongs to no one model."""
        return self.models is None or model in self.models

    def require(self, ability: Ability) -> None:
        if not self.can(ability):
            roles = " or ".join(ROLES_WITH[ability])
            raise Forbidden(f"This needs a key with the role {roles}; yours is {self.role}.")

    def require_model(self, model: str | None) -> None:
        """Raise `Forbidden` unless the key may use this model, or with `None` every model."""
        if not self.reaches(model):
            raise Forbidden(f"This key is limited to the models {', '.join(self.models or ())}.")


class KeyTerms(Caller):
    """What is stored with a key. Records name only its `Caller`."""

    requests_per_minute: RequestsPerMinute = None


class Key(KeyTerms):
    created_at: datetime
    revoked_at: datetime | None


class NewKey(Key):
    key: str = Field(description="Shown this once. Only its hash is stored.")


class KeyList(Response):
    items: list[Key]
