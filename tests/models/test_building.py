"""Verification must catch a faulty converter, and must pass a right one."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from tests.support.packages import assert_explains, mixed, numbers, prepared
from whyphi.models.adapters import source_for
from whyphi.models.building import build_model, sample_of, verified_scorers
from whyphi.models.encoders import Bins, Branches, Lookup, Steps
from whyphi.models.links import Link
from whyphi.models.model import BlackBox, Model
from whyphi.schemas.errors import InvalidInput
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear
from whyphi.tables.table import as_table


class Faulty:
    """The real source, but with a fault in what it converts."""

    def __init__(self, source, fault):
        self.predict = source.predict
        self._convert, self._fault = source.convert, fault

    def convert(self, fitted, signature):
        return {
            scale: self._fault(each) for scale, each in self._convert(fitted, signature).items()
        }


def with_fault(fitted, background, fault):
    table = as_table(background)
    sound = build_model(fitted, table)
    assert not any(isinstance(scorer.head, BlackBox) for scorer in sound.scorers.values())
    source, signature = Faulty(source_for(fitted), fault), sound.signature
    return Model(
        signature, verified_scorers(source, fitted, signature, sample_of(table, signature))
    )


def in_head(**changes):
    def fault(scorer):
        fields = {name: change(getattr(scorer.head, name)) for name, change in changes.items()}
        return scorer._replace(head=scorer.head._replace(**fields))

    return fault


def in_steps(kind, change):
    def changed(steps):
        return tuple(
            Branches(tuple(each._replace(steps=changed(each.steps)) for each in step.branches))
            if isinstance(step, Branches)
            else (change(step) if isinstance(step, kind) else step)
            for step in steps
        )

    return lambda scorer: scorer._replace(
        encoder=scorer.encoder._replace(steps=changed(scorer.encoder.steps))
    )


def reason(model, scale="raw"):
    return model.scorers[scale].head.reason


@pytest.mark.parametrize("direction", [-np.inf, np.inf])
@pytest.mark.parametrize("n_background", [1, 30])
def test_a_threshold_that_is_one_float_off_is_caught(direction, n_background):
    frame, labels = numbers()
    fitted = RandomForestRegressor(5, random_state=0).fit(frame, labels)
    fault = in_head(threshold=lambda each: np.nextafter(each, direction))
    model = with_fault(fitted, frame[:n_background], fault)
    assert "thresholds" in reason(model)
    assert_explains(model, fitted.predict, frame)


@pytest.mark.parametrize("step", [StandardScaler(), FunctionTransformer(np.log)])
def test_thresholds_are_probed_through_an_encoder(step):
    frame, labels = numbers()
    frame = np.exp(frame)
    fitted = make_pipeline(step, HistGradientBoostingRegressor(max_iter=5)).fit(frame, labels)
    model = with_fault(fitted, frame[:30], in_head(threshold=lambda each: each + 1e-13))
    assert "thresholds" in reason(model)


def test_a_fault_at_any_one_node_is_caught():
    frame, labels = numbers()
    fitted = DecisionTreeRegressor(max_depth=4, random_state=0).fit(frame, frame.age + labels)
    splits = np.flatnonzero(fitted.tree_.children_left != LEAF)
    assert len(splits) > 10
    for node in splits:
        fault = in_head(threshold=lambda each, at=node: each + 1e-9 * (np.arange(len(each)) == at))
        assert "thresholds" in reason(with_fault(fitted, frame[:1], fault))


def test_the_edges_of_bins_before_a_linear_model_are_probed():
    frame, labels = numbers()
    bins = KBinsDiscretizer(4, strategy="uniform")
    fitted = make_pipeline(bins, LinearRegression()).fit(frame, labels)
    fault = in_steps(Bins, lambda step: Bins(np.nextafter(step.edges, np.inf)))
    assert "thresholds" in reason(with_fault(fitted, frame[:30], fault))


def test_missing_values_are_probed_though_the_background_has_none():
    frame, labels = numbers()
    fitted = HistGradientBoostingRegressor(max_iter=5).fit(frame, labels)
    assert "missing" in reason(with_fault(fitted, frame[:30], in_head(missing_left=np.invert)))


@pytest.mark.parametrize(("code", "words"), [(0, "model's categories"), (-1, "unseen categories")])
def test_categories_that_the_background_lacks_are_probed(code, words):
    frame, labels = mixed()
    fitted = prepared(LinearRegression()).fit(frame, labels)

    def change(step):
        table = step.table.copy()
        table[step.starts[0] + code] += 1
        return step._replace(table=table)

    background = frame[frame.home != "other"][:30]
    assert words in reason(with_fault(fitted, background, in_steps(Lookup, change)))


def test_values_outside_the_range_are_probed():
    frame, labels = numbers()
    fitted = LinearRegression().fit(frame, labels)

    class Clip:
        def apply(self, values):
            return values.clip(-4, 4)

    def fault(scorer):
        return scorer._replace(encoder=Steps(scorer.encoder.sources, (Clip(),)))

    assert "outside" in reason(with_fault(fitted, frame[:30], fault))


def test_an_encoder_that_names_the_wrong_sources_is_caught():
    frame, labels = mixed()
    fitted = prepared(LinearRegression()).fit(frame, labels)

    def fault(scorer):
        return scorer._replace(
            encoder=scorer.encoder._replace(sources=scorer.encoder.sources[::-1])
        )

    assert "several features" in reason(with_fault(fitted, frame[:30], fault))


def test_each_scale_is_judged_alone():
    frame, labels = numbers()
    fitted = LogisticRegression().fit(frame, labels)

    def fault(scorer):
        return scorer if scorer.link.is_linear else scorer._replace(link=Link("logistic", 1 + 1e-6))

    model = with_fault(fitted, frame[:30], fault)
    assert isinstance(model.scorers["raw"].head, Linear)
    assert "the background" in reason(model, "probability")


@pytest.mark.parametrize("seed", range(6))
def test_right_converters_pass_on_awkward_data(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(150, 4)).round(seed % 3) * 10.0 ** random.integers(-8, 9, 4)
    values[random.random(values.shape) < 0.1] = np.nan
    values[:, 3] = 7.0
    labels = np.nan_to_num(values[:, 0] > 0) + random.random(150)
    head = [RandomForestRegressor(3, random_state=0), HistGradientBoostingRegressor(max_iter=3)]
    fitted = make_pipeline(StandardScaler(), head[seed % 2]).fit(values, labels)
    model = build_model(fitted, as_table(values[: 1 + 10 * seed]))
    assert isinstance(model.scorers["raw"].head, Forest)


def test_the_signature_says_what_the_model_accepts():
    def price(frame):
        return frame.age.fillna(0) + frame.debt

    features = build_model(price, as_table(numbers()[0])).signature.features
    assert [feature.accepts_missing for feature in features] == [True, False, True]


def test_a_gap_that_the_model_does_not_take_is_named():
    frame, _ = numbers()
    frame.loc[0, "debt"] = np.nan
    with pytest.raises(InvalidInput, match="debt: The background has missing values"):
        build_model(lambda rows: rows.age + rows.debt, as_table(frame))


def test_a_huge_background_is_sampled():
    sizes = []

    def total(rows):
        sizes.append(len(rows))
        return rows.sum(axis=1)

    build_model(total, as_table(np.ones((100_000, 2))))
    assert sum(sizes) < 5000


def test_an_empty_background_is_refused():
    with pytest.raises(InvalidInput, match="background: It is empty"):
        build_model(np.sum, as_table(pd.DataFrame({"age": []})))
