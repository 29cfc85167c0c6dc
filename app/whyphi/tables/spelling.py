"""How people write numbers, gaps and names in files."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from whyphi.schemas.base import Label

LARGEST_EXACT_INTEGER = 2**53

MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"})
_MISSING_NUMBERS = MISSING_WORDS | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", ".", "n.a."}
INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}
"""How requests, answers and records spell what JSON has no number for."""
_INFINITE_WORDS = {
    sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", "infinity", "∞")
}
_WORDS = (
    dict.fromkeys(_MISSING_NUMBERS, math.nan)
    | _INFINITE_WORDS
    | dict.fromkeys(("true", "t", "yes", "y"), 1.0)
    | dict.fromkeys(("false", "f", "no", "n"), 0.0)
)

_PLAIN_CHARACTERS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{NO-BREAK SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "\N{THIN SPACE}": " ",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    }
)

# These two are also run by pyarrow, on whole columns.
AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
UNGROUPED = r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"

CODE = r"^ *([+-]?0\d[\d.]*|\+\d+|\d+[eE]\d+|\d{16,}) *$"
"""Spellings that a number would lose: 02139, +1, 1E5, and more digits than a float holds."""

_AMBIGUOUS = re.compile(AMBIGUOUS)
_UNGROUPED = re.compile(UNGROUPED)
_PADDED_INTEGER = re.compile(r"0{0,30}([0-9]+)(?:\.0+)?")
_GROUPED = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(?P<group>[.,' ])(?:[0-9]{2,3}(?P=group))*[0-9]{3}"
    r"(?:(?!(?P=group))(?P<decimal>[.,])[0-9]+)?"
)


class NumberStyle(NamedTuple):
    """How to read 1,234 and 1.234. With a mark that is in neither field, they are refused.

    Every other number shows by its own shape what its marks mean.
    """

    decimal: str = "."
    thousands: str = ""


class AmbiguousNumber(ValueError):
    """The mark in a number such as 1,234 could be decimal or separate thousands."""


def read_number(text: str, style: NumberStyle) -> float | None:
    """The number, NaN for a gap, or None if the text is neither."""
    text = text.strip().lower().translate(_PLAIN_CHARACTERS)
    if text in _WORDS:
        return _WORDS[text]
    if _AMBIGUOUS.fullmatch(text) and (mark := text[-4]) != style.decimal:
        if mark != style.thousands:
            raise AmbiguousNumber
        return float(text.replace(mark, ""))
    if _UNGROUPED.fullmatch(text):
        return float(text.replace(",", "."))
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped["group"], "").replace(",", "."))
    return None


def read_integer(text: str) -> int | None:
    """A whole number in digits, with every digit kept. None for any other text."""
    text = text.strip().translate(_PLAIN_CHARACTERS)
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["group"], "")
    whole = re.fullmatch(r"([+-]?[0-9]{1,80})(?:[.,]0*)?", text)
    return int(whole[1]) if whole else None


def is_number(text: str) -> bool:
    """Whether the text is a number in digits, whatever its marks mean."""
    text = text.strip().translate(_PLAIN_CHARACTERS)
    return bool(_UNGROUPED.fullmatch(text) or _GROUPED.fullmatch(text))


def is_infinite(text: str) -> bool:
    return text.strip().lower().translate(_PLAIN_CHARACTERS) in _INFINITE_WORDS


def is_gap(text: str) -> bool:
    return text.strip().lower() in _MISSING_NUMBERS


def proven_marks(texts: Iterable[str]) -> tuple[set[str], set[str]]:
    """The marks that these numbers prove to be decimal, and those proven to separate thousands."""
    decimal: set[str] = set()
    thousands: set[str] = set()
    for written in texts:
        text = written.strip().translate(_PLAIN_CHARACTERS)
        if _AMBIGUOUS.fullmatch(text):
            continue
        if _UNGROUPED.fullmatch(text):
            decimal.update(mark for mark in ".," if mark in text)
        elif grouped := _GROUPED.fullmatch(text):
            decimal.update(grouped["decimal"] or "")
            thousands.update(grouped["group"].strip("' "))
    return decimal, thousands


def plain_number(value: float) -> int | float:
    """A whole number as an int, as its user would write it."""
    return int(value) if value.is_integer() and abs(value) <= LARGEST_EXACT_INTEGER else value


def spell(label: Label) -> str:
    return str(plain_number(label) if isinstance(label, float) else label)


def fold_name(name: str) -> str:
    """What is left of a column's name once case and the kind of space are ignored."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def trim(text: str) -> str:
    """Text without the differences that can't be seen: outer spaces, and how accents are stored."""
    return unicodedata.normalize("NFC", text.strip())


def fold_label(label: Label) -> str:
    """What is left of a category once a typist or a spreadsheet has been at it."""
    text = fold_name(spell(label)).rstrip(".")
    number = _PADDED_INTEGER.fullmatch(text)
    return number[1] if number else text


def quote(value: object) -> str:
    """A user's value for a message: short, and on one line."""
    if isinstance(value, str):
        return repr(value) if len(value) <= 60 else f"{value[:60]!r}..."
    return "This number" if isinstance(value, int) and value.bit_length() > 200 else repr(value)
