"""Asks the model itself which missing and unknown values it takes."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from whyphi.models.libraries.scikit_learn import structure
from whyphi.models.libraries.scikit_learn.inputs import uses_of
from whyphi.models.libraries.scikit_learn.prediction import predict
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature, Signature
from whyphi.tables.rows import Rows

_UNSEEN = ("an unseen label", 987_654_321)
_UNSEEN_TEXT, _UNSEEN_NUMBER = -1.0, -2.0
# Beyond this, asking about each column would take time that grows with the square of their number.
_MOST_ASKED_SINGLY = 100


def plain_row(fitted: Any, signature: Signature) -> Rows | None:
    """A made-up row that the model takes, if one of a few does."""
    for number in (1.0, 0.5, 0.0, 1e3, 1e9, np.nan):
        by_type = {"number": number, "category": 0.0, "text": _UNSEEN_TEXT}
        row = Rows(np.array([[by_type[feature.type] for feature in signature.features]]), _UNSEEN)
        if _takes(fitted, signature, row, {}):
            return row
    return None


def with_input_rules(fitted: Any, signature: Signature, row: Rows) -> tuple[Feature, ...]:
    features = signature.features
    unknowns = {
        column: _UNSEEN_TEXT if isinstance(feature.categories[0], str) else _UNSEEN_NUMBER
        for column, feature in enumerate(features)
        if feature.type == "category" and feature.accepts_unknown
    }
    no_missing = _refusing(fitted, signature, row, dict.fromkeys(range(len(features)), np.nan))
    no_unknown = _refusing(fitted, signature, row, unknowns)
    return tuple(
        feature.model_copy(
            update={
                "accepts_missing": column not in no_missing,
                "accepts_unknown": feature.accepts_unknown and column not in no_unknown,
            }
        )
        for column, feature in enumerate(features)
    )


def _refusing(
    fitted: Any, signature: Signature, row: Rows, values: Mapping[int, float]
) -> set[int]:
    """The columns that refuse their value. Those that take the same route are asked together."""
    uses = uses_of(fitted, signature)
    routes = defaultdict(list)
    for column in values:
        knows_gaps = [any(map(pd.isna, known.values)) for known in uses[column].vocabularies]
        routes[frozenset(uses[column].readers), *knows_gaps].append(column)
    # One estimator treats a route's columns alike, but a later step may drop or fill only some.
    has_steps = len(list(structure.everything_in(fitted))) > 1 or not structure.kind(fitted)
    refusing = set()
    for columns in routes.values():
        if _takes(fitted, signature, row, {column: values[column] for column in columns}):
            continue
        singly = has_steps and 1 < len(columns) <= _MOST_ASKED_SINGLY
        for column in columns:
            if not (singly and _takes(fitted, signature, row, {column: values[column]})):
                refusing.add(column)
    return refusing


def _takes(fitted: Any, signature: Signature, row: Rows, changes: Mapping[int, float]) -> bool:
    changed = row._replace(values=row.values.copy())
    changed.values[0, list(changes)] = list(changes.values())
    try:
        return not np.isnan(predict(fitted, signature, changed, signature.default_scale)).any()
    except InvalidInput:
        return False
