"""Whole columns of CSV text, read by pyarrow."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.columns import Written
from whyphi.tables.spelling import AMBIGUOUS, UNGROUPED, is_gap, is_infinite, is_number


def ordinary_numbers(column: Written) -> Floats:
    """The numbers (n,), with NaN for each cell that needs a closer look."""
    texts, decimal = column.texts, column.style.decimal
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            filled = pc.if_else(pc.equal(texts, ""), None, texts)
            return _as_floats(filled)
    texts = pc.ascii_trim_whitespace(texts)
    in_doubt = AMBIGUOUS.replace("[.,]", f"[{'.,'.replace(decimal, '')}]")
    ordinary = pc.and_not(
        pc.match_substring_regex(texts, f"^{UNGROUPED}$"),
        pc.match_substring_regex(texts, f"^{in_doubt}$"),
    )
    pointed = pc.replace_substring(pc.if_else(ordinary, texts, None), ",", ".")
    return _as_floats(pointed)


def _as_floats(texts: pa.Array) -> Floats:
    return np.array(texts.cast(pa.float64()).to_numpy(zero_copy_only=False))


def matching(column: Written, pattern: str) -> Flags:
    return np.asarray(pc.match_substring_regex(column.texts, pattern))


def whole_dtype(column: Written) -> str | None:
    """The dtype that pandas reads the column as, if that is int64 or bool."""
    for dtype, pattern in (("int64", r"^ *[+-]?\d+ *$"), ("bool", r"(?i)^(true|false)$")):
        parts = column.texts[:8], column.texts  # a few cells settle it for most columns
        if all(pc.all(pc.match_substring_regex(each, pattern)).as_py() for each in parts):
            return dtype
    return None


def has_text(column: Written) -> bool:
    """Whether a cell is other than a number, a gap, true or false."""
    ordinary = ~np.isnan(ordinary_numbers(column))
    return not all(
        is_number(text)
        or is_gap(text)
        or is_infinite(text)
        or text.strip().lower() in ("true", "false")
        for text in column.texts.filter(~ordinary).unique().to_pylist()
    )
