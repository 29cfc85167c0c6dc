"""Calibrations, stacks, votes, isolation forests and multi-label classifiers need no code."""

from functools import partial

import numpy as np
import pytest
import sklearn
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from packaging.version import Version
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVR, LinearSVC
from xgboost import XGBClassifier, XGBRegressor

import whyphi
from tests.support.models import (
    LABELS,
    NUMBERS,
    assert_matches,
    fit,
    mixed,
    numbers,
    outcome,
    quietly,
    take,
)
from tests.support.oracle import brute_force, brute_force_pairs
from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.models.building import build_model
from whyphi.models.model import BlackBox
from whyphi.models.package import open_package, pack, read_manifest
from whyphi.models.package.structure import check_scorer
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.explanations import Options
from whyphi.tables.rows import Rows
from whyphi.tables.table import as_table

FEW = {"n_estimators": 4, "random_state": 0}
FOREST = ensemble.RandomForestClassifier(max_depth=4, **FEW)
BOOSTER = ensemble.GradientBoostingClassifier(**FEW)
LOGISTIC = LogisticRegression()


def for_lines(model):
    numeric = make_pipeline(SimpleImputer(), StandardScaler())
    labels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_pipeline(make_column_transformer((numeric, NUMBERS), (labels, LABELS)), model)


def for_trees(model):
    """Gaps reach the trees, and must not reach a linear member."""
    labels = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    return make_pipeline(make_column_transformer((labels, LABELS), remainder="passthrough"), model)


def reopened(model, background):
    opened = open_package(pack(model, as_table(background)), ModelPolicy())
    for scorer in opened.scorers.values():
        assert not isinstance(scorer.head, BlackBox), scorer.head.reason
    return opened


def check(model, table, expected):
    """`expected` has each scale, the default first, with its method and the library's output."""
    background, rows = take(table, slice(0, 12)), take(table, slice(20, 23))
    explainer = whyphi.Explainer(model, background, threads=1)
    assert list(explainer.signature.units) == list(expected)
    for scale, (method, output) in expected.items():
        result = assert_matches(explainer, background, rows, output, scale=scale)
        assert result.explainer == method, explainer.why(scale)
    reopened(model, background)
    return explainer


def mean_of_folds(model, output):
    folds = [fold.estimator for fold in model.calibrated_classifiers_]
    return lambda rows: np.mean([output(fold, rows) for fold in folds], axis=0)


def decisions(model, rows):
    return model.decision_function(rows)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("folds", [1, 2])
def test_a_calibrated_booster(kind, method, folds):
    table, score = numbers()
    target = outcome(score, kind)
    inner = BOOSTER if folds > 1 else FrozenEstimator(fit(clone(BOOSTER), table, target))
    model = fit(CalibratedClassifierCV(inner, method=method, cv=2), table, target)
    margin = mean_of_folds(model, decisions)
    explainer = check(
        model, table, {"probability": ("exact", model.predict_proba), "raw": ("tree", margin)}
    )
    unit = "uncalibrated log-odds" if kind == "binary" else "uncalibrated logit"
    assert explainer.signature.units["raw"] == unit + ", mean of 2 folds" * (folds > 1)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_a_calibrated_forest_has_its_own_probability_as_raw(method):
    table, score = numbers()
    # No pure leaves: beside a probability of 1, the library's temperature magnifies its rounding.
    forest = clone(FOREST).set_params(min_samples_leaf=30)
    model = fit(CalibratedClassifierCV(forest, method=method, cv=2), table, outcome(score, 2))
    own = mean_of_folds(model, lambda fold, rows: fold.predict_proba(rows))
    explainer = check(
        model, table, {"probability": ("exact", model.predict_proba), "raw": ("tree", own)}
    )
    assert explainer.signature.units["raw"].startswith("uncalibrated probability")


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_a_calibrated_forest_whose_trees_all_agree(kind):
    """A probability of exactly 0 or 1 has no logit, and a tenth of a vote has no exact float."""
    table, score = numbers()
    forest = ensemble.RandomForestClassifier(10, random_state=0)
    model = fit(CalibratedClassifierCV(forest, cv=2), table, outcome(score, kind))
    own = mean_of_folds(model, lambda fold, rows: fold.predict_proba(rows))
    assert (own(table[:23]) == 0).any()
    check(model, table, {"probability": ("exact", model.predict_proba), "raw": ("tree", own)})


@pytest.mark.parametrize("overconfidence", [1, 30])
def test_a_calibrated_logistic_regression(overconfidence):
    table, score = numbers()
    target = outcome(score + np.random.default_rng(0).normal(0, 2, len(score)), 2)
    inner = fit(LogisticRegression(), table, target)
    inner.coef_ *= overconfidence
    model = fit(CalibratedClassifierCV(FrozenEstimator(inner), cv=2), table, target)
    # From 1.10, scikit-learn clips the log-odds at 36, which only an overconfident model shows.
    is_clipped = overconfidence > 1 and Version(sklearn.__version__) >= Version("1.10")
    probability = ("exact" if is_clipped else "quadrature", model.predict_proba)
    check(model, table, {"probability": probability, "raw": ("linear", inner.decision_function)})


def test_folds_of_a_linear_pipeline_are_integrated():
    frame, score = mixed()
    model = fit(CalibratedClassifierCV(for_lines(LinearSVC()), cv=2), frame, outcome(score, 2))
    margin = mean_of_folds(model, decisions)
    check(
        model,
        frame,
        {"probability": ("quadrature", model.predict_proba), "raw": ("linear", margin)},
    )


@pytest.mark.parametrize(
    ("booster", "option"),
    [
        (XGBClassifier(**FEW), {"output_margin": True}),
        (LGBMClassifier(verbose=-1, zero_as_missing=True, **FEW), {"raw_score": True}),
        (
            CatBoostClassifier(verbose=0, allow_writing_files=False, thread_count=1, **FEW),
            {"prediction_type": "RawFormulaVal"},
        ),
    ],
    ids=["xgboost", "lightgbm", "catboost"],
)
def test_other_libraries_boosters_calibrate(booster, option):
    table, score = numbers(gaps=True)
    model = fit(CalibratedClassifierCV(booster, cv=2), table, outcome(score, 2))
    margin = mean_of_folds(model, lambda fold, rows: fold.predict(rows, **option))
    check(model, table, {"probability": ("exact", model.predict_proba), "raw": ("tree", margin)})


REGRESSORS = [
    ("forest", for_trees(ensemble.RandomForestRegressor(max_depth=4, **FEW))),
    ("gone", "drop"),
    ("ridge", for_lines(Ridge())),
    ("xgboost", for_trees(XGBRegressor(**FEW))),
    ("lightgbm", for_trees(LGBMRegressor(verbose=-1, zero_as_missing=True, **FEW))),
]


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (ensemble.VotingRegressor(REGRESSORS, weights=[1, 9, 2, 3, 4]), "tree"),
        (ensemble.StackingRegressor(REGRESSORS, cv=2), "tree"),
        (ensemble.VotingRegressor([*REGRESSORS[:3], ("svr", for_lines(SVR()))]), "quadrature"),
        (
            ensemble.VotingRegressor([*REGRESSORS[:3], ("glm", for_lines(PoissonRegressor()))]),
            "exact",
        ),
    ],
)
def test_regressors_behind_their_own_preprocessing_add_up(model, method):
    frame, score = mixed()
    model = fit(model, frame, outcome(score, "positive"))
    check(model, frame, {"raw": (method, model.predict)})


@pytest.mark.parametrize(("kind", "method"), [("binary", "quadrature"), ("multiclass", "exact")])
def test_probabilities_of_a_forest_and_a_logistic_regression_add_up(kind, method):
    frame, score = mixed()
    members = [("forest", for_trees(FOREST)), ("line", for_lines(LOGISTIC))]
    vote = ensemble.VotingClassifier(members, voting="soft", weights=np.array([1, 3]))
    fit(vote, frame, outcome(score, kind))
    check(vote, frame, {"probability": (method, vote.predict_proba)})
    stack = fit(ensemble.StackingClassifier(members, cv=2), frame, outcome(score, kind))
    expected = {
        "probability": ("exact", stack.predict_proba),
        "raw": (method, stack.decision_function),
    }
    check(stack, frame, expected)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_a_stack_of_margins_with_the_columns_passed_through(kind):
    table, score = numbers()
    stack = ensemble.StackingClassifier(
        [("a", BOOSTER), ("b", LinearSVC())],
        stack_method="decision_function",
        passthrough=True,
        cv=2,
    )
    model = fit(make_pipeline(StandardScaler(), stack), table, outcome(score, kind))
    expected = {
        "probability": ("exact", model.predict_proba),
        "raw": ("tree", model.decision_function),
    }
    check(model, table, expected)


@pytest.mark.parametrize(("other", "method"), [(Ridge(), "tree"), (SVR(), "quadrature")])
def test_the_members_pairs_add_up(other, method):
    table, score = numbers()
    members = [("a", ensemble.RandomForestRegressor(max_depth=4, **FEW)), ("b", other)]
    model = fit(ensemble.VotingRegressor(members, weights=[3, 1]), table, score)
    built, rows = build_model(model, as_table(table[:12])), as_table(table[:12])
    engine = Engine(built, build_background(rows, built.signature.features), {})
    plan = engine.plan(Options(interactions=6))
    result = engine.explain(plan, engine.parser.parse_any(table[20]))
    assert result.explainer == method
    above = np.triu_indices(4, 1)
    expected = brute_force_pairs(model.predict, table[20], table[:12])
    [halves] = result.pair_values.matrices(result.phi)
    np.testing.assert_allclose(2 * halves[above], expected[above], atol=1e-9)


def test_they_stay_exact_behind_a_step_that_mixes_columns():
    table, score = numbers()
    ratio = FunctionTransformer(lambda rows: np.column_stack([rows, rows[:, 0] / rows[:, 3]]))
    members = [("a", ensemble.RandomForestRegressor(max_depth=4, **FEW)), ("b", Ridge())]
    stack = fit(make_pipeline(ratio, ensemble.StackingRegressor(members, cv=2)), table, score)
    check(stack, table, {"raw": ("tree", stack.predict)})

    model = make_pipeline(ratio, CalibratedClassifierCV(BOOSTER, cv=2))
    margin = mean_of_folds(fit(model, table, outcome(score, 2))[-1], decisions)
    expected = {
        "probability": ("exact", model.predict_proba),
        "raw": ("tree", lambda rows: margin(ratio.transform(rows))),
    }
    check(model, table, expected)


@pytest.mark.parametrize("options", [{}, {"max_features": 0.5, "contamination": 0.1}])
def test_an_isolation_forests_path_length_is_a_sum_of_trees(options):
    table, _ = numbers(gaps=True)
    model = fit(ensemble.IsolationForest(max_samples=64, **FEW, **options), table, None)
    typical = 2 * (np.log(63) + np.euler_gamma) - 2 * 63 / 64  # Liu, Ting and Zhou, equation 1

    def lengths(rows):
        return -np.log2(-model.score_samples(rows)) * typical

    expected = {"raw": ("exact", model.decision_function), "path_length": ("tree", lengths)}
    check(model, table, expected)


def label_output(model, scale, rows):
    if scale == "raw" and isinstance(model, MultiOutputClassifier):
        return np.column_stack([each.decision_function(rows) for each in model.estimators_])
    found = model.decision_function(rows) if scale == "raw" else model.predict_proba(rows)
    return np.column_stack([each[:, 1] for each in found]) if isinstance(found, list) else found


@pytest.mark.parametrize("n_labels", [2, 3])
@pytest.mark.parametrize(
    ("model", "methods"),
    [
        (FOREST, {"probability": "tree"}),
        (MultiOutputClassifier(FOREST), {"probability": "tree"}),
        (MultiOutputClassifier(BOOSTER), {"raw": "tree", "probability": "exact"}),
        (OneVsRestClassifier(LOGISTIC), {"raw": "linear", "probability": "quadrature"}),
        (RidgeClassifier(), {"raw": "linear"}),
        (MLPClassifier((4,), max_iter=5, random_state=0), {"probability": "exact"}),
        (KNeighborsClassifier(), {"probability": "exact"}),
        (ClassifierChain(LOGISTIC), {"probability": "exact", "raw": "exact"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_label_is_an_output(model, methods, n_labels):
    table, score = numbers()
    target = np.column_stack([score > 1, table[:, 0] > 0, score < 2])[:, :n_labels].astype(int)
    model, names = fit(clone(model), table, target), ["late", "new", "small"][:n_labels]
    explainer = whyphi.Explainer(model, table[:12], classes=names)
    assert list(explainer.signature.units) == list(methods)
    for scale, method in methods.items():
        phi, _ = quietly(brute_force, partial(label_output, model, scale), table[20], table[:12])
        for place, name in enumerate(names):
            result = explainer.explain(table[20], scale=scale, target=name)
            assert result.explainer == method
            np.testing.assert_allclose(result.phi[0], phi[:, place], atol=1e-9)
    if not isinstance(model, KNeighborsClassifier | ClassifierChain):
        reopened(model, table[:12])


def test_an_output_with_more_classes_has_a_target_for_each():
    table, score = numbers()
    target = np.column_stack([outcome(score, "binary"), outcome(table[:, 0], "multiclass")])
    model = fit(clone(FOREST), table, target)
    explainer = whyphi.Explainer(model, table[:12])
    assert explainer.signature.targets == (0, "1=high", "1=low", "1=mid")
    phi, _ = brute_force(lambda rows: model.predict_proba(rows)[1][:, 1], table[20], table[:12])
    result = explainer.explain(table[20], target="1=low")
    assert result.explainer == "tree"
    np.testing.assert_allclose(result.phi[0], phi, atol=1e-12)


def test_a_stored_sum_is_checked_and_says_that_it_holds_training_rows():
    table, score = numbers()
    members = [("a", SVR()), ("b", ensemble.RandomForestRegressor(**FEW))]
    package = pack(fit(ensemble.VotingRegressor(members), table, score), as_table(table[:12]))
    assert read_manifest(package).embeds_training_rows
    signature, scorers = open_package(package, ModelPolicy())[:2]
    head = scorers["raw"].head
    last = head.members[-1]
    for faulty in (
        last._replace(columns=last.columns + 99),
        last._replace(columns=last.columns[:1]),
        last._replace(weights=np.ones((2, 1))),
    ):
        scorer = scorers["raw"]._replace(head=head._replace(members=(faulty,)))
        with pytest.raises(ValueError, match=r"absent|don't fit"):
            check_scorer(scorer, signature, Rows(table[:2]))
