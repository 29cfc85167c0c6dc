"""Settles the floats that a model was fitted on, which a CSV or JSON background doesn't say.

Traces in the model, or the digits in the file, may rule some out. If those that are left differ in
a prediction, the spec must say.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from whyphi.models.adapters import library_of, source_for
from whyphi.models.dtypes import EVERY_NUMBER, fits_bits, is_fine, own_dtypes, with_narrow_floats
from whyphi.models.model import Model, Scorer
from whyphi.models.source import Hints
from whyphi.models.verify.comparison import disagrees
from whyphi.models.verify.input_checks import answers
from whyphi.models.verify.probes import Prober
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.shapley.forest import LEAF, Forest
from whyphi.tables.dtypes import is_whole
from whyphi.tables.rows import Rows

_DIGIT_SAMPLE = 2000
_SPLIT_SAMPLE = 20_000
_LONG_NUMBERS = 8
_MOST_DIGITS = 6  # float32 tells all numbers of this length apart
# The bits in the middle of two such floats, and how far a converter may have moved a threshold.
_THRESHOLD_BITS = {"float16": (14, 2.0**-22), "float32": (28, 2.0**-50)}
_PLAIN_BITS = 8  # so few show nothing: small counts, flags and bins have them


class _Reading(NamedTuple):
    """One guess at the dtypes, and the features as they then are."""

    dtypes: dict[str, str]
    features: tuple[Feature, ...]


def evident_dtypes(fitted: Any, model: Model, hints: Hints, rows: Rows) -> dict[str, str]:
    """The features that were evidently fitted as float32. `model` was built as if none was."""
    library, features = library_of(fitted), model.signature.features
    choices = _choices(features, hints)
    if not choices or library in ("function", "onnx"):
        return {}
    readings, plain = partial(_readings, fitted, features, hints), _Reading({}, features)
    trees = next((each for each in model.scorers.values() if isinstance(each.head, Forest)), None)
    prober = Prober(features, rows)

    if library != "scikit_learn" or (trees and not getattr(trees.encoder, "steps", True)):
        # The trees read the numbers themselves, so each column's thresholds show its dtype.
        matters = library in ("lightgbm", "scikit_learn") and readings("float32", choices)
        left = readings("float32", [_narrow(trees, "float32", prober)] if matters else []) or [
            plain
        ]
        probes = cache(partial(_probes, prober, trees))
    else:
        from whyphi.models.adapters.scikit_learn import traces

        if traces.kept_dtype(fitted) == "float16" and readings("float16", choices):
            raise _refusal("float16")
        trees = trees or traces.trees_inside(fitted, features)
        probes = cache(partial(_probes, prober, trees))
        left = [plain, *readings("float32", choices)]
        if left[1:]:
            typed = [each.features for each in left]
            left = list(compress(left, traces.possible(fitted, typed, probes())))
        if shown := _shown_by_digits(rows.values[:, prober.is_number]):
            left = [each for each in left if bool(each.dtypes) == (shown == "float32")][:1] or left
    if halves := sorted({*_narrow(trees, "float16", prober), *_written_as_float16(prober)}):
        left += readings("float16", [halves, *choices])
    if left[1:]:
        _refuse_differences(fitted, model.signature, left, probes())
    return left[0].dtypes


def _choices(features: Sequence[Feature], hints: Hints) -> list[list[int]]:
    """The columns that may have been narrow: all but those of integers, or else all numbers."""
    dtypes = own_dtypes([feature.name for feature in features], hints)
    is_stated = any("float" in dtype.lower() for dtype in hints.facts.dtypes.values())
    if is_stated or hints.background is None or hints.background.dtypes:
        return []
    numbers = [column for column, feature in enumerate(features) if feature.type == "number"]
    fractions = [column for column in numbers if not is_whole(dtypes[column])]
    return [each for each in (fractions, numbers) if each]


def _readings(
    fitted: Any, features: tuple[Feature, ...], hints: Hints, dtype: str, choices: list[list[int]]
) -> list[_Reading]:
    """Only those that the model could tell from `features`, and from each other."""
    found: dict[tuple[Feature, ...], dict[str, str]] = {features: {}}
    for columns in choices:
        dtypes = {features[column].name: dtype for column in columns}
        facts = hints.facts.model_copy(update={"dtypes": hints.facts.dtypes | dtypes})
        if library_of(fitted) == "scikit_learn":
            from whyphi.models.adapters.scikit_learn import traces

            found.setdefault(traces.retyped(fitted, features, hints._replace(facts=facts)), dtypes)
        else:
            found.setdefault(with_narrow_floats(features, hints._replace(facts=facts)), dtypes)
    return [_Reading(dtypes, own) for own, dtypes in found.items() if dtypes]


def _narrow(trees: Scorer | None, dtype: str, prober: Prober) -> list[int]:
    """The features whose thresholds are as short as this dtype makes them, and their values not."""
    if trees is None or not isinstance(forest := trees.head, Forest):
        return []
    size = np.abs(forest.threshold)
    # Libraries split off zero and missing values with tiny and huge thresholds.
    splits = np.flatnonzero((forest.left != LEAF) & (size > 1e-30) & (size < 1e30))
    splits = splits[:: len(splits) // _SPLIT_SAMPLE + 1]
    columns, thresholds = np.unique([forest.column[splits], forest.threshold[splits]], axis=1)
    columns = columns.astype(np.int64)
    bits, slack = _THRESHOLD_BITS[dtype]
    is_short = fits_bits(thresholds, bits, slack)
    # A threshold such as 70.25 is short by chance, so it takes more of those.
    encoded = trees.encoder.encode(prober.rows(prober.background)).values
    has_fractions = np.asarray(is_fine(encoded).mean(axis=0) > 0.5)
    weight = np.where(is_fine(thresholds, slack), 3, has_fractions[columns])
    weight *= is_short & ~fits_bits(thresholds, _PLAIN_BITS, slack)
    count, short, evidence = (np.bincount(columns, each) for each in (None, is_short, weight))
    found = trees.encoder.sources[np.flatnonzero((short > 0.75 * count) & (evidence >= 6))]
    return sorted(set(found[prober.is_number[found]].tolist()))


def _probes(prober: Prober, trees: Scorer | None) -> Rows:
    """The background, its mixtures, and the numbers at thresholds that are written like its own.

    Rounding moves some number across every threshold, but only those can be expected in a row.
    """
    blocks = [prober.background, prober.hybrids()]
    if trees is not None and len(near := prober.thresholds(trees)):
        near = np.where(prober.is_number, _like(near, prober.background), near)
        blocks.append(np.where(np.isnan(near), prober.hybrids(len(near)), near))
    return prober.rows(np.vstack(blocks))


def _like(values: Floats, written: Floats) -> Floats:
    """Rounded to the decimals of each column of `written`. NaN where that is not so rounded."""
    written = np.nan_to_num(written)
    alike = np.full_like(values, np.nan)
    for decimals in reversed(range(_MOST_DIGITS)):
        is_rounded = (written.round(decimals) == written).all(axis=0)
        alike[:, is_rounded] = values[:, is_rounded].round(decimals)
    return alike


def _shown_by_digits(values: Floats) -> str | None:
    """The dtype of the table that the file was written from, if its numbers are long enough."""
    numbers = np.unique(values[values % 1 > 0])
    numbers = numbers[:: len(numbers) // _DIGIT_SAMPLE + 1]
    narrow = numbers.astype(np.float32)
    if not ((numbers == narrow.astype(str).astype(np.float64)) | (numbers == narrow)).all():
        return "float64"
    long = sum(float(f"{number:.7g}") != number for number in numbers.tolist())
    return "float32" if long >= _LONG_NUMBERS else None


def _written_as_float16(prober: Prober) -> list[int]:
    """The features whose numbers are all as a float16 is printed, which chance doesn't explain."""

    def is_printed(numbers: Floats) -> Flags:
        return np.asarray(numbers.astype(np.float16).astype(str).astype(np.float64) == numbers)

    found = []
    for column in np.flatnonzero(prober.is_number).tolist():
        numbers = np.unique(prober.background[:, column])
        numbers = numbers[np.isfinite(numbers)]
        if len(numbers) < _LONG_NUMBERS or not is_printed(numbers[:: len(numbers) // 4]).all():
            continue
        # Any short number passes. It is evidence only if the next one of its length would not.
        units = [10.0 ** -len(repr(number).partition(".")[2]) for number in numbers.tolist()]
        following = np.where(numbers % 1 > 0, (numbers + units).round(12), 0.0)
        if is_printed(numbers).all() and (~is_printed(following)).sum() >= 2 * _LONG_NUMBERS:
            found.append(column)
    return found


def _refuse_differences(
    fitted: Any, signature: Signature, readings: list[_Reading], probes: Rows
) -> None:
    def outputs(reading: _Reading) -> Floats:
        own = signature.model_copy(update={"features": reading.features})
        predict = partial(source_for(fitted).predict, fitted, own, scale=own.default_scale)
        return answers(predict, probes, max(1, len(own.targets)))

    first, loosely = outputs(readings[0]), signature.model_copy(update={"precision": "float32"})
    for reading in readings[1:]:
        other = outputs(reading)
        both = np.isfinite(first + other).all(axis=1)
        if both.any() and disagrees(other[both], first[both], loosely).any():
            raise _refusal(next(iter(reading.dtypes.values())))


def _refusal(dtype: str) -> InvalidInput:
    return invalid_field(
        "dtypes",
        f"The model may have been fitted on {dtype}, which changes its predictions, and a CSV or "
        f'JSON background doesn\'t say. State {{"{EVERY_NUMBER}": "{dtype}"}} if it was, or else '
        f'{{"{EVERY_NUMBER}": "float64"}}; or send the background as Parquet or a DataFrame.',
    )
