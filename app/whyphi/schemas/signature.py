"""What a model takes and what it gives."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from whyphi.schemas.base import Label, Request, Response, Scale

MAX_FEATURES = 10_000

DTYPES = (
    r"^(float(16|32|64)|Float(32|64)|(u?int|U?Int)(8|16|32|64)|bool|boolean|str|string"
    r"|(ordered |interval )?category"
    # A zone by its name only: pandas opens one that is given as a path.
    r"|datetime64\[[mun]?s(, [\w+:-]{1,30}(/[\w+-]{1,30}){0,2})?\])$"
)
Dtype = Annotated[str, StringConstraints(pattern=DTYPES)]
"""A numpy or pandas dtype, by its name."""

# Unlike `Text`, it keeps its outer spaces, as a model does.
ColumnName = Annotated[str, StringConstraints(pattern=r"^[^\x00]+$", max_length=2000)]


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


class Offset(Request):
    """A column that a booster's training got as `base_margin`, `init_score` or `baseline`."""

    feature: ColumnName = Field(description="The column. It is a player, like any other.")
    transform: Literal["log", "identity"] = Field(
        description="`log` if training got the column's logarithm, as with an exposure."
    )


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

    @property
    def default_scale(self) -> Scale:
        return next(iter(self.units))

    @property
    def tolerance(self) -> float:
        """How far two computations of one output may differ, as a share of the output's scale."""
        return 1e-5 if self.precision == "float32" else 1e-9
