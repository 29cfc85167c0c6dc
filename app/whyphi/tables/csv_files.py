"""CSV files, as people and spreadsheets save them."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from whyphi.schemas.errors import InvalidInput
from whyphi.tables.columns import Written
from whyphi.tables.csv_layout import Cells, Layout, find_layout, first_label, is_blank, split_rows
from whyphi.tables.lines import bounded_lines
from whyphi.tables.spelling import quote
from whyphi.tables.table import Table, check_size, named_table

_HEAD_CHARACTERS = 256_000
_HEAD_LINES = 20
# Python's strings take several times the room of Arrow's, so only this many exist at once.
_BLOCK_CELLS = 100_000


def read_csv(
    text: TextIO, names: Sequence[str], rows_per_chunk: int, *, is_batch: bool
) -> Iterator[Table]:
    lines = bounded_lines(text)
    head = _head(lines)
    layout = find_layout(head, names)
    if is_batch:  # its results are joined to it by position, and pandas counts ",,," as a row
        layout = layout._replace(keeps_empty_rows=True)
    rows = _data_rows(split_rows(chain(head, lines), layout.separator, layout.spaced), layout)
    while True:
        table = _table(islice(rows, rows_per_chunk), layout)
        yield table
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


def _data_rows(reader: Any, layout: Layout) -> Iterator[Cells]:
    """Rows of exactly the layout's width, without blank rows or repeats of the header."""
    width, header = layout.width, layout.header
    repeated = header if header and width > 1 and not header[-1].isdecimal() else None
    empty_rows = 0
    last: Cells = []
    try:
        for row in islice(reader, layout.skipped, None):
            if not (row and row[0].strip()) and is_blank(row):
                empty_rows += layout.keeps_empty_rows and len(row) >= width
                continue
            if len(row) != width:
                row = _fit_width(row, width, reader.line_num)
            if empty_rows:
                yield from ([""] * width for _ in range(empty_rows))
                empty_rows = 0
            if row != repeated:
                last = row
                yield row
    except csv.Error as error:
        raise InvalidInput(
            f"Line {reader.line_num} of the CSV file can't be read: {error}. "
            "Look for a quotation mark that isn't closed, there or above.",
            code="invalid_file",
        ) from error
    # A run of empty rows at the end is a spreadsheet's padding.
    if empty_rows == 1 or width == 1:
        yield from ([""] * width for _ in range(empty_rows))
    _refuse_totals(last, layout)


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


def _refuse_totals(last: Cells, layout: Layout) -> None:
    """A row of totals would pass for data if its label is in a column that the model ignores."""
    label = first_label(last)
    if label in layout.totals:
        raise InvalidInput(
            f"The last row of the CSV file starts with {quote(label)}, so it looks like a summary "
            "of the others. Remove it; or, if it is data, move it up.",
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
