"""Results in process and from a server index, draw and convert alike."""

import json
import re
import time
import warnings
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import whyphi
from tests.support.oracle import brute_force
from tests.support.server import ADMIN_KEY
from whyphi.plots.rendering import render

with warnings.catch_warnings(action="ignore"):  # shap warns as it is imported
    import shap

pytestmark = pytest.mark.filterwarnings("ignore:::shap")

HOSTILE = "<img src=x onerror=alert(1)>"
RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "debt": RANDOM.gamma(2, 9, 60),
        "home": RANDOM.choice(["own", "rent", HOSTILE], 60),
        "<b>pay</b>": RANDOM.choice([np.nan, np.inf, 1, 2, 3, 4], 60),
    },
    index=range(160, 100, -1),
)
MODEL = make_pipeline(
    make_column_transformer((OneHotEncoder(), ["home"]), remainder="passthrough"),
    HistGradientBoostingClassifier(max_iter=10, min_samples_leaf=3),
).fit(ROWS, ROWS.debt + 9 * (ROWS.home == "rent") + 9 * (ROWS["<b>pay</b>"] > 2) > 25)
EXPLAINER = whyphi.Explainer(MODEL, ROWS[:20])


@pytest.fixture(autouse=True)
def _figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def client(any_server):
    with whyphi.Client(any_server.url, ADMIN_KEY) as opened:
        if "notebook" not in [model.name for model in opened.models()]:
            opened.register("notebook", MODEL, ROWS[:20], description=HOSTILE)
        yield opened


@pytest.fixture(params=["local", "served"])
def result(request):
    if request.param == "local":
        return EXPLAINER(ROWS, scale="raw", reasons=2)
    return request.getfixturevalue("client").explain_batch("notebook", ROWS, scale="raw", reasons=2)


def test_a_row_is_the_same_as_one_that_is_explained_alone(result, client):
    phi, base_value = brute_force(MODEL.decision_function, ROWS[-1:], ROWS[:20])
    row, alone = result[-1], client.explain("notebook", ROWS[-1:], scale="raw", reasons=2)
    assert [*row.phi.values(), row.base_value] == pytest.approx([*phi, base_value])
    assert [each.text for each in row.reasons] == [each.text for each in alone.reasons]
    for name in ("values", "output", "explainer", "warnings", "sampling_error"):
        assert getattr(row, name) == getattr(alone, name)
    assert row.to_shap().data[1] == ROWS.home.iloc[-1]


def test_slices_lists_and_masks(result):
    places = np.arange(len(ROWS))
    for key in (slice(5, 30, 7), [9, 2, 2], ROWS.home == "rent", slice(0, 0), []):
        chosen = places[key if isinstance(key, slice | list) else key.to_numpy()].tolist()
        assert list(result[key]) == [result[at] for at in chosen]
        assert len(result[key].to_frame()) == len(chosen)
    part = result[[9, 2]]
    assert part.to_shap().data[:, 0].tolist() == ROWS.debt.iloc[[9, 2]].tolist()
    with pytest.raises(IndexError):
        result[len(ROWS)]
    with pytest.raises(TypeError, match="to_shap"):
        result[:, "debt"]


def test_a_served_slice_has_its_own_importance_index_and_failures(client):
    rows = ROWS[:6].assign(home=["own", "castle", "rent", "own", "rent", "own"])
    part = client.explain_batch("notebook", rows)[1:4]
    assert part[0].error.code == "unknown_category"
    assert list(part.failures) == [0]
    assert part.to_frame().index.tolist() == rows.index[1:4].tolist()
    mean = np.abs(EXPLAINER(rows[2:4]).phi).mean(axis=0)
    assert part.importance == pytest.approx(dict(zip(rows, mean, strict=True)))
    assert "failed" in part._repr_html_()
    assert b"2 explained" in render(part.beeswarm(), "svg")


def test_our_charts_and_the_display_keep_text_as_text(result):
    hostile = result[ROWS.home == HOSTILE]
    figures = [result.bar(), result.beeswarm(), *map(result.dependence, ROWS)]
    drawings = [each._repr_svg_() for each in (*figures, hostile[0])]
    texts = ["".join(ElementTree.fromstring(each).itertext()) for each in drawings]
    assert "<b>pay</b>" in texts[0]
    assert "<img src=x" in texts[3]
    assert "<img src=x" in texts[-1]

    tags, words = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), words.append
    parser.feed(hostile._repr_html_())
    assert tags == {"div", "table", "tr", "th", "td", "br", "small", "p"}
    assert {HOSTILE, "<b>pay</b>"} <= set(words)


QUIET = {"show": False}
PLOTS = {
    "waterfall": lambda values: shap.plots.waterfall(values[0], **QUIET),
    "force": lambda values: shap.plots.force(values[0], matplotlib=True, **QUIET),
    "forces": lambda values: shap.plots.force(values).html(),
    "bar": lambda values: [shap.plots.bar(each, **QUIET) for each in (values, values[0])],
    "beeswarm": lambda values: shap.plots.beeswarm(values, **QUIET),
    "violin": lambda values: shap.plots.violin(values, **QUIET),
    "scatter": lambda values: shap.plots.scatter(values[:, "home"], color=values, **QUIET),
    "heatmap": lambda values: shap.plots.heatmap(values, **QUIET),
    "cohorts": lambda values: shap.plots.bar(values.cohorts(2).abs.mean(0), **QUIET),
    "decision": lambda values: shap.plots.decision(
        values.base_values[0], values.values, values.data, values.feature_names, **QUIET
    ),
    "embedding": lambda values: shap.plots.embedding(0, values.values, **QUIET),
    "group_difference": lambda values: shap.plots.group_difference(
        values.values, values.data[:, 1] == 1, **QUIET
    ),
    "summary_plot": lambda values: shap.summary_plot(values, rng=RANDOM, **QUIET),
    "dependence_plot": lambda values: shap.dependence_plot(0, values.values, values.data, **QUIET),
}


@pytest.mark.parametrize("draw", PLOTS.values(), ids=PLOTS)
def test_each_of_shaps_plots(draw):
    draw(EXPLAINER(ROWS, scale="raw").to_shap())


def test_shap_gets_the_same_from_both(result):
    values = result.to_shap()
    assert values.base_values + values.values.sum(1) == pytest.approx(MODEL.decision_function(ROWS))
    assert values.data[:, 1].tolist() == [sorted({*ROWS.home}).index(each) for each in ROWS.home]
    pd.testing.assert_frame_equal(
        pd.DataFrame(values.display_data, ROWS.index, ROWS.columns).astype(ROWS.dtypes), ROWS
    )
    shap.plots.waterfall(values[0], show=False)
    labels = " ".join(label.get_text() for label in pyplot.gcf().axes[0].get_yticklabels())
    assert ROWS.home.iloc[0] in labels


def test_groups_and_mixed_targets():
    grouped = whyphi.Explainer(MODEL, ROWS[:20], {"debt": ["debt", "<b>pay</b>"]})(ROWS)
    assert np.isnan(grouped.to_shap().data[:, 0]).all()
    assert np.isnan(grouped[0].to_shap().data[0])
    assert b"Contribution of debt" in render(grouped.dependence("<b>pay</b>"), "svg")
    model = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=1).fit(np.eye(3), [0, 1, 2])
    with pytest.raises(whyphi.WhyphiError, match="one `target`"):
        whyphi.Explainer(model, np.eye(3))(np.eye(3)).bar()


def test_long_work_shows_progress_and_gives_the_same(capsys):
    pause = 0.05

    def function(rows):
        time.sleep(pause)
        return np.tanh(rows.sum(axis=1))

    table = RANDOM.normal(size=(14, 20))
    explainer = whyphi.Explainer(function, table[:3], threads=1)
    options = {"max_evaluations": 1000, "explainer": "permutation", "reasons": 1}
    quiet = explainer(table, **options)
    assert not capsys.readouterr().err
    shown = explainer(table, progress=True, **options)
    assert re.search(r"\d+/14 rows", capsys.readouterr().err)
    pause = 0.0
    assert list(shown) == list(quiet) == list(explainer(table, progress=False, **options))
    with pytest.raises(whyphi.WhyphiError) as caught:
        explainer([*table.tolist(), ["x"] * 20], progress=True, **options)
    assert caught.value.__notes__ == ["In row 14, counting from 0."]


def test_comparing_two_frames_finds_the_feature_that_broke():
    rows = ROWS.sample(400, replace=True, random_state=0)
    before, after = rows[:200], rows[200:]
    assert not EXPLAINER.compare(before, after).alert
    broken = after.assign(debt=after.debt / 100)
    found = EXPLAINER.compare(before, broken)
    assert (found.alert, found.players[0].player) == (True, "debt")
    assert "debt" in found.headline
    change = MODEL.decision_function(broken).mean() - MODEL.decision_function(before).mean()
    assert EXPLAINER.compare(before, broken, scale="raw").prediction_change == pytest.approx(change)
    json.dumps(found.model_dump(mode="json"), allow_nan=False)


def test_the_page_on_moving_from_shap():
    page = (Path(__file__).parents[2] / "docs" / "from-shap.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    model, X = names["model"], names["X"]
    theirs = shap.TreeExplainer(model[-1], model[0].transform(X[:100]))(model[0].transform(X))
    summed = np.column_stack(
        [theirs.values[:, 2], theirs.values[:, :2].sum(1), theirs.values[:, 3]]
    )
    np.testing.assert_allclose(names["result"].phi, summed, atol=1e-6)
