import csv
import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from whyphi.tables.writing import TableWriter

CHUNKS = [
    {"phi": np.array([-0.1, np.nan]), "error": [None, None], "value": [1, 2], "class": [1, 2]},
    {"class": ["bad"], "phi": [1 / 3], "error": ['a, "b"\nc'], "value": [2.5]},
]


def written(format, chunks, specimen=None):
    file = io.BytesIO()
    with TableWriter(file, format, specimen or chunks[0]) as writer:
        for chunk in chunks:
            writer.write(chunk)
    return file.getvalue()


def csv_rows(chunks):
    return list(csv.reader(io.StringIO(written("csv", chunks).decode(), newline="")))


def test_csv_has_one_header_and_every_digit():
    assert csv_rows(CHUNKS) == [
        ["phi", "error", "value", "class"],
        ["-0.1", "", "1", "1"],
        ["", "", "2", "2"],
        [repr(1 / 3), 'a, "b"\nc', "2.5", "bad"],
    ]


def test_json_lines_keep_each_values_type():
    assert [json.loads(line) for line in written("jsonl", CHUNKS).splitlines()] == [
        {"phi": -0.1, "error": None, "value": 1, "class": 1},
        {"phi": None, "error": None, "value": 2, "class": 2},
        {"phi": 1 / 3, "error": 'a, "b"\nc', "value": 2.5, "class": "bad"},
    ]


def test_parquet_takes_its_types_from_the_specimen():
    specimen = {"phi": [0.0], "error": [None], "value": [0.0], "class": [1, "bad"]}
    assert pq.read_table(io.BytesIO(written("parquet", CHUNKS, specimen))).to_pydict() == {
        "phi": [-0.1, None, 1 / 3],
        "error": [None, None, 'a, "b"\nc'],
        "value": [1, 2, 2.5],
        "class": ["1", "2", "bad"],
    }


@pytest.mark.parametrize("text", ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", "\r1", " =1"])
def test_text_is_not_a_formula_in_a_spreadsheet(text):
    chunk = {text: [text, "a=b"], "mixed": [text, 1], "array": np.array([text, "x"])}
    assert csv_rows([chunk]) == [
        [f"'{text}", "mixed", "array"],
        [f"'{text}"] * 3,
        ["a=b", "1", "x"],
    ]
    assert json.loads(written("jsonl", [chunk]).splitlines()[0])[text] == text


def test_chunks_must_have_the_same_columns():
    with pytest.raises(ValueError, match="columns"):
        written("csv", [{"a": [1]}, {"b": [1]}])
