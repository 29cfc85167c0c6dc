"""Results written as CSV, JSON Lines or Parquet, a chunk at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from typing import Any, BinaryIO, Literal, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from whyphi.tables.spelling import spell

Format = Literal["csv", "jsonl", "parquet"]
Chunk = Mapping[str, Sequence[Any] | NDArray[Any]]

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
# Parquet's writer keeps a description of every group of rows until the end, so they are large.
_GROUP_BYTES = 8_000_000


class TableWriter:
    """Writes chunks that all have the same columns. None and NaN are gaps. `file` stays open.

    `specimen` is not written. It gives the columns, and their types, which Parquet states first.
    """

    def __init__(self, file: BinaryIO, format: Format, specimen: Chunk) -> None:
        self._file = file
        self._format = format
        self._names = list(specimen)
        self._is_first = True
        self._group: list[pa.RecordBatch] = []
        self._group_bytes = 0
        self._parquet: Any = None
        if format == "parquet":
            types = [_as_arrow(column).type for column in specimen.values()]
            types = [pa.string() if pa.types.is_null(each) else each for each in types]
            schema = pa.schema(zip(self._names, types, strict=True))
            # Floats seldom repeat, and finding that out takes ten times as long as writing them.
            coded = [each.name for each in schema if not pa.types.is_floating(each.type)]
            self._parquet = pq.ParquetWriter(file, schema, use_dictionary=coded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._parquet is not None:
            with self._parquet:
                self._write_group()

    def write(self, chunk: Chunk) -> None:
        if chunk.keys() != set(self._names):
            raise ValueError(f"The columns were {self._names}, and are now {list(chunk)}.")
        columns = [chunk[name] for name in self._names]
        if self._format == "jsonl":
            self._write_lines(self._names, columns)
        elif self._format == "csv":
            names = _as_text(pa.array(self._names, pa.string())).to_pylist()
            table = pa.table([_as_text(_as_arrow(column)) for column in columns], names=names)
            options = pyarrow.csv.WriteOptions(include_header=self._is_first)
            pyarrow.csv.write_csv(table, self._file, options)
            self._is_first = False
        else:
            schema = self._parquet.schema
            arrays = [*map(_as_type, columns, schema.types)]
            self._group.append(pa.RecordBatch.from_arrays(arrays, schema=schema))
            self._group_bytes += self._group[-1].get_total_buffer_size()
            if self._group_bytes >= _GROUP_BYTES:
                self._write_group()

    def _write_lines(self, names: list[str], columns: list[Any]) -> None:
        lists = [each.tolist() if isinstance(each, np.ndarray) else each for each in columns]
        options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
        self._file.writelines(
            orjson.dumps(dict(zip(names, row, strict=True)), option=options)
            for row in zip(*lists, strict=True)
        )

    def _write_group(self) -> None:
        if self._group:
            self._parquet.write_table(pa.Table.from_batches(self._group))
            self._group, self._group_bytes = [], 0


def write_chunks(format: Format, specimen: Chunk, chunks: Iterable[Chunk]) -> Iterator[bytes]:
    """Yield a file's bytes as its chunks arrive."""
    with BytesIO() as file:
        with TableWriter(file, format, specimen) as writer:
            for chunk in chunks:
                writer.write(chunk)
                yield file.getvalue()
                file.seek(0)
                file.truncate()
        yield file.getvalue()


def _as_type(column: Any, kind: pa.DataType) -> pa.Array:
    # Half of an answer's columns are usually empty.
    if isinstance(column, list) and column == [None] * len(column):
        return pa.nulls(len(column), kind)
    array = _as_arrow(column)
    return array if array.type == kind else array.cast(kind, safe=False)


def _as_arrow(column: Any) -> pa.Array:
    """A column of mixed kinds becomes text, and a list or an object becomes its JSON."""
    try:
        array = pa.array(column, from_pandas=True)
        if not pa.types.is_nested(array.type):
            return array
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        pass
    return pa.array([_spelt(value) for value in column], pa.string())


def _spelt(value: Any) -> str | None:
    if isinstance(value, list | tuple | dict):
        return orjson.dumps(value).decode()
    return None if value is None or value != value else spell(value)


def _as_text(array: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not pa.types.is_string(array.type):
        return array
    return pc.replace_substring_regex(array, _FORMULA_START, r"'\1", max_replacements=1)
