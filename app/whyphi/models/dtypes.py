"""Finds the dtypes in which a model gets its columns from its owner."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from whyphi.models.encoders import Branch, Branches, Select, Step, Unary
from whyphi.models.naming import as_label, background_places, by_column
from whyphi.models.source import Hints
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.signature import DTYPES, Feature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.dtypes import CATEGORICALS, NARROW_FLOATS, is_whole
from whyphi.tables.times import is_temporal

EVERY_NUMBER = "*"
"""In the spec's `dtypes`, this stands for each column of numbers that is not named."""


def own_dtypes(names: Sequence[str], hints: Hints) -> list[str | None]:
    """For each feature the spec's dtype, or else the background's, or None if neither has one."""
    named = dict(hints.facts.dtypes)
    others = None if EVERY_NUMBER in names else named.pop(EVERY_NUMBER, None)
    if others not in (None, *NARROW_FLOATS, "float64"):
        raise invalid_field(f"dtypes.{EVERY_NUMBER}", "It is float16, float32 or float64.")
    found: dict[int, str | None] = {}
    for column, place in background_places(names, hints).items():
        dtype = hints.dtypes[place] if re.match(DTYPES, hints.dtypes[place] or "") else None
        is_number = place not in hints.text_columns and dtype not in CATEGORICALS
        # Integers lose nothing as float64, and a user's code may want them as they are.
        is_replaced = others and is_number and not (others == "float64" and is_whole(dtype))
        found[column] = others if is_replaced else dtype
    found |= by_column("dtypes", named, names)
    return [found.get(column) for column in range(len(names))]


def with_dtypes(features: Sequence[Feature], hints: Hints) -> list[Feature]:
    """The features with every known dtype set, since a user's own code may notice any of them."""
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
            own = hints.background.original_column(places[column]).dtype.categories
            found |= {"type": "category", "categories": tuple(map(as_label, own.tolist()))}
        elif is_temporal(dtype) or dtype.startswith("str"):
            found |= {} if feature.categories else {"type": "text"}
        elif dtype not in CATEGORICALS and feature.type != "number":
            if is_stated:
                raise invalid_field(f"dtypes.{feature.name}", "This feature is not a number.")
            found = {}
        if feature.type == "number" and not is_stated:
            found["may_be"] = hints.may_be.get(places.get(column, -1), ())
        typed.append(feature.model_copy(update=found))
    return typed


def with_narrow_floats(
    features: Sequence[Feature], hints: Hints, noticed: Sequence[str] = NARROW_FLOATS
) -> tuple[Feature, ...]:
    """The features with only float16 and float32 set, since a booster notices only rounding."""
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


def fits_bits(values: Floats, bits: int, slack: float = 0.0) -> Flags:
    """Whether each needs no more significant bits than these, give or take a share of itself."""
    scaled = np.ldexp(np.frexp(values)[0], bits)
    fits: Flags = np.abs(scaled - np.rint(scaled)) <= slack * np.abs(scaled)
    return fits


def is_fine(values: Floats, slack: float = 0.0) -> Flags:
    """Whether each has a fraction, other than the halves and quarters that every dtype holds."""
    sixteenths = 16 * values
    is_fine: Flags = np.abs(sixteenths - np.rint(sixteenths)) > slack * np.abs(sixteenths)
    return is_fine
