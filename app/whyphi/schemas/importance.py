"""Which players matter most to a model as a whole."""

from pydantic import Field

from whyphi.schemas.base import Name, Request, Response, Scale, Text
from whyphi.schemas.explanations import BackgroundLabel, ExplainerLabel, ModelLabel, OutputLabel


class ImportanceQuery(Request):
    background: Name | None = Field(default=None, description="By default, the version's first.")
    scale: Scale | None = None
    target: Text | None = Field(
        default=None,
        description="By default the adverse class; else the second of two, or the first of many.",
    )


class SurveyedRows(Response):
    """The rows over which the mean is taken. They come from the background."""

    count: int
    sampled: bool = Field(description="False if they are the whole background.")
    description: str


class ModelImportance(Response):
    model: ModelLabel
    background: BackgroundLabel
    output: OutputLabel
    explainer: ExplainerLabel = Field(description="Over all rows; `evaluations` is their sum.")
    rows: SurveyedRows
    importance: dict[str, float] = Field(description="Mean |phi|, largest first.")
    importance_error: dict[str, float] | None = Field(
        description="One standard error, from sampling rows and within them; `null` if neither."
    )
