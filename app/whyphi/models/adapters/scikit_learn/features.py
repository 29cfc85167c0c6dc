"""The name, type and categories of each raw column."""

import re
from typing import Any

import numpy as np

from whyphi.models.adapters import library_of
from whyphi.models.adapters.categories import (
    original_names,
    stated_categories,
    text_columns,
    without_spaces,
)
from whyphi.models.adapters.scikit_learn import dense, structure
from whyphi.models.adapters.scikit_learn.dtypes import with_noticed_dtypes
from whyphi.models.adapters.scikit_learn.inputs import held_values, own_names
from whyphi.models.adapters.scikit_learn.uses import (
    ENCODERS,
    VECTORIZERS,
    Use,
    find_uses,
    label_of,
)
from whyphi.models.naming import feature_names
from whyphi.models.source import Hints
from whyphi.schemas.base import Label
from whyphi.schemas.errors import ModelRefused, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.tables.dtypes import is_whole

_WHOLE = re.compile(r"-?\d+|True|False")


def describe_features(fitted: Any, hints: Hints) -> list[Feature]:
    own = own_names(fitted)
    if own and any(library_of(part) == "lightgbm" for part in structure.everything_in(fitted)):
        own = original_names(own, hints, without_spaces)
    names = feature_names(own, _count(fitted, hints), hints)
    stated, text = stated_categories(names, hints), text_columns(names, hints)
    uses = find_uses(fitted, len(names))
    features = [
        _feature(name, use, stated.get(column), column in text)
        for column, (name, use) in enumerate(zip(names, uses, strict=True))
    ]
    features = with_noticed_dtypes(fitted, features, uses, hints)
    _refuse_spelled_numbers(fitted, features, uses)
    if _takes_no_gaps(fitted):
        return [feature.model_copy(update={"accepts_missing": False}) for feature in features]
    return features


def _takes_no_gaps(fitted: Any) -> bool:
    """For the usual wide models, this saves a trial of each feature, which costs a whole row."""
    *steps, final = structure.stages(fitted)
    is_dense = structure.kind(final) in (*dense.NETWORKS, *dense.KERNEL_MACHINES)
    only_scales = all(structure.kind(step) in (*structure.SCALERS, "PCA") for step in steps)
    return only_scales and (is_dense or dense.is_linear(final))


def _count(fitted: Any, hints: Hints) -> int:
    stages = structure.stages(fitted)
    if structure.kind(stages[0]) in VECTORIZERS:
        return 1
    stated = len(hints.facts.features or ())
    count = getattr(stages[0], "n_features_in_", None) or stated or hints.n_columns
    if not count:
        raise ModelRefused("The model doesn't say which features it takes. List `features`.")
    return int(count)


def _feature(name: str, use: Use, stated: list[Label] | None, holds_text: bool) -> Feature:
    own = _own_categories(use)
    if stated is not None:
        is_renaming = bool(own) and not set(stated) <= set(own)
        if is_renaming and not set(own) - set(use.markers) <= set(range(len(stated))):
            raise invalid_field(
                "categories",
                f"The model knows {name!r} by {own[:20]}. List those, or one label for each code.",
            )
        categories = own if own and not is_renaming else stated
        is_open = not use.as_number and not is_renaming
    elif own and not (use.as_number and not any(known.is_strict for known in use.vocabularies)):
        categories, is_open = own, not use.as_number
    else:
        # An encoder that saw only gaps in a column of labels has none, and still fails on floats.
        was_text = any(np.asarray(known.values).dtype == object for known in use.vocabularies)
        is_text = use.as_text or ((holds_text or was_text) and not use.as_number)
        return Feature(name=name, type="text" if is_text else "number")
    is_strict = any(known.is_strict for known in use.vocabularies)
    return Feature(
        name=name,
        type="category",
        categories=tuple(categories),
        accepts_unknown=is_open and not is_strict,
    )


def _own_categories(use: Use) -> list[Label]:
    """Readers may know different labels, as the folds of a calibration do."""
    if not use.vocabularies:
        return []
    labels = list(held_values(use))
    for known in use.vocabularies:
        if known.is_strict:
            accepted = {label_of(value) for value in [*known.values, *use.markers]}
            labels = [label for label in labels if label in accepted]
    return labels


def _refuse_spelled_numbers(fitted: Any, features: list[Feature], uses: list[Use]) -> None:
    """A user's step may spell 3 as "3" for an encoder, and would spell our float as "3.0"."""
    handed = {f.name: f for f, use in zip(features, uses, strict=True) if use.by_user_code}
    read_directly = {id(known.values) for use in uses for known in use.vocabularies}
    for encoder in structure.everything_in(fitted):
        if structure.kind(encoder) not in ENCODERS:
            continue
        names = getattr(encoder, "feature_names_in_", [None] * len(encoder.categories_))
        for name, values in zip(names, encoder.categories_, strict=True):
            suspects = [handed[name]] if name in handed else list(handed.values())
            is_spelled = any(isinstance(v, str) and _WHOLE.fullmatch(v) for v in values)
            all_numbers = {(f.type, is_whole(f.dtype)) for f in suspects} == {("number", False)}
            if is_spelled and all_numbers and id(values) not in read_directly:
                raise invalid_field(
                    "categories",
                    f"A step of your own turns {name or 'a column'!r} into text such as "
                    f"{values[0]!r}. State that feature's dtype in `dtypes`, or list its labels.",
                )
