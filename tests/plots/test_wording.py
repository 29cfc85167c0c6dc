import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyphi.plots import wording


def plain(text):
    return text.replace(wording.MINUS, "-")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *[(0.0, "0"), (-0.0, "0"), (0.5, "0.500"), (-1.586, "-1.59"), (0.99996, "1.00")],
        *[(41234.6, "41,235"), (1e9, "1.00e9"), (-1.5e-6, "-1.50e-6"), (2e30, "2.00e30")],
    ],
)
def test_numbers(value, text):
    assert plain(wording.number(value)) == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(-1e300, 1e300, allow_subnormal=False))
def test_a_number_is_short_and_reads_back(value):
    text = plain(wording.number(value))
    assert len(text) <= 10
    assert float(text.replace(",", "")) == pytest.approx(value, rel=0.005, abs=0)


def test_what_rounding_left_of_a_contribution_is_shown_as_zero():
    shown = wording.by_size({"unused": -9.76e-18, "small": 1e-12, "large": -0.4})
    assert list(shown.items()) == [("large", -0.4), ("small", 1e-12), ("unused", 0)]
    assert wording.by_size({"tiny": 1e-30}) == {"tiny": 1e-30}


def test_cells():
    cells = [None, 100.0, 14000.5, 1e-6, 1e9, 1e20, True, "007"]
    texts = ["missing", "100", "14000.5", "1e-6", "1000000000", "1e20", "True", "007"]
    assert [plain(wording.cell(cell)) for cell in cells] == texts


def test_nearly_certain_is_not_certain():
    texts = ["0.0%", "under 0.1%", "83.0%", "over 99.9%", "100.0%"]
    assert [wording.percent(chance) for chance in (0, 1e-9, 0.83, 0.99999, 1)] == texts


def test_a_small_step_on_a_large_output_shows():
    shown = wording.told_apart(1e9, 1e9 + 0.25)
    assert shown == ("1,000,000,000.00", "1,000,000,000.25")


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (-0.141561, 0.00017, "-0.14156 ± 0.00017"),
        (0.141561, 0.05, "+0.142 ± 0.050"),
        (0.09996, 0.012, "+0.100 ± 0.012"),
        (0.5, 0.000996, "+0.5000 ± 0.0010"),
        (0.00123, 0.05, "+0.001 ± 0.050"),
        (-0.00001, 0.05, "-0.000 ± 0.050"),
        (41234.56, 0.25, "+41,234.56 ± 0.25"),
        (41234.56, 1234.0, "+41,235 ± 1,234"),
        (1.23456e12, 1.5e9, "+1.2346e12 ± 1.5e9"),
        (1.23456e-8, 1.5e-10, "+1.235e-8 ± 1.5e-10"),
        (0.141561, 1e-17, "+0.142"),
        (0.141561, None, "+0.142"),
    ],
)
def test_an_estimate_has_the_precision_of_its_error(value, error, text):
    assert plain(wording.signed(value, error)) == text


def test_the_ends_of_a_narrow_interval_differ():
    assert wording.interval(1.28011, 1.28049) == "+1.28011 to +1.28049"
