"""What the start of a CSV file shows: its separator, its header and how it writes numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from operator import contains
from typing import Any, NamedTuple

from whyphi.schemas.errors import InvalidInput
from whyphi.tables.spelling import NumberStyle, fold_name, is_gap, is_number, proven_marks
from whyphi.tables.table import check_size, counts_from_zero

# On a tie the first wins: "1,5;2,5" has commas too, but not between its columns.
_SEPARATORS = "\t;|, "
_ROWS_FOR_SEPARATOR = 200
_MAX_TITLE_ROWS = 50
_ROWS_FOR_PROOF = 10
_CODE = re.compile(r"0[0-9]")
_TOTALS = frozenset({"total", "totals", "grand total", "sum"})

Cells = list[str]


class Layout(NamedTuple):
    separator: str
    spaced: bool
    skipped: int  # rows before the first row of data
    header: Cells | None
    width: int
    styles: list[NumberStyle]
    keeps_empty_rows: bool  # whether ",,," is a row of gaps rather than a blank row
    totals: frozenset[str]  # the labels that mark a last row as a summary of the others


def split_rows(lines: Iterable[str], separator: str, spaced: bool, *, strict: bool = True) -> Any:
    """A `csv.reader`. With `spaced`, it skips the spaces that follow a separator."""
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=strict)


def _is_spaced(lines: Sequence[str], separator: str) -> bool:
    """Spaces are kept where they can be, since " a" and "a" may both be categories."""
    return separator == " " or any(f'{separator} "' in line for line in lines)


def first_label(row: Cells) -> str:
    return fold_name(next((cell for cell in row if cell.strip()), "")).rstrip(":")


def is_blank(row: Cells) -> bool:
    return not any(map(str.strip, row))


def find_layout(lines: Sequence[str], names: Sequence[str]) -> Layout:
    """`names` are those of the model's features, if they are known."""
    wanted = frozenset(map(fold_name, names))
    separator = max(_SEPARATORS, key=lambda candidate: _fit(lines, candidate, wanted))
    rows = _sample(lines, separator, len(lines))
    if all(map(is_blank, rows)):
        raise InvalidInput("The file is empty.", code="invalid_file")
    check_size(0, max(map(len, rows)))
    first = _first_row(rows, wanted)
    has_header = _is_header(rows, first, wanted)
    # Data never follows a title directly: that was a header with some names left out.
    if not has_header and first and _could_name(rows[first - 1], rows[first]):
        first, has_header = first - 1, True
    below = [row for row in rows[first + has_header :] if not is_blank(row)]
    header = _names(rows[first], below, separator, wanted) if has_header else None
    width = len(header) if header else _used_width(below)
    columns = [[row[place] for row in below if place < len(row)] for place in range(width)]
    return Layout(
        separator,
        _is_spaced(lines, separator),
        first + has_header,
        header,
        width,
        _styles(columns, separator),
        width == 1 or all("" in column for column in columns),
        _TOTALS.difference(map(first_label, below[:-1])),
    )


def _sample(lines: Sequence[str], separator: str, count: int) -> list[Cells]:
    rows: list[Cells] = []
    reader = split_rows(lines, separator, _is_spaced(lines, separator), strict=False)
    # A wrong separator can make one endless cell. With the right one, the reader reports it.
    with suppress(csv.Error):
        rows.extend(islice(reader, count))
    return rows


def _fit(lines: Sequence[str], separator: str, wanted: frozenset[str]) -> tuple[int, int]:
    """How many features the best header names, and how many rows have the usual width."""
    rows = [row for row in _sample(lines, separator, _ROWS_FOR_SEPARATOR) if not is_blank(row)]
    if not rows:
        return 0, 0
    header = max(rows[:_MAX_TITLE_ROWS], key=lambda row: _matches(row, wanted))
    if named := _matches(header, wanted):
        return named, sum(len(row) == len(header) for row in rows)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    count = max(widths.values(), default=0)
    is_usual = len(rows[-1]) > 1 or 2 * count > len(rows)
    if separator == " ":
        is_usual = 2 * count > len(rows) and all(is_number(c) or is_gap(c) for c in rows[-1])
    return 0, count if is_usual else 0


def _matches(row: Cells, wanted: frozenset[str]) -> int:
    return len(wanted.intersection(fold_name(cell.lstrip("#")) for cell in row)) if wanted else 0


def _filled(row: Cells) -> int:
    return sum(1 for cell in row if cell.strip())


def _used_width(rows: Iterable[Cells]) -> int:
    return max(place + 1 for row in rows for place, cell in enumerate(row) if cell.strip())


def _first_row(rows: list[Cells], wanted: frozenset[str]) -> int:
    """The place of the header, or of the first row of data if there is none: titles come before."""
    filled = [place for place, row in enumerate(rows) if not is_blank(row)]
    top = filled[:_MAX_TITLE_ROWS]
    best = max(top, key=lambda place: _matches(rows[place], wanted))
    if 2 * _matches(rows[best], wanted) > len(wanted):
        return best
    body = [rows[place] for place in filled[:_ROWS_FOR_SEPARATOR]]
    used = _used_width(body[len(body) // 2 :])
    fullest = max(map(_filled, body[len(body) // 2 :]))
    for place in top:
        row = rows[place]
        is_data = len(row) >= used and all(is_number(cell) or is_gap(cell) for cell in row)
        # A header names every column but an index, which is the first.
        unnamed = not row[0].strip() or len(row) == used - 1 > 1
        if is_data or _filled(row) + unnamed >= fullest:
            return place
    return filled[0]


def _is_header(rows: list[Cells], first: int, wanted: frozenset[str]) -> bool:
    row = rows[first]
    below = [other for other in rows[first + 1 :][:_ROWS_FOR_SEPARATOR] if not is_blank(other)]
    cells = [cell.strip() for cell in row if cell.strip()]
    columns = [[other[place] for other in below if place < len(other)] for place in range(len(row))]
    if 2 * _matches(row, wanted) > len(wanted):
        return True
    if counts_from_zero(cells) and not all(map(contains, columns, row)):
        return True
    # pandas writes names that are numbers without a point, and above an index it writes nothing.
    are_distinct = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells) > 1
    pointed = [column for column in columns if are_distinct and _are_fractions(column)]
    if any(cell.endswith(".0") for column in pointed for cell in column) or (
        are_distinct and len(cells) == len(row) - 1 and not row[0] and _is_index(columns[0])
    ):
        return True
    is_series = _is_series(cells) and below and not _is_series(below[0])
    if counts_from_zero(cells) or is_series or pointed:
        raise InvalidInput(
            f"The first row ({', '.join(cells[:3])}, ...) could be column names or data. "
            "Give the columns names that aren't numbers, or save the table as Parquet.",
            code="invalid_file",
        )
    above_numbers = [
        cell for cell, column in zip(row, columns, strict=True) if _are_numbers(column)
    ]
    return not _are_numbers(above_numbers or row)


def _are_fractions(column: Cells) -> bool:
    filled = [cell for cell in column if cell]
    return len(filled) >= _ROWS_FOR_PROOF and all("." in c and is_number(c) for c in filled)


def _is_index(column: Cells) -> bool:
    return all(map(str.isdecimal, column)) and len(set(column)) == len(column) >= _ROWS_FOR_PROOF


def _could_name(above: Cells, row: Cells) -> bool:
    return _filled(above) > 1 and len(above) >= len(row) - 1


def _is_series(cells: Cells) -> bool:
    """Whether these are evenly spaced whole numbers, as years or wavelengths in a header are."""
    if len(cells) < 3 or not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return False
    steps = {int(right) - int(left) for left, right in pairwise(cells)}
    return len(steps) == 1 and steps.pop() > 0


def _are_numbers(cells: Cells) -> bool:
    """A code such as 007 doesn't count."""
    written = [cell for cell in set(cells) if not is_gap(cell)]
    return bool(written) and all(is_number(cell) and not _CODE.match(cell) for cell in written)


def _names(row: Cells, below: list[Cells], separator: str, wanted: frozenset[str]) -> Cells:
    names = [cell.strip() for cell in row]
    # numpy.savetxt writes its header as a comment.
    if (names[0] == "#" and separator == " ") or (
        names[0].startswith("# ") and fold_name(names[0][2:]) in wanted
    ):
        names = [names[0][2:], *names[1:]] if names[0][2:] else names[1:]
    while not names[-1] and all(is_blank(other[len(names) - 1 :]) for other in below):
        names.pop()
    # R's write.table leaves out the cell above its row names. Where commas are the separator, an
    # extra cell more probably comes from an unquoted decimal comma, which the reader reports.
    if separator != "," and below and all(len(other) == len(row) + 1 for other in below):
        has_last = any(other[-1].strip() for other in below)
        if has_last and len({other[0] for other in below}) == len(below):
            names.insert(0, "")
    return names


def _styles(columns: list[Cells], separator: str) -> list[NumberStyle]:
    """What a column's own numbers prove comes first; then what the file's other numbers do."""
    proofs = [proven_marks(set(column)) for column in columns]
    in_file = {
        mark
        for column, (decimal, _) in zip(columns, proofs, strict=True)
        if decimal and _are_numbers(column)
        for mark in decimal
    }
    if separator == "," or in_file == {"."} or (not in_file and separator != ";"):
        usual = "."
    else:
        usual = "," if in_file == {","} else ""
    return [_style(decimal, thousands, usual) for decimal, thousands in proofs]


def _style(decimal: set[str], thousands: set[str], usual: str) -> NumberStyle:
    if len(decimal) > 1 or len(thousands) > 1 or decimal & thousands:
        return NumberStyle("", "")
    grouping = "".join(thousands)
    return NumberStyle("".join(decimal) or (usual if usual != grouping else ""), grouping)
