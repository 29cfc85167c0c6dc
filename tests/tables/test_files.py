import gzip
import io
import json
import pickle
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from whyphi.schemas.errors import InvalidInput, TooLarge
from whyphi.schemas.signature import Feature
from whyphi.tables.files import read_chunks, read_table
from whyphi.tables.parser import RowParser

FEATURES = [
    Feature(name="salary"),
    Feature(name="debt ratio"),
    Feature(name="home", type="category", categories=("Zürich, flat", "NA", "None", "007")),
    Feature(name="grade", type="category", categories=(1, 2, 3)),
    Feature(name="owner"),
]
ROWS = [
    [41000, 0.25, "Zürich, flat", 1, True],
    [52000, 1.125, "NA", 2, False],
    [-1250, None, "None", None, True],
    [830, 1234.5, "007", 9, False],
]
PARSER = RowParser(FEATURES)
FRAME = pd.DataFrame(ROWS, columns=[feature.name for feature in FEATURES])
CSV = FRAME.to_csv(index=False)
HEADER, BODY = CSV.split("\n", 1)
LINES = FRAME.to_json(orient="records", lines=True)


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def encoded(data):
    return data.encode() if isinstance(data, str) else data


def read(data, features, *, with_names=True):
    parser = RowParser(features)
    table = read_table(encoded(data), features if with_names else None)
    return parser.cells(parser.parse_whole(table))


def numbers(*names):
    return [Feature(name=name) for name in names]


SAVED_AS = {
    "csv": CSV,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "carriage returns": CSV.replace("\n", "\r"),
    "no last newline": CSV.strip(),
    "blank rows": "\n" + CSV.replace("\n", "\n\n  \n") + ",,,,\n,,,,\n",
    "title": "Applicants\n\n" + CSV,
    "padded title": "Applicants,,,,\nExported,2026,,,\n" + CSV,
    "separator line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "header case": HEADER.upper().replace(" ", "_").replace(",", " , ") + "\n" + BODY,
    "spaces": CSV.replace(",", ", ").replace(",  flat", ", flat"),
    "index": FRAME.to_csv(),
    "index saved twice": FRAME.to_csv().replace(",salary", "Unnamed: 0,salary"),
    "row names": FRAME.to_csv(sep="\t", index_label=False),
    "trailing separators": CSV.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "repeated header": CSV.replace("\n830", f"\n{HEADER}\n830"),
    "no header": BODY,
    "spelt gaps": FRAME.to_csv(index=False, na_rep="#N/A"),
    "yes and no": CSV.replace("True", "Yes").replace("False", "no"),
    "separate accents": unicodedata.normalize("NFD", CSV),
    "json lines": LINES,
    "untidy json lines": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "wrapped json": json.dumps({"rows": json.loads(FRAME.to_json(orient="records"))}, indent=1),
    "json columns": json.dumps(FRAME.to_dict("list")),
    **{
        f"json {orient}": FRAME.to_json(orient=orient)
        for orient in ("records", "columns", "index", "split", "values")
    },
    "parquet": FRAME.to_parquet(),
    "parquet with an index": FRAME.set_index(pd.Index([9, 4, 7, 1], name="id")).to_parquet(),
    "parquet row groups": FRAME.convert_dtypes().to_parquet(row_group_size=3),
    "parquet categories": FRAME.astype({"home": "category"}).to_parquet(row_group_size=1),
    "parquet ordered categories": FRAME.astype(
        {"home": pd.CategoricalDtype(ordered=True)}
    ).to_parquet(row_group_size=3),
    "delta-coded parquet": FRAME.to_parquet(
        use_dictionary=False, column_encoding={"home": "DELTA_BYTE_ARRAY"}
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved_or_is_chunked(form):
    data = encoded(SAVED_AS[form])
    table = pickle.loads(pickle.dumps(read_table(data)))
    assert (table.n_columns, len(table)) == (5, 4)
    assert PARSER.cells(PARSER.parse_whole(table)) == ROWS
    for size in (1, 2, 3):
        file = io.BytesIO(data)
        chunks = list(read_chunks(file, FEATURES, size))
        assert {len(chunk) for chunk in chunks[:-1]} == {size}
        parsed = [PARSER.parse_table(chunk) for chunk in chunks]
        assert [row for each in parsed for row in PARSER.cells(each.rows)] == ROWS
        assert not any(each.errors for each in parsed)
        assert not file.closed


@pytest.mark.parametrize("form", ["csv", "decimal commas", "json lines", "parquet"])
def test_text_columns_are_those_that_hold_text(form):
    assert read_table(encoded(SAVED_AS[form])).text_columns() == {2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"1,234",1\n"1,234,567.5",2', [1234, 1234567.5]),
        ("a;b\n1.234;1\n1.234,5;2", [1234, 1234.5]),
        ("a;b\n1,234;0,5\n2;1", [1.234, 2]),
        ("a;b\n1.234;0.5\n2;1", [1.234, 2]),
        ("a;b\n1\u00a0234,5;1\n1'000;2", [1234.5, 1000]),
        ("a,b\n1.234,1\n\u22121e3,2", [1.234, -1000]),
        ("a,b\n?,1\n-,2\nNULL,3\n nan ,4", [None] * 4),
        ("a\n1,5\n2,5", [1.5, 2.5]),
        ('a\n1\n""\n\n2', [1, None, 2]),
    ],
)
def test_numbers_are_read_as_the_file_shows_them_to_be_meant(text, expected):
    assert read(text, numbers("a")) == [[value] for value in expected]


@pytest.mark.parametrize(
    "text",
    [
        'a,b\n"1,234",2.5',
        "a;b\n1,234;2",
        "a;b\n1.234;2\n850;3",
        "a;b\n1.234;0,5",
        "a;b\n1,234;2\n0,5;1\n0.5;1",
        '[{"a": "1,234"}]',
    ],
)
def test_an_ambiguous_number_is_refused(text):
    with pytest.raises(InvalidInput, match=r"Row 1.*column a: '1.234' is ambiguous"):
        read(text, numbers("a"))


@pytest.mark.parametrize("cell", ["12%", "$5", "1_000", "0x10", "inf", "1e999", "2026-01-02"])
def test_what_is_not_a_number_is_a_bad_row(cell):
    parsed = RowParser(numbers("a", "b")).parse_table(read_table(f"a,b\n1,2\n{cell},2".encode()))
    assert {row: error.code for row, error in parsed.errors.items()} == {1: "invalid_value"}


def test_a_spelt_gap_is_a_category_only_if_the_model_has_it():
    home = Feature(name="home", type="category", categories=("None", " a", "a"))
    note = Feature(name="note", type="text")
    assert read("home,note\nNone,NA\nNA,\n a,007\na,x", [home, note]) == [
        ["None", "NA"],
        [None, None],
        [" a", "007"],
        ["a", "x"],
    ]


def test_separators_alone_are_blank_in_a_background_and_a_row_in_a_batch():
    data = CSV.replace("\n", "\n,,,,\n").encode()
    assert PARSER.cells(PARSER.parse_whole(read_table(data))) == ROWS
    [batch] = read_chunks(io.BytesIO(data), FEATURES, 100)
    assert len(batch) == len(pd.read_csv(io.BytesIO(data))) == 9
    assert PARSER.cells(PARSER.parse_table(batch).rows)[1::2] == ROWS


@pytest.mark.parametrize("index", [True, False])
def test_names_that_are_numbers_are_not_read_as_a_row(index):
    frame = pd.DataFrame({10: np.arange(12) / 4, 3: np.arange(12), 7: np.ones(12, int)})
    table = read_table(frame.to_csv(index=index).encode())
    assert (table.columns, len(table)) == (("10", "3", "7"), 12)


def test_an_empty_row_is_data_where_every_column_has_gaps():
    assert read("a,b\n1,\n,\n,2\n,\n,\n", numbers("a", "b")) == [[1, None], [None, None], [None, 2]]


@pytest.mark.parametrize("save", ["pandas", "pandas without an index", "numpy", "numpy commas"])
def test_a_bare_array_keeps_every_row_and_gains_no_column(save):
    array = np.random.default_rng(0).normal(size=(5, 3))
    file = io.BytesIO()
    if save.startswith("numpy"):
        np.savetxt(file, array, delimiter="," if "commas" in save else " ")
    else:
        pd.DataFrame(array).to_csv(file, index=save == "pandas")
    table = read_table(file.getvalue())
    assert table.columns is None
    assert read(file.getvalue(), numbers("x0", "x1", "x2")) == array.tolist()


def test_a_model_that_was_fitted_on_the_index_still_finds_it():
    assert read(",a\n7,1\n8,2", numbers("Unnamed: 0", "a"), with_names=False) == [[7, 1], [8, 2]]


def test_a_header_with_unnamed_columns_is_not_taken_for_a_title():
    assert read_table(b",,b,a\n1,5,3,4\n2,6,5,9").columns == ("b", "a")


def test_ids_are_as_written():
    long = 2**60 + 1
    assert read_table(b"id,a\n007,1\nNA,1\n,1\n1e3,1").labels("ID") == ["007", "NA", None, "1e3"]
    for data in (
        json.dumps([{"id": long}, {"id": None}, {"id": 5}]).encode(),
        parquet(pa.table({"id": [long, None, 5]})),
        parquet(pa.table({"id": pa.array([long, None, 5], pa.decimal128(38, 0))})),
    ):
        assert read_table(data).labels("id") == [str(long), None, "5"]


def test_a_misspelt_key_costs_only_its_row_in_any_chunking():
    data = b'{"a": 1}\n{"aa": 2}\n{"a": 3}\n{"a": [4]}'
    parser = RowParser(numbers("a"))
    for size in (1, 4):
        chunks = map(parser.parse_table, read_chunks(io.BytesIO(data), None, size))
        codes = {
            size * number + row: error.code
            for number, chunk in enumerate(chunks)
            for row, error in chunk.errors.items()
        }
        assert codes == {1: "missing_feature", 3: "invalid_value"}


def test_parquet_columns_of_other_types_matter_only_if_they_are_read():
    other = {
        "list": [[1], [2]],
        "time": pa.array([1, None], pa.timestamp("ns", "UTC")),
        "span": pa.array([1, 2], pa.duration("ns")),
        "bytes": [b"\xff", None],
        "nothing": [None, None],
        "id": pa.array([b"a" * 16, None], pa.uuid()),
    }
    data = parquet(pa.table({"a.b": pa.array([1, 2], pa.float32()), **other}))
    assert read(data, numbers("a.b", "nothing")) == [[1, None], [2, None]]
    for name in ("list", "time", "span", "bytes"):
        with pytest.raises(InvalidInput, match=f"Row 1.*column {name}"):
            read(data, numbers(name))


def test_a_large_file_is_read_as_its_chunks_are_asked_for():
    for data in (b"a,b\n" + b"1.5,2\n" * 500_000, b'{"a": 1.5, "b": 2}\n' * 200_000):
        file = io.BytesIO(data)
        assert len(next(read_chunks(file, None, 100))) == 100
        assert file.tell() < len(data) / 5


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "empty"),
        (CSV.encode("utf-16"), "UTF-16"),
        (CSV.encode("latin-1"), "not UTF-8"),
        (gzip.compress(b"a"), "compressed"),
        (pickle.dumps(ROWS), "pickle"),
        (b"PK\x03\x04", "spreadsheet"),
        ("```json\n" + LINES, "code fence"),
        ("a,a\n1,2", "'a' appears 2 times"),
        (parquet(pa.table([[1], [2]], names=["a", "a"])), "'a' appears 2 times"),
        ("a,b\n1,2\n3\n4,5", "Line 3"),
        ("a,b\n1,2\n1,234,5\n4,5", "Line 3"),
        ("a,b\n1,5,2\n2,5,3", "Line 2"),
        ('a,b\n1,"x\n2,y\n', "quotation mark"),
        ("id,a\nx,1\ny,2\nTotal,3", "summary"),
        ("2019,2020,2021\n5,3,8", "names or data"),
        ("0,1\n1,0\n0,1", "names or data"),
        ('[{"a": 1, "a": 2}]', "repeats the key 'a'"),
        ('{"a": 1}\n{"a": ', "Line 2"),
        ('[{"\\ud800": 1}]', "Unicode"),
        pytest.param("[" * 100_000, "nested", id="nested"),
        ("[[1, 2], [3]]", "Row 2"),
        ('{"a": [1], "b": [1, 2]}', "differ in length"),
        (FRAME.to_parquet()[:-20], "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_table(encoded(data))


@pytest.mark.parametrize("form", ["csv", "json records", "json split", "json lines", "parquet"])
def test_a_damaged_file_never_gives_an_error_that_is_not_ours(form):
    generator = np.random.default_rng(0)
    refused = 0
    for _ in range(150):
        data = bytearray(encoded(SAVED_AS[form]))
        for place in generator.integers(len(data), size=2):
            data[place] = generator.choice(list(b'",;\n[]{}:0a \x00\xff'))
        try:
            read(bytes(data), FEATURES)
        except (InvalidInput, TooLarge):
            refused += 1
    assert refused


def test_a_file_past_a_limit_is_refused():
    nothing = pa.nulls(1_000_001, pa.int8())
    for data in (
        parquet(pa.table({"a": nothing})),
        parquet(pa.table({f"x{place}": nothing for place in range(51)})),
        b"a," * 30_000,
        b"a" * 5_000_000,
        b"[" + b"[]," * 4_000_000 + b"[]]",
    ):
        with pytest.raises(TooLarge):
            read_table(data)


def test_long_parquet_columns_of_text_keep_their_order_across_batches():
    ids = [f"c{number}" if number % 7 else None for number in range(30_000)]
    padding = {f"x{place}": pa.nulls(len(ids), pa.int8()) for place in range(100)}
    data = parquet(pa.table({"id": ids, **padding}), row_group_size=17_000)
    chunks = read_chunks(io.BytesIO(data), None, 4000)
    assert [label for chunk in chunks for label in chunk.labels("id")] == ids
