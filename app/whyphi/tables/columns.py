"""The three forms of a column whose type is not yet known."""

import math
import sys
from collections.abc import Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from whyphi.schemas.base import Cell
from whyphi.shapley.arrays import Integers
from whyphi.tables.spelling import LARGEST_EXACT_INTEGER, NumberStyle


class Unusable(NamedTuple):
    """Stands for a value that no feature takes, such as a list."""

    kind: str


ABSENT = Unusable("absent key")
"""The cell of a JSON row that lacks the key."""

Value = Cell | Unusable


class Coded(NamedTuple):
    """Typed values, each distinct one held once. Row i is `distinct[codes[i]]`."""

    codes: Integers
    distinct: Sequence[Value]


class Written(NamedTuple):
    """The cells of a CSV file, whose meaning depends on the feature that reads them."""

    texts: Any  # a pyarrow array of strings, without nulls
    style: NumberStyle

    def coded(self) -> Coded:
        encoded = self.texts.dictionary_encode()
        return Coded(encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist())


Column = NDArray[Any] | Coded | Written
"""An array holds floats, integers or booleans; NaN is a missing value."""

_BUILT_IN = frozenset({str, bool, int, float, type(None), Unusable})


def plain_value(value: Any) -> Value:
    """Any object as a built-in scalar. The gaps of numpy and pandas become None."""
    if type(value) in _BUILT_IN:
        return None if value != value else value
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return int(value)
    if isinstance(value, Decimal):
        return None if value.is_nan() else _from_decimal(value)
    if isinstance(value, float | np.floating):
        return None if math.isnan(value) else float(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.datetime64 | np.timedelta64 | timedelta):
        return _spelt_time(value)
    if isinstance(value, date | time | UUID) or (
        pandas is not None and isinstance(value, pandas.Interval | pandas.Period)
    ):
        return str(value)
    return Unusable(type(value).__name__)


def _spelt_time(value: Any) -> Value:
    """As pandas prints it, so that one time has one spelling."""
    import pandas as pd

    try:
        held = pd.Timestamp(value) if isinstance(value, np.datetime64) else pd.Timedelta(value)
    except ValueError:  # in months or years, or out of range
        return Unusable(type(value).__name__)
    return None if pd.isna(held) else str(held)


def _from_decimal(value: Decimal) -> int | float:
    """Databases export long ids as decimals, and a float would lose their last digits."""
    is_whole = value.is_finite() and value.adjusted() < 80 and value == value.to_integral_value()
    return int(value) if is_whole else float(value)


def from_values(values: Sequence[Any]) -> Column:
    kinds = set(map(type, values))
    if kinds <= {float, type(None)} or (kinds <= {float, int, type(None)} and _fit_floats(values)):
        return np.array(values, dtype=np.float64)
    if not kinds <= {str, type(None)}:
        values = [plain_value(value) for value in values]
    # The type is in the key because True equals 1.
    seen: dict[tuple[type, Value], int] = {}
    codes = [seen.setdefault((type(value), value), len(seen)) for value in values]
    return Coded(np.array(codes, dtype=np.int64), [value for _, value in seen])


def _fit_floats(values: Sequence[Any]) -> bool:
    return all(abs(value) <= LARGEST_EXACT_INTEGER for value in values if type(value) is int)


def from_array(array: NDArray[Any]) -> Column:
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind == "m":
        return from_values(list(array))
    if array.dtype.kind == "M":
        array = np.where(np.isnat(array), None, array.astype(str))  # type: ignore[call-overload]
    return from_values(array.tolist())


def from_series(series: Any) -> Column:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiubO":
        return from_array(series.to_numpy())
    codes, distinct = series.factorize()
    # A gap has the code -1, which reads the last entry.
    return Coded(codes.astype(np.int64), [*map(plain_value, distinct.tolist()), None])


def holds_booleans(column: Column) -> bool:
    """Whether it has `true` or `false`, and nothing else but gaps."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind == "b"
    words = {str(value).strip().lower() for value in as_coded(column).distinct if value is not None}
    return bool(words - {""}) and words <= {"true", "false", ""}


def as_coded(column: Column) -> Coded:
    if isinstance(column, Coded):
        return column
    if isinstance(column, Written):
        return column.coded()
    distinct, codes = np.unique(column, return_inverse=True)
    return Coded(codes.astype(np.int64), [plain_value(value) for value in distinct.tolist()])
