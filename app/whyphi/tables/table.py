"""Whatever holds a user's rows becomes a `Table`: a DataFrame, an array, a list or a file."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.tables.columns import (
    from_array,
    from_series,
)
from whyphi.tables.dtypes import name_of
from whyphi.tables.files import read_table
from whyphi.tables.raw import (
    Table,
    counts_from_zero,
    from_lists,
    from_mappings,
    is_list,
    keys_of,
    named_table,
    refuse_repeats,
)
from whyphi.tables.spelling import quote

__all__ = ["Numbered", "Table", "as_records", "as_table", "by_label", "is_pandas", "unmasked"]


def is_pandas(obj: object, kind: str) -> bool:
    """Whether `obj` is of a pandas class, without importing pandas."""
    found = getattr(sys.modules.get("pandas"), kind, None)
    return found is not None and isinstance(obj, found)


def as_table(
    obj: object, features: Sequence[Feature] | None = None, *, is_batch: bool = False
) -> Table:
    """From a DataFrame, a 2-D array, a list of rows, a single row or the path of a file."""
    if isinstance(obj, Table):
        return obj
    if isinstance(obj, str | os.PathLike):
        try:
            data = Path(obj).read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidInput(
                f"The file {quote(os.fspath(obj))} can't be read ({error}).", code="invalid_file"
            ) from error
        return read_table(data, features, is_batch=is_batch)
    if is_pandas(obj, "DataFrame"):
        return _from_frame(obj)
    if isinstance(obj, np.ndarray) and obj.ndim == 2:
        matrix = unmasked(obj)
        columns = tuple(from_array(column) for column in matrix.T)
        dtypes = dict.fromkeys(map(str, range(len(columns))), matrix.dtype.name)
        return Table(None, columns, len(matrix), dtypes=dtypes, original=matrix)
    records = [
        dict(enumerate(row)) if isinstance(row, Numbered) else row for row in as_records(obj)
    ]
    if records and isinstance(records[0], Mapping):
        return from_mappings(records, keys_of(records))
    return from_lists(records, len(records[0]) if records and is_list(records[0]) else 0)


def unmasked(array: Any) -> Any:
    """A plain array, in which masked cells are gaps."""
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), None, array.data)  # type: ignore[call-overload]
    return np.asarray(array)


class Numbered(list[Any]):
    """A row labelled 0, 1, 2 and so on, which may be its features' names or only their places."""


def by_label(row: Any, names: Sequence[str]) -> Any:
    """A `Numbered` row as values by name, if its labels name all the model's features."""
    if not isinstance(row, Numbered):
        return row
    named = {str(label): cell for label, cell in enumerate(row)}
    return named if named.keys() >= set(names) else row


def as_records(obj: Any) -> list[Any]:
    """A single row or a list of rows, as a list of mappings or of lists."""
    if isinstance(obj, np.ndarray) and obj.dtype.names:
        return [dict(zip(obj.dtype.names, row, strict=True)) for row in obj.ravel().tolist()]
    if is_list(obj) and not isinstance(obj, np.ndarray) and (not obj or _is_row(obj[0])):
        return [_as_record(row) for row in obj]
    if _is_row(obj):
        return [_as_record(obj)]
    shape = f" of shape {obj.shape}" if isinstance(obj, np.ndarray) else ""
    raise InvalidInput(
        f"This {type(obj).__name__}{shape} is not a table. Pass a pandas DataFrame, a 2-D array, "
        "a list of rows, one row or the path of a file."
    )


def _is_row(obj: object) -> bool:
    return isinstance(obj, Mapping) or is_list(obj) or is_pandas(obj, "Series")


def _as_record(row: Any) -> Any:
    if isinstance(row, np.ndarray):
        return unmasked(row).tolist()
    if isinstance(row, tuple) and hasattr(row, "_asdict"):
        return row._asdict()
    if is_pandas(row, "Series"):
        names = [str(name) for name in row.index.tolist()]
        refuse_repeats(names)
        values = row.tolist()
        return (
            Numbered(values) if counts_from_zero(names) else dict(zip(names, values, strict=True))
        )
    return row


def _from_frame(frame: Any) -> Table:
    names = [str(name) for name in frame.columns]
    data = [from_series(series) for _, series in frame.items()]
    table = named_table(names, data, len(frame))
    index = {
        str(name): from_series(frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None
    }
    dtypes = dict(zip(names, map(name_of, frame.dtypes), strict=True))
    return replace(table, aside={**index, **table.aside}, dtypes=dtypes, original=frame)
