"""What would have to change for a favourable outcome."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, model_validator

from whyphi.schemas.base import Cell, Name, Request, Response
from whyphi.schemas.decisions import Changeable, DecisionRule
from whyphi.schemas.explanations import (
    BackgroundLabel,
    CallerId,
    ModelLabel,
    RecordId,
    Row,
    VersionName,
)
from whyphi.schemas.records import Paging, Recorded, RecordFilter

MAX_PLANS = 10

CAUTION = (
    "A plan is about this model, with every other value unchanged. It is neither advice nor a "
    "promise."
)

Status = Literal["found", "already_favourable", "none_exists", "not_found"]


class RecourseOptions(Request):
    changeable: dict[str, Changeable | None] | None = Field(
        default=None,
        description="By feature. It adds to the `changeable` of the version's decision rule, and "
        "replaces its entry for the same feature. A feature that is `null` here, or in neither, "
        "never changes.",
    )
    max_changes: int = Field(default=3, ge=1, le=10_000, description="The most features in a plan.")
    plans: int = Field(default=3, ge=1, le=MAX_PLANS, description="The most plans to return.")
    max_evaluations: int | None = Field(
        default=None,
        ge=100,
        le=10**10,
        description="The search's budget, in rows sent through the model or as much other work. "
        "By default, the version's budget for one explanation.",
    )


class RecourseQuestion(Response):
    """What was searched for, with every default settled."""

    rule: DecisionRule = Field(description="Its `changeable` includes the request's.")
    max_changes: int
    plans: int
    max_evaluations: int


class Change(Response):
    model_config = {"populate_by_name": True, "serialize_by_alias": True}

    from_: Cell = Field(alias="from")
    to: Cell

    def describe(self) -> str:
        """The change in words. No number is rounded, since that could cross a tree's split."""
        cells = self.to, self.from_
        are_years = all(type(cell) is int and 1900 <= cell <= 2100 for cell in cells)
        return " instead of ".join(
            f"{cell:,}" if type(cell) in (int, float) and not are_years else str(cell)
            for cell in cells
        )


class RecoursePlan(Response):
    changes: dict[str, Change]
    prediction: float = Field(description="Of the changed row, on the model's default scale.")
    probability: float | None = Field(description="Of the adverse class, for the changed row.")
    decision_score: float = Field(description="What the rule compares with its cutoff.")
    cost: float = Field(description="The sum of |change| / spread. Another category costs 1.")
    optimal: bool = Field(
        description="Proved: no plan is cheaper, other than those that change all the features "
        "of an earlier plan."
    )

    def describe(self) -> str:
        """The plan in words: "Amount 850 instead of 1,200, and Home own instead of rent"."""
        parts = [f"{name} {change.describe()}" for name, change in self.changes.items()]
        return ", and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


class RecourseResult(Response):
    """Plans are about this model. They are neither advice nor a promise."""

    status: Status = Field(
        description="`none_exists` is proved. `not_found` means that the budget ended."
    )
    plans: list[RecoursePlan] = Field(description="Cheapest first.")
    prediction: float = Field(description="Of the row as it is, on the model's default scale.")
    probability: float | None = Field(description="Of the adverse class, for the row as it is.")
    evaluations: int = Field(description="How much of the budget was used.")
    question: RecourseQuestion

    def describe(self) -> str:
        """The status as a sentence."""
        most = self.question.max_changes
        limits = f"within the allowed changes, to at most {most} feature{'s' * (most > 1)}"
        return {
            "found": "This model would give a favourable outcome with:",
            "already_favourable": "This model already gives a favourable outcome.",
            "none_exists": f"No plan exists {limits}. That is proved.",
            "not_found": f"No plan was found {limits}. The budget ended, so one may still exist.",
        }[self.status]

    def describe_score(self, plan: RecoursePlan) -> str:
        """A plan's score, with enough digits to tell it from the cutoff."""
        rule = self.question.rule
        is_chance = plan.probability == plan.decision_score
        factor, unit = (100, "%") if is_chance else (1, "")
        pair = factor * plan.decision_score, factor * (rule.cutoff or 0.0)
        least = max(3, len(f"{abs(pair[1]):.0f}"))
        texts = ([f"{each:,.{digits}g}{unit}" for each in pair] for digits in range(least, 16))
        score, cutoff = next((two for two in texts if two[0] != two[1]), [f"{pair[1]:g}{unit}"] * 2)
        what = f"The probability of “{rule.adverse_class}”" if is_chance else "The score"
        return f"{what} is then {score}, and the cutoff is {cutoff}."


class RecourseRequest(RecourseOptions):
    """Give `model` and `row`, or else `explanation`."""

    model: Name | None = None
    row: Row | None = Field(default=None, description="Values by name, or a list in order.")
    explanation: RecordId | None = Field(
        default=None,
        description="A record, whose model, version, background, row and ids are used. The plans "
        "are erased along with it.",
    )
    version: VersionName | None = Field(default=None, description="A number or an alias.")
    background: Name | None = Field(
        default=None, description="It gives the default ranges and steps, and the spreads."
    )
    decision_id: CallerId | None = None
    subject_id: CallerId | None = None

    @model_validator(mode="after")
    def _names_one_row(self) -> Self:
        given = self.model is not None, self.row is not None, self.explanation is not None
        if given not in ((True, True, False), (False, False, True)):
            raise ValueError("give `model` and `row`, or else `explanation`")
        return self


class Recourse(RecourseResult):
    id: str
    created_at: datetime
    model: ModelLabel
    background: BackgroundLabel
    values: dict[str, Cell] = Field(description="The row as it is.")
    decision_revision: int
    decision_id: str | None
    subject_id: str | None
    derived_from: str | None = Field(description="The explanation that it was asked for.")


class RecourseRecord(Recorded, Recourse):
    kind: Literal["recourse"]


class RecourseFilter(Paging, RecordFilter):
    explanation: RecordId | None = Field(default=None, description="Only plans for this record.")


class RecoursePage(Response):
    items: list[RecourseRecord] = Field(description="Newest first, but a decision's oldest first.")
    next_cursor: str | None
