"""The keyword options of the clients' methods. The server checks them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, TypedDict

from whyphi.schemas.base import Label, Method, Scale
from whyphi.schemas.decisions import Changeable, DecisionRule, Outcome
from whyphi.schemas.explanations import ExpectedPrediction, InlineBackground
from whyphi.schemas.signature import Offset
from whyphi.schemas.specs import ReasonCatalogue, RemoteSpec, Summary

Id = str | int
Tags = Mapping[str, str | int]
Expected = ExpectedPrediction | Mapping[str, Any]


class QuestionOptions(TypedDict, total=False):
    version: int | str | None
    background: str | InlineBackground | Mapping[str, Any] | None
    scale: Scale | None
    target: Label | None
    explainer: Literal["auto"] | Method | None
    max_evaluations: int | None
    tolerance: float | None
    seed: int | None
    reasons: int | None
    interactions: int | None
    idempotency_key: str | None


class RowOptions(QuestionOptions, total=False):
    decision_id: Id | None
    subject_id: Id | None
    expected_prediction: Expected | None
    derived_from: str | None
    outcome: Outcome | None
    decided_at: datetime | str | None
    tags: Tags | None
    protected: Tags | None


class PlanOptions(TypedDict, total=False):
    changeable: Mapping[str, Changeable | Mapping[str, Any] | None] | None
    max_changes: int | None
    plans: int | None
    max_evaluations: int | None
    version: int | str | None
    background: str | None
    decision_id: Id | None
    subject_id: Id | None
    idempotency_key: str | None


class FileOptions(QuestionOptions, total=False):
    decision_id_column: str | None
    subject_id_column: str | None
    outcome_column: str | None
    decided_at_column: str | None
    tag_columns: Sequence[str] | None
    protected_columns: Sequence[str] | None
    expected_prediction_column: str | None
    expected_prediction_scale: Scale | None
    expected_prediction_tolerance: float | None


class BatchOptions(FileOptions, total=False):
    """The options of a batch. Each sequence has an entry, or None, for each row."""

    decision_id: Sequence[Id | None] | None
    subject_id: Sequence[Id | None] | None
    expected_prediction: Sequence[Expected | None] | None
    derived_from: Sequence[str | None] | None
    outcome: Sequence[Outcome | None] | None
    decided_at: Sequence[datetime | str | None] | None
    tags: Sequence[Tags | None] | None
    protected: Sequence[Tags | None] | None


class BackgroundOptions(TypedDict, total=False):
    summary: Summary | Mapping[str, Any] | None
    weight_column: str | None


class ModelOptions(BackgroundOptions, total=False):
    note: str | None
    background_name: str | None
    groups: Mapping[str, Sequence[str]] | None
    reasons: ReasonCatalogue | Mapping[str, Any] | None
    decision: DecisionRule | Mapping[str, Any] | None
    features: Sequence[str] | None
    categories: Mapping[str, Sequence[Label]] | None
    classes: Sequence[Label] | None
    dtypes: Mapping[str, str] | None
    missing: float | Literal["nan"] | None
    offset: Offset | Mapping[str, str] | None
    explain_after: str | None
    remote: RemoteSpec | Mapping[str, Any] | None


class RecordFilters(TypedDict, total=False):
    decision_id: Id | None
    subject_id: Id | None
    model: str | None
    since: datetime | str | None
    until: datetime | str | None


class SearchFilters(RecordFilters, total=False):
    version: int | str | None
    outcome: Outcome | None
    reason: str | None
    warning: str | None
    tags: Tags | None
    protected: Tags | None


def search_query(filters: Mapping[str, Any]) -> dict[str, Any]:
    """`SearchFilters` as the query of `GET /explanations`."""
    query = given(filters)
    for key, name in (("tags", "tag"), ("protected", "protected")):
        if tags := query.pop(key, None):
            query[name] = [f"{tag}:{value}" for tag, value in tags.items()]
    return query


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options without those that are None, which asks for the default."""
    return {name: value for name, value in options.items() if value is not None}
