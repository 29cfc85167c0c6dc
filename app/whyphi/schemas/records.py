"""Stored explanations: reading, searching and replaying them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from whyphi.schemas.base import Name, Request, Response
from whyphi.schemas.errors import Problem
from whyphi.schemas.explanations import Explanation, Line, ModelLabel, RecordedId, RecordId
from whyphi.schemas.keys import Caller


class Provenance(Response):
    """What replay needs, beyond the answer's own labels."""

    package_sha256: str
    catalogue_sha256: str | None
    method_versions: dict[str, int] = Field(description="A sampler replays only at its version.")
    max_evaluations: int
    libraries: dict[str, str]


class Recorded(Response):
    request: dict[str, Any]
    caller: Caller
    batch_id: str | None
    line: Line = None
    provenance: Provenance


class ExplanationRecord(Recorded, Explanation):
    kind: Literal["explanation"]


class RefusalRecord(Recorded):
    """A row that got no explanation: a prediction that was not as expected, or a bad batch row."""

    kind: Literal["mismatch", "failure"]
    id: str
    created_at: datetime
    model: ModelLabel
    decision_id: str | None
    subject_id: str | None
    derived_from: str | None
    error: Problem


class RecordFilter(Request):
    decision_id: RecordedId | None = None
    subject_id: RecordedId | None = None
    model: Name | None = None
    since: datetime | None = Field(default=None, description="Included. UTC unless it says.")
    until: datetime | None = Field(default=None, description="Not included.")


class Paging(Request):
    cursor: RecordId | None = None
    limit: int = Field(default=50, ge=1, le=1000)


class RecordSearch(Paging, RecordFilter):
    pass


class RecordPage(Response):
    items: list[ExplanationRecord | RefusalRecord] = Field(
        description="Newest first, except that a decision's begin with the one first issued."
    )
    next_cursor: str | None


class Replay(Response):
    outcome: Literal["match", "mismatch", "unavailable"]
    max_difference: float | None = Field(description="Over phi, base value and prediction.")
    cause: str | None = Field(description="Why it is not a match.")
    within_errors: bool = Field(
        default=False,
        description="True if an older version of the explainer sampled the record, so that it was "
        "compared with a fresh estimate within their errors.",
    )
