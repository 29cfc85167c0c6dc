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
from whyphi.schemas.signature import Feature
from whyphi.tables.raw import check_size, counts_from_zero
from whyphi.tables.spelling import (
    NumberStyle,
    fold_name,
    is_gap,
    is_number,
    proven_marks,
    quote,
    spell,
)

# On a tie the first wins: "1,5;2,5" has commas too, but not between its columns.
_SEPARATORS = "\t;|, "
_ROWS_FOR_SEPARATOR = 200
_MAX_TITLE_ROWS = 50
_ROWS_FOR_PROOF = 10
_CODE = re.compile(r"0[0-9]")
_BAD_NUMBER = re.compile(r"\W*\d|[+-]?inf(inity)?$|#.*[!?]$", re.IGNORECASE)
_TOTALS = frozenset({"total", "totals", "grand total", "subtotal", "sum", "average", "mean"})
_DASHES_AND_SPACES = "-\N{EN DASH}\N{EM DASH} \t\N{NO-BREAK SPACE}"
# What a note has and an id or a label seldom does: a colon, a leading mark, or a second word.
_SIGNS_OF_A_NOTE = (re.compile(r":"), re.compile(r"^[#*(]"), re.compile(r"\S\s+\S"))

Cells = list[str]


class Layout(NamedTuple):
    separator: str
    spaced: bool
    skipped: int  # rows before the first row of data
    header: Cells | None
    width: int
    styles: list[NumberStyle]
    gaps: list[set[str]]  # each column's empty cells and dashes, in rows that have values
    totals: frozenset[str]  # the labels that mark a last row as a summary of the others
    first_cells: frozenset[str]  # what is known to be data in the first column

    def has_such_gaps(self, row: Cells) -> bool:
        """Whether every column has this row's gap in other rows too, so that it may be data."""
        return self.width == 1 or all(map(contains, self.gaps, map(str.strip, row)))

    def is_note(self, row: Cells) -> bool:
        """Whether the row has only a first cell, and that is prose where the others aren't."""
        return (len(row) > 1 and is_blank(row[1:]) and not is_number(row[0])) and any(
            sign.search(row[0]) and not any(map(sign.search, self.first_cells))
            for sign in _SIGNS_OF_A_NOTE
        )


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


def is_spacer(row: Cells) -> bool:
    """Whether the row has only empty cells and dashes, as a rule or a row without units has."""
    return not (row and row[0].strip().strip(_DASHES_AND_SPACES)) and all(map(_is_dash, row))


def _is_dash(cell: str) -> bool:
    return not cell.strip().strip(_DASHES_AND_SPACES)


def find_layout(lines: Sequence[str], features: Sequence[Feature]) -> Layout:
    """Find a file's layout from its first lines, helped by the model's `features` if known."""
    wanted = frozenset(fold_name(feature.name) for feature in features)
    labels = frozenset(spell(label).strip() for each in features for label in each.categories)
    separator = max(_SEPARATORS, key=lambda candidate: _fit(lines, candidate, wanted))
    rows = _sample(lines, separator, len(lines))
    if all(map(is_blank, rows)):
        raise InvalidInput("The file is empty.", code="invalid_file")
    check_size(0, max(map(len, rows)))
    first = _first_row(rows, wanted)
    has_header = _is_header(rows, first, wanted, labels)
    if first and has_header:
        _refuse_data_above(rows, first, labels)
    elif first:
        first, has_header = _start_of_data(rows, first, wanted, labels)
    below = [row for row in rows[first + has_header :] if not is_blank(row)]
    header = _names(rows[first], below, separator, wanted) if has_header else None
    width = len(header) if header else _used_width(below)
    filled = [row for row in below if not is_spacer(row)]
    columns = [[row[place] for row in filled if place < len(row)] for place in range(width)]
    return Layout(
        separator,
        _is_spaced(lines, separator),
        first + has_header,
        header,
        width,
        _styles(columns, separator),
        [{cell.strip() for cell in set(column) if _is_dash(cell)} for column in columns],
        _TOTALS.difference(map(first_label, below[:-1]), map(fold_name, labels)),
        labels.union(row[0] for row in below if not is_blank(row[1:])),
    )


class _Columns:
    """What some rows of data hold in each column, to judge whether another row is one of them."""

    def __init__(self, rows: list[Cells], labels: frozenset[str]) -> None:
        rows = [row for row in rows if not is_blank(row)]
        self.width = _used_width(rows) if rows else 0
        self._labels = labels
        self._cells = {
            place: {
                row[place].strip() for row in rows if place < len(row) and not is_gap(row[place])
            }
            for place in range(self.width)
        }
        self._of_numbers = {
            place for place, cells in self._cells.items() if _are_numbers(list(cells))
        }

    def fits(self, row: Cells) -> list[bool | None]:
        """For each value: whether it is like its column's. None for text that is new there."""
        return [
            self._fits(cell.strip(), place) for place, cell in enumerate(row) if not is_gap(cell)
        ]

    def _fits(self, cell: str, place: int) -> bool | None:
        seen = self._cells.get(place, set())
        if place in self._of_numbers:
            return is_number(cell)
        return cell in seen or cell in self._labels or (not seen and is_number(cell)) or None


def _start_of_data(
    rows: list[Cells], full: int, wanted: frozenset[str], labels: frozenset[str]
) -> tuple[int, bool]:
    """The place of the table's first row, and whether that is a header.

    `full` is the first row without gaps, and is data. Above it may be titles, rows with gaps, or a
    header with some names left out.
    """
    columns = _Columns(rows[full:], labels)
    start = full
    for place in reversed(range(full)):
        row, fits = rows[place], columns.fits(rows[place])
        is_wide = len(row) >= columns.width
        if is_blank(row) and not is_wide:
            continue
        if all(fits) or (is_wide and True in fits and False not in fits):
            start = place
        elif (False in fits or _matches(row, wanted)) and _could_name(row, rows[full]):
            _refuse_data_above(rows, place, labels)
            return place, True
        elif is_wide and (False not in fits or any(map(str.isdecimal, first_label(row)[:2]))):
            raise InvalidInput(
                f"Line {_line_of(rows, place)} of the CSV file, which starts with "
                f"{quote(first_label(row))}, could be a title or a row with gaps. Remove a title; "
                "above a row, put a header with the columns' names.",
                code="invalid_file",
            )
        else:
            _refuse_data_above(rows, place, labels)
            # Empty rows between a title and its table are spacing.
            return next(at for at in range(start, full + 1) if not is_blank(rows[at])), False
    return start, False


def _refuse_data_above(rows: list[Cells], heading: int, labels: frozenset[str]) -> None:
    """Sorting or joining files leaves rows above the header, where they would pass for titles."""
    columns = _Columns(rows[heading + 1 :], labels)
    for place, row in enumerate(rows[:heading]):
        fits = columns.fits(row)
        is_like_data = all(fits) or (False not in fits and 2 * len(fits) > columns.width)
        if len(row) >= columns.width and True in fits and is_like_data:
            raise InvalidInput(
                f"Line {_line_of(rows, place)} of the CSV file looks like a row of data, but is "
                f"above the heading on line {_line_of(rows, heading)}. Move or remove it.",
                code="invalid_file",
            )


def _line_of(rows: list[Cells], place: int) -> int:
    """A quoted cell may have line breaks."""
    return 1 + place + sum(cell.count("\n") for row in rows[:place] for cell in row)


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
    widest = max(map(len, body[len(body) // 2 :]))
    fullest = max(_filled(row) for row in body if len(row) <= widest)
    for place in top:
        row = rows[place]
        is_data = len(row) >= used and all(is_number(cell) or is_gap(cell) for cell in row)
        # A header names every column but an index, which is the first.
        unnamed = not row[0].strip() or len(row) == used - 1 > 1
        if is_data or _filled(row) + unnamed >= fullest:
            return place
    return filled[0]


def _is_header(
    rows: list[Cells], first: int, wanted: frozenset[str], labels: frozenset[str]
) -> bool:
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
    indexed = are_distinct and len(cells) == len(row) - 1 and not row[0] and _is_index(columns[0])
    if any(cell.endswith(".0") for column in pointed for cell in column) or (
        indexed and _is_series(columns[0])
    ):
        return True
    is_series = _is_series(cells) and below and not _is_series(below[0])
    if counts_from_zero(cells) or is_series or pointed or indexed:
        raise InvalidInput(
            f"Line {_line_of(rows, first)} ({', '.join(cells[:3])}, ...) could be column names or "
            "data. Give the columns names that aren't numbers, or save the table as Parquet.",
            code="invalid_file",
        )
    above_numbers = [
        cell for cell, column in zip(row, columns, strict=True) if _are_numbers(column)
    ]
    if _are_numbers(above_numbers):
        return False
    if _matches(row, wanted):
        return True
    words = [cell for cell in above_numbers if not (is_gap(cell) or is_number(cell))]
    fits = _Columns([other for other in below if other != row], labels).fits(row)
    if words and any(map(is_number, above_numbers)):
        # Some names are numbers, as in "id,2019,2020", or else this is a row with a bad cell.
        has_label = fits.count(True) > sum(map(is_number, cells))
        return not (wanted or has_label or all(map(_BAD_NUMBER.match, words)))
    if not is_blank(above_numbers):
        return not all(map(is_gap, above_numbers))
    # No column of numbers settles it. Names are seldom numbers, or labels of their own columns.
    return not any(map(is_number, cells)) and 2 * fits.count(True) <= len(fits)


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
