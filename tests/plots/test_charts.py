import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex

from tests.support.explanations import explanation
from whyphi.plots.beeswarm import beeswarm
from whyphi.plots.comparison import comparison
from whyphi.plots.dependence import dependence
from whyphi.plots.importance import importance_bars
from whyphi.plots.rendering import render
from whyphi.plots.sheet import INK, LOWERS, RAISES, distinct_labels, text_width, ticks
from whyphi.plots.waterfall import waterfall
from whyphi.schemas.importance import ModelImportance
from whyphi.schemas.signature import Feature

LONG_NAMES = [
    f"Days_since_the_last_missed_payment_on_any_REVOLVING_account_{i}" for i in range(200)
]


def overview_of(means, errors=None):
    labelled = explanation(means, sampling_error=errors)
    return ModelImportance(
        **labelled.model_dump(include={"model", "background", "output", "explainer"}),
        rows={"count": 300, "sampled": True, "description": "300 drawn from 1,000 rows"},
        importance=dict(sorted(means.items(), key=lambda entry: -entry[1])),
        importance_error=errors,
    )


def every_chart(names, size, *, narrow=False):
    """`size` is that of the contributions and of the values."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(len(names), 300)) * size
    phi = values * rng.exponential(size=(len(names), 1))
    values[:, 2:20] = np.nan

    def by_name(columns):
        return dict(zip(names, columns, strict=True))

    errors = by_name(np.full(len(names), size / 10))
    one, other = (
        explanation(
            by_name(phi[:, row]),
            base_value=3 * size,
            values=by_name(values[:, row].tolist()),
            sampling_error=errors,
        )
        for row in (0, 1)
    )
    overview = overview_of(by_name(np.abs(phi).mean(axis=1)), errors)
    number, category = Feature(name=names[0]), Feature(name=names[0], type="category")
    cells = [None if np.isnan(value) else value for value in values[0].tolist()]
    labels = [names[index] for index in rng.integers(len(names), size=300)]
    return {
        "waterfall": waterfall(one, other.values, narrow=narrow),
        "comparison": comparison(one, other, narrow=narrow),
        "bars": importance_bars(overview, narrow=narrow),
        "beeswarm": beeswarm(overview, by_name(phi), by_name(values), narrow=narrow),
        "dependence": dependence(overview, number, names[0], cells, phi[0], narrow=narrow),
        "categories": dependence(overview, category, names[0], labels, phi[0], narrow=narrow),
    }


def texts_of(figure):
    svg = ElementTree.fromstring(render(figure, "svg"))
    return [element.text for element in svg.iterfind(".//{*}text")]


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("size", [1e-6, 1e9, 0.0])
def test_no_text_overlaps_another_or_leaves_the_figure(size, narrow):
    for kind, figure in every_chart(LONG_NAMES, size, narrow=narrow).items():
        renderer = FigureCanvasAgg(figure).get_renderer()
        sheet, *panels = figure.axes
        ticks = [label for axes in panels for label in axes.get_xticklabels()]
        ticks += [label for axes in panels for label in axes.get_yticklabels()]
        boxes = [(t, t.get_window_extent(renderer)) for t in (*sheet.texts, *ticks) if t.get_text()]
        for text, box in boxes:
            assert figure.bbox.padded(1).count_contains(box.corners()) == 4, (kind, text)
        for (one, box), (other, other_box) in combinations(boxes, 2):
            assert not box.padded(-1).overlaps(other_box), (kind, one, other)


def test_names_stay_text_and_every_chart_has_its_caption():
    names = ["<b>&amp;</b>", r"$\frac{$ and $x$", "=1+1", "年收入", "bell\a"]
    for kind, figure in every_chart(names, 1.0).items():
        texts = " ".join(texts_of(figure))
        for name in names[:1] if kind == "dependence" else [*names[:4], "bell"]:
            assert name in texts, kind
        assert "Explainer: kernel" in texts
        assert "All applicants of 2026" in texts


@pytest.mark.parametrize("narrow", [False, True])
def test_names_that_differ_only_in_the_middle_get_labels_that_differ(narrow):
    marks = "03", "12", "24"
    names = [
        f"average_balance_of_all_revolving_cards_{m}_months_before_the_application" for m in marks
    ]
    for kind, figure in every_chart(names, 1.0, narrow=narrow).items():
        texts = texts_of(figure)
        if kind == "dependence":
            assert names[0] in "".join(texts)
            continue
        labels = [text for text in texts if text.startswith("aver") and "…" in text]
        assert all(any(mark in label for label in labels) for mark in marks), (kind, labels)


@pytest.mark.parametrize(
    "names",
    [
        ["a" * 50 + "b" + "a" * 50, "a" * 51 + "b" + "a" * 49, "a" * 101, "a" * 102],
        [
            f"{'x' * 30}{a}{'y' * 20}{b}{'z' * 20}{c}{'x' * 30}"
            for a, b, c in product("01", repeat=3)
        ],
        ["a\tb", "a b"],
    ],
)
def test_no_two_labels_are_alike_and_each_fits(names):
    labels = distinct_labels(dict.fromkeys(names, 200), 13, names).values()
    assert len(set(labels)) == len(names)
    assert max(text_width(label, 13) for label in labels) <= 200


def test_a_label_tells_a_name_from_one_that_is_not_drawn():
    shown, hidden = (f"{'x' * 40}_{mark}_{'y' * 40}" for mark in ("03", "12"))
    phi = {shown: 9.0, hidden: 0.0} | {f"f{place}": 1.0 for place in range(20)}
    assert any("_03_" in text for text in texts_of(waterfall(explanation(phi))))


def test_years_have_no_separator_and_booleans_no_axis():
    phi, overview = np.linspace(-1, 1, 3), overview_of({"x": 1.0})
    years = texts_of(dependence(overview, Feature(name="x"), "x", [2015, 2016.0, 2017], phi))
    assert [text for text in years if text.startswith("2")] == ["2015", "2016", "2017"]
    flags = texts_of(dependence(overview, Feature(name="x"), "x", [True, False, True], phi))
    assert {"True", "False", "2 rows"} <= set(flags)


def test_a_narrow_axis_of_long_numbers_still_has_a_scale():
    assert list(ticks(2.07e6, 2.88e6, 140).values()) == ["2,200,000", "2,800,000"]


def test_a_long_value_does_not_run_into_the_typical_one():
    one = explanation({"home": 1.0, "age": 0.5}, values={"home": "rent" * 20, "age": 41})
    texts = texts_of(waterfall(one, {"home": "own" * 20, "age": 35}))
    assert "41 (typical: 35)" in texts
    assert not any("own" in text for text in texts)


def test_the_bar_for_the_rest_has_no_more_digits_than_its_parts():
    phi = {f"f{place}": 1.0 for place in range(12)} | {"a": 0.03312, "b": -0.02011}
    texts = texts_of(waterfall(explanation(phi, sampling_error=dict.fromkeys(phi, 0.02))))
    assert "+0.013" in texts


def test_the_bars_run_from_the_base_value_to_the_prediction():
    phi, errors = {"small": 0.5, "large": -2.0, "middle": 1.0}, {"small": 0.25}
    [axes] = waterfall(explanation(phi, base_value=10.0, sampling_error=errors)).axes
    base, prediction = axes.lines[0].get_xdata()

    def value_at(x):
        return 10.0 - 0.5 * (x - base) / (prediction - base)

    [bars] = [marks for marks in axes.collections if isinstance(marks, PolyCollection)]
    ends = np.array([value_at(path.vertices[[0, 2], 0]) for path in bars.get_paths()])
    assert ends == pytest.approx(np.array([[10, 8], [8, 9], [9, 9.5]]))
    assert [to_hex(colour) for colour in bars.get_facecolor()] == [LOWERS, RAISES, RAISES]
    [whiskers] = [m for m in axes.collections if m is not bars and to_hex(m.get_color()) == INK]
    assert value_at(whiskers.get_segments()[0][:, 0]) == pytest.approx([9.25, 9.75])


def test_the_smallest_of_many_share_a_bar_with_their_sum():
    texts = texts_of(waterfall(explanation({f"x{size}": float(size) for size in range(1, 21)})))
    assert {"x20", "x9", "8 others", "+36.0"} <= set(texts)
    assert "x8" not in texts


def test_values_stand_beside_typical_ones_and_a_group_lists_its_members():
    values = {"salary": 21000.0, "bonus": None, "home": "rent"}
    shown = explanation({"income": 1.0, "home": 0.5}, values=values, probability=0.83)
    texts = texts_of(waterfall(shown, {"home": "own"}, groups={"income": ["salary", "bonus"]}))
    expected = {"rent (typical: own)", "salary 21000, bonus missing", "a probability of 83.0%"}
    assert expected <= set(texts)


@pytest.mark.parametrize(
    ("format", "start"), [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF")]
)
def test_threads_render_the_same_bytes(format, start):
    def draw(_):
        return render(waterfall(explanation({"a": 1.0, "b": -0.5})), format)

    with ThreadPoolExecutor(4) as pool:
        [file] = set(pool.map(draw, range(4)))
    assert file.startswith(start)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("whyphi.plots.waterfall, whyphi.plots.rendering", {"numba", "fastapi", "sqlalchemy"}),
        ("whyphi.api.app", {"matplotlib"}),
    ],
)
def test_charts_and_the_server_load_without_each_other(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not absent & set(loaded)
