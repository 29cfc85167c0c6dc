import re
from functools import partial

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import whyphi
from tests.support import boosters
from tests.support.boosters import as_codes, assert_explained, categorical, pick, saved
from tests.support.models import assert_matches, fit, numbers, outcome
from whyphi.models.adapters import lightgbm as source
from whyphi.schemas.errors import InvalidInput, ModelRefused

SMALL = {"n_estimators": 8, "num_leaves": 8, "min_child_samples": 5, "verbose": -1, "n_jobs": 1}
CATEGORIES = {"min_data_per_group": 5, "cat_smooth": 1, "cat_l2": 1}
FOREST = {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}


def outputs(model):
    found = {"raw": partial(model.predict, raw_score=True)}
    if isinstance(model, lgb.LGBMClassifier):
        found["probability"] = model.predict_proba
    elif model.objective_ in ("poisson", "gamma", "tweedie", "cross_entropy_lambda"):
        found["response"] = model.predict
    return found


def check(model, table, method="tree", own=None, **options):
    own = own or outputs(model)
    return assert_explained(model, table, own, method, file=saved(model), **options)


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        (lgb.LGBMRegressor, "value", {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0}),
        (lgb.LGBMRegressor, "value", {"zero_as_missing": True}),
        (lgb.LGBMRegressor, "value", {"use_missing": False}),
        (lgb.LGBMRegressor, "value", {"min_child_samples": 1000}),
        (lgb.LGBMRegressor, "positive", {"objective": "poisson"}),
        (lgb.LGBMRegressor, 2, {"objective": "cross_entropy_lambda"}),
        (lgb.LGBMClassifier, 2, {}),
        (lgb.LGBMClassifier, 2, {"sigmoid": 2.5}),
        (lgb.LGBMClassifier, 2, {"objective": "cross_entropy"}),
        (lgb.LGBMClassifier, 3, {}),
        (lgb.LGBMClassifier, 3, {"objective": "multiclassova", "sigmoid": 0.5}),
    ],
)
def test_options(kind, target, options):
    table, score = numbers(gaps=True)
    check(fit(kind(**SMALL | options), table, outcome(score, target)), table)


def test_a_missing_value_where_training_had_none():
    table, score = numbers()
    model = fit(lgb.LGBMRegressor(**SMALL), table - 0.3, score)
    check(model, table, rows=np.where(np.eye(4), np.nan, table[:4]))


def test_values_next_to_zero_count_as_zero():
    table, score = numbers()
    model = fit(lgb.LGBMRegressor(**SMALL), table, np.sign(table[:, 1]) + score / 10)
    tiny = float(np.float32(1e-35)) * np.array([-1.1, -1, -0.5, 1, 1.1])
    check(model, table, rows=np.repeat(tiny[:, None], 4, axis=1))


def test_a_random_forests_raw_output_is_the_mean_of_its_trees():
    table, score = numbers(gaps=True)
    model = fit(lgb.LGBMRegressor(**SMALL, **FOREST), table, score)
    check(model, table, own={"raw": model.predict})
    model = fit(lgb.LGBMClassifier(**SMALL, **FOREST), table, outcome(score, 2))
    own = {"raw": lambda rows: logit(model.predict_proba(rows)), "probability": model.predict_proba}
    check(model, table, own=own)


def test_a_model_of_the_square_root():
    table, score = numbers()
    model = fit(lgb.LGBMRegressor(**SMALL, reg_sqrt=True), table, score)
    check(model, table, own=outputs(model) | {"response": model.predict})


def test_linear_trees_are_served_through_predict():
    table, score = numbers(gaps=True)
    model = fit(lgb.LGBMRegressor(**SMALL, linear_tree=True), table, score)
    assert "linear_tree" in check(model, table, "exact").why()


def test_a_three_class_booster():
    table, score = numbers()
    options = {"objective": "multiclass", "num_class": 3, "verbose": -1}
    booster = lgb.train(options, lgb.Dataset(table, outcome(score, 3)), 4)
    own = {"raw": partial(booster.predict, raw_score=True), "probability": booster.predict}
    assert check(booster, table, own=own, classes=list("abc")).signature.targets == tuple("abc")


def test_a_custom_objective_has_only_a_margin():
    def logistic(labels, scores):
        chance = 1 / (1 + np.exp(-scores))
        return chance - labels, chance * (1 - chance)

    table, score = numbers()
    model = fit(lgb.LGBMClassifier(**SMALL, objective=logistic), table, outcome(score, 2))
    explainer = check(model, table, own={"raw": outputs(model)["raw"]}, classes=[0, 1])
    assert explainer.signature.units == {"raw": "margin"}


def test_a_wrapper_that_stops_predicting_early_is_served_through_predict():
    table, score = numbers()
    stopping = {"pred_early_stop": True, "pred_early_stop_freq": 1, "pred_early_stop_margin": 0.5}
    model = fit(lgb.LGBMClassifier(**SMALL, **stopping), table, outcome(score, 2))
    explainer = whyphi.Explainer(model, table[:12])
    result = assert_matches(explainer, table[:12], table[12:14], outputs(model)["raw"])
    assert result.explainer == "exact"


def test_early_stopping():
    table, score = numbers()
    train, valid = lgb.Dataset(table[:150], score[:150]), lgb.Dataset(table[150:], score[150:])
    booster = lgb.train(
        {"learning_rate": 0.9, "min_data_in_leaf": 2, "verbose": -1, "early_stopping_round": 5},
        train,
        valid_sets=[valid],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.current_iteration()
    check(booster, table, own={"raw": booster.predict})


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("zero_as_missing", [False, True])
def test_categories_as_labels_and_unseen_ones(ordered, zero_as_missing):
    frame, score = categorical()
    if ordered:
        frame["home"] = frame.home.cat.as_ordered()
    model = lgb.LGBMRegressor(**SMALL, **CATEGORIES, zero_as_missing=zero_as_missing)
    fit(model, frame, score)
    boosters.assert_row_alone_equals_batch(model, frame)
    frame["home"] = frame.home.cat.add_categories("tent")
    frame["grade"] = frame.grade.cat.add_categories(1)
    frame.loc[[286, 295], "home"], frame.loc[[285, 297], "grade"] = "tent", 1
    check(model, frame)


def test_categories_as_codes_take_their_labels_from_the_spec():
    frame, score = categorical()
    codes, labels = as_codes(frame)
    model = lgb.LGBMRegressor(**SMALL, **CATEGORIES)
    model.fit(codes, score, categorical_feature=boosters.CATEGORICAL)
    odd = pd.DataFrame([[30, 17, 9, -1], [30, -0.5, 9, 1.5]], columns=codes.columns)
    check(model, codes, rows=odd)
    own = {"raw": lambda rows: model.predict(as_codes(rows)[0])}
    check(model, frame, own=own, categories=labels)
    with pytest.raises(InvalidInput, match=r"categories\.home"):
        whyphi.Explainer(model, frame)


def test_labels_go_to_their_own_column_beside_a_column_of_codes():
    frame, score = categorical()
    frame["grade"] = frame.grade.cat.codes.astype(float)
    frame["home"] = frame.home.cat.as_ordered()
    model = lgb.LGBMRegressor(**SMALL, **CATEGORIES)
    model.fit(frame, score, categorical_feature=["grade"])
    features = check(model, frame).signature.features
    assert [feature.type for feature in features] == ["number", "category", "number", "number"]


def test_a_column_of_ordered_numbers_is_known_by_its_dtype_or_must_be_named():
    frame, score = categorical()
    frame["grade"] = frame.grade.cat.as_ordered()
    model = fit(lgb.LGBMRegressor(**SMALL, **CATEGORIES), frame, score)
    with pytest.raises(InvalidInput, match="doesn't record which"):
        whyphi.Explainer(model, frame.astype({"grade": int}))
    check(model, frame)
    check(model, frame, categories={"grade": [-2, 3, 10, 40]})


def test_names_with_spaces_and_the_wrappers_labels():
    table, score = numbers()
    frame = pd.DataFrame(table, columns=["a b", "c_d", "é f", "g"])
    model = fit(lgb.LGBMClassifier(**SMALL), frame, outcome(score, "binary"))
    assert check(model, frame).players == tuple(frame)
    assert whyphi.Explainer(model, frame.iloc[:9, ::-1]).signature.targets == ("bad", "good")
    with pytest.raises(InvalidInput, match="another order"):
        whyphi.Explainer(model, frame, features=list(frame)[::-1])


@pytest.mark.parametrize("rng", boosters.generators())
def test_drawn_options_on_awkward_data(rng):
    table, score = boosters.awkward(rng)
    kind, target, objective = pick(
        rng,
        (lgb.LGBMRegressor, "value", pick(rng, "l1", "huber", "fair", "quantile", "mape")),
        (lgb.LGBMRegressor, "positive", pick(rng, "gamma", "tweedie")),
        (lgb.LGBMClassifier, 2, "binary"),
        (lgb.LGBMClassifier, 4, pick(rng, "multiclass", "multiclassova")),
    )
    model = kind(
        **SMALL,
        **pick(rng, {}, {"zero_as_missing": True}, {"use_missing": False}),
        objective=objective,
        boosting_type=pick(rng, "gbdt", "dart", "goss"),
        extra_trees=pick(rng, False, True),
        max_bin=pick(rng, 2, 15, 255),
        sigmoid=pick(rng, 1, 0.7),
    )
    check(fit(model, table[:-30], outcome(score, target)[:-30]), table)


@pytest.fixture(scope="module")
def text():
    frame, score = categorical()
    return saved(fit(lgb.LGBMRegressor(**SMALL, **CATEGORIES), frame, score))


@pytest.mark.parametrize("end", [0, 40, 2000, -400, -60, -5])
def test_a_truncated_file_is_refused(text, end):
    with pytest.raises(ModelRefused, match=r"end is missing|damaged"):
        source.load(text[:end])


@pytest.mark.parametrize(
    "line",
    [
        "left_child=99999",
        "right_child=-99999",
        "left_child=0",
        "split_feature=4",
        "num_leaves=90",
        "cat_boundaries=-5",
        "num_class=7",
    ],
)
def test_a_bad_index_is_refused(text, line):
    pattern = rf"(?m)^{line.partition('=')[0]}=\S+"
    with pytest.raises(ModelRefused, match="damaged"):
        source.load(re.sub(pattern, line, text.decode(), count=1).encode())


def test_windows_line_endings(text):
    assert source.dump(source.load(text.replace(b"\n", b"\r\n"))) == source.dump(source.load(text))
