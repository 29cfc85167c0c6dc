"""Finds out what a model does first with each raw column, which tells the column's type."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from whyphi.models.adapters import source_for
from whyphi.models.adapters.categories import as_label
from whyphi.models.adapters.scikit_learn import structure
from whyphi.models.source import Hints
from whyphi.schemas.base import Label

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
VECTORIZERS = ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer")

# The raw column at each position of a step's input, or None where that column is derived.
Positions = list[int | None]


class Vocabulary(NamedTuple):
    """The values that one reader of a column knows, as it holds them."""

    values: Sequence[Any]
    is_strict: bool  # it raises on any other


@dataclass
class Use:
    """Everything that reads one raw column."""

    vocabularies: list[Vocabulary] = field(default_factory=list)
    markers: list[Any] = field(default_factory=list)  # what imputers take for a missing value
    as_number: bool = False
    as_text: bool = False
    by_user_code: bool = False
    by_booster: bool = False  # as a native category, which needs pandas' categorical dtype
    # What its first reader as a number takes with it, and so puts in one dtype with it.
    peers: Positions = field(default_factory=list)
    by_ufunc: bool = False


def label_of(value: Any) -> Label | None:
    """A value that a library holds, as it is written on the wire. None if it is missing."""
    if pd.isna(value):
        return None
    label = as_label(value)
    return int(label) if isinstance(label, float) and label.is_integer() else label


def find_uses(fitted: Any, count: int) -> list[Use]:
    uses = [Use() for _ in range(count)]
    _follow(fitted, list(range(count)), uses)
    return uses


def _follow(estimator: Any, positions: Positions, uses: list[Use]) -> Positions:
    """Record the uses, and return the output's raw columns (empty if there are none)."""
    for stage in structure.stages(estimator):
        if all(position is None for position in positions):
            return []
        positions = _follow_stage(stage, positions, uses)
    return positions


def _follow_stage(stage: Any, positions: Positions, uses: list[Use]) -> Positions:
    name = structure.kind(stage)
    if structure.is_identity(stage):
        return positions
    if name in ("ColumnTransformer", "FeatureUnion"):
        return _follow_branches(stage, positions, uses)
    if members := structure.members(stage):
        for member, subset in members:
            _follow(member, positions if subset is None else [positions[i] for i in subset], uses)
        return []
    read = {index: uses[raw] for index, raw in enumerate(positions) if raw is not None}
    if name in ("SimpleImputer", "MissingIndicator"):
        return _follow_imputer(stage, positions, read)
    if structure.is_booster(stage):
        _read_by_booster(stage, read)
    elif structure.is_user_code(stage):
        for use in read.values():
            use.by_user_code = True
    else:
        vocabularies = _vocabularies(stage)
        for index, use in read.items():
            if index in vocabularies:
                use.vocabularies.append(vocabularies[index])
            elif name in VECTORIZERS:
                use.as_text = True
            elif not name.startswith("Dummy"):
                use.by_ufunc |= name == "FunctionTransformer" and not use.as_number
                use.as_number, use.peers = True, use.peers or positions
    return []


def _follow_branches(stage: Any, positions: Positions, uses: list[Use]) -> Positions:
    outputs: Positions = []
    for name, part, inputs in structure.branches(stage, len(positions)):
        raw = _follow(part, [positions[index] for index in inputs], uses)
        if structure.kind(stage) == "ColumnTransformer":
            place = stage.output_indices_[name]
            outputs += raw or [None] * (place.stop - place.start)
    return outputs


def _follow_imputer(imputer: Any, positions: Positions, read: dict[int, Use]) -> Positions:
    for use in read.values():
        use.markers.append(imputer.missing_values)
        use.peers = use.peers or positions
    if structure.kind(imputer) == "MissingIndicator":
        return []
    kept = np.flatnonzero(pd.notna(imputer.statistics_))
    indicators = len(imputer.indicator_.features_) if imputer.add_indicator else 0
    return [*(positions[index] for index in kept), *[None] * indicators]


def _vocabularies(stage: Any) -> dict[int, Vocabulary]:
    if structure.kind(stage) in ENCODERS:
        encoder, indices = stage, list(range(len(stage.categories_)))
    elif native := structure.native_encoder(stage):
        encoder, indices = native
    else:
        return {}
    is_strict = getattr(encoder, "handle_unknown", None) == "error"
    return {
        index: Vocabulary(values, is_strict)
        for index, values in zip(indices, encoder.categories_, strict=True)
    }


def _read_by_booster(booster: Any, read: dict[int, Use]) -> None:
    features = source_for(booster).signature(booster, Hints()).features
    for index, use in read.items():
        feature = features[index]
        use.as_number |= feature.type == "number"
        use.as_text |= feature.type == "text"
        if feature.type == "category":
            use.vocabularies.append(Vocabulary(feature.categories, not feature.accepts_unknown))
            use.by_booster = True
