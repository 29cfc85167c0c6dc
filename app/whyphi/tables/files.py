"""A file becomes a `Table`. Its format is read from its content."""

import io
import re
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import BinaryIO

from whyphi.schemas.errors import InvalidInput, TooLarge
from whyphi.schemas.signature import Feature
from whyphi.tables.lines import SkipLog
from whyphi.tables.raw import Table

MAX_ROWS = 1_000_000
"""The most rows of a file that is read whole."""

_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*([\[\]{"\d-]|null|true|false|NaN))')
_WRAPPED = re.compile(rb"(\xef\xbb\xbf)?\s*(```|/[/*].*\s*[\[{])")
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "compressed",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle",
    (b"\x93NUMPY", b"ARROW1"): "a NumPy or Arrow array",
    (b"\xff\xfe", b"\xfe\xff"): "UTF-16 text",
}
_ADVICE = "Save it as CSV, JSON or JSON Lines in UTF-8, or as Parquet."


def read_table(
    data: bytes,
    features: Sequence[Feature] | None = None,
    *,
    is_batch: bool = False,
    skipped: SkipLog | None = None,
) -> Table:
    """Read a whole file. `features`, where known, help to find the header of an untidy one."""
    with closing(_read(io.BytesIO(data), features, MAX_ROWS + 1, is_batch, skipped)) as tables:
        table = next(tables)
    if len(table) > MAX_ROWS:
        raise TooLarge(f"The file has more than {MAX_ROWS:,} rows. Send a sample of them.")
    return table


def read_chunks(
    file: BinaryIO,
    features: Sequence[Feature] | None,
    rows_per_chunk: int,
    skipped: SkipLog | None = None,
) -> Generator[Table, None, None]:
    """A batch, in tables of up to `rows_per_chunk` rows. `file` must be seekable, and stays open.

    What the file's layout is, and how it writes numbers, is settled from its start alone, so a
    row is read the same whatever the size of the chunks.
    """
    with closing(_read(file, features, rows_per_chunk, True, skipped)) as tables:
        yield from (table for table in tables if len(table))


def _read(
    file: BinaryIO,
    features: Sequence[Feature] | None,
    rows_per_chunk: int,
    is_batch: bool,
    skipped: SkipLog | None,
) -> Generator[Table, None, None]:
    """Yields at least one table; the last may be empty."""
    start = file.tell()
    head = file.read(4096)
    file.seek(start)
    for signatures, kind in _OTHER_FORMATS.items():
        if head.startswith(signatures):
            raise InvalidInput(f"The file is {kind}. {_ADVICE}", code="invalid_file")
    if head.startswith(b"PAR1") and not head[4:5].decode("latin-1").isprintable():
        from whyphi.tables.parquet_files import read_parquet

        yield from read_parquet(file, rows_per_chunk)
        return
    if b"\x00" in head:
        raise InvalidInput(
            f"The file has NUL bytes, so it is not text. {_ADVICE}", code="invalid_file"
        )

    if _WRAPPED.match(head):
        raise InvalidInput(
            "The file starts with a code fence or a comment. Remove it.", code="invalid_file"
        )

    from whyphi.tables.csv_files import read_csv
    from whyphi.tables.json_files import read_json

    read = read_json if _JSON_START.match(head) else partial(read_csv, is_batch=is_batch)
    text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
    try:
        yield from read(text, features or (), rows_per_chunk, skipped or SkipLog())
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InvalidInput(
            f"The file is not UTF-8 text, near {near!r}. {_ADVICE}", code="invalid_file"
        ) from error
    finally:
        if not file.closed:
            text.detach()
