"""What a user states when registering a model or a background."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from whyphi.schemas.base import Label, Name, Request, Text
from whyphi.schemas.decisions import DecisionRule
from whyphi.schemas.signature import ColumnName, Dtype, Offset


class Summary(Request):
    """Shrinks a background. Every result made with it says so."""

    method: Literal["mean", "median", "kmeans", "sample"]
    size: int | None = Field(default=None, ge=1, description="Rows, for `kmeans` and `sample`.")

    @model_validator(mode="after")
    def _size_fits_method(self) -> Self:
        if self.method in ("kmeans", "sample") and self.size is None:
            raise ValueError(f"the summary {self.method!r} needs a `size`")
        if self.method in ("mean", "median") and self.size not in (None, 1):
            raise ValueError(f"the summary {self.method!r} is one row, so it takes no `size`")
        return self


class BackgroundSpec(Request):
    name: Name = "default"
    description: Text = Field(description="Who these rows are. Every explanation repeats it.")
    summary: Summary | None = None
    weight_column: Text | None = None


class RemoteSpec(Request):
    url: Text
    protocol: Literal["kserve_v1", "oip_v2", "mlflow", "tf_serving"]
    credential: Name | None = Field(
        default=None, description="The name of a credential that the operator has configured."
    )
    layout: Literal["matrix", "columns", "records"] | None = Field(
        default=None,
        description="How rows are sent, for `kserve_v1` and `oip_v2`. By default, the first of "
        "these that the server takes at registration.",
    )
    output: Text | None = Field(
        default=None,
        description="The name of the output to explain, for `oip_v2` and `tf_serving`. With "
        "`oip_v2`, `*` asks for none by name.",
    )
    max_batch_size: int | None = Field(
        default=None, ge=1, description="The most rows in one request. Triton's own is read."
    )

    @model_validator(mode="after")
    def _fits_protocol(self) -> Self:
        layouts = {"kserve_v1": ("matrix", "columns", "records"), "oip_v2": ("matrix", "columns")}
        if self.layout and self.layout not in layouts.get(self.protocol, ()):
            raise ValueError(f"the protocol {self.protocol!r} has no `layout` {self.layout!r}")
        if self.output and self.protocol not in ("oip_v2", "tf_serving"):
            raise ValueError(f"the protocol {self.protocol!r} has no named outputs")
        return self


class ReasonCode(Request):
    code: Text
    text: Text


class ReasonEntry(ReasonCode):
    """A player's reason. A variant takes its place where the row's value fits that variant."""

    model_config = ConfigDict(from_attributes=True)  # a plain `ReasonCode` is an entry too

    missing: ReasonCode | None = Field(default=None, description="For a row without a value.")
    above: ReasonCode | None = Field(default=None, description="Above the typical value.")
    below: ReasonCode | None = Field(default=None, description="Below the typical value.")
    categories: dict[str, ReasonCode] | None = Field(default=None, description="By label.")

    @property
    def variants(self) -> list[ReasonCode]:
        by_category = (self.categories or {}).values()
        return [each for each in (self.missing, self.above, self.below, *by_category) if each]


class ReasonCatalogue(Request):
    """Maps every player to a stable code and plain text, and declares the adverse outcome."""

    adverse_class: Label | None = None
    adverse_direction: Literal["higher", "lower"] | None = None
    codes: dict[str, ReasonEntry]
    always_list: list[Text] | None = Field(
        default=None,
        description="Codes that are listed beyond the limit whenever they are adverse.",
    )


class ModelFacts(Request):
    """What a model file may lack or mangle. Nothing here is ever guessed."""

    features: list[ColumnName] | None = Field(
        default=None, description="Names, in the model's order."
    )
    categories: dict[str, list[Label]] = Field(
        default={}, description="For each categorical feature, its labels in the order of codes."
    )
    classes: list[Label] | None = Field(default=None, description="Labels, in the model's order.")
    dtypes: dict[str, Dtype] = Field(
        default={},
        description="The dtypes in which the model gets features, such as `float32`. The name `*` "
        "stands for every other column of numbers.",
    )
    missing: float | Literal["nan"] | None = Field(
        default=None, description="XGBoost's `missing`, which its files leave out."
    )
    offset: Offset | None = None
    explain_after: Text | None = Field(
        default=None,
        description="The name of a pipeline's step. Requests still send raw columns, and the "
        "players are that step's output columns.",
    )


class ModelSpec(ModelFacts):
    """The `spec` part of `POST /models`."""

    name: Name
    note: Text | None = Field(
        default=None, description="What sets this version apart. It is sealed, and can't be erased."
    )
    background: BackgroundSpec
    groups: dict[Text, list[str]] = Field(
        default={}, description="Features that are explained together, as one player."
    )
    reasons: ReasonCatalogue | None = None
    decision: DecisionRule | None = None
    remote: RemoteSpec | None = None
