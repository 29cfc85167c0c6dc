"""Works out the dtypes that a model was fitted on, which a CSV or JSON background doesn't say.

`with_text_codes` decides whether digits such as 02139 are numbers or text, and 2027-01-31 text or
a date. Given the wrong one, a model fails or matches nothing, so it is called with both.

`evident_dtypes` decides between float16, float32 and float64. The model's thresholds, or the digits
in the file, may rule some out. If those that are left differ in a prediction, the spec must say.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from itertools import combinations, compress
from typing import Any, NamedTuple

import numpy as np

from whyphi.models.adapters import library_of, source_for
from whyphi.models.dtypes import EVERY_NUMBER, fits_bits, is_fine, own_dtypes, with_narrow_floats
from whyphi.models.model import Model, Scorer
from whyphi.models.naming import background_places
from whyphi.models.source import Hints
from whyphi.models.verify.comparison import disagrees
from whyphi.models.verify.input_checks import answers
from whyphi.models.verify.probes import Prober
from whyphi.schemas.errors import InvalidInput, RemoteTimeout, invalid_field
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.shapley.forest import LEAF, Forest
from whyphi.tables import long_integers
from whyphi.tables.columns import Column, Written, as_coded
from whyphi.tables.dtypes import is_whole
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.spelling import CODE, is_gap
from whyphi.tables.times import kind_spelt

_UNTELLING = ("int64", "object")  # the dtypes that files show for codes and for dates
_ROWS = 256
_MOST_MIXED = 4  # up to this many columns of codes, every mix of text and numbers is tried
_MOST_PLAIN = 32

_DIGIT_SAMPLE = 2000
_SPLIT_SAMPLE = 20_000
_LONG_NUMBERS = 8
_MOST_DIGITS = 6  # float32 tells all numbers of this length apart
# The bits in the middle of two such floats, and how far a converter may have moved a threshold.
_THRESHOLD_BITS = {"float16": (14, 2.0**-22), "float32": (28, 2.0**-50)}
_PLAIN_BITS = 8  # so few show nothing: small counts, flags and bins have them


class _Trial(NamedTuple):
    texts: frozenset[int]  # the model's columns that were sent as text
    outputs: Floats
    noticed: frozenset[int]  # the columns whose values changed the output


def with_text_codes(
    hints: Hints,
    signature_for: Callable[[Hints], Signature],
    predict: Callable[[Signature, Rows], Floats],
) -> Hints:
    """The hints, with the types that the model shows for columns whose file has none.

    Those are dates, durations, digits that it reads as text, and ids that have gaps.
    """
    table = hints.background
    if table is None or table.original is not None:
        return hints
    features = signature_for(hints).features
    names = [feature.name for feature in features]
    places = {
        column: place
        for column, place in background_places(names, hints).items()
        if names[column] not in hints.facts.dtypes and hints.dtypes[place] in (None, *_UNTELLING)
    }
    numbers = {c: table.data[place] for c, place in places.items() if features[c].type == "number"}
    gapped = [c for c in numbers if not hints.dtypes[places[c]] and _may_be_ids(numbers[c])]
    long = [column for column in gapped if _has_long_integers(numbers[column])]
    hints = _typed(hints, {places[column]: "int64" for column in long})
    may_be = {places[column]: ["integer"] for column in gapped if column not in long}

    def outputs_with(
        hints: Hints, change: Callable[[Rows], Rows] = lambda rows: rows
    ) -> Floats | None:
        try:
            signature = signature_for(hints)
            values, unseen = RowParser(signature.features).parse_whole(table)
            outputs = predict(signature, change(Rows(values[:: -(-len(values) // _ROWS)], unseen)))
        except (MemoryError, RemoteTimeout):
            raise
        except Exception:  # each model refuses the wrong type in its own way
            return None
        return outputs if np.isfinite(outputs).all() else None

    def as_text(columns: frozenset[int]) -> Hints:
        own = {places[column] for column in columns}
        return _typed(hints, dict.fromkeys(own))._replace(text_columns=hints.text_columns | own)

    def attempt(texts: frozenset[int], watched: list[int]) -> _Trial | None:
        if (outputs := outputs_with(as_text(texts))) is None:
            return None
        moved = {c: outputs_with(as_text(texts), partial(_shuffled, c)) for c in watched}
        noticed = [c for c, other in moved.items() if other is None or not _agree(other, outputs)]
        return _Trial(texts, outputs, frozenset(noticed))

    def may_read_spelling(column: int, texts: frozenset[int]) -> bool:
        """A model that converts the text to a number fails on a letter, and ignores a zero."""
        guess = as_text(texts | {column})
        if (outputs := outputs_with(guess)) is None:
            return False
        padded = outputs_with(guess, partial(_respelt, column, "0{}"))
        if padded is None or not _agree(padded, outputs):
            return True
        return outputs_with(guess, partial(_respelt, column, "{}x")) is not None

    written = {column: cells for column, cells in numbers.items() if isinstance(cells, Written)}
    codes = [column for column, cells in written.items() if _has_codes(cells)]
    whole = [c for c in written if c in gapped or hints.dtypes[places[c]] == "int64"]
    plain = [column for column in whole if column not in codes]
    spelt = {
        place: kind
        for column, place in places.items()
        if features[column].type == "text" and (kind := kind_spelt(_texts(table.data[place])))
    }
    if spelt:
        typings = (frozenset(), frozenset(codes)) if codes else (frozenset[int](),)

        def answer(dtypes: Mapping[int, str]) -> Floats | None:
            found = (outputs_with(_typed(as_text(texts), dtypes)) for texts in typings)
            return next((outputs for outputs in found if outputs is not None), None)

        named = {place: names[column] for column, place in places.items()}
        hints = _typed(hints, _time_dtypes(spelt, named, answer))
    texts: frozenset[int] = frozenset()
    if codes:
        trials = [trial for mix in _mixes(codes) if (trial := attempt(mix, codes))]
        texts = _best(trials, names) if trials else frozenset(codes)
    # Codes such as 10001 look like any number, and show only by how the model takes them.
    for column in plain[:_MOST_PLAIN]:
        number = attempt(texts, [column])
        if number is None or not number.noticed:
            text = attempt(texts | {column}, [column])
            if text and (text.noticed or number is None):
                texts = text.texts
    for rank, column in enumerate(plain):
        if column not in texts and (rank >= _MOST_PLAIN or may_read_spelling(column, texts)):
            may_be.setdefault(places[column], []).append("text")
    return as_text(texts)._replace(may_be={place: tuple(each) for place, each in may_be.items()})


def _typed(hints: Hints, dtypes: Mapping[int, str | None]) -> Hints:
    return hints._replace(dtypes=[dtypes.get(at, own) for at, own in enumerate(hints.dtypes)])


def _mixes(columns: Collection[int]) -> list[frozenset[int]]:
    """Every subset, the smallest first. Of many columns, only none and all."""
    sizes = range(len(columns) + 1) if len(columns) <= _MOST_MIXED else (0, len(columns))
    return [frozenset(mix) for size in sizes for mix in combinations(columns, size)]


def _time_dtypes(
    kinds: Mapping[int, str],
    names: Mapping[int, str],
    answer: Callable[[Mapping[int, str]], Floats | None],
) -> dict[int, str]:
    """The dtypes of the fewest columns that must be dates or durations for the model to answer."""

    def dtypes(places: Collection[int], unit: str, zone: str = "UTC") -> dict[int, str]:
        zoned = f"datetime64[{unit}, {zone}]"
        return {at: zoned if kinds[at] == "zoned" else f"{kinds[at]}[{unit}]" for at in places}

    for mix in _mixes(kinds):
        if (outputs := answer(chosen := dtypes(mix, "us"))) is None:
            continue
        for place in sorted(mix):
            other = answer(chosen | dtypes([place], "ns"))
            if kinds[place] == "zoned" or (other is not None and not _agree(other, outputs)):
                raise invalid_field(
                    f"dtypes.{names[place]}",
                    f"The model reads {names[place]!r} as a time, and this background doesn't say "
                    f"in which {'zone' if kinds[place] == 'zoned' else 'unit'}. State its dtype, "
                    f'such as "{dtypes([place], "us", "Europe/Paris")[place]}".',
                )
        return chosen
    return {}


def _shuffled(column: int, rows: Rows) -> Rows:
    values = rows.values.copy()
    values[:, column] = np.random.default_rng(0).permutation(values[:, column])
    return Rows(values, rows.unseen)


def _respelt(column: int, spelling: str, rows: Rows) -> Rows:
    """With each text in one column put into a format string."""
    values = rows.values.copy()
    values[:, column] -= len(rows.unseen)
    return Rows(values, (*rows.unseen, *map(spelling.format, rows.unseen)))


def _texts(column: Column) -> list[str]:
    """The distinct texts of a column, without its gaps."""
    distinct = as_coded(column).distinct
    return [each for each in distinct if isinstance(each, str) and not _is_gap(each)]


def _is_gap(text: str) -> bool:
    return is_gap(text) or text == "NaT"


def _may_be_ids(column: Column) -> bool:
    """Whether it holds only whole numbers and gaps. A CSV cell with a decimal point is a float."""
    if isinstance(column, np.ndarray):
        return bool(np.isnan(column).any() and not (np.nan_to_num(column) % 1).any())
    if isinstance(column, Written):
        return all(re.fullmatch(r" *[+-]?\d+ *", text) for text in _texts(column))
    return all(value is None or type(value) is int for value in column.distinct)


def _has_long_integers(column: Column) -> bool:
    values = map(int, _texts(column)) if isinstance(column, Written) else as_coded(column).distinct
    return any(map(long_integers.is_long, values))


def _has_codes(cells: Written) -> bool:
    return any(re.match(CODE, text) for text in cells.texts.unique().to_pylist())


def _agree(one: Floats, other: Floats) -> bool:
    return bool(np.abs(one - other).max() <= 1e-6 * np.abs(other).max())


def _best(trials: list[_Trial], names: list[str]) -> frozenset[int]:
    """The guess in which the model notices most columns. A column that it ignores stays text."""
    most = max(len(trial.noticed) for trial in trials)
    best = [trial for trial in trials if len(trial.noticed) == most]
    for other in best[1:]:
        if not _agree(other.outputs, best[0].outputs):
            name = names[min(other.texts ^ best[0].texts)]
            raise invalid_field(
                f"dtypes.{name}",
                f"The CSV background has codes such as 02139, +1 or 1E5 in {name!r}, and the model "
                "answers differently to them as text and as numbers. State which it takes: "
                '"str", "int64" or "float64".',
            )
    return min(best, key=lambda t: len(t.texts & t.noticed) - len(t.texts - t.noticed)).texts


class _Guess(NamedTuple):
    """One guess at the dtypes, and the features as they then are."""

    dtypes: dict[str, str]
    features: tuple[Feature, ...]


def evident_dtypes(fitted: Any, model: Model, hints: Hints, rows: Rows) -> dict[str, str]:
    """The features that were evidently fitted as float32. `model` was built as if none was."""
    library, features = library_of(fitted), model.signature.features
    choices = _choices(features, hints)
    if not choices or library in ("function", "onnx"):
        return {}
    guesses, plain = partial(_guesses, fitted, features, hints), _Guess({}, features)
    trees = next((each for each in model.scorers.values() if isinstance(each.head, Forest)), None)
    prober = Prober(features, rows)

    if library != "scikit_learn" or (trees and not getattr(trees.encoder, "steps", True)):
        # The trees read the numbers themselves, so each column's thresholds show its dtype.
        matters = library in ("lightgbm", "scikit_learn") and guesses("float32", choices)
        narrow = [_with_short_thresholds(trees, "float32", prober)] if matters else []
        candidates = guesses("float32", narrow) or [plain]
        probes = cache(partial(_probes, prober, trees))
    else:
        from whyphi.models.adapters.scikit_learn import dtypes as evidence

        if evidence.kept_dtype(fitted) == "float16" and guesses("float16", choices):
            raise _refusal("float16")
        trees = trees or evidence.trees_inside(fitted, features)
        probes = cache(partial(_probes, prober, trees))
        candidates = [plain, *guesses("float32", choices)]
        if candidates[1:]:
            typed = [each.features for each in candidates]
            is_possible = evidence.possible_dtypes(fitted, typed, probes())
            candidates = list(compress(candidates, is_possible))
        if shown := _shown_by_digits(rows.values[:, prober.is_number]):
            fitting = [each for each in candidates if bool(each.dtypes) == (shown == "float32")]
            candidates = fitting[:1] or candidates
    if halves := sorted(
        {*_with_short_thresholds(trees, "float16", prober), *_written_as_float16(prober)}
    ):
        candidates += guesses("float16", [halves, *choices])
    if candidates[1:]:
        _refuse_differences(fitted, model.signature, candidates, probes())
    return candidates[0].dtypes


def _choices(features: Sequence[Feature], hints: Hints) -> list[list[int]]:
    """The sets of columns that may have been float32: all but the integers, or all numbers."""
    dtypes = own_dtypes([feature.name for feature in features], hints)
    is_stated = any("float" in dtype.lower() for dtype in hints.facts.dtypes.values())
    if is_stated or hints.background is None or hints.background.dtypes:
        return []
    numbers = [column for column, feature in enumerate(features) if feature.type == "number"]
    fractions = [column for column in numbers if not is_whole(dtypes[column])]
    return [each for each in (fractions, numbers) if each]


def _guesses(
    fitted: Any, features: tuple[Feature, ...], hints: Hints, dtype: str, choices: list[list[int]]
) -> list[_Guess]:
    """A guess for each choice of columns as `dtype`, unless the model can't notice it."""
    found: dict[tuple[Feature, ...], dict[str, str]] = {features: {}}
    for columns in choices:
        dtypes = {features[column].name: dtype for column in columns}
        facts = hints.facts.model_copy(update={"dtypes": hints.facts.dtypes | dtypes})
        stated = hints._replace(facts=facts)
        if library_of(fitted) == "scikit_learn":
            from whyphi.models.adapters.scikit_learn.dtypes import with_noticed_dtypes

            found.setdefault(with_noticed_dtypes(fitted, features, stated), dtypes)
        else:
            found.setdefault(with_narrow_floats(features, stated), dtypes)
    return [_Guess(dtypes, own) for own, dtypes in found.items() if dtypes]


def _with_short_thresholds(trees: Scorer | None, dtype: str, prober: Prober) -> list[int]:
    """The features whose thresholds have so few bits that they were computed in `dtype`."""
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
    """`values`, rounded to as many decimals as each column of `written`. NaN if it has over 5."""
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
    fitted: Any, signature: Signature, guesses: list[_Guess], probes: Rows
) -> None:
    def outputs(guess: _Guess) -> Floats:
        own = signature.model_copy(update={"features": guess.features})
        predict = partial(source_for(fitted).predict, fitted, own, scale=own.default_scale)
        return answers(predict, probes, own.n_outputs)

    first, loosely = outputs(guesses[0]), signature.model_copy(update={"precision": "float32"})
    for guess in guesses[1:]:
        other = outputs(guess)
        both = np.isfinite(first + other).all(axis=1)
        if both.any() and disagrees(other[both], first[both], loosely).any():
            raise _refusal(next(iter(guess.dtypes.values())))


def _refusal(dtype: str) -> InvalidInput:
    return invalid_field(
        "dtypes",
        f"The model may have been fitted on {dtype}, which changes its predictions, and a CSV or "
        f'JSON background doesn\'t say. State {{"{EVERY_NUMBER}": "{dtype}"}} if it was, or else '
        f'{{"{EVERY_NUMBER}": "float64"}}; or send the background as Parquet or a DataFrame.',
    )
