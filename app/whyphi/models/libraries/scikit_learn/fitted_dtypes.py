"""Tells whether a model was fitted on float32, which a CSV or JSON background doesn't say.

A threshold is a training value, or the middle of two, after the model's preprocessing. So only the
dtype of the training data reproduces many thresholds to the last bit. Failing that, the digits of
the background's numbers may show it.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from whyphi.models.crossings import unguarded
from whyphi.models.dtypes import own_dtypes
from whyphi.models.libraries import library_of
from whyphi.models.libraries.scikit_learn import conversion, structure, trees
from whyphi.models.libraries.scikit_learn.dtypes import with_noticed_dtypes
from whyphi.models.libraries.scikit_learn.uses import Use
from whyphi.models.source import Hints, NoFastPath
from whyphi.models.trees import float32_threshold
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import LEAF, Forest
from whyphi.tables.dtypes import is_whole
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows

_CELLS = 1_000_000
_COLUMNS = 64
_DIGIT_SAMPLE = 2000
_LONG_NUMBERS = 8
_PAIRS = 4096  # for each column


def as_fitted(fitted: Any, features: list[Feature], uses: list[Use], hints: Hints) -> list[Feature]:
    """The features with their dtypes: float32, if nothing states them and that is evident."""
    best = with_noticed_dtypes(fitted, features, uses, hints)
    table = hints.background
    if hints.facts.dtypes or table is None or table.dtypes:
        return best
    names = [feature.name for feature in features]
    numbers = [feature.name for feature in features if feature.type == "number"]
    whole = {n for n, dtype in zip(names, own_dtypes(names, hints), strict=True) if is_whole(dtype)}
    # Either every number was float32, or integers were left as they were.
    others = []
    for narrow in (numbers, [name for name in numbers if name not in whole]):
        facts = hints.facts.model_copy(update={"dtypes": dict.fromkeys(narrow, "float32")})
        other = with_noticed_dtypes(fitted, features, uses, hints._replace(facts=facts))
        others += [other] if other != best and other not in others else []
    if not others:
        return best
    with suppress(NoFastPath, InvalidInput):  # a bad background is reported later
        rows = RowParser(features).parse_whole(table)
        rows = rows._replace(values=rows.values[: max(_CELLS // len(names), 1)])
        if _is_written_from_float32(rows.values):
            best, others = others[-1], [*others[:-1], best]
        best_met = _thresholds_met(fitted, best, rows)
        for other in others:
            met = _thresholds_met(fitted, other, rows)
            if len(met - best_met) >= 2 + 2 * len(best_met - met):
                best, best_met = other, met
    return best


def _is_written_from_float32(values: Floats) -> bool:
    """Whether many numbers have over seven digits, and each is just what a float32 prints as."""
    numbers = np.unique(values[values % 1 > 0])
    numbers = numbers[:: len(numbers) // _DIGIT_SAMPLE + 1]
    narrow = numbers.astype(np.float32)
    is_printed = (numbers == narrow.astype(str).astype(np.float64)) | (numbers == narrow)
    long = sum(float(f"{number:.7g}") != number for number in numbers.tolist())
    return bool(is_printed.all()) and long >= _LONG_NUMBERS


def _thresholds_met(fitted: Any, features: Sequence[Feature], rows: Rows) -> set[tuple[int, float]]:
    """The columns and thresholds, of the first trees in the model, that these rows reproduce."""
    estimator, scorer = conversion.first_trees(fitted, features)
    forest = scorer.head
    assert isinstance(forest, Forest)
    encoded = unguarded(scorer.encoder).encode(rows).values
    is_split = forest.left != LEAF
    columns, thresholds = forest.column[is_split], forest.threshold[is_split]
    met = set()
    for column in np.argsort(-np.bincount(columns), kind="stable")[:_COLUMNS].tolist():
        values = np.unique(encoded[np.isfinite(encoded[:, column]), column])
        found = np.intersect1d(thresholds[columns == column], _possible(estimator, values))
        met |= {(column, threshold) for threshold in found.tolist()}
    return met


def _possible(estimator: Any, values: Floats) -> Floats:
    """The thresholds that the estimator's library could make from these ascending values."""
    library = library_of(estimator)
    if library == "xgboost":
        return float32_threshold(values.astype(np.float32), strict=True)
    if library == "lightgbm":
        return np.nextafter(_middles(values), np.inf)
    if structure.kind(estimator) in trees.HISTOGRAM_BOOSTERS:
        return _middles(values)
    middles = _middles(values.astype(np.float32).astype(np.float64))
    return float32_threshold(middles.astype(np.float32) if library == "catboost" else middles)


def _middles(values: Floats) -> Floats:
    """Of each value and one of the next few, since a node holds only some of the values."""
    reach = min(len(values), 2 + _PAIRS // max(len(values), 1))
    sums = [values[:-gap] + values[gap:] for gap in range(1, reach)]
    return np.concatenate([np.empty(0), *sums]) / 2
