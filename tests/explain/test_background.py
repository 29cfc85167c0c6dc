import numpy as np
import pandas as pd
import pytest

from whyphi.explain.background.rows import Background, build_background
from whyphi.schemas.errors import InvalidInput, TooLarge, WhyphiError
from whyphi.schemas.signature import Feature
from whyphi.schemas.specs import Summary
from whyphi.tables.files import read_table
from whyphi.tables.rows import to_cells
from whyphi.tables.table import as_table

FEATURES = [
    Feature(name="salary"),
    Feature(name="home", type="category", categories=("own", "rent", "007")),
]
FRAME = pd.DataFrame(
    {
        "id": ["a", "b", "c", "d", "e"],
        "salary": [10, 20, 60, None, 1000],
        "home": ["own", "rent", "tent", "own", "boat"],
        "weight": [1, 5, 2, 2, 0],
    }
)


def build(table=FRAME, features=FEATURES, method=None, size=None, **options):
    summary = method and Summary(method=method, size=size)
    return build_background(as_table(table), features, summary=summary, **options)


def cells(background):
    return to_cells(background.rows, FEATURES)


def test_every_row_is_kept_and_other_columns_are_listed():
    background = build()
    assert cells(background) == [
        [10, "own"],
        [20, "rent"],
        [60, "tent"],
        [None, "own"],
        [1000, "boat"],
    ]
    assert background.weights.tolist() == [0.2] * 5
    assert (background.typical, background.left_out) == ((40, "own"), ("id", "weight"))


def test_weights_become_shares_and_a_row_of_no_weight_leaves_no_trace():
    background = build(weight_column="Weight")
    assert background.weights == pytest.approx([0.1, 0.5, 0.2, 0.2])
    assert (background.typical, background.left_out) == ((20, "rent"), ("id",))
    assert (background.rows.unseen, background.source_rows) == (("tent",), 5)


@pytest.mark.parametrize(
    "weights", [[1] * 4, [0] * 5, [1, 1, 1, 1, -1], [1, 1, 1, 1, np.nan], [np.inf] * 5, "abcde"]
)
def test_bad_weights_are_refused(weights):
    with pytest.raises(InvalidInput) as caught:
        build(weights=weights)
    assert caught.value.code == "invalid_weights"


def test_a_bad_cell_is_named_by_row_and_column():
    with pytest.raises(InvalidInput, match=r"Row 2 \(the first of 2 bad rows\), column salary"):
        build(FRAME.assign(salary=[1, "a lot", 3, "x", 5]))


@pytest.mark.parametrize("cell", ["RENT", "rent.", "7"])
def test_a_misspelt_category_is_refused_rather_than_counted_as_unknown(cell):
    with pytest.raises(InvalidInput, match=f"Row 2 has '{cell}', but the model's category is"):
        build(read_table(f"salary,home\n1,own\n2,{cell}".encode()))


def test_an_empty_or_huge_background_is_refused():
    with pytest.raises(InvalidInput, match="no rows"):
        build(read_table(b"salary,home\n"))
    for shape in [(1_000_001, 1), (1_000_000, 201)]:
        with pytest.raises(TooLarge):
            build(np.broadcast_to(0.0, shape), [Feature(name=f"x{i}") for i in range(shape[1])])


def test_the_stored_form_is_the_same_from_any_file_and_reads_back():
    background = build()
    data = background.to_bytes()
    for file in (FRAME.to_csv().encode(), FRAME.to_parquet(), FRAME.to_json().encode()):
        assert build(read_table(file)).to_bytes() == data
    restored = Background.from_bytes(data)
    assert (cells(restored), restored.typical) == (cells(background), background.typical)
    assert restored.to_bytes() == data
    assert restored.rows.values.flags.writeable & restored.weights.flags.writeable


def test_damaged_or_later_bytes_are_refused():
    data = build().to_bytes()
    for bad in (b"", data[:-8], data + bytes(8), data[:8] + b"\x02" + data[9:]):
        with pytest.raises(WhyphiError, match="damaged"):
            Background.from_bytes(bad)


def test_the_mean_skips_gaps_and_takes_the_most_frequent_category():
    background = build(method="mean", weight_column="weight")
    assert cells(background) == [[pytest.approx((10 + 100 + 120) / 8), "rent"]]
    assert background.weights.tolist() == [1]


def test_the_mean_of_equal_values_is_that_value():
    assert cells(build([[0.1, None]] * 7, method="mean")) == [[0.1, None]]


@pytest.mark.parametrize("seed", range(20))
def test_a_weighted_median_is_that_of_repeated_rows(seed):
    generator = np.random.default_rng(seed)
    values, counts = generator.normal(size=(6, 1)), generator.integers(1, 4, 6)
    background = build(values, FEATURES[:1], "median", weights=counts)
    assert background.rows.values[0, 0] == pytest.approx(np.median(np.repeat(values, counts)))


def test_a_sample_has_different_real_rows_and_is_unbiased_under_uneven_weights():
    weights = np.array([40, 1, 2, 3, 4, 5, 6, 7, 8, 9]) / 85
    total = np.zeros(10)
    for shift in range(400):
        rows = np.arange(10.0)[:, None] + 10 * shift
        background = build(rows, FEATURES[:1], "sample", 4, weights=weights)
        chosen = background.rows.values[:, 0].astype(int) - 10 * shift
        assert len(set(chosen)) == 4
        total[chosen] += background.weights
    assert total / 400 == pytest.approx(weights, abs=0.015)


def test_kmeans_finds_clusters_by_number_category_and_gap():
    rows = [[1, "own"], [3, "own"], [900, "rent"], [1100, "rent"], [None, "boat"], [None, "boat"]]
    background = build(rows, method="kmeans", size=3, weights=[3, 1, 1, 1, 2, 2])
    assert cells(background) == [[pytest.approx(1.5), "own"], [1000, "rent"], [None, "boat"]]
    assert background.weights == pytest.approx([0.4, 0.2, 0.4])


def test_kmeans_of_repeated_rows_has_fewer_centres():
    assert cells(build([[1, "own"], [2, "rent"]] * 9, method="kmeans", size=5)) == [
        [1, "own"],
        [2, "rent"],
    ]


@pytest.mark.parametrize("method", ["kmeans", "sample"])
def test_a_summary_is_reproducible_and_never_grows(method):
    rows = np.random.default_rng(0).normal(size=(200, 1))
    first, second = (build(rows, FEATURES[:1], method, 10) for _ in range(2))
    assert first.to_bytes() == second.to_bytes()
    assert (len(first.weights), first.source_rows) == (10, 200)
    assert cells(build(method=method, size=50)) == cells(build())
