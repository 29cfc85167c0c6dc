"""CSV files, as people and spreadsheets save them."""

import csv
from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.tables.columns import Written
from whyphi.tables.csv_layout import (
    Cells,
    Layout,
    find_layout,
    first_label,
    is_blank,
    is_spacer,
    split_rows,
)
from whyphi.tables.lines import SkipLog, bounded_lines
from whyphi.tables.raw import Table, check_size, named_table
from whyphi.tables.spelling import quote

_HEAD_CHARACTERS = 256_000
_HEAD_LINES = 20
# Python's strings take several times the room of Arrow's, so only this many exist at once.
_BLOCK_CELLS = 100_000


def read_csv(
    text: TextIO,
    features: Sequence[Feature],
    rows_per_chunk: int,
    skipped: SkipLog,
    *,
    is_batch: bool,
) -> Iterator[Table]:
    lines = bounded_lines(text)
    head = _head(lines)
    layout = find_layout(head, features)
    reader = split_rows(chain(head, lines), layout.separator, layout.spaced)
    starts = array("q")  # the lines of the rows that are read but not yet in a table
    rows = _data_rows(reader, layout, is_batch, starts, skipped)
    while True:
        table = _table(islice(rows, rows_per_chunk), layout)
        yield replace(table, lines=starts[: len(table)])
        del starts[: len(table)]
        if len(table) < rows_per_chunk:
            return


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if size > _HEAD_CHARACTERS and len(head) >= _HEAD_LINES:
            break
    return head


def _data_rows(
    reader: Any, layout: Layout, is_batch: bool, starts: MutableSequence[int], skipped: SkipLog
) -> Iterator[Cells]:
    """Rows of exactly the layout's width. Adds each one's first line to `starts`."""
    width, header = layout.width, layout.header
    repeated = header if header and width > 1 and not header[-1].isdecimal() else None
    empty = [""] * width
    held = array("q")  # the lines of empty rows, which are padding if no other row follows
    last: Cells = []
    last_line = end = 0
    try:
        for place, row in enumerate(reader):
            line, end = end + 1, reader.line_num
            if place < layout.skipped:
                if header is None or place < layout.skipped - 1:
                    skipped.add(line, end, "blank" if is_blank(row) else "title")
                continue
            if is_spacer(row):
                if len(row) < width and is_blank(row):
                    skipped.add(line, end, "blank")
                    continue
                # A batch's results are joined to it by position, and pandas counts these as rows.
                if not (is_batch or layout.has_such_gaps(row)):
                    skipped.add(line, end, "no_values")
                    continue
                if is_blank(row):
                    held.append(line)
                    continue
            if end > line:
                _refuse_joined_rows(row, layout, line)
            if len(row) != width:
                row = _fit_width(row, width, line)
            if held:
                starts.extend(held)
                yield from repeat(empty, len(held))
                del held[:]
            if row == repeated:
                skipped.add(line, end, "repeated_header")
                continue
            last, last_line = row, line
            starts.append(line)
            yield row
    except csv.Error as error:
        raise InvalidInput(
            f"Line {end + 1} of the CSV file can't be read: {error}. "
            "Look for a quotation mark that isn't closed, there or above.",
            code="invalid_file",
        ) from error
    if len(held) == 1 or width == 1:
        starts.extend(held)
        yield from repeat(empty, len(held))
    else:
        for line in held:
            skipped.add(line, line, "no_values")
    _refuse_footer(last, last_line, layout)


def _refuse_joined_rows(row: Cells, layout: Layout, line: int) -> None:
    """Two stray quotation marks, such as ditto marks, make one cell of the rows between them."""
    parts = layout.separator.join(row).splitlines()
    if layout.width > 2 and all(part.count(layout.separator) == layout.width - 1 for part in parts):
        raise InvalidInput(
            f"Line {line} of the CSV file opens a quotation mark that takes in the rows below it. "
            "Remove the mark; or, if that is one value, remove its line breaks.",
            code="invalid_file",
        )


def _fit_width(row: Cells, width: int, line: int) -> Cells:
    if len(row) > width and is_blank(row[width:]):
        return row[:width]
    cause = (
        "Put quotation marks round values that contain the separator."
        if len(row) > width
        else "Give every row all its cells, and remove any notes below the table."
    )
    raise InvalidInput(
        f"Line {line} of the CSV file, which starts with {quote(row[0])}, doesn't have the table's "
        f"{width} cells but {len(row)}. {cause}",
        code="invalid_file",
    )


def _refuse_footer(last: Cells, line: int, layout: Layout) -> None:
    """Totals or a note would pass for data if their words are in an ignored or a text column."""
    if first_label(last) in layout.totals:
        kind = "a summary of the others"
    elif layout.is_note(last):
        kind = "a note"
    else:
        return
    raise InvalidInput(
        f"Line {line}, the last row of the CSV file, starts with {quote(first_label(last))}, so it "
        f"looks like {kind}. Remove it; or, if it is data, move it up.",
        code="invalid_file",
    )


def _table(rows: Iterator[Cells], layout: Layout) -> Table:
    width = layout.width
    blocks = [pa.array([], pa.large_string())]
    n_rows = 0
    while cells := list(chain.from_iterable(islice(rows, _BLOCK_CELLS // width))):
        n_rows += len(cells) // width
        check_size(n_rows, width)
        blocks.append(pa.array(cells, pa.large_string()))
    texts = pa.concat_arrays(blocks)
    del blocks
    data = [
        Written(texts.take(np.arange(place, len(texts), width)), style)
        for place, style in enumerate(layout.styles)
    ]
    if layout.header is None:
        return Table(None, tuple(data), n_rows)
    return named_table(layout.header, data, n_rows)
