"""Gives columns the dtypes in which a model's owner holds them, since code can tell them apart."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from whyphi.schemas.base import Label
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.tables import long_integers
from whyphi.tables.rows import Rows
from whyphi.tables.spelling import plain_number
from whyphi.tables.times import cast_times, is_temporal

NARROW_FLOATS = ("float16", "float32")
CATEGORICALS = ("category", "ordered category", "interval category")
_WHOLE = re.compile(r"u?int\d+|bool(ean)?", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"(u?int|float)\d+|bool")
# pandas takes a while over each column of a frame, but longer to join blocks than over this many.
_FEWEST_IN_A_BLOCK = 32


def name_of(column: Any) -> str:
    """The dtype of a Series, as `Feature.dtype` writes it."""
    from pandas.api.types import infer_dtype

    dtype = column.dtype
    if dtype.name == "object" and infer_dtype(column) == "date":
        return "date"
    if dtype.name != "category":
        return str(dtype)
    if dtype.categories.dtype.name == "interval":
        return "interval category"
    return "ordered category" if dtype.ordered else "category"


def is_whole(dtype: str | None) -> bool:
    return dtype is not None and _WHOLE.fullmatch(dtype) is not None


def cast(column: Any, feature: Feature) -> Any:
    """A column of floats or labels in the feature's dtype, or as it is if that can't hold it."""
    import pandas as pd

    dtype = feature.dtype
    if dtype is None:
        return column
    if is_whole(dtype) and not _fits(column, dtype).all():
        return column
    try:
        if dtype in CATEGORICALS:
            return _categorical(np.asarray(column, dtype=object), feature)
        if is_temporal(dtype):
            return cast_times(column, feature)
        with np.errstate(over="ignore"):
            is_plain = isinstance(column, np.ndarray) and dtype in np.sctypeDict and dtype != "str"
            return (column if is_plain else pd.Series(column)).astype(dtype)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        message = f"The model takes only values of the dtype {dtype} here."
        raise invalid_field(feature.name, message, code="invalid_value") from error


def cast_numbers(values: Floats, feature: Feature, unseen: Sequence[Label]) -> Any:
    """As `cast`. Long integers are exact, in a wider dtype if the feature's can't hold them."""
    import pandas as pd

    exact = long_integers.restored(values, unseen) if is_whole(feature.dtype) else None
    if exact is None:
        return cast(values, feature)
    cells = [plain_number(cell) if type(cell) is float else cell for cell in exact.tolist()]
    column = pd.Series(cells, dtype=object if float in set(map(type, cells)) else None)
    is_own = feature.dtype in ("Int64", "UInt64", "uint64") and _fits(values, feature.dtype).all()
    return column.astype(pd.api.types.pandas_dtype(feature.dtype)) if is_own else column


def cast_in_blocks(values: Floats, features: Sequence[Feature]) -> Iterator[tuple[Integers, Any]]:
    """The places of many numbers that share a numpy dtype, and a new (n, places) array of them."""
    for dtype, places in _places_by_dtype(features).items():
        numbers = np.array([place for place in places if features[place].type == "number"])
        if len(numbers) >= _FEWEST_IN_A_BLOCK and _PLAIN_NUMBER.fullmatch(dtype or "float64"):
            block = values.take(numbers, axis=1)
            if is_whole(dtype) and not (fitting := _fits(block, dtype or "").all(axis=0)).all():
                numbers, block = numbers[fitting], block[:, fitting]
            with np.errstate(over="ignore"):
                held = block.astype(dtype, copy=False)
            yield numbers, held


def by_kind_of_row(
    predict: Callable[[Rows], Floats], rows: Rows, features: Sequence[Feature]
) -> Floats:
    """One row's gap or fraction turns a column of integers to floats, so such rows go apart."""
    fits = [
        _fits(rows.values.take(places, axis=1), dtype or "")
        for dtype, places in _places_by_dtype(features).items()
        if is_whole(dtype)
    ]
    mixed = [each[:, each.any(axis=0) & ~each.all(axis=0)] for each in fits if not each.all()]
    if not any(each.size for each in mixed):
        return predict(rows)
    kinds = np.unique(np.column_stack(mixed), axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(kinds, kind="stable")
    blocks = np.split(rows.values[order], np.cumsum(np.bincount(kinds))[:-1])
    return np.vstack([predict(Rows(block, rows.unseen)) for block in blocks])[np.argsort(order)]


def as_array(rows: Rows, features: Sequence[Feature]) -> Any:
    """A new (n, features) array, in the features' dtype if they share one that holds it."""
    values, dtype = rows.values, features[0].dtype
    if len(columns := long_integers.find(*rows)[0][1]):
        wide = "uint64" if dtype == "uint64" else "int64"
        if all(is_whole(each.dtype) for each in features) and _fits(values, wide).all():
            return long_integers.restored(*rows, wide)
        raise invalid_field(
            features[columns[0]].name,
            "The model gets this row as an array of floats, which would round this integer. Give "
            "the background as a DataFrame, or state the dtype float64 if rounding is right.",
            code="invalid_value",
        )
    if dtype is None or not dtype.islower() or any(each.dtype != dtype for each in features):
        return values.copy()
    with np.errstate(over="ignore"):
        return values.astype(
            np.float64 if is_whole(dtype) and not _fits(values, dtype).all() else dtype
        )


def _places_by_dtype(features: Sequence[Feature]) -> dict[str | None, list[int]]:
    places = defaultdict(list)
    for place, feature in enumerate(features):
        places[feature.dtype].append(place)
    return places


def _fits(values: Floats, dtype: str) -> Flags:
    plain = dtype.lower().replace("boolean", "bool")
    with np.errstate(invalid="ignore"):
        fits: Flags = values.astype(plain) == values
    return fits if plain == dtype else fits | np.isnan(values)  # pandas' own dtypes hold gaps


def _categorical(labels: Any, feature: Feature) -> Any:
    import pandas as pd

    codes, found = pd.factorize(labels)
    categories = list(dict.fromkeys([*feature.categories, *found]))
    places = {label: place for place, label in enumerate(categories)}
    # A gap's code is -1, so it takes the last entry.
    codes = np.array([*(places[label] for label in found), -1])[codes]
    column = pd.Categorical.from_codes(codes, categories, ordered=feature.dtype != "category")
    if feature.dtype != "interval category":
        return column
    return column.rename_categories(pd.IntervalIndex([_interval(str(each)) for each in categories]))


def _interval(text: str) -> Any:
    """From how pandas writes one, such as (0, 18]."""
    import pandas as pd

    closed: Any = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}[text[0] + text[-1]]
    left, right = map(pd.to_numeric, text[1:-1].split(", "))
    return pd.Interval(left, right, closed)
