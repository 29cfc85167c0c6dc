from whyphi.explain.background.rows import build_background
from whyphi.explain.result import RowWarnings
from whyphi.schemas.signature import Feature
from whyphi.schemas.specs import Summary
from whyphi.tables.parser import RowParser
from whyphi.tables.table import as_table

FEATURES = [
    Feature(name="salary"),
    Feature(name="age"),
    Feature(name="home", type="category", categories=("own", "rent")),
    Feature(name="note", type="text"),
]
BACKGROUND = [[1234, 21, "own", "a"], [98765, 67, "own", None], [None, 30, "own", "b"]]


def notices(rows, background_rows=BACKGROUND, summary=None):
    background = build_background(as_table(background_rows), FEATURES, summary=summary)
    parsed = RowParser(FEATURES, background.rows.unseen).parse(rows)
    return RowWarnings(background, FEATURES)(parsed.rows)


def test_extremes_gaps_known_categories_and_new_text_are_ordinary():
    assert notices([[1234, 67, "rent", "new"], [None, 30, "own", None]]) == {}


def test_a_gap_is_unexpected_only_where_the_background_has_none():
    rows = [[2000, 30, "own", "a"], [None, None, None, None], [-5, None, "own", "a"]]
    found = notices(rows)
    assert {row: [notice.code for notice in each] for row, each in found.items()} == {
        1: ["unexpected_missing"],
        2: ["outside_background_range", "unexpected_missing"],
    }
    assert "no value for age, home, which" in found[1][0].message
    assert notices(rows[:2], summary=Summary(method="mean")) == {}


def test_each_kind_names_its_features_once_and_quotes_no_one_elses_value():
    found = notices([[2000, 30, "own", "a"], [-5, 99, "boat", "a"], [2000, 20, "own", "a"]])
    assert {row: [notice.code for notice in each] for row, each in found.items()} == {
        1: ["unseen_category", "outside_background_range"],
        2: ["outside_background_range"],
    }
    assert "of home." in found[1][0].message
    assert "of salary, age." in found[1][1].message
    assert "of age." in found[2][0].message
    assert not any(map(str.isdigit, found[1][1].message))


def test_a_summary_keeps_the_range_of_its_source():
    rows = [[2000, 25, "own", "a"], [2000, 99, "own", "a"]]
    assert list(notices(rows, summary=Summary(method="mean"))) == [1]


def test_a_background_of_one_row_has_no_range():
    assert notices([[1, 1, "own", "a"]], BACKGROUND[:1]) == {}
