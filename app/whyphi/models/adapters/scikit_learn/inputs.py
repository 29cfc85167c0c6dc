"""Turns typed rows into the frame or array that an estimator was fitted on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from whyphi.models.adapters.scikit_learn import structure
from whyphi.models.adapters.scikit_learn.uses import VECTORIZERS, Use, label_of
from whyphi.schemas.base import Label
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables.dtypes import NARROW_FLOATS, as_array, cast, cast_numbers
from whyphi.tables.rows import Rows


def own_names(fitted: Any) -> list[str] | None:
    first = structure.stages(fitted)[0]
    names = getattr(first, "feature_names_in_", None)
    # LightGBM makes these up for an array.
    if names is None or all(name == f"Column_{index}" for index, name in enumerate(names)):
        return None
    # An ensemble may have copied the names from LightGBM, which writes `a b` as `a_b`.
    theirs = [own for member, _ in structure.members(first) if (own := own_names(member))]
    spellings = [[str(name) for name in names], *(own for own in theirs if len(own) == len(names))]
    return max(spellings, key=lambda spelling: "".join(spelling).count(" "))


def held_values(use: Use) -> dict[Label, Any]:
    """Each label that the model knows for a column, and the value that it holds for it."""
    held = [value for vocabulary in use.vocabularies for value in vocabulary.values] + use.markers
    return {label: value for value in held if (label := label_of(value)) is not None}


def category_values(feature: Feature, use: Use) -> list[Any]:
    """What the model is given for each category: its own value, or the code it was trained on."""
    held = held_values(use)
    if not use.vocabularies and not use.as_number:
        return list(feature.categories)
    if use.vocabularies and all(label in held for label in feature.categories):
        return [held[label] for label in feature.categories]
    return list(range(len(feature.categories)))


def missing_value(use: Use) -> Any:
    """None where training data had None for a gap, which scikit-learn tells apart from NaN."""
    gaps = [value for known in use.vocabularies for value in known.values if pd.isna(value)]
    if gaps and not any(isinstance(gap, float | np.floating) for gap in gaps):
        return gaps[0]
    return None if any(marker is None for marker in use.markers) else np.nan


def model_inputs(
    fitted: Any, features: Sequence[Feature], uses: Sequence[Use], rows: Rows
) -> list[Any]:
    """The forms to offer: one, unless the first step is a user's and doesn't say what it takes."""
    first = structure.stages(fitted)[0]
    names = own_names(fitted)
    is_numeric = all(feature.type == "number" for feature in features)
    dtypes = {feature.dtype for feature in features}

    def frame() -> Any:
        if is_numeric and len(dtypes) == 1 and dtypes <= {None, *NARROW_FLOATS}:
            return pd.DataFrame(as_array(rows, features), copy=False)
        columns = zip(features, uses, rows.values.T, strict=True)
        return pd.DataFrame(dict(enumerate(_column(*column, rows) for column in columns)))

    if structure.kind(first) in VECTORIZERS and not is_numeric:
        return [frame()[0]]
    forms = []
    says_nothing = names is None and not hasattr(first, "n_features_in_")
    if names or says_nothing:
        forms.append(frame().set_axis(names or [feature.name for feature in features], axis=1))
    if not names:
        # Columns of different dtypes can only have come in a frame, named by their positions.
        if len(dtypes) > 1:
            forms.append(frame())
        forms.append(as_array(rows, features) if is_numeric else frame().to_numpy(object))
    return forms


def _column(feature: Feature, use: Use, values: Floats, rows: Rows) -> Any:
    if feature.type == "number":
        return cast_numbers(values, feature, rows.unseen)
    known = category_values(feature, use)
    # An unseen label's code is negative, so it counts from the end.
    pool = np.fromiter([*known, missing_value(use), *reversed(rows.unseen)], dtype=object)
    cells = pool[np.nan_to_num(values, nan=len(known)).astype(np.int64)]
    if use.by_booster:
        labels = dict.fromkeys([*use.vocabularies[-1].values, *cells[~np.isnan(values)]])
        return pd.Categorical(cells, categories=list(labels))
    column = pd.Series(cells, dtype=np.float64 if use.as_number else object)
    return cast(column, feature)
