"""The rows that `whyphi explain` is given, and the table that it writes."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.tables.files import read_chunks
from whyphi.tables.parser import RowParser

_NOTES = ["error", "warnings", "line", "skipped_lines"]


@dataclass
class NotedRows:
    """The rows that have something in one column."""

    count: int = 0
    first: str = ""


@contextmanager
def seekable(source: str) -> Iterator[Path]:
    """The file itself, or a copy on disk of what comes from a pipe. `-` is standard input."""
    if source != "-" and Path(source).is_file():
        yield Path(source)
        return
    with tempfile.NamedTemporaryFile() as copy:
        with sys.stdin.buffer if source == "-" else Path(source).open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


def only_row(path: Path, features: list[Feature]) -> dict[str, Any]:
    with path.open("rb") as file, closing(read_chunks(file, features, 2)) as tables:
        table = next(tables, None)
    if table is None:
        raise InvalidInput("The file has no rows.")
    if len(table) > 1:
        raise InvalidInput("The file has several rows. Add --output results.csv (or .parquet).")
    parser = RowParser(features)
    parsed = parser.parse_table(table, allow_extra=True)
    if parsed.errors:
        raise parsed.errors[0]
    [cells] = parser.cells(parsed.rows)
    return {feature.name: cell for feature, cell in zip(features, cells, strict=True)}


def tally(output: Path) -> tuple[int, NotedRows, NotedRows, str | None]:
    """How many rows there are, those that failed, those with warnings, and the skipped lines."""
    rows, failed, warned, skipped = 0, NotedRows(), NotedRows(), None
    for rows, line in enumerate(_notes(output), 1):
        skipped = skipped or line["skipped_lines"]
        for found, note in ((failed, line["error"]), (warned, line["warnings"])):
            if note:
                found.count += 1
                place = f" It is on line {line['line']}." if line["line"] else ""
                found.first = found.first or f"Row {rows}: {note}{place}"
    return rows, failed, warned, skipped


def _notes(output: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    suffix = output.suffix.lower()
    if suffix == ".jsonl":
        with output.open("rb") as lines:
            yield from map(orjson.loads, lines)
        return
    # Arrow reads ahead on threads of its own. One that still holds a Python file when the
    # interpreter exits aborts the process.
    with pa.OSFile(bytes(output)) as file:
        if suffix == ".parquet":
            batches = pq.ParquetFile(file).iter_batches(columns=_NOTES, use_threads=False)
        else:
            batches = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(block_size=2**21, use_threads=False),
                pyarrow.csv.ParseOptions(newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    include_columns=_NOTES, column_types=dict.fromkeys(_NOTES, pa.string())
                ),
            )
        for batch in batches:
            yield from batch.to_pylist()
