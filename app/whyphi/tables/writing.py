"""Results written as CSV, JSON Lines or Parquet, a chunk at a time."""

import tempfile
from collections.abc import Mapping, Sequence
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
_SPOOL_BYTES = 8_000_000


class TableWriter:
    """Writes chunks that all have the same columns. None and NaN are gaps. `file` stays open."""

    def __init__(self, file: BinaryIO, format: Format) -> None:
        self._file = file
        self._format = format
        self._names: list[str] | None = None
        # A Parquet file states its types first, but a column may hold only gaps until the last
        # chunk. So chunks wait in a temporary file until every type is known.
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._sizes: list[int] = []
        self._types: dict[str, set[pa.DataType]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._spool:
            if kind is None and self._format == "parquet":
                self._finish_parquet()

    def write(self, chunk: Chunk) -> None:
        is_first = self._names is None
        if self._names is None:
            self._names = list(chunk)
        if chunk.keys() != set(self._names):
            raise ValueError(f"The columns were {self._names}, and are now {list(chunk)}.")
        columns = [chunk[name] for name in self._names]
        if self._format == "jsonl":
            self._write_lines(self._names, columns)
        elif self._format == "csv":
            names = _as_text(pa.array(self._names, pa.string())).to_pylist()
            table = pa.table([_as_text(_as_arrow(column)) for column in columns], names=names)
            options = pyarrow.csv.WriteOptions(include_header=is_first)
            pyarrow.csv.write_csv(table, self._file, options)
        else:
            self._hold(pa.table([_as_arrow(column) for column in columns], names=self._names))

    def _write_lines(self, names: list[str], columns: list[Any]) -> None:
        lists = [each.tolist() if isinstance(each, np.ndarray) else each for each in columns]
        options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
        self._file.writelines(
            orjson.dumps(dict(zip(names, row, strict=True)), option=options)
            for row in zip(*lists, strict=True)
        )

    def _hold(self, table: pa.Table) -> None:
        for field in table.schema:
            self._types.setdefault(field.name, set()).add(field.type)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        self._sizes.append(self._spool.write(sink.getvalue()))

    def _finish_parquet(self) -> None:
        schema = pa.schema({name: _common_type(types) for name, types in self._types.items()})
        self._spool.seek(0)
        with pq.ParquetWriter(self._file, schema) as writer:
            for size in self._sizes:
                table = pa.ipc.open_stream(self._spool.read(size)).read_all()
                writer.write_table(table.cast(schema, safe=False))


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


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    types = types - {pa.null()}
    if len(types) == 1:
        return types.pop()
    if types and all(pa.types.is_integer(each) or pa.types.is_floating(each) for each in types):
        return pa.float64()
    return pa.string()
