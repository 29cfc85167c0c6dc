"""Which lines of a text file are rows."""

import io
import itertools

import pytest

from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.explanations import SkippedLines
from whyphi.schemas.signature import Feature
from whyphi.tables.files import read_chunks, read_table
from whyphi.tables.lines import SkipLog

FEATURES = [
    Feature(name="home", type="category", categories=("rent", "own", "other")),
    Feature(name="income"),
    Feature(name="age"),
]
HEADER = "home,income,age\n"
BODY = "own,3000,40\nrent,5000,60\nown,7000,28\n"


def batch(text, size=2):
    skipped = SkipLog()
    tables = read_chunks(io.BytesIO(text.encode()), FEATURES, size, skipped)
    return [line for table in tables for line in table.lines], described(skipped)


def background(text):
    """At registration, the model's features are not known yet."""
    skipped = SkipLog()
    return list(read_table(text.encode(), skipped=skipped).lines), described(skipped)


def described(skipped):
    return (data := skipped.as_data()) and SkippedLines(**data).describe()


@pytest.mark.parametrize("read", [batch, background])
@pytest.mark.parametrize("gap", ["", "NA", "-"])
def test_a_first_row_without_a_header_is_a_row_wherever_its_gaps_are(read, gap):
    for cells in itertools.product(("rent", gap), ("1200", gap), ("33", gap)):
        if set(cells) != {gap}:
            row = ",".join(cells) + "\n"
            assert read(row + BODY) == ([1, 2, 3, 4], None), row
            assert read("Applicants\n" + row * 2 + BODY) == ([2, 3, 4, 5, 6], "1 (title)"), row


@pytest.mark.parametrize(
    ("text", "lines", "skipped"),
    [
        ("other,,\n" + BODY, [1, 2, 3, 4], None),
        ("tent,100,\n" + BODY, [1, 2, 3, 4], None),
        (",,\n" + BODY, [1, 2, 3, 4], None),
        (",-,-\n" + BODY, [1, 2, 3, 4], None),
        ("own,3000,40", [1], None),
        ("Applicants,,\n,,\n" + HEADER + BODY, [4, 5, 6], "1 (title), 2 (blank)"),
        (HEADER + BODY + ",,\n", [2, 3, 4, 5], None),
        (HEADER + BODY + ",,\n\n,,\n", [2, 3, 4], "5 (no_values), 6 (blank), 7 (no_values)"),
        (HEADER + '"a\r\nb",1,2\r\n\r\n' + BODY, [2, 5, 6, 7], "4 (blank)"),
        ('\n{"age": 1}\n\n\n{"age": 2}\n{"age": 3}', [2, 5, 6], "1 (blank), 3 to 4 (blank)"),
        ('{"age": 1}\n', [1], None),
    ],
)
def test_each_line_of_a_batch_is_a_row_the_header_or_skipped(text, lines, skipped):
    assert batch(text) == batch(text, 1) == batch(text, 100) == (lines, skipped)


@pytest.mark.parametrize("read", [batch, background])
@pytest.mark.parametrize("row", ["own,about 5,33\n", "tent,#DIV/0!,33\n", "tent,$5,33\n"])
def test_a_first_row_with_a_bad_cell_is_not_a_header(read, row):
    assert read(row + BODY) == ([1, 2, 3, 4], None)
    assert read("rent,,\n" + row + BODY) == ([1, 2, 3, 4, 5], None)


def test_a_header_may_have_some_names_that_are_numbers():
    assert background("id,2019,2021\n1,5,6\n2,7,8\n") == ([2, 3], None)


def test_a_row_of_units_is_not_part_of_a_background():
    assert background(HEADER + ",-,-\n" + BODY) == ([3, 4, 5], "2 (no_values)")
    assert background(HEADER + ",-,-\n,1,-\nown,-,2\n") == ([2, 3, 4], None)


@pytest.mark.parametrize("read", [batch, background])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ntent,,\n" + BODY, "Line 2 .* a title or a row with gaps"),
        ("rent\n" + BODY, "Line 1 .* 3 cells but 1"),
        (HEADER + BODY + "Source: the bank,,\n", "Line 5.* a note"),
        (HEADER + BODY + "Average,5000,43\n", "Line 5.* a summary"),
        (HEADER + BODY + '",1,2\n",3,4\n', "Line 5 .* takes in the rows below"),
        (",71,15\n" + "".join(f"{n * n},5,6\n" for n in range(12)), "Line 1 .* names or data"),
    ],
)
def test_a_line_that_may_or_may_not_be_a_row_stops_the_file(read, text, message):
    with pytest.raises(InvalidInput, match=message):
        read(text)


@pytest.mark.parametrize("row", ["rent,1200,33\n", "rent,,\n"])
def test_a_row_above_the_header_is_not_a_title(row):
    with pytest.raises(InvalidInput, match=r"Line 1 .* above the heading on line 2"):
        batch(row + HEADER + BODY)
