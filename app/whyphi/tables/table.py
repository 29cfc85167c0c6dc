"""Whatever holds a user's rows becomes a `Table`: a DataFrame, an array, a list or a file."""

import os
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
    plain_value,
)
from whyphi.tables.containers import (
    as_pandas,
    container_of,
    densified,
    is_arrow,
    is_pandas,
    is_sparse,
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

__all__ = [
    "Numbered",
    "Table",
    "as_plain_rows",
    "as_records",
    "as_table",
    "by_label",
    "column_name",
    "from_column",
    "is_documents",
    "is_pandas",
    "unmasked",
]


def column_name(label: object) -> str:
    """A frame's label as a feature's name. The levels of a MultiIndex are joined by spaces."""
    return " ".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def is_documents(obj: Any) -> bool:
    """Whether it is a flat run of texts and gaps, which may be one row or one column."""
    if not (is_list(obj) or is_pandas(obj, "Series")) or (len(obj) and _is_row(next(iter(obj)))):
        return False
    return {type(plain_value(cell)) for cell in obj} - {type(None)} == {str}


def from_column(column: Any) -> Table:
    """A Series, a list or a 1-D array as a table of one column."""
    import pandas as pd

    series = pd.Series(column)
    name = series.name if isinstance(series.name, str) else 0
    return replace(_from_frame(series.to_frame(name)), container="series")


def as_plain_rows(obj: Any, features: Sequence[Feature]) -> Any:
    """Rows from another library, or documents for a model of one text, as a frame or an array."""
    if is_sparse(obj):
        return densified(obj, features)
    obj = as_pandas(obj)
    if len(features) == 1 and features[0].type != "number" and is_documents(obj):
        import pandas as pd

        if features[0].name not in (series := pd.Series(obj)).index:
            return series.to_frame(features[0].name)
    return obj


def as_table(
    obj: object, features: Sequence[Feature] | None = None, *, is_batch: bool = False
) -> Table:
    """From a frame of any library, a matrix, a list of rows, a single row or a file's path."""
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
    if is_sparse(obj) or is_arrow(obj):
        plain = densified(obj, features) if is_sparse(obj) else as_pandas(obj)
        if is_pandas(plain, "Series"):
            return from_column(plain)
        container = container_of(obj)
        return replace(as_table(plain), container=container, native=obj if container else None)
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
        f"This {type(obj).__name__}{shape} is not a table. Pass a DataFrame (a lazy one must "
        "be collected), a matrix, a list of rows, one row or the path of a file."
    )


def _is_row(obj: object) -> bool:
    return isinstance(obj, Mapping) or is_list(obj) or is_pandas(obj, "Series")


def _as_record(row: Any) -> Any:
    if isinstance(row, np.ndarray):
        return unmasked(row).tolist()
    if isinstance(row, tuple) and hasattr(row, "_asdict"):
        return row._asdict()
    if is_pandas(row, "Series"):
        names = [column_name(name) for name in row.index.tolist()]
        refuse_repeats(names)
        values = row.tolist()
        return (
            Numbered(values) if counts_from_zero(names) else dict(zip(names, values, strict=True))
        )
    return row


def _from_frame(frame: Any) -> Table:
    names = [column_name(name) for name in frame.columns]
    columns = [series for _, series in frame.items()]
    table = named_table(names, list(map(from_series, columns)), len(frame))
    index = {
        str(name): from_series(frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None
    }
    dtypes = dict(zip(names, map(name_of, columns), strict=True))
    return replace(table, aside={**index, **table.aside}, dtypes=dtypes, original=frame)
