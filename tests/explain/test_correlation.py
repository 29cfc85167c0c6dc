import numpy as np
import pandas as pd
import pytest

from whyphi.explain.background.correlation import correlated_groups
from whyphi.explain.background.rows import build_background
from whyphi.schemas.signature import Feature
from whyphi.tables.table import as_table

A, B, C = np.random.default_rng(0).normal(size=(3, 3000))


def groups_of(columns, groups=None, rows=None, weights=None):
    features = [
        Feature(name=name, type="text" if values.dtype.kind == "U" else "number")
        for name, values in columns.items()
    ]
    table = as_table(pd.DataFrame(columns)[:rows])
    background = build_background(table, features, weights=weights)
    return correlated_groups(background, features, groups or {})


def band(values):
    return np.digitize(values, [-1, -0.5, 0, 0.5, 1]).astype(str)


@pytest.mark.parametrize("rows", [200, 3000])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (A, -A + 0.2 * C),
        (A, np.exp(3 * A)),
        (A, np.where(C > 0.3, np.nan, A)),
        (A, band(A)),
        (band(A), (A > 0).astype(str)),
    ],
    ids=["noisy", "curved", "gaps", "number and category", "categories"],
)
def test_strong_association_is_found(first, second, rows):
    assert groups_of({"a": first, "b": B, "c": second}, rows=rows) == {"a + c": ["a", "c"]}


def test_weak_constant_empty_and_unique_columns_are_left_alone():
    columns = {"a": A, "b": A + B, "same": A * 0, "also": A * 0, "gaps": A * np.nan}
    assert groups_of(columns | {"id": np.arange(3000).astype(str), "band": band(C)}) == {}


def test_a_few_rows_prove_nothing():
    assert groups_of({"a": A, "b": A}, rows=8) == {}


def test_weights_count():
    columns = {"a": A, "b": np.where(C > 0, A, B)}
    assert groups_of(columns) == {}
    assert groups_of(columns, weights=np.where(C > 0, 100, 1)) == {"a + b": ["a", "b"]}


def test_the_answer_keeps_and_extends_the_given_groups():
    columns = {"a": A, "b": B, "a2": 2 * A, "c": C, "d": B * C}
    assert groups_of(columns, {"pair": ["a", "a2"]}) == {}
    assert groups_of(columns, {"income": ["a", "b"], "rest": ["d", "c"]}) == {
        "income": ["a", "b", "a2"],
        "rest": ["d", "c"],
    }


def test_a_pair_is_found_among_many_features():
    values = np.random.default_rng(1).normal(size=(1200, 100))
    values[1100], values[900] = values[3], values[700]
    found = groups_of({f"x{place}": column for place, column in enumerate(values)})
    assert list(found.values()) == [["x3", "x1100"], ["x700", "x900"]]
