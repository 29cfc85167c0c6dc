from functools import partial

import catboost as cb
import numpy as np
import pandas as pd
import pytest

import whyphi
from tests.support import boosters
from tests.support.boosters import CATEGORICAL, as_codes, assert_explained, pick
from tests.support.models import mixed, numbers, outcome
from tests.support.oracle import brute_force
from whyphi.models.adapters import catboost as source
from whyphi.models.adapters.catboost.document import Document
from whyphi.models.adapters.catboost.hashing import label_key
from whyphi.models.package import open_package, pack
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput, ModelRefused
from whyphi.tables.parser import RowParser
from whyphi.tables.table import as_table

SMALL = {"iterations": 8, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
COUNTERS = SMALL | {"cat_features": CATEGORICAL, "max_ctr_complexity": 1, "iterations": 15}
LINKED = ("Poisson", "Tweedie", "RMSEWithUncertainty")


def outputs(model):
    found = {"raw": partial(model.predict, prediction_type="RawFormulaVal", thread_count=1)}
    if isinstance(model, cb.CatBoostClassifier):
        found["probability"] = partial(model.predict_proba, thread_count=1)
    elif (model.get_param("loss_function") or "").startswith(LINKED):
        found["response"] = partial(model.predict, thread_count=1)
    return found


def check(model, table, method="tree", **options):
    return assert_explained(model, table, outputs(model), method, **options)


def labelled(seed=0):
    frame, score = mixed(seed)
    return frame.fillna({"home": "None"}), score


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        (cb.CatBoostRegressor, "value", {"grow_policy": "Lossguide", "nan_mode": "Max"}),
        (cb.CatBoostRegressor, "positive", {"loss_function": "Poisson"}),
        (cb.CatBoostRegressor, "value", {"loss_function": "RMSEWithUncertainty"}),
        (cb.CatBoostRegressor, "value", {"loss_function": "MultiQuantile:alpha=0.2,0.8"}),
        (cb.CatBoostRegressor, "several", {"loss_function": "MultiRMSE"}),
        (cb.CatBoostClassifier, "binary", {}),
        (cb.CatBoostClassifier, 2, {"loss_function": "CrossEntropy"}),
        (cb.CatBoostClassifier, 2, {"loss_function": "MultiClass"}),
        (cb.CatBoostClassifier, "multiclass", {}),
        (cb.CatBoostClassifier, 3, {"grow_policy": "Depthwise"}),
        (cb.CatBoostClassifier, 3, {"loss_function": "MultiClassOneVsAll"}),
    ],
)
def test_options(kind, target, options):
    table, score = numbers(gaps=True)
    model = kind(**SMALL | options).fit(table, outcome(score, target))
    explainer = check(model, table)
    if kind is cb.CatBoostClassifier:
        assert explainer.signature.targets == tuple(model.classes_)


def test_the_scale_and_the_bias():
    table, score = numbers()
    model = cb.CatBoostRegressor(**SMALL).fit(table, 100 + score)
    assert check(model, table).explain(table[0]).base_value[0] == pytest.approx(101, abs=1)
    model.set_scale_and_bias(-0.37, 12.5)
    check(model, table)


def test_a_sum_of_models():
    table, score = numbers()
    parts = [cb.CatBoostRegressor(**SMALL, random_seed=seed).fit(table, score) for seed in (0, 1)]
    check(cb.sum_models(parts, weights=[0.3, 0.7]), table)


def test_several_labels_are_separate_outputs():
    table, score = numbers()
    model = cb.CatBoostClassifier(**SMALL, loss_function="MultiLogloss")
    own = outputs(model.fit(table, np.column_stack([score > 1, table[:, 1] > 0]).astype(int)))
    assert_explained(model, table, {"raw": own["raw"], "response": own["probability"]})


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("value", {}),
        ("value", {"one_hot_max_size": 10}),
        ("value", {"one_hot_max_size": 4, "grow_policy": "Depthwise"}),
        ("value", {"simple_ctr": "BinarizedTargetMeanValue:TargetBorderCount=3"}),
        ("value", {"simple_ctr": "Buckets:TargetBorderCount=2:Prior=0.3"}),
        ("value", {"simple_ctr": "Counter:Prior=0.7"}),
        ("binary", {}),
        ("multiclass", {}),
    ],
)
def test_categories_need_no_list_and_may_be_unseen(target, options):
    frame, score = labelled()
    kind = cb.CatBoostRegressor if target == "value" else cb.CatBoostClassifier
    model = kind(**COUNTERS | options).fit(frame, outcome(score, target))
    frame.loc[[286, 295], "home"], frame.loc[[285, 297], "grade"] = "tent", 1
    check(model, frame)


def test_a_row_alone_and_a_missing_label():
    frame, score = labelled()
    model = cb.CatBoostRegressor(**COUNTERS).fit(frame, score)
    boosters.assert_row_alone_equals_batch(model, frame)
    with pytest.raises(InvalidInput, match="home"):
        whyphi.Explainer(model, frame).explain({"age": 30, "home": None, "income": 9, "grade": 3})


@pytest.mark.parametrize("homes", [["rent", "own"], ["rent", "own", "NA", "007", "boat", "None"]])
def test_the_spec_may_list_some_labels_or_all(homes):
    frame, score = labelled()
    model = cb.CatBoostRegressor(**COUNTERS).fit(frame, score)
    check(model, frame, categories={"home": homes, "grade": [3, 10, -2, 40]})


def test_categories_as_codes_take_their_labels_from_the_spec():
    frame, score = boosters.categorical(gaps=False)
    codes, labels = as_codes(frame)
    whole = dict.fromkeys(CATEGORICAL, int)
    model = cb.CatBoostRegressor(**COUNTERS).fit(codes.astype(whole), score)
    check(model, codes.astype(whole))
    own = {"raw": lambda rows: model.predict(as_codes(rows)[0].astype(whole))}
    assert_explained(model, frame, own, categories=labels)


def test_labels_that_the_model_never_saw_are_refused_in_the_spec():
    frame, score = labelled()
    model = cb.CatBoostRegressor(**COUNTERS).fit(frame, score)
    with pytest.raises(InvalidInput, match="knows none"):
        whyphi.Explainer(model, frame, categories={"home": ["RENT", "OWN"]})


def test_a_boolean_category():
    frame, score = labelled()
    frame["home"] = frame.home == "rent"
    check(cb.CatBoostRegressor(**COUNTERS).fit(frame, score), frame)


def test_a_split_on_several_features_is_served_through_predict():
    frame, score = labelled()
    model = cb.CatBoostRegressor(**COUNTERS | {"max_ctr_complexity": 3, "iterations": 250})
    model.fit(frame, score + 2 * (frame.home == "own") * (frame.grade == 10))
    assert "max_ctr_complexity=1" in check(model, frame, "exact").why()


def test_text_features_are_served_through_predict():
    frame, score = labelled()
    frame["home"] = "lives in a " + frame.home
    model = cb.CatBoostClassifier(**SMALL, text_features=["home"]).fit(frame, outcome(score, 2))
    assert "text features" in check(model, frame, "exact").why()


def test_a_package_keeps_the_tree_form_of_hashed_labels():
    frame, score = labelled()
    model = cb.CatBoostRegressor(**COUNTERS).fit(frame, score)
    opened = open_package(pack(model, as_table(frame[:3])), ModelPolicy())
    rows = RowParser(opened.signature.features).parse_whole(as_table(frame))
    assert type(opened.scorers["raw"].head).__name__ == "Forest"
    np.testing.assert_allclose(opened.scorers["raw"].predict(rows)[:, 0], model.predict(frame))


def test_labels_of_every_length_hash_as_in_catboost():
    labels = [("aé9zQ-" * 50)[length % 6 :][:length] for length in range(200)]
    model = cb.CatBoostRegressor(**SMALL, cat_features=[0])
    model.fit(pd.DataFrame({"label": labels * 5}), np.tile(np.arange(200), 5))
    assert Document.of(model).known_keys() == {0: set(map(label_key, labels))}


@pytest.mark.parametrize("rng", boosters.generators())
def test_drawn_options_on_awkward_data(rng):
    table, score = boosters.awkward(rng)
    frame = pd.DataFrame(table, columns=list("abcd"))
    frame["d"] = pd.qcut(score + rng.normal(size=len(score)), pick(rng, 2, 5, 40)).codes.astype(str)
    kind, target, loss = pick(
        rng,
        (cb.CatBoostRegressor, "value", pick(rng, "MAE", "Huber:delta=1", "Expectile:alpha=0.3")),
        (cb.CatBoostRegressor, "positive", "Tweedie:variance_power=1.5"),
        (cb.CatBoostClassifier, 2, pick(rng, "Logloss", "Focal:focal_alpha=0.3;focal_gamma=2")),
        (cb.CatBoostClassifier, 4, pick(rng, "MultiClass", "MultiClassOneVsAll")),
    )
    model = kind(
        **SMALL,
        loss_function=loss,
        cat_features=["d"],
        max_ctr_complexity=1,
        one_hot_max_size=pick(rng, 2, 8),
        grow_policy=pick(rng, "SymmetricTree", "Depthwise", "Lossguide"),
        nan_mode=pick(rng, "Min", "Max"),
        border_count=pick(rng, 2, 254),
        model_shrink_rate=pick(rng, 0, 0.1),
    )
    check(model.fit(frame[:-30], outcome(score, target)[:-30]), frame)


def test_a_truncated_file_is_refused():
    frame, score = labelled()
    data = source.dump(cb.CatBoostRegressor(**COUNTERS).fit(frame, score))
    for end in [*range(0, len(data), 499), *range(len(data) - 900, len(data), 31), len(data) - 1]:
        with pytest.raises(ModelRefused, match="cut short"):
            source.load(data[:end])


@pytest.mark.parametrize("on_codes", [True, False])
def test_stated_labels_of_a_feature_that_appears_only_in_combinations(on_codes):
    rng = np.random.default_rng(0)
    labels = {"first": list("abcd"), "second": list("wxyz")}
    codes = pd.DataFrame(rng.integers(4, size=(1000, 2)), columns=list(labels))
    named = codes.apply(lambda column: np.take(labels[column.name], column))
    score = 1.0 * (codes["first"] > 1) + (codes["first"] + codes["second"]) % 2
    table = codes if on_codes else named
    model = cb.CatBoostRegressor(
        **SMALL | {"iterations": 4, "depth": 2}, random_strength=0, max_ctr_complexity=2
    )
    model.fit(table, score, cat_features=list(labels))
    assert not Document.of(model).known_keys()[1]

    result = whyphi.Explainer(model, named[:20], categories=labels).explain(named[20:21])
    phi, _ = brute_force(model.predict, table[20:21], table[:20])
    assert abs(phi[1]) > 1e-3
    np.testing.assert_allclose(result.phi[0], phi, atol=1e-9)
    if not on_codes:
        shouted = named.assign(second=named.second.str.upper())
        with pytest.raises(InvalidInput, match="knows none"):
            whyphi.Explainer(model, shouted, categories=labels | {"second": list("WXYZ")})
