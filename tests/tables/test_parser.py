import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.tables.frames import to_frame
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import as_table

FEATURES = [
    Feature(name="salary"),
    Feature(name="age", accepts_missing=False),
    Feature(name="home", type="category", categories=("rent", "NA", "None", "007")),
    Feature(name="grade", type="category", categories=(1, 2, 7), accepts_unknown=False),
    Feature(name="note", type="text"),
]
PARSER = RowParser(FEATURES)
ROW = {"salary": 41000.5, "age": 30, "home": "NA", "grade": 2, "note": "hello"}
NUMBERS = RowParser([Feature(name="a"), Feature(name="b", accepts_missing=False)])


def records(rows):
    names = [feature.name for feature in FEATURES]
    return [dict(zip(names, row, strict=True)) for row in PARSER.cells(rows)]


def cells(parsed, parser=PARSER):
    assert parsed.errors == {}
    return parser.cells(parsed.rows)


def test_a_row_by_name_in_any_order_or_as_a_list():
    parsed = PARSER.parse([ROW, dict(reversed(ROW.items())), list(ROW.values())])
    assert parsed.rows.values.tolist() == [[41000.5, 30, 1, 1, -1]] * 3
    assert parsed.rows.unseen == ("hello",)
    assert records(parsed.rows) == [ROW] * 3


@pytest.mark.parametrize(
    ("name", "value", "read_as"),
    [
        ("salary", True, 1),
        ("salary", None, None),
        ("grade", 1.0, 1),
        ("grade", "1", 1),
        ("grade", None, None),
        ("home", "007", "007"),
        ("home", "None", "None"),
        ("home", "null", "null"),
    ],
)
def test_values_keep_their_meaning(name, value, read_as):
    [record] = records(PARSER.parse([ROW | {name: value}]).rows)
    assert record == ROW | {name: read_as}
    assert type(record[name]) is type(read_as)


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("salary", "41000", "invalid_value"),
        ("salary", math.inf, "invalid_value"),
        ("salary", math.nan, "invalid_value"),
        ("salary", 1e39, "invalid_value"),
        pytest.param("salary", 10**5000, "invalid_value", id="huge"),
        ("salary", [1], "invalid_value"),
        ("age", None, "missing_value"),
        ("home", 7, "invalid_value"),
        ("home", {}, "invalid_value"),
        ("home", "\ud800", "invalid_value"),
        ("grade", 3, "unknown_category"),
        ("grade", "007", "unknown_category"),
        ("Salary", 1, "unknown_feature"),
    ],
)
def test_a_bad_row_names_its_field_and_costs_only_itself(name, value, code):
    good = ROW | {"note": None}
    parsed = PARSER.parse([good, good | {name: value}, good])
    assert list(parsed.errors) == [1]
    assert parsed.errors[1].code == code
    assert [error.field for error in parsed.errors[1].errors] == [name]
    assert records(parsed.rows)[2] == good


def test_every_bad_field_is_listed_with_the_nearest_name():
    error = PARSER.parse([{"slary": 1, "age": None, "home": "rent", "grade": 5}]).errors[0]
    assert [each.field for each in error.errors] == ["slary", "salary", "age", "grade", "note"]
    assert "Did you mean 'salary'?" in error.detail


def test_the_nearest_category_is_offered():
    home = Feature(name="home", type="category", categories=("rent",), accepts_unknown=False)
    assert "Did you mean 'rent'?" in RowParser([home]).parse([["Rent"]]).errors[0].detail


def test_unseen_labels_continue_the_backgrounds_and_never_leak_between_calls():
    parser = RowParser(FEATURES, ("boat",))

    def parse(note):
        return parser.parse([ROW | {"home": "boat", "note": note}]).rows

    with ThreadPoolExecutor(4) as pool:
        for note, rows in zip("abcdefgh", pool.map(parse, "abcdefgh"), strict=True):
            assert rows.unseen == ("boat", note)
            assert rows.values[0, [2, 4]].tolist() == [-1, -2]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.lists(JSON | st.dictionaries(st.sampled_from(list(ROW)), JSON).map(ROW.__or__), max_size=3)
)
def test_any_json_gives_an_error_or_a_row_that_reads_back(records):
    parsed = PARSER.parse(records)
    for place, row in enumerate(PARSER.cells(parsed.rows)):
        if place in parsed.errors:
            assert parsed.errors[place].problem().model_dump_json()
        else:
            assert cells(PARSER.parse([row])) == [row]


@pytest.mark.parametrize("n_rows", [1, 300])
def test_every_kind_of_table_gives_the_same_rows(n_rows):
    generator = np.random.default_rng(n_rows)
    choices = [[1.5, 2, None], [30, 40], ["rent", "NA", "boat", None], [1, 7, None], ["x", None]]
    rows = [[each[generator.integers(len(each))] for each in choices] for _ in range(n_rows)]
    frame = pd.DataFrame(rows, columns=list(ROW))
    tables = [
        rows,
        frame,
        frame[frame.columns[::-1]],
        frame.rename(columns=str.upper),
        frame.convert_dtypes(),
        frame.convert_dtypes(dtype_backend="pyarrow"),
        frame.astype({"home": "category", "grade": "category"}),
        frame.set_index("age"),
        frame.to_dict("records"),
        list(frame.itertuples(index=False)),
        frame.to_numpy(),
        pd.DataFrame(rows),
        pickle.loads(pickle.dumps(as_table(frame))),
        to_frame(PARSER.parse(rows).rows, FEATURES),
    ]
    for table in tables:
        assert cells(PARSER.parse_any(table)) == rows
        assert cells(PARSER.parse_table(as_table(table))) == rows


@pytest.mark.parametrize(
    "row",
    [
        np.array([np.nan, 2], dtype=np.float32),
        np.asfortranarray([[np.nan, 2]]),
        np.ma.array([[1, 2]], mask=[[True, False]]),
        np.array([(np.nan, 2)], dtype=[("a", float), ("b", int)]),
        pd.Series({"b": 2, "a": None}),
        pd.Series([None, 2]),
        pd.DataFrame({"b": [2], "a": [np.nan]}),
        {"b": np.int8(2), "a": pd.NA},
        (Decimal("NaN"), Decimal(2)),
    ],
)
def test_one_row_in_any_form_is_ready_for_a_kernel(row):
    parsed = NUMBERS.parse_any(row)
    assert cells(parsed, NUMBERS) == [[None, 2]]
    flags = parsed.rows.values.flags
    assert flags.c_contiguous & flags.writeable & flags.aligned


def test_an_array_is_checked_and_copied():
    array = np.array([[1, 2], [np.inf, 2], [1, np.nan]])
    codes = {row: error.code for row, error in NUMBERS.parse_any(array).errors.items()}
    assert codes == {1: "invalid_value", 2: "missing_value"}
    assert not np.shares_memory(NUMBERS.parse_any(array[:1]).rows.values, array)


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        (["a", "c"], "missing_feature"),
        (["a", "b", "c"], "unknown_feature"),
        (["a", "B", "b "], "ambiguous_column"),
        (["a", "b", "b"], "repeated_column"),
        ([0, 1, 2], "unknown_feature"),
    ],
)
def test_wrong_columns_are_refused(columns, code):
    with pytest.raises(InvalidInput) as caught:
        NUMBERS.parse_any(pd.DataFrame([range(len(columns))], columns=columns))
    assert caught.value.code == code


def test_one_column_never_serves_two_features():
    parser = RowParser([Feature(name="age"), Feature(name="AGE")])
    for name, code in [("age", "missing_feature"), ("Age", "ambiguous_column")]:
        with pytest.raises(InvalidInput) as caught:
            parser.parse_table(as_table({name: 1}))
        assert caught.value.code == code


def test_extra_columns_can_be_allowed_and_listed():
    table = as_table({"id": "x", "A": 1, "b": 2})
    assert NUMBERS.extra_columns(table) == ("id",)
    assert cells(NUMBERS.parse_table(table, allow_extra=True), NUMBERS) == [[1, 2]]
    assert table.without("ID").columns == ("A", "b")


@pytest.mark.parametrize("obj", [None, 3, np.zeros((1, 1, 2)), np.array(1.0), {1, 2}])
def test_what_is_not_a_table_is_refused(obj):
    with pytest.raises(InvalidInput, match="not a table"):
        NUMBERS.parse_any(obj)


def test_a_frame_has_the_types_that_the_model_was_fitted_on():
    flag = Feature(name="flag", type="category", categories=(False, True))
    features = [*FEATURES, flag]
    rows = RowParser(features).parse([[None, 30, None, 7, "x", True], [1, 2, "boat", 1, "y", 0]])
    expected = pd.DataFrame(
        {
            "salary": [np.nan, 1],
            "age": [30.0, 2],
            "home": pd.Series([np.nan, "boat"], dtype=object),
            "grade": [7, 1],
            "note": pd.Series(["x", "y"], dtype=object),
            "flag": [True, False],
        }
    )
    pd.testing.assert_frame_equal(to_frame(rows.rows, features), expected)


@pytest.mark.parametrize("with_labels", [False, True])
def test_a_wide_frame_has_the_columns_that_narrow_ones_have(with_labels):
    kinds = [{"dtype": dtype} for dtype in (None, "float32", "int8", "uint64", "bool", "Int64")]
    kinds += [{"type": "category", "categories": ("a", "b")}] * with_labels
    features = [Feature(name=f"x{place}", **kind) for place, kind in enumerate(kinds * 40)]
    values = np.random.default_rng(0).integers(2, size=(5, len(features))).astype(float)
    values[1, :6], values[2, len(kinds) + 2] = np.nan, 300
    narrow = [to_frame(Rows(values[:, [at]]), [each]) for at, each in enumerate(features)]
    pd.testing.assert_frame_equal(to_frame(Rows(values), features), pd.concat(narrow, axis=1))


def test_json_rows_need_neither_pandas_nor_pyarrow():
    script = (
        "import sys; from whyphi.tables.parser import Feature, RowParser;"
        "RowParser([Feature(name='a')]).parse([{'a': 1}, {'a': 'x'}]);"
        "sys.exit('pandas' in sys.modules or 'pyarrow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
