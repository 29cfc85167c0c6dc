"""Registered models, as the service describes them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import Field

from whyphi.schemas.base import Cell, Label, Method, Notice, Request, Response, Scale
from whyphi.schemas.decisions import DecisionRevision, DecisionRule
from whyphi.schemas.explanations import BackgroundLabel, SkippedLines
from whyphi.schemas.signature import Feature, Offset
from whyphi.schemas.specs import ReasonCatalogue


class ExplainerChoice(Response):
    """What `auto` does on one scale."""

    explainer: Method
    why: str
    unit: str
    max_evaluations: int = Field(description="The default budget for a row.")
    available: list[Method] = Field(description="The explainers that may be asked for by name.")


class RegisteredBackground(BackgroundLabel):
    name: str
    source_rows: int = Field(description="Before any summary.")
    left_out_columns: list[str] = Field(description="Those that the model doesn't take.")
    skipped_lines: SkippedLines | None = Field(default=None, description="Of its text file.")
    explainers: dict[Scale, ExplainerChoice]


class CatalogueRevision(Response):
    revision: int
    sha256: str
    catalogue: ReasonCatalogue


class VersionFacts(Response):
    """The part of a version that never changes."""

    name: str
    version: int
    created_at: datetime
    note: str | None = Field(default=None, description="What sets it apart, in its owner's words.")
    sha256: str = Field(description="Of the uploaded file.")
    package_sha256: str = Field(description="Of the verified package that is served.")
    source: str = Field(description="The library and the kind of model.")
    library_versions: dict[str, str]
    embeds_training_rows: bool
    features: list[Feature]
    players: list[str]
    groups: dict[str, list[str]]
    classes: list[Label] | None
    outputs: list[Label] | None = Field(description="Of a regressor that has several.")
    default_scale: Scale
    budgets: dict[Scale, int]
    offset: Offset | None = None
    explain_after: str | None = None
    engineered: list[Feature] = Field(
        default=[], description="The columns that the step `explain_after` makes."
    )
    booleans: list[str] = Field(
        default=[], description="Features of type `number` that the background has as booleans."
    )

    def as_written(self, values: Mapping[str, Cell]) -> dict[str, Cell]:
        """A row for people to read. Answers hold a boolean as 1 or 0, and here it is one again."""
        restored = {
            name: bool(values[name]) for name in self.booleans if values.get(name) in (0, 1)
        }
        return {**values, **restored}

    def record_as_written(self, record: dict[str, Any]) -> dict[str, Any]:
        """A stored record, with `as_written` applied to its row and to its plans' changes."""
        record = dict(record)
        if "values" in record:
            record["values"] = self.as_written(record["values"])
        if "plans" in record:
            record["plans"] = [dict(plan) for plan in record["plans"]]
            for plan in record["plans"]:
                plan["changes"] = {
                    name: {end: self.as_written({name: cell})[name] for end, cell in change.items()}
                    for name, change in plan["changes"].items()
                }
        return record

    @property
    def explained(self) -> list[Feature]:
        """The columns of which players are formed."""
        return self.engineered or self.features


class ModelVersion(VersionFacts):
    aliases: list[str]
    retired_at: datetime | None
    explainers: dict[Scale, ExplainerChoice] = Field(description="With the first background.")
    backgrounds: list[RegisteredBackground] = Field(description="The default first.")
    reasons: CatalogueRevision | None
    decision: DecisionRevision | None = None

    @property
    def catalogue(self) -> ReasonCatalogue | None:
        return self.reasons.catalogue if self.reasons else None

    @property
    def rule(self) -> DecisionRule | None:
        return self.decision.rule if self.decision else None


class Registration(ModelVersion):
    """The new version, and what its owner should know."""

    warnings: list[Notice]
    suggested_groups: dict[str, list[str]] | None = Field(
        description="A `groups` value that also joins strongly correlated features."
    )


class RegisteredModel(Response):
    name: str
    aliases: dict[str, int]
    retention_days: int | None
    versions: list[ModelVersion]


class ModelListing(Response):
    name: str
    aliases: dict[str, int]
    versions: list[int]


class ModelList(Response):
    items: list[ModelListing]


class AliasRequest(Request):
    version: int = Field(ge=1, lt=2**31)
    drop_reasons: bool = Field(
        default=False,
        description="Allow a move from a version with a reason catalogue to one without.",
    )
    drop_decision: bool = Field(
        default=False,
        description="Allow a move from a version with a decision rule to one without.",
    )


class RetentionRequest(Request):
    days: int | None = Field(ge=1, le=36_500, description="`null` keeps records for ever.")
