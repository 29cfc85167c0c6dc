"""What users hold in Python, as the JSON or Parquet that the service reads."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import PydanticSerializationError, to_json

from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.signature import Feature
from whyphi.tables.columns import Coded, Column, Unusable, from_values, plain_value
from whyphi.tables.containers import as_pandas, is_arrow, is_sparse
from whyphi.tables.spelling import spell
from whyphi.tables.table import (
    Numbered,
    Table,
    as_plain_rows,
    as_records,
    as_table,
    by_label,
    column_name,
    is_documents,
    is_pandas,
)

JsonRow = dict[str, Any] | list[Any]

_AS_THEY_ARE = (str, int, bool, type(None))


def json_bytes(content: Any) -> bytes:
    """Write JSON. The content may hold schemas, times and numpy's scalars."""
    try:
        return to_json(content, inf_nan_mode="strings", fallback=_plain)
    except PydanticSerializationError as error:
        raise InvalidInput(f"The request can't be written as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) or is_pandas(value, "Series") or is_pandas(value, "Index"):
        return [_cell(each) for each in value.tolist()]
    return _cell(value)


def _cell(value: Any) -> Any:
    """A value that no feature takes is sent as a list, so that its row alone is refused."""
    if type(value) in _AS_THEY_ARE or (type(value) is float and math.isfinite(value)):
        return value
    plain = plain_value(value)
    return [plain.kind] if isinstance(plain, Unusable) else plain


def needs_features(rows: Any) -> bool:
    """Whether only the model's features can tell what these rows mean.

    That goes for absent entries, texts that may be one row or one column, and for labels 0, 1, 2 or
    an index, which the model may take by name.
    """
    if is_sparse(rows) or is_documents(rows := as_pandas(rows)):
        return True
    if is_pandas(rows, "DataFrame"):
        return bool(as_table(rows[:0]).aside)
    if rows is None or isinstance(rows, np.ndarray):
        return False
    return any(isinstance(row, Numbered) for row in as_records(rows))


def json_rows(rows: Any, features: Sequence[Feature] = ()) -> list[JsonRow]:
    """From a row, a list of rows, a matrix or a frame. NaN becomes a missing value."""
    rows, names = as_plain_rows(rows, features), [feature.name for feature in features]
    if is_pandas(rows, "DataFrame") or (isinstance(rows, np.ndarray) and rows.ndim == 2):
        table = as_table(rows)
        taken = [name for name in names if name in table.aside]
        if table.columns is None and len(taken) < len(names):
            taken = []
        return table_rows(table, list(dict.fromkeys([*(table.columns or ()), *taken])))
    return [_json_row(by_label(row, names) if names else row) for row in as_records(rows)]


def json_row(row: Any, features: Sequence[Feature] = ()) -> JsonRow:
    rows = json_rows(row, features)
    if len(rows) != 1:
        raise invalid_field("row", f"Expected one row, not {len(rows):,}. See `explain_batch`.")
    return rows[0]


def _json_row(row: Any) -> JsonRow:
    if isinstance(row, Mapping):
        return {column_name(name): _cell(value) for name, value in row.items()}
    return [_cell(value) for value in row]


def table_rows(table: Table, names: Sequence[str] | None = None) -> list[JsonRow]:
    """A table as JSON rows. With `names`, a table with named columns gives only those."""
    columns = table.data
    is_named = table.columns is not None or bool(names and table.aside.keys() >= set(names))
    if is_named:
        names = names or table.columns or ()
        columns = tuple(map(table.column, names))
    rows = zip(*(cells(column) for column in columns), strict=True)
    if not is_named or names is None:
        return [list(row) for row in rows]
    return [dict(zip(names, row, strict=True)) for row in rows]


def cells(column: Column) -> list[Any]:
    if isinstance(column, np.ndarray):
        return [_cell(value) for value in column.tolist()]
    assert isinstance(column, Coded)  # a file is never decoded here, but sent as it is
    distinct = [_cell(value) for value in column.distinct]
    return [distinct[code] for code in column.codes.tolist()]


def table_file(rows: Any) -> bytes:
    """A path's content, or any other table as a file."""
    if isinstance(rows, str | os.PathLike):
        return Path(rows).read_bytes()
    is_matrix = is_sparse(rows) or (isinstance(rows, np.ndarray) and rows.ndim == 2)
    if is_matrix or is_arrow(rows) or is_pandas(rows, "DataFrame") or isinstance(rows, Table):
        return parquet_bytes(as_table(rows), {})
    records = [
        dict(enumerate(row)) if isinstance(row, Numbered) else row for row in as_records(rows)
    ]
    return json_bytes(json_rows(records))


def fits_parquet(table: Table) -> bool:
    """False if a column has cells such as lists among good ones, which would all be lost."""
    kinds = (
        set(map(type, column.distinct)) - {type(None)}
        for column in table.data
        if isinstance(column, Coded)
    )
    return not any(each > {Unusable} for each in kinds)


def parquet_bytes(table: Table, ids: Mapping[str, Sequence[Any]]) -> bytes:
    """`ids` are more columns. Like an index, they are not counted among the table's own."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    own = dict(zip(table.columns or map(str, range(table.n_columns)), table.data, strict=True))
    aside = {name: column for name, column in table.aside.items() if name not in own}
    aside |= {name: from_values(values) for name, values in ids.items()}
    arrow = pa.table(
        {name: _arrow(column) for name, column in (own | aside).items()},
        metadata={"pandas": json.dumps({"index_columns": list(aside)})}
        | ({"whyphi.container": "sparse"} if table.container == "sparse" else {}),
    )
    sink = pa.BufferOutputStream()
    pq.write_table(arrow, sink, write_statistics=False)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def _arrow(column: Column) -> Any:
    import pyarrow as pa

    if isinstance(column, np.ndarray):
        # In its own dtype, which tells a model from a file how its numbers were rounded.
        kind = np.float64 if column.dtype.itemsize > 8 else column.dtype.newbyteorder("=")
        return pa.array(column.astype(kind, copy=False))
    assert isinstance(column, Coded)
    distinct: Sequence[Any] = column.distinct
    kinds = set(map(type, distinct)) - {type(None)}
    if Unusable in kinds:
        return pa.nulls(len(column.codes), pa.list_(pa.null()))  # refused if the model takes it
    if len(kinds) > 1 or any(type(value) is int and abs(value) >= 2**63 for value in distinct):
        distinct = [None if value is None else spell(value) for value in distinct]
    return pa.array(distinct).take(column.codes % max(len(distinct), 1))
