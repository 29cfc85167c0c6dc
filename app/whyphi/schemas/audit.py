"""The audit trail: its verification, exports, erasure and legal holds."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from whyphi.schemas.base import Name, Request, Response, Text
from whyphi.schemas.explanations import RecordedId, RecordId
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import RecordFilter, Replay

FindingKind = Literal[
    "edited",
    "removed",
    "reordered",
    "inserted",
    "erased_without_act",
    "hidden_from_search",
    "bad_seal",
    "cut_off",
    "rewritten",
    "signer_not_checked",
]


class Finding(Response):
    kind: FindingKind
    detail: str
    record_id: str | None = None
    position: int | None = Field(default=None, description="The record's place in the chain.")
    seal: int | None = None


class VerificationRequest(Request):
    checkpoint: str | None = Field(
        default=None, description="An earlier one, which the chain must still contain."
    )
    after: str | None = Field(
        default=None, description="A checkpoint. Only the seals and records after it are checked."
    )


class Span(Response):
    """The seals and records that were checked. Each `after` is left out, and each `last` is not."""

    whole: bool = Field(description="It starts where the chain does.")
    after_seal: int
    last_seal: int
    after_position: int
    last_position: int

    def in_words(self) -> str:
        end = f"seal {self.last_seal:,} and position {self.last_position:,}"
        if self.whole:
            return f"This covers the whole chain, up to {end}."
        start = f"seal {self.after_seal:,} and position {self.after_position:,}"
        return f"This covers only what comes after {start}, up to {end}."


class Verification(Response):
    ok: bool
    span: Span = Field(description="The counts and findings are of this part of the chain alone.")
    records: int
    erased: int
    unsealed: int = Field(description="The newest records, which no seal covers yet.")
    seals: int
    public_keys: list[str] = Field(description="Those whose signatures were accepted.")
    checkpoint: str | None = Field(description="The last seal, to keep elsewhere.")
    findings: list[Finding] = Field(description="The first 100.")


class BundleVerification(Response):
    ok: bool = Field(description="A trusted key signed it, it is whole, and no replay differs.")
    records: int
    public_keys: list[str]
    findings: list[Finding]
    replayed: dict[str, int] = Field(description="How many records had each outcome.")
    not_matched: dict[str, Replay] = Field(description="The first 100, by record id.")


class Checkpoint(Response):
    checkpoint: str = Field(description="Give it to a later verification.")
    seal: int
    sealed_at: datetime
    public_key: str


class Act(Response):
    """Something that an administrator or auditor did."""

    id: str
    created_at: datetime
    action: str
    caller: Caller
    model: str | None
    details: dict[str, Any]


class ActPage(Response):
    items: list[Act]
    next_cursor: str | None


class ModelDescription(Request):
    """What a model's document says first."""

    owner: Text = Field(description="A team or a role. It is sealed, and can't be erased.")
    purpose: Text


class ExportRequest(RecordFilter):
    include_data: bool | None = Field(
        default=None,
        description="Whether to include backgrounds, and models that embed training rows. They "
        "are other people's data, so by default only a period's bundle has them.",
    )

    @model_validator(mode="after")
    def _has_a_scope(self) -> Self:
        if not (self.decision_id or self.subject_id or self.since or self.until):
            raise ValueError("give a `decision_id`, a `subject_id`, or a period (`since`, `until`)")
        return self


class ErasureRequest(Request):
    subject_id: RecordedId | None = None
    decision_id: RecordedId | None = None
    record_id: RecordId | None = None

    @model_validator(mode="after")
    def _has_one_scope(self) -> Self:
        _require_one(self, "subject_id", "decision_id", "record_id")
        return self


def _require_one(request: Request, *keys: str) -> None:
    if sum(getattr(request, key) is not None for key in keys) != 1:
        raise ValueError("give exactly one of `{}`, `{}` and `{}`".format(*keys))


class Erasure(Response):
    erased: int = Field(description="Records, those derived from them included.")
    not_reached: list[str] = Field(description="Where copies may remain.")


class HoldRequest(Request):
    reason: Text
    subject_id: RecordedId | None = None
    decision_id: RecordedId | None = None
    model: Name | None = None

    @model_validator(mode="after")
    def _has_one_scope(self) -> Self:
        _require_one(self, "subject_id", "decision_id", "model")
        return self


class Hold(Response):
    id: str
    created_at: datetime
    reason: str
    scope: Literal["subject", "decision", "model"]
    model: str | None


class HoldList(Response):
    items: list[Hold]
