"""What would have to change for a favourable outcome."""

from typing import Literal, Self

from pydantic import Field, model_validator

from whyphi.schemas.base import Cell, Label, Request, Response

MAX_PLANS = 10

Status = Literal["found", "already_favourable", "none_exists", "not_found"]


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


class RecourseOptions(Request):
    changeable: dict[str, Changeable] | None = Field(
        default=None,
        description="By feature. It adds to the `changeable` of the version's decision rule, and "
        "replaces its entry for the same feature. A feature that is in neither never changes.",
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


class Change(Response):
    model_config = {"populate_by_name": True, "serialize_by_alias": True}

    from_: Cell = Field(alias="from")
    to: Cell


class RecoursePlan(Response):
    changes: dict[str, Change]
    prediction: float = Field(description="Of the changed row, on the model's default scale.")
    probability: float | None = Field(description="Of the adverse class, for the changed row.")
    cost: float = Field(description="The sum of |change| / spread. Another category costs 1.")
    optimal: bool = Field(
        description="Proved: no plan is cheaper, other than those that change all the features "
        "of an earlier plan."
    )


class RecourseResult(Response):
    """Plans are about this model. They are neither advice nor a promise."""

    status: Status = Field(
        description="`none_exists` is proved. `not_found` means that the budget ended."
    )
    plans: list[RecoursePlan] = Field(description="Cheapest first.")
    prediction: float = Field(description="Of the row as it is, on the model's default scale.")
    probability: float | None = Field(description="Of the adverse class, for the row as it is.")
    cutoff: float
    evaluations: int = Field(description="How much of the budget was used.")
