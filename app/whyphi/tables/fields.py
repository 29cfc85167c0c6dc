"""One feature's values become the numbers of `Rows`, or a fault that says why they can't."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from whyphi.schemas.base import Cell, Label
from whyphi.schemas.errors import did_you_mean
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables import long_integers
from whyphi.tables.columns import ABSENT, Coded, Column, Unusable, Value, Written, as_coded
from whyphi.tables.dtypes import is_whole
from whyphi.tables.spelling import (
    CODE,
    INFINITIES,
    LARGEST_EXACT_INTEGER,
    MISSING_WORDS,
    AmbiguousNumber,
    NumberStyle,
    is_number,
    plain_number,
    quote,
    read_integer,
    read_number,
    spell,
    trim,
)
from whyphi.tables.times import is_temporal, misspelling

LARGEST = float(np.finfo(np.float32).max)
"""Most libraries predict in float32, where anything larger is infinite."""

_MAX_SUGGESTIONS = 50
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")


class Fault(NamedTuple):
    code: str
    field: str
    message: str


class Faults(NamedTuple):
    """The bad cells of one column. Row `rows[i]` has the fault `distinct[codes[i]]`."""

    rows: Integers
    codes: Integers
    distinct: Mapping[int, Fault]


class Reading:
    """What one call of the parser gathers, kept apart so that the parser can be shared."""

    def __init__(self, known: Mapping[Label, int], *, strict: bool = False) -> None:
        """`strict` is for JSON rows, whose sender chose each value's type."""
        self.strict = strict
        self._known = known
        self.added: dict[Label, int] = {}
        self._suggestions: dict[tuple[str, str], str] = {}

    def code(self, label: Label) -> float:
        place = self._known.get(label)
        if place is None:
            place = self.added.setdefault(label, len(self._known) + len(self.added))
        return -1.0 - place

    def suggest(self, scope: str, given: str, known: Iterable[object]) -> str:
        """The search is slow, so a batch full of different mistakes gets only the first few."""
        key = (scope, given)
        if key not in self._suggestions and len(self._suggestions) < _MAX_SUGGESTIONS:
            self._suggestions[key] = did_you_mean(given, known)
        return self._suggestions.get(key, "")


class FieldReader:
    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self.is_number = feature.type == "number"
        self.keeps_integers = self.is_number and is_whole(feature.dtype)
        self._is_temporal = feature.type == "text" and is_temporal(feature.dtype)
        # Below this, a number needs no closer look.
        minds_digits = self.keeps_integers or "integer" in feature.may_be
        self.largest = LARGEST_EXACT_INTEGER - 1 if minds_digits else LARGEST
        labels = feature.categories
        self._takes_text = not labels or any(isinstance(label, str) for label in labels)
        self._takes_numbers = not all(isinstance(label, str) for label in labels)
        # 1, 1.0 and True are one key. A label's own spelling wins over any other's.
        self.codes: dict[Cell, float] = {
            **{each: float(code) for code, label in enumerate(labels) for each in _aliases(label)},
            **{spell(label): float(code) for code, label in enumerate(labels)},
            **{label: float(code) for code, label in enumerate(labels)},
        }
        # What stands for a bad cell: a value that `Rows.cell` can still read.
        self.filler = 0.0 if self.is_number or labels else math.nan
        self._trimmed = _by_trimmed_text(labels)

    def read(self, value: Value, reading: Reading) -> float | Fault:
        """Read one typed value, as JSON has them. Return its number in `Rows`, or its fault."""
        if value is None:
            return self._missing()
        if isinstance(value, Unusable):
            if value == ABSENT:
                return self._fault("missing_feature", f"The row lacks this feature.{self._null()}")
            return self._fault("invalid_value", f"Expected one value, not a {value.kind}.")
        if isinstance(value, str):
            if self.is_number and value in INFINITIES:
                return self.read(INFINITIES[value], reading)
            if self.is_number:
                return self._fault("invalid_value", f"Expected a number, not text: {quote(value)}.")
        elif abs(value) == math.inf:
            if self.feature.accepts_infinity:
                return value
            return self._fault("invalid_value", "The model takes only a finite number here.")
        elif not abs(value) <= LARGEST:
            return self._fault(
                "invalid_value", f"{quote(value)} is not a finite number within ±{LARGEST:.1e}."
            )
        elif self.keeps_integers and long_integers.is_long(value):
            if not -(2**63) <= value < 2**64:
                message = f"{quote(value)} doesn't fit in 64 bits. Make such ids text."
                return self._fault("invalid_value", message)
            return float(long_integers.stand_in(value, -1 - int(reading.code(value))))
        elif "integer" in self.feature.may_be and long_integers.is_long(value):
            return self._undecided(value, "would be rounded as a float", '"int64" or "float64"')
        elif self.is_number:
            return float(value)
        return self._label(value, reading)

    def read_column(self, column: Column, reading: Reading) -> tuple[Floats, Faults | None]:
        """Read a column into numbers (n,), with its faults. Each distinct label is read once."""
        style = column.style if isinstance(column, Written) else None
        if not self.is_number or isinstance(column, Coded):
            return self._read_coded(as_coded(column), style, reading)
        if isinstance(column, Written):
            from whyphi.tables.written import matching, ordinary_numbers

            values = ordinary_numbers(column)
            if "text" in self.feature.may_be:
                values[matching(column, CODE)] = np.nan
        else:
            values = column.astype(np.float64)
        doubtful = ~(np.abs(values) <= self.largest)
        if not doubtful.any():
            return values, None
        rest = (
            Written(column.texts.filter(doubtful), column.style)
            if isinstance(column, Written)
            else column[doubtful]
        )
        values[doubtful], faults = self._read_coded(as_coded(rest), style, reading)
        return values, faults and faults._replace(rows=np.flatnonzero(doubtful)[faults.rows])

    def _read_coded(
        self, column: Coded, style: NumberStyle | None, reading: Reading
    ) -> tuple[Floats, Faults | None]:
        numbers = np.full(len(column.distinct), self.filler)
        is_bad = np.zeros(len(column.distinct), dtype=bool)
        faults = {}
        for code, value in enumerate(column.distinct):
            if isinstance(value, str) and self.is_number:
                result = self._number_text(value, style or NumberStyle(), reading)
            elif isinstance(value, str) and style is not None:
                result = self._label_text(value, style, reading)
            else:
                result = self.read(value, reading)
            if isinstance(result, Fault):
                faults[code], is_bad[code] = result, True
            else:
                numbers[code] = result
        rows = np.flatnonzero(is_bad[column.codes])
        found = Faults(rows, column.codes[rows] % len(numbers), faults) if len(rows) else None
        return numbers[column.codes], found

    def _number_text(self, text: str, style: NumberStyle, reading: Reading) -> float | Fault:
        is_code = "text" in self.feature.may_be and re.match(CODE, text)
        if is_code and str(read_integer(text)) != text.strip():
            return self._undecided(text, "loses its spelling as a number", '"str" or "int64"')
        try:
            number = read_number(text, style)
        except AmbiguousNumber:
            return self._fault(
                "invalid_value",
                f"{quote(text)} is ambiguous: its mark may be decimal or separate thousands. Save "
                "the file with commas between columns, decimal points and no thousands separators.",
            )
        if number is not None and abs(number) >= LARGEST_EXACT_INTEGER:
            return self.read(read_integer(text) or number, reading)
        if number is not None:
            return self.read(None if math.isnan(number) else plain_number(number), reading)
        if not self.is_number:
            return self._unknown(text, reading)
        return self._fault(
            "invalid_value", f"Expected a number, without units or symbols, not {quote(text)}."
        )

    def _label_text(self, text: str, style: NumberStyle, reading: Reading) -> float | Fault:
        """A CSV cell is a category if it is spelt as one; only then may it be a gap or a number."""
        trimmed = trim(text)
        code = self.codes.get(text, self._trimmed.get(trimmed))
        if code is not None:
            return code
        if self.feature.type == "text" and not self._is_temporal:
            return self._label(text, reading) if trimmed else self._missing()
        if trimmed.lower() in MISSING_WORDS or (self._is_temporal and trimmed == "NaT"):
            return self._missing()
        if not self._takes_text or (self._takes_numbers and is_number(text)):
            return self._number_text(text, style, reading)
        return self._label(trimmed, reading)

    def _label(self, label: Label, reading: Reading) -> float | Fault:
        if self._is_temporal and (message := misspelling(label, self.feature.dtype or "")):
            return self._fault("invalid_value", message)
        code = self.codes.get(label)
        if code is None and not isinstance(label, str):
            code = self.codes.get(spell(label))
            # An encoder that was fitted on text fails on a number, and the reverse.
            if self._takes_numbers:
                is_plain = type(label) is int and abs(label) < 2**63
                label = label if is_plain else plain_number(float(label))
            elif code is None and reading.strict and self.feature.categories:
                return self._fault("invalid_value", f"Expected text, not {quote(label)}.")
            else:
                label = spell(label)
        if code is not None:
            return code
        if isinstance(label, str) and not _is_unicode(label):
            return self._fault("invalid_value", f"{quote(label)} is not valid Unicode text.")
        fits = self._takes_text or not isinstance(label, str)
        if self.feature.type == "text" or (self.feature.accepts_unknown and fits):
            return reading.code(label)
        return self._unknown(label, reading)

    def _unknown(self, label: Label, reading: Reading) -> Fault:
        labels = self.feature.categories
        hint = reading.suggest(self.feature.name, spell(label), labels)
        if not hint:
            more = ", ..." if len(labels) > 10 else "."
            hint = f" It takes {', '.join(map(quote, labels[:10]))}{more}"
        return self._fault("unknown_category", f"The model has no category {quote(label)}.{hint}")

    def _undecided(self, value: Label, loss: str, dtypes: str) -> Fault:
        return self._fault(
            "invalid_value",
            f"{quote(value)} {loss}, and the background didn't show which type the model takes "
            f"here. Register it again with this feature's dtype in `dtypes`: {dtypes}.",
        )

    def _missing(self) -> float | Fault:
        if self.feature.accepts_missing:
            return math.nan
        return self._fault("missing_value", "The model takes no missing value here.")

    def _null(self) -> str:
        return " Send null for a missing value." if self.feature.accepts_missing else ""

    def _fault(self, code: str, message: str) -> Fault:
        return Fault(code, self.feature.name, message)


def _aliases(label: Label) -> list[Label]:
    """Other ways to write a label: 0.1 for a float32's 0.10000000149, or a date without a time."""
    if isinstance(label, float) and abs(label) <= LARGEST and float(np.float32(label)) == label:
        return [float(str(np.float32(label)))]
    if isinstance(label, str) and _TIME.fullmatch(label):
        return [label.removesuffix(" 00:00:00"), label.replace(" ", "T")]
    return []


def _by_trimmed_text(labels: Sequence[Label]) -> dict[str, float | None]:
    """None marks a spelling that two labels share."""
    codes: dict[str, float | None] = {}
    for code, label in enumerate(labels):
        text = trim(spell(label))
        codes[text] = None if text in codes else float(code)
    return codes


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which no file or database can hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
