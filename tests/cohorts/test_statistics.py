"""The statistics, against SciPy's and against how often their intervals hold."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from whyphi import Explainer
from whyphi.cohorts.columns import table_of
from whyphi.cohorts.comparison import compare
from whyphi.cohorts.distributions import Values, compare_numbers, compare_values
from whyphi.cohorts.gaps import gap_between
from whyphi.cohorts.tally import Tally


def score(rows):
    income = rows.income.fillna(-2)
    return income * (1 + rows.debt) + 1.5 * (rows.home == "rent") + 0 * rows.ignored


def draw(seed, count):
    rng = np.random.default_rng(seed)
    numbers = {name: rng.normal(1, 1, count).round(3) for name in ("income", "debt", "ignored")}
    return pd.DataFrame({**numbers, "home": rng.choice(["own", "rent"], count)})


@pytest.fixture(scope="module")
def table():
    explainer = Explainer(score, draw(0, 10))
    return lambda rows: table_of(explainer.explain(rows))


def test_distance_and_test_are_scipys():
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=900).round(1), rng.normal(0.1, 1.2, 700).round(1)
    distance, p_value = compare_numbers(before, after)
    assert distance == pytest.approx(stats.wasserstein_distance(before, after))
    statistic = stats.ks_2samp(before, after).statistic
    assert p_value == pytest.approx(stats.kstwobign.sf(statistic * (900 * 700 / 1600) ** 0.5))


@pytest.mark.parametrize(
    ("change", "player", "opening"),
    [
        (lambda t: t.assign(debt=1.0), "debt", "debt is 1 in 100% of rows"),
        (lambda t: t.assign(income=t.income * 100), "income", "The median of income went from"),
        (lambda t: t.replace("rent", "RENT"), "home", "home has the new category “RENT” in"),
        (lambda t: t.assign(income=t.income[75:]), "income", "income is missing in 25% of rows"),
        (lambda t: t.assign(ignored=99.0), None, "No player shifted."),
        (lambda t: t[:29].assign(debt=9.0), None, "Too small to tell"),
    ],
)
def test_only_the_broken_feature_is_named(table, change, player, opening):
    found = compare([table(draw(1, 300))], [table(change(draw(2, 300)))])
    assert [each.player for each in found.players if each.shifted] == [player] * bool(player)
    assert found.headline.startswith(opening)


@pytest.mark.parametrize(
    ("ones", "sentence"),
    [
        (120, "flag is 1 in 40% of rows, up from 10%."),
        (3, "flag is 1 in 1% of rows, down from 10%."),
        (0, "flag is 0 in 100% of rows, up from 90%."),
    ],
)
def test_a_flag_is_described_by_its_rate(ones, sentence):
    before, after = (
        Values(pa.chunked_array([[1.0] * count + [0.0] * (300 - count)]), 0, 300)
        for count in (30, ones)
    )
    assert compare_values("flag", before, after)[0].description == sentence


def test_quiet_periods_seldom_alarm_and_their_intervals_hold(table):
    pool, rng = table(draw(3, 1000)), np.random.default_rng(4)
    results = [compare(*([pool.take(rng.choice(1000, 200))] for _ in "ab")) for _ in range(200)]
    assert sum(each.alert for each in results) <= 2
    hold = [all(p.interval[0] <= 0 <= p.interval[1] for p in each.players) for each in results]
    assert 0.92 <= np.mean(hold) < 1


def test_a_sample_is_stated_and_does_not_depend_on_how_rows_are_split(table):
    pool, rng = table(draw(5, 500)), np.random.default_rng(6)
    large = pool.take(rng.choice(500, 130_000)).set_column(0, "position", [np.arange(130_000)])
    whole = compare([pool], [large])
    split = compare([pool], [large.slice(at, 9000) for at in range(0, 130_000, 9000)])
    assert (whole.sample_rows, whole.current.count, whole.alert) == (50_000, 130_000, False)
    assert [p.distance for p in whole.players] == [p.distance for p in split.players]
    assert whole.current.mean_prediction == pytest.approx(large["prediction"].to_numpy().mean())


@pytest.mark.parametrize(("rates", "sizes"), [((0.2, 0.4), (400, 60)), ((0.04, 0.02), (90, 150))])
def test_a_rate_ratios_interval_holds(rates, sizes):
    held = []
    for counts in np.random.default_rng(0).binomial(sizes, rates, (2000, 2)).tolist():
        groups = [
            Tally(count=size, outcomes=Counter(adverse=count, favourable=size - count))
            for count, size in zip(counts, sizes, strict=True)
        ]
        low, high = gap_between(*groups, None).adverse_rate_ratio.interval
        held.append(low <= rates[1] / rates[0] <= (high or np.inf))
    assert 0.93 <= np.mean(held) <= 0.98
