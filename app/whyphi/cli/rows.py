"""The rows that `whyphi explain` is given, and the table that it writes."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.tables.files import read_chunks
from whyphi.tables.parser import RowParser


class Tally(NamedTuple):
    rows: int
    failed: int
    first_failure: str | None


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


def tally(output: Path) -> Tally:
    rows, failed, first = 0, 0, None
    for errors in _errors(output):
        for place, error in enumerate(errors, rows + 1):
            if error:
                failed, first = failed + 1, first or f"Row {place}: {error}"
        rows += len(errors)
    return Tally(rows, failed, first)


def _errors(output: Path) -> Iterator[list[str | None]]:
    """The column `error`, a piece at a time."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    suffix = output.suffix.lower()
    with output.open("rb") as file:
        if suffix == ".jsonl":
            yield from ([orjson.loads(line)["error"]] for line in file)
        elif suffix == ".parquet":
            for batch in pq.ParquetFile(file).iter_batches(columns=["error"], use_threads=False):
                yield batch["error"].to_pylist()
        else:
            batches = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(block_size=2**22, use_threads=False),
                pyarrow.csv.ParseOptions(newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    include_columns=["error"], column_types={"error": pa.string()}
                ),
            )
            yield from (batch["error"].to_pylist() for batch in batches)
