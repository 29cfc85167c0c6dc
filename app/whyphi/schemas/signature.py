"""What a model takes and what it gives."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from whyphi.schemas.base import Label, Request, Response, Scale
from whyphi.schemas.errors import did_you_mean, invalid_field

MAX_FEATURES = 10_000

DTYPES = (
    r"^(float(16|32|64)|Float(32|64)|(u?int|U?Int)(8|16|32|64)|bool|boolean|str|string"
    r"|(ordered |interval )?category|date|timedelta64\[[mun]?s\]"
    # A zone by its name only: pandas opens one that is given as a path.
    r"|datetime64\[[mun]?s(, [\w+:-]{1,30}(/[\w+-]{1,30}){0,2})?\])$"
)
Dtype = Annotated[str, StringConstraints(pattern=DTYPES)]
"""A numpy or pandas dtype, by its name."""

# Unlike `Text`, it keeps its outer spaces, as a model does.
ColumnName = Annotated[str, StringConstraints(pattern=r"^[^\x00]+$", max_length=2000)]


Container = Literal["polars", "arrow", "sparse", "series"]
"""A kind of table, other than a pandas DataFrame or an array."""


class Feature(Response):
    """One raw input column."""

    name: str
    type: Literal["number", "category", "text"] = Field(
        default="number",
        description="A `category` is one of `categories`; `text` is any string.",
    )
    categories: tuple[Label, ...] = ()
    accepts_missing: bool = True
    accepts_unknown: bool = Field(
        default=True, description="Whether the model takes a category outside `categories`."
    )
    dtype: Dtype | None = Field(
        default=None, description="The dtype in which the model gets it, where that can matter."
    )
    accepts_infinity: bool = Field(
        default=False, description='Whether it takes `"Infinity"` and `"-Infinity"`.'
    )
    absent: Literal["zero", "missing", "every_zero"] | None = Field(
        default=None,
        description="What an entry that a sparse matrix leaves out stands for. With `every_zero` "
        "the model gets no zero in any other way. Without this, sparse rows are refused.",
    )
    may_be: tuple[Literal["text", "integer"], ...] = Field(
        default=(),
        description="Other types that the background left open. A value that would lose "
        "something as this one, such as 02139, is refused.",
    )


class Offset(Request):
    """A column that a booster's training got as `base_margin`, `init_score` or `baseline`."""

    feature: ColumnName = Field(description="The column. It is a player, like any other.")
    transform: Literal["log", "identity"] = Field(
        description="`log` if training got the column's logarithm, as with an exposure."
    )


class Threshold(Response):
    """A classifier's own cutoff: it predicts `target` where that class's score reaches `value`."""

    target: int = Field(ge=0, le=1)
    scale: Scale
    value: float = Field(allow_inf_nan=False)


class Signature(Response):
    features: tuple[Feature, ...]
    task: Literal["regression", "classification"]
    targets: tuple[Label, ...] = Field(
        description="A classifier's classes, or a regressor's outputs (none if it has just one)."
    )
    units: dict[Scale, str] = Field(
        description="The scales that the model offers, the default first, each with its unit."
    )
    precision: Literal["float32", "float64"] = Field(
        default="float64", description="The arithmetic in which the model's own library predicts."
    )
    missing: float | Literal["nan"] | None = Field(
        default=None, description="What the spec said that XGBoost takes for a missing value."
    )
    offset: Offset | None = None
    offset_is_input: bool = Field(
        default=False, description="Whether the model also takes the offset's column as a feature."
    )
    container: Container | None = Field(
        default=None, description="What the model gets its rows in, where that can matter."
    )
    column_labels: dict[str, tuple[Label, ...]] = Field(
        default={}, description="Each feature's levels, if the model gets MultiIndex columns."
    )
    threshold: Threshold | None = None
    explain_after: str | None = None
    engineered: tuple[Feature, ...] = Field(
        default=(), description="The columns that the step `explain_after` makes."
    )

    @property
    def explained(self) -> tuple[Feature, ...]:
        """The columns of which players are formed."""
        return self.engineered or self.features

    @property
    def n_outputs(self) -> int:
        """How many columns a prediction has."""
        return len(self.targets) or 1

    @property
    def default_scale(self) -> Scale:
        return next(iter(self.units))

    @property
    def tolerance(self) -> float:
        """How far two computations of one output may differ, as a share of the output's scale."""
        return 1e-5 if self.precision == "float32" else 1e-9

    def find_scale(self, scale: Scale | None, field: str = "scale") -> Scale:
        """The scale that a request means. An error names `field` as its cause."""
        if scale is None:
            return self.default_scale
        if scale not in self.units:
            offered = ", ".join(self.units)
            message = f"This model has no scale {scale!r}. It has: {offered}."
            raise invalid_field(field, message, code="unknown_scale")
        return scale

    def find_target(self, target: Label | None, field: str = "target") -> int | None:
        """The target's position, or None for whichever class is predicted for each row."""
        is_classifier = self.task == "classification"
        if target is None:
            if not is_classifier:
                return 0
            return 1 if len(self.targets) == 2 else None
        # A query string or a CSV has only text, so a label also answers to how it is written.
        spellings: list[list[Label]] = [
            list(self.targets),
            [label_text(label) for label in self.targets],
        ]
        if not is_classifier:
            spellings.append([str(index) for index in range(self.n_outputs)])
        for labels in spellings:
            for spelling in (target, label_text(target)):
                if spelling in labels:
                    return labels.index(spelling)
        if not self.targets:
            message = "This model has one output, so leave the target out."
        else:
            kind = "class" if is_classifier else "output"
            listed = ", ".join(map(repr, self.targets[:20]))
            hint = did_you_mean(target, self.targets)
            message = f"This model has no {kind} {target!r}. It has: {listed}.{hint}"
        raise invalid_field(field, message, code="unknown_target")


def label_text(label: Label) -> str:
    """A label as a query or a key of JSON writes it."""
    if isinstance(label, bool) or label in ("True", "False"):
        return str(label).lower()
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)
