"""The rule that turns a score into an outcome, and what a caller says about a decision."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from whyphi.schemas.base import AS_TEXT, Label, Request, Response, Scale

MAX_TAGS = 20

Outcome = Literal["adverse", "favourable"]
RuleSource = Literal["stated", "model", "inherited"]

# A comma separates the names of a file's columns, and a colon a name from its value in a search.
TagName = Annotated[str, StringConstraints(pattern=r"^[^,:\x00-\x1f]+$", max_length=64)]
TagValue = Annotated[str, StringConstraints(max_length=200), AS_TEXT]
Tags = Annotated[dict[TagName, TagValue], Field(max_length=MAX_TAGS)]
"""Text about a decision that the model never sees."""


def _read_moment(given: object) -> datetime:
    """Unlike pydantic, it takes no number: 20250131 would be read as seconds since 1970."""
    try:
        return given if isinstance(given, datetime) else datetime.fromisoformat(given)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError("write a time as in 2025-01-31T14:05:00Z") from None


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


Moment = Annotated[datetime, BeforeValidator(_read_moment), AfterValidator(_in_utc)]
"""A time in ISO 8601. It is in UTC unless it says."""


class Changeable(Request):
    """How one feature may change. `{}` lets it take any value that the defaults allow."""

    direction: Literal["up", "down", "any"] | None = Field(
        default=None, description="Which way a number may move. By default, either."
    )
    min: float | None = Field(default=None, description="By default, the background's least.")
    max: float | None = Field(default=None, description="By default, the background's greatest.")
    step: float | None = Field(
        default=None,
        ge=0,
        description="A number moves in whole steps from its present value. By default, the "
        "background's last decimal. 0 is continuous.",
    )
    categories: list[Label] | None = Field(
        default=None,
        min_length=1,
        max_length=10_000,
        description="The only values that it may take. By default, a category may take any.",
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is greater than max")
        if self.categories and (self.min, self.max, self.step) != (None, None, None):
            raise ValueError("give either categories, or min, max and step")
        return self


class DecisionRule(Request):
    """The outcome is adverse where the score reaches the cutoff."""

    adverse_class: Label | None = Field(default=None, description="Of a classifier.")
    adverse_direction: Literal["higher", "lower"] | None = Field(
        default=None, description="Of a regressor."
    )
    cutoff: float | None = Field(
        default=None,
        description="The adverse class's probability, or in the units of a regressor's `predict`. "
        "It may be left out if the model has a threshold of its own.",
    )
    scale: Scale | None = Field(default=None, description="For a cutoff on another scale.")
    output: Label | None = Field(default=None, description="Of a regressor that has several.")
    at_cutoff: Outcome | None = Field(
        default=None, description="The outcome of a score equal to the cutoff. By default, adverse."
    )
    changeable: dict[str, Changeable] | None = Field(
        default=None, description="The features that `POST /recourse` may change, and how."
    )


class DecisionRevision(Response):
    revision: int
    sha256: str
    rule: DecisionRule
    source: RuleSource = Field(
        description="Where the cutoff came from: its owner, the model, or an earlier version."
    )
