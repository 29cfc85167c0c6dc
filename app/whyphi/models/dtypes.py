"""Finds the dtypes in which a model gets its columns from its owner."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from whyphi.models.encoders import Branch, Branches, Select, Step, Unary
from whyphi.models.libraries.categories import as_label, background_places, by_column
from whyphi.models.source import Hints
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.signature import DTYPES, Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables.dtypes import CATEGORICALS, NARROW_FLOATS


def own_dtypes(names: Sequence[str], hints: Hints) -> list[str | None]:
    """For each feature the spec's dtype, or else the background's, or None if neither has one."""
    stated = by_column("dtypes", hints.facts.dtypes, names)
    table = hints.background
    found = {
        column: dtype
        for column, place in background_places(names, hints).items()
        if table is not None and re.match(DTYPES, dtype := table.dtype_at(place) or "")
    }
    return [stated.get(column, found.get(column)) for column in range(len(names))]


def with_dtypes(features: Sequence[Feature], hints: Hints) -> list[Feature]:
    """For a user's own code, which may notice any dtype."""
    names = [feature.name for feature in features]
    places = background_places(names, hints)
    typed = []
    for column, (feature, dtype) in enumerate(zip(features, own_dtypes(names, hints), strict=True)):
        is_stated = feature.name in hints.facts.dtypes
        found: dict[str, Any] = {"dtype": dtype}
        if dtype is None or dtype == "float64":
            found = {}
        elif dtype in CATEGORICALS and not feature.categories:
            if is_stated or hints.background is None:
                message = f"The dtype {dtype!r} needs the labels, in the order of their codes."
                raise invalid_field(f"categories.{feature.name}", message)
            own = hints.background.as_given([places[column]], 0).dtypes.iloc[0].categories
            found |= {"type": "category", "categories": tuple(map(as_label, own.tolist()))}
        elif dtype.startswith(("datetime64", "str")):
            found |= {} if feature.categories else {"type": "text"}
        elif dtype not in CATEGORICALS and feature.type != "number":
            if is_stated:
                raise invalid_field(f"dtypes.{feature.name}", "This feature is not a number.")
            found = {}
        typed.append(feature.model_copy(update=found))
    return typed


def with_narrow_floats(
    features: Sequence[Feature], hints: Hints, noticed: Sequence[str] = NARROW_FLOATS
) -> tuple[Feature, ...]:
    """For a booster, which notices only how its numbers were rounded."""
    dtypes = own_dtypes([feature.name for feature in features], hints)
    return tuple(
        feature.model_copy(update={"dtype": dtype})
        if feature.type == "number" and dtype in noticed
        else feature
        for feature, dtype in zip(features, dtypes, strict=True)
    )


def rounding(features: Sequence[Feature]) -> tuple[Step, ...]:
    """Steps that round each feature of `with_narrow_floats` to its dtype."""
    columns: dict[str | None, list[int]] = {}
    for column, feature in enumerate(features):
        columns.setdefault(feature.dtype, []).append(column)
    steps = {dtype: (Unary(dtype),) if dtype else () for dtype in columns}
    if len(steps) == 1:
        return steps[features[0].dtype]
    branches = (
        Branch((Select(np.array(own)), *steps[dtype]), np.array(own))
        for dtype, own in columns.items()
    )
    return (Branches(tuple(branches)),)


def rounded(values: Floats, features: Sequence[Feature]) -> Floats:
    for step in rounding(features):
        values = step.apply(values)
    return values
