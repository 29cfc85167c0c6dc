"""Stored explanations: reading, searching and replaying them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from whyphi.schemas.base import Name, Request, Response
from whyphi.schemas.decisions import MAX_TAGS, Outcome, Tags
from whyphi.schemas.errors import Problem, invalid_field
from whyphi.schemas.explanations import (
    Explanation,
    Line,
    ModelLabel,
    RecordedId,
    RecordId,
    VersionName,
)
from whyphi.schemas.keys import Caller
from whyphi.schemas.validation import validate


class Provenance(Response):
    """What replay needs, beyond the answer's own labels."""

    package_sha256: str
    catalogue_sha256: str | None
    decision_sha256: str | None = None
    method_versions: dict[str, int] = Field(description="A sampler replays only at its version.")
    max_evaluations: int
    libraries: dict[str, str]


class Recorded(Response):
    request: dict[str, Any]
    caller: Caller
    batch_id: str | None
    line: Line = None
    provenance: Provenance
    protected: dict[str, str] | None = Field(
        default=None, description="Only auditors and admins get it."
    )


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


class _AnswerFilter(Request):
    outcome: Outcome | None = None
    reason: str | None = Field(default=None, max_length=2000, description="A listed reason's code.")
    warning: str | None = Field(default=None, max_length=100, description="A warning's code.")


class ContentFilter(_AnswerFilter):
    """Conditions on what a record says. No index holds these, so that erasure leaves no trace."""

    version: int | None = Field(default=None, ge=1, lt=2**31)
    tags: Tags | None = None
    protected: Tags | None = None


_Pairs = Annotated[
    list[Annotated[str, StringConstraints(pattern=r"^[^:]+:")]],
    Field(max_length=MAX_TAGS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class RecordSearch(Paging, _AnswerFilter, RecordFilter):
    version: VersionName | None = Field(default=None, description="A number, or `model`'s alias.")
    tag: _Pairs = Field(default=[], description="`name:value`. It may be repeated.")
    protected: _Pairs = Field(default=[], description="The same, for auditors and admins.")

    def content(self, version: int | None) -> ContentFilter:
        """The search's conditions on a record's content. `version` is its version as a number."""
        given = self.model_dump(include=set(_AnswerFilter.model_fields))
        for key, field in (("tags", "tag"), ("protected", "protected")):
            pairs = set(getattr(self, field))
            given[key] = dict(pair.split(":", 1) for pair in pairs) or None
            if len(given[key] or ()) < len(pairs):
                raise invalid_field(field, "A name is given two values, and no record has both.")
        return validate(ContentFilter, {**given, "version": version})


class RecordPage(Response):
    items: list[ExplanationRecord | RefusalRecord] = Field(
        description="Newest first, except that a decision's begin with the one first issued."
    )
    next_cursor: str | None = Field(
        description="`null` at the end. A search by content can give a short or empty page before."
    )


class Replay(Response):
    outcome: Literal["match", "mismatch", "unavailable"]
    max_difference: float | None = Field(description="Over phi, base value and prediction.")
    cause: str | None = Field(description="Why it is not a match.")
    within_errors: bool = Field(
        default=False,
        description="True if an older version of the explainer sampled the record, so that it was "
        "compared with a fresh estimate within their errors.",
    )
