"""Asking for explanations, and the answers."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SkipValidation, StringConstraints, model_validator

from whyphi.schemas.base import (
    AS_TEXT,
    Cell,
    Label,
    Method,
    Name,
    Notice,
    Request,
    Response,
    Scale,
    Structure,
    Text,
    number_as_text,
)
from whyphi.schemas.decisions import MAX_TAGS, Moment, Outcome, TagName, Tags
from whyphi.schemas.errors import Problem
from whyphi.schemas.specs import Summary

# The model's features decide what a valid row is, so the row parser checks it, once.
Row = SkipValidation[dict[str, Cell] | list[Cell]]

CallerId = Annotated[str, StringConstraints(min_length=1, max_length=500), AS_TEXT]
"""A caller's own id for a decision or a subject."""

RecordedId = Annotated[str, StringConstraints(min_length=1), AS_TEXT]
"""Such an id, to look for. One that came in a file's column may have any length."""

RECORD_ID_PATTERN = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
RecordId = Annotated[str, StringConstraints(pattern=RECORD_ID_PATTERN)]

VersionName = Annotated[Name, BeforeValidator(number_as_text, json_schema_input_type=Name | int)]
"""A version's number, or an alias."""


class InlineBackground(Request):
    description: Text
    rows: list[Row] = Field(min_length=1, max_length=10_000)
    weights: list[float] | None = None


class ExpectedPrediction(Request):
    """The score that the caller acted on. If the model gives another, the answer is a 409."""

    value: float
    scale: Scale
    target: Label | None = Field(default=None, description="By default, the explained target.")
    tolerance: float = Field(default=1e-5, ge=0, description="Relative to `value`.")


class ModelChoice(Request):
    """Which version of which model to explain, and against which background."""

    model: Name
    version: VersionName = Field(default="default", description="A number or an alias.")
    background: Name | InlineBackground | None = Field(
        default=None, description="By default, the version's first."
    )


def _refuse_flag(given: object) -> object:
    if isinstance(given, bool):  # in process `True` asks for every pair, and here it would be 1
        raise ValueError("it is how many pairs to return, such as 10")
    return given


class Options(Request):
    """What to explain about a row, and how."""

    scale: Scale | None = None
    target: Label | None = Field(default=None, description="A class, or an output's name or index.")
    explainer: Literal["auto", Method] = "auto"
    max_evaluations: int | None = Field(
        default=None, ge=1, le=10**12, description="For estimates: the cap on model rows, per row."
    )
    tolerance: float | None = Field(
        default=None, gt=0, description="For estimates: the largest standard error wanted."
    )
    seed: int | None = Field(default=None, ge=0, lt=2**53)
    reasons: int | None = Field(default=None, ge=1, le=1000, description="How many to return.")
    interactions: Annotated[int | None, BeforeValidator(_refuse_flag)] = Field(
        default=None, ge=1, le=1000, description="How many of the largest pairs to return."
    )


class CommonRequest(Options, ModelChoice):
    """What a request for one row and one for many have in common."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for key in ("version", "explainer"):
                if given.get(key, "") is None:
                    given = {name: value for name, value in given.items() if name != key}
        return given


class RowFacts(Request):
    """What a caller may say about each row, besides its values."""

    decision_id: CallerId | None = None
    subject_id: CallerId | None = None
    expected_prediction: ExpectedPrediction | None = None
    derived_from: RecordId | None = Field(
        default=None, description="The record that this re-examines."
    )
    outcome: Outcome | None = Field(
        default=None, description="What was really decided. By default, what the rule gives."
    )
    decided_at: Moment | None = Field(default=None, description="By default, now.")
    tags: Tags | None = Field(default=None, description="Text that the model never sees.")
    protected: Tags | None = Field(
        default=None, description="The same, but only auditors and admins can read it back."
    )


class ExplainRequest(RowFacts, CommonRequest):
    row: Row = Field(description="Values by name, or a list in the model's order.")


class BatchRequest(CommonRequest):
    """The keys of `RowFacts` are lists here, with an entry or `null` for each row."""

    rows: list[Row] = Field(min_length=1)
    decision_id: list[CallerId | None] | None = None
    subject_id: list[CallerId | None] | None = None
    expected_prediction: list[ExpectedPrediction | None] | None = None
    derived_from: list[RecordId | None] | None = None
    outcome: list[Outcome | None] | None = None
    decided_at: list[Moment | None] | None = None
    tags: list[Tags | None] | None = None
    protected: list[Tags | None] | None = None

    @model_validator(mode="after")
    def _one_entry_per_row(self) -> Self:
        for key in RowFacts.model_fields:
            given = getattr(self, key)
            if given is not None and len(given) != len(self.rows):
                raise ValueError(f"`{key}` has {len(given)} entries for {len(self.rows)} rows")
        return self


def _split_names(given: object) -> object:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else given


_TagColumns = Annotated[list[TagName], Field(max_length=MAX_TAGS), BeforeValidator(_split_names)]


class DecisionColumns(Request):
    """The columns of a file that say what was decided."""

    outcome_column: Text | None = None
    decided_at_column: Text | None = None
    tag_columns: _TagColumns | None = None
    protected_columns: _TagColumns | None = None
    expected_prediction_column: Text | None = None
    expected_prediction_scale: Scale | None = Field(
        default=None, description="By default, the scale that is explained."
    )
    expected_prediction_tolerance: float | None = Field(default=None, ge=0)


class FileBatchQuery(DecisionColumns, CommonRequest):
    """The query of a batch whose body is a file."""

    background: Name | None = None
    decision_id_column: Text | None = None
    subject_id_column: Text | None = None

    def canonical(self) -> bytes:
        """The bytes that identify a retry. Unset newer keys are left out, as in stored hashes."""
        unused = {*DecisionColumns.model_fields, "interactions"} - self.model_fields_set
        return self.model_dump_json(exclude=unused).encode()


class ModelLabel(Response):
    name: str
    version: int
    sha256: str = Field(description="Of the uploaded file.")


class BackgroundLabel(Response):
    name: str | None = Field(description="`null` for an inline background.")
    description: str
    rows: int
    summary: Summary | None
    sha256: str


class OutputLabel(Response):
    scale: Scale
    unit: str
    target: Label | None = Field(description="`null` for a lone output, or if rows differ in it.")


StructureLabel = Annotated[
    Structure | None,
    Field(
        description="Present if the values rest on which features the model's own steps mix: "
        "`known` from how the steps are built, or `observed` by trial and checked for this row."
    ),
]


class ExplainerLabel(Response):
    type: Method
    exact: bool = Field(description="True only for a closed form or a full enumeration.")
    evaluations: int
    seed: int | None
    converged: bool = Field(description="False if `tolerance` was asked for and not reached.")
    structure: StructureLabel = None


class Reason(Response):
    code: str
    text: str
    players: list[str]
    phi: float = Field(description="With a catalogue: the push toward the adverse outcome.")
    certain: bool = Field(description="False if sampling error could drop it from the list.")


class Pair(Response):
    players: list[str] = Field(min_length=2, max_length=2, description="In the order of `phi`.")
    value: float = Field(description="The pair's whole index: what the two add only together.")
    sampling_error: float | None = Field(description="One standard error, if it was estimated.")


class Interactions(Response):
    index: Literal["SII"] = Field(description="The Shapley interaction index.")
    pairs: list[Pair] = Field(description="By absolute value, the largest first.")


class Attribution(Response):
    """The numbers for one row."""

    id: str
    prediction: float
    probability: float | None = Field(description="Of the target, where the model has one.")
    base_value: float = Field(description="The mean output over the background.")
    engineered: dict[str, Cell] | None = Field(
        default=None, description="With `explain_after`, the values of the columns that it makes."
    )
    phi: dict[str, float]
    sampling_error: dict[str, float] | None = Field(description="One standard error per player.")
    additivity_error: float
    reasons: list[Reason] | None
    warnings: list[Notice]
    interactions: Interactions | None = Field(default=None, description="If it was asked for.")
    outcome: Outcome | None = Field(
        default=None, description="As stated, or else by the version's rule; `null` with neither."
    )
    cutoff: float | None = Field(default=None, description="Of the version's decision rule.")
    decision_score: float | None = Field(
        default=None, description="What the rule compared with the cutoff."
    )
    decision_output: OutputLabel | None = Field(
        default=None, description="What `cutoff` and `decision_score` measure."
    )
    decision_revision: int | None = Field(default=None, description="Of the rule in force.")
    decided_at: datetime | None = None
    tags: dict[str, str] | None = None
    repeat_of: str | None = Field(
        default=None, description="The model's first explanation under this `decision_id`."
    )
    decision_id: str | None
    subject_id: str | None
    derived_from: str | None = Field(description="If set, this is not the decision as issued.")


class Explanation(Attribution):
    created_at: datetime
    model: ModelLabel
    background: BackgroundLabel
    output: OutputLabel
    explainer: ExplainerLabel
    values: dict[str, Cell]
    catalogue_revision: int | None = Field(description="Of the reason catalogue in force.")

    @property
    def explained(self) -> dict[str, Cell]:
        """The values behind the players: the engineered ones if there are any, else the row's."""
        return self.engineered or self.values


Line = Annotated[
    int | None, Field(description="Where the row starts in a CSV or JSON Lines file, from 1.")
]
SkipReason = Literal["title", "blank", "no_values", "repeated_header"]


class SkippedRange(Response):
    first: int
    last: int
    reason: SkipReason


class SkippedLines(Response):
    """The lines of a text file that are neither its header nor a row."""

    count: int
    ranges: list[SkippedRange] = Field(description="The first 100.")

    def describe(self) -> str:
        """The lines in words, as in "1 to 2 (title), 7 (blank)"."""
        parts = [
            f"{each.first}{f' to {each.last}' if each.last > each.first else ''} ({each.reason})"
            for each in self.ranges
        ]
        more = self.count - sum(each.last - each.first + 1 for each in self.ranges)
        return ", ".join(parts) + (f" and {more:,} more" if more else "")


class RowResult(Attribution):
    line: Line = None
    target: Label | None
    explainer: Method
    exact: bool
    evaluations: int
    seed: int | None
    converged: bool
    structure: StructureLabel = None


class RowFailure(Response):
    error: Problem
    line: Line = None
    decision_id: str | None
    subject_id: str | None


class BatchLabels(Response):
    """All of a batch's answer but its results."""

    id: str
    created_at: datetime
    model: ModelLabel
    background: BackgroundLabel
    output: OutputLabel
    explainer: ExplainerLabel = Field(description="Over all rows; `evaluations` is their sum.")
    catalogue_revision: int | None
    importance: dict[str, float] | None = Field(description="Mean |phi|, largest first.")
    importance_error: dict[str, float] | None = Field(description="Its standard error, if sampled.")
    importance_by_target: dict[str, dict[str, float]] | None
    importance_error_by_target: dict[str, dict[str, float]] | None
    skipped_lines: SkippedLines | None = Field(default=None, description="`null` if none were.")
    unanswered_rows: int = Field(
        default=0, description="The last rows, which have no result because their job ended early."
    )


class BatchExplanation(BatchLabels):
    results: list[RowResult | RowFailure]
