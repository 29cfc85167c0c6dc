"""Questions about many decisions: summaries, comparisons and backtests."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from whyphi.schemas.base import Cell, Label, Name, Notice, Request, Response, Scale
from whyphi.schemas.explanations import RecordId, VersionName

Interval = tuple[float, float]

Grouping = Annotated[
    str, StringConstraints(pattern=r"^(hour|day|outcome|version|(tags|protected)\.(?s:.+))$")
]


class Cohort(Request):
    """The decisions, as issued, that meet every condition. With none, it is all of the model's."""

    since: datetime | None = Field(
        default=None, description="Of `decided_at`. Included. UTC unless it says."
    )
    until: datetime | None = Field(default=None, description="Not included.")
    version: VersionName | None = Field(default=None, description="A number or an alias.")
    outcome: Literal["adverse", "favourable"] | None = None
    tags: dict[str, str] = Field(default={}, max_length=100)
    protected: dict[str, str] = Field(
        default={}, max_length=100, description="For auditors and admins."
    )
    reason: str | None = Field(default=None, description="A code among the reasons given.")
    warning: str | None = Field(default=None, description="A warning's code.")
    batch: RecordId | None = None
    background: Name | None = Field(default=None, description="A name, or a SHA-256.")
    scale: Scale | None = None
    target: Label | None = None


class SummaryRequest(Cohort):
    by: Grouping | None = Field(
        default=None,
        description="`hour`, `day`, `outcome`, `version`, `tags.NAME` or `protected.NAME`.",
    )
    reference: str | None = Field(
        default=None,
        description="With tags or protected groups: the one that the others are set against. "
        "By default, the largest.",
    )

    @model_validator(mode="after")
    def _reference_needs_groups(self) -> Self:
        if self.reference is not None and "." not in (self.by or ""):
            raise ValueError("`reference` goes with `by` of tags.NAME or protected.NAME")
        return self


class ComparisonRequest(Request):
    baseline: Cohort
    current: Cohort


class Basis(Response):
    """What decisions must share for their predictions and phi to be averaged."""

    version: int
    background: str | None = Field(description="Its name; `null` for an inline one.")
    background_sha256: str
    scale: Scale
    unit: str
    target: Label | None


class PlayerSummary(Response):
    mean_phi: float
    mean_abs_phi: float


class Averages(Response):
    """Means over decisions that have one basis."""

    count: int
    basis: Basis | None
    mean_prediction: float | None
    mean_probability: float | None
    mean_base_value: float | None
    players: dict[str, PlayerSummary] = Field(description="By `mean_abs_phi`, largest first.")


class Outcomes(Response):
    adverse: int
    favourable: int
    unknown: int = Field(description="Decisions with neither a stated outcome nor a rule.")


class CohortFigures(Averages):
    """Counts are exact. If the decisions have several bases, the means are only in `parts`."""

    outcomes: Outcomes
    adverse_rate: float | None = Field(description="Among those whose outcome is known.")
    missing_rate: dict[str, float]
    reasons: dict[str, int] = Field(description="The decisions that gave each code.")
    warnings: dict[str, int]
    estimated: int = Field(description="The decisions whose phi is an estimate.")
    parts: list[Averages] = Field(description="If the bases differ: the 20 largest parts.")


class Ratio(Response):
    value: float | None = Field(description="`null` if the reference's rate is 0.")
    interval: tuple[float, float | None] = Field(description="95%. `null` is no upper bound.")


class PlayerGap(Response):
    player: str
    change: float = Field(description="Of its mean phi.")
    interval: Interval | None = Field(
        description="All players' intervals hold together with 95% confidence. "
        "`null` if a cohort is too small."
    )
    share: float | None = Field(
        description="Of `prediction_change`. `null` if that can't be told from 0."
    )


class Gap(Response):
    """How the mean prediction and the outcomes differ from those of a reference."""

    too_small: bool = Field(description="True if either side has under 30 decisions.")
    adverse_rate_ratio: Ratio | None = Field(description="`null` without outcomes.")
    favourable_rate_ratio: Ratio | None
    prediction_change: float | None = Field(description="`null` if it can't be worked out.")
    prediction_interval: Interval | None = Field(description="95%.")
    base_value_change: float | None = Field(description="0 for one version and background.")


class GroupGap(Gap):
    players: list[PlayerGap] = Field(description="The largest change first.")


class Group(CohortFigures):
    gap: GroupGap | None = Field(
        default=None, description="For a tag's or a protected group: against the `reference`."
    )


class CohortSummary(CohortFigures):
    groups: dict[str, Group] | None = Field(description="`null` without `by`.")
    ungrouped: CohortFigures | None = Field(description="Those that lack what `by` names, if any.")
    reference: str | None


class ValueSummary(Response):
    missing_rate: float
    median: float | str | None = Field(description="Of a number. Infinity is text.")
    commonest: Cell = Field(description="Of the values that are not missing. A label is text.")
    commonest_rate: float


class FeatureChange(Response):
    feature: str
    baseline: ValueSummary
    current: ValueSummary
    new_categories: dict[str, float] = Field(description="The 10 commonest, with their rates.")
    lost_categories: dict[str, float] = Field(description="Likewise, with their former rates.")
    description: str | None = Field(description="`null` if its values can't be told apart.")


class PlayerChange(PlayerGap):
    shifted: bool
    distance: float = Field(description="Wasserstein, between its two distributions of phi.")
    features: list[FeatureChange]


class Comparison(Gap):
    headline: str
    alert: bool = Field(description="True if a player shifted.")
    baseline: CohortFigures
    current: CohortFigures
    players: list[PlayerChange] = Field(description="The shifted first, by `distance`.")
    sample_rows: int | None = Field(
        description="If set, `distance`, `shifted`, medians and categories come from a sample of "
        "at most this many decisions of each cohort. Counts and means never do."
    )
    warnings: list[Notice]


class BacktestRequest(Request):
    cohort: Cohort
    version: VersionName = Field(description="The one to try: a number or an alias.")
    background: Name | None = Field(default=None, description="By default, that version's first.")


class Flip(Response):
    id: str = Field(description="Of the decision's record.")
    decision_id: str | None
    subject_id: str | None
    outcome: Literal["adverse", "favourable"] = Field(description="What it would become.")
    predictions: tuple[float, float] = Field(description="As issued, and as it would be.")
    changes: dict[str, float] = Field(description="The three largest changes in its phi.")


class PlayerMove(Response):
    player: str
    change: float = Field(description="Of its mean phi.")
    mean_abs_change: float = Field(description="How far its phi moves in a row, on average.")


class Backtest(Response):
    """Both sides have the same rows, so no figure here is subject to the chance of traffic."""

    headline: str
    count: int = Field(description="The decisions that were rerun, and are not erased.")
    failures: dict[str, int] = Field(description="Rows that the version refuses, by error code.")
    to_adverse: int
    to_favourable: int
    flips: list[Flip] = Field(description="The first 1,000.")
    baseline: CohortFigures = Field(description="As issued.")
    current: CohortFigures = Field(description="As the version would decide.")
    prediction_change: float | None
    base_value_change: float | None
    players: list[PlayerMove] = Field(description="By `mean_abs_change`, largest first.")
