"""Parquet files, read within a bound on their unpacked size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from whyphi.schemas.errors import InvalidInput, TooLarge, WhyphiError
from whyphi.shapley.arrays import Integers
from whyphi.tables.columns import Coded, Column, Unusable, plain_value
from whyphi.tables.raw import Table, check_size, named_table

MAX_UNPACKED_BYTES = 1_000_000_000
"""The most that a row group, or the rows held at once, may unpack to."""

_BATCH_CELLS = 1_000_000


def read_parquet(file: BinaryIO, rows_per_chunk: int) -> Iterator[Table]:
    try:
        yield from _read(file, rows_per_chunk)
    except WhyphiError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidInput(
            f"The Parquet file can't be read; it may be cut short. {str(error)[:200]}",
            code="invalid_file",
        ) from error


def _read(file: BinaryIO, rows_per_chunk: int) -> Iterator[Table]:
    metadata = pq.read_metadata(file)
    schema = metadata.schema.to_arrow_schema()
    check_size(min(metadata.num_rows, rows_per_chunk), len(schema))
    # A nested column is never unpacked, and text that is stored once is held once.
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    delta_coded, row_bytes = _survey(metadata)
    _check_bytes(row_bytes)
    parquet = pq.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=[name for name in flat if name not in delta_coded],
        buffer_size=1 << 16,
        pre_buffer=False,  # or Arrow's threads would hold the file, and could abort an exit
    )
    batch_size = min(_BATCH_CELLS // (len(schema) or 1), MAX_UNPACKED_BYTES // row_bytes)
    held: list[pa.RecordBatch] = []
    n_rows = n_bytes = 0
    for batch in map(_compact, parquet.iter_batches(batch_size, columns=flat, use_threads=False)):
        held.append(batch)
        n_rows, n_bytes = n_rows + len(batch), n_bytes + batch.nbytes
        _check_bytes(n_bytes)
        check_size(min(n_rows, rows_per_chunk), len(schema))
        while n_rows >= rows_per_chunk:
            joined = pa.Table.from_batches(held)
            yield _table(joined.slice(0, rows_per_chunk), schema)
            rest = joined.slice(rows_per_chunk)
            held, n_rows, n_bytes = rest.to_batches(), len(rest), rest.nbytes
    yield _table(pa.Table.from_batches(held) if held else schema.empty_table(), schema)


def _survey(metadata: pq.FileMetaData) -> tuple[set[str], int]:
    """The text columns that pyarrow can't read as dictionaries, and the most that a row can take.

    A delta-coded value borrows from the one before, so each may be as long as its whole column.
    """
    longest: dict[str, int] = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        _check_bytes(group.total_byte_size)
        for column in map(group.column, range(group.num_columns)):
            if {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}.intersection(column.encodings):
                name = column.path_in_schema
                longest[name] = max(longest.get(name, 0), column.total_uncompressed_size)
    fixed = sum(
        max(metadata.schema.column(place).length, 8) for place in range(metadata.num_columns)
    )
    return set(longest), max(fixed + sum(longest.values()), 1)


def _check_bytes(count: int) -> None:
    if count > MAX_UNPACKED_BYTES:
        raise TooLarge(
            f"A part of the Parquet file unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. "
            "Send fewer rows or columns, or write smaller row groups."
        )


def _table(arrow: pa.Table, schema: pa.Schema) -> Table:
    nested = _unusable(len(arrow), "nested value")
    # Columns that share a name are refused by `named_table`.
    flat = dict(zip(arrow.column_names, arrow.columns, strict=True))
    data = [_column(flat[name]) if name in flat else nested for name in schema.names]
    table = named_table(schema.names, data, len(arrow), _pandas_index(schema))
    dtypes = {name: _dtype(column) for name, column in flat.items()}
    was_sparse = (schema.metadata or {}).get(b"whyphi.container") == b"sparse"
    return replace(table, dtypes=dtypes, container="sparse" if was_sparse else None)


def _dtype(column: pa.ChunkedArray) -> str:
    kind = column.type
    if pa.types.is_timestamp(kind):
        return f"datetime64[{kind.unit}{f', {kind.tz}' if kind.tz else ''}]"
    if pa.types.is_duration(kind):
        return f"timedelta64[{kind.unit}]"
    if pa.types.is_date(kind):
        return "date"
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return str(np.dtype(kind.to_pandas_dtype()).name)
    return "object"


def _unusable(n_rows: int, kind: str) -> Coded:
    return Coded(np.zeros(n_rows, dtype=np.int64), [Unusable(kind)])


def _pandas_index(schema: pa.Schema) -> list[str]:
    notes = schema.pandas_metadata
    index = notes.get("index_columns") if isinstance(notes, dict) else None
    return [name for name in index if isinstance(name, str)] if isinstance(index, list) else []


def _column(column: pa.ChunkedArray) -> Column:
    kind = column.type
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if pa.types.is_floating(kind) or (is_whole and not column.null_count):
        return np.asarray(column.to_numpy())
    if pa.types.is_null(kind):
        column = column.cast(pa.string())
    array = column.combine_chunks()
    if isinstance(array, pa.ExtensionArray) or pa.types.is_decimal(kind):
        return Coded(np.arange(len(array)), [plain_value(value) for value in array.to_pylist()])
    array = array.dictionary_encode()
    codes, labels = _labels_in_use(array)
    return Coded(codes, [*map(plain_value, labels.to_pylist()), None])


def _labels_in_use(array: pa.DictionaryArray) -> tuple[Integers, pa.Array]:
    """New codes (n,), in which a gap is -1, and their labels."""
    indices = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
    used, places = np.unique(indices, return_inverse=True)
    return places - np.count_nonzero(used < 0), array.dictionary.take(used[used >= 0])


def _compact(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Each batch comes with a copy of every label so far, which for ids is the whole column."""
    for place, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type):
            codes, labels = _labels_in_use(batch.column(place))
            indices = pa.array(codes, field.type.index_type, mask=codes < 0)
            array = pa.DictionaryArray.from_arrays(indices, labels, ordered=field.type.ordered)
            batch = batch.set_column(place, field, array)
    return batch
