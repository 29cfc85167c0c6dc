import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, svm, tree
from sklearn.compose import TransformedTargetRegressor
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import StandardScaler

import whyphi
from tests.support.models import (
    assert_explained,
    fit,
    mixed,
    needs_version,
    numbers,
    outcome,
)
from whyphi.models.adapters import scikit_learn
from whyphi.models.source import Hints, NoFastPath
from whyphi.shapley.forms import Network, RbfMachine
from whyphi.tables.rows import Rows

FEW = {"n_estimators": 4, "random_state": 0}
ROUNDS = {"max_iter": 5, "min_samples_leaf": 5}
LOGISTIC = linear_model.LogisticRegression
RIDGE = linear_model.Ridge
STUMPY = tree.DecisionTreeClassifier(max_depth=3)
FOREST = ensemble.RandomForestRegressor(**FEW)
BOOSTER = ensemble.GradientBoostingRegressor(**FEW)
CLASS_TREES = [("a", STUMPY), ("b", ensemble.ExtraTreesClassifier(**FEW))]

CASES = {
    "linear": [
        (linear_model.LinearRegression(), "value"),
        (linear_model.LinearRegression(fit_intercept=False), "several"),
        (linear_model.ElasticNet(0.05), "several"),
        (linear_model.HuberRegressor(), "value"),
        (linear_model.BayesianRidge(), "value"),
        (linear_model.SGDRegressor(average=True, random_state=0), "value"),
        (linear_model.RANSACRegressor(random_state=0), "value"),
        (linear_model.PoissonRegressor(), "positive"),
        (linear_model.GammaRegressor(), "positive"),
        (linear_model.TweedieRegressor(power=0), "value"),
        (linear_model.TweedieRegressor(power=0, link="log"), "positive"),
        (LOGISTIC(), "binary"),
        (LOGISTIC(), "multiclass"),
        (LOGISTIC(solver="liblinear"), "binary"),
        (linear_model.RidgeClassifier(), "binary"),
        (linear_model.RidgeClassifier(), "multiclass"),
        (linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0), "multiclass"),
        (linear_model.SGDClassifier("modified_huber", alpha=0.1, random_state=0), "binary"),
        (LinearDiscriminantAnalysis(), "multiclass"),
        (PLSRegression(2), "several"),
        (svm.LinearSVC(), "multiclass"),
        (svm.LinearSVR(random_state=0), "value"),
        (svm.SVC(kernel="linear"), "binary"),
        (KernelRidge(), "several"),
        (GridSearchCV(RIDGE(), {"alpha": [0.1, 500]}, cv=2), "value"),
        (FixedThresholdClassifier(LOGISTIC(), threshold=0.3), "binary"),
        (RFE(LOGISTIC(), n_features_to_select=2), "binary"),
        (OneVsRestClassifier(LOGISTIC()), "multiclass"),
        (OneVsRestClassifier(LOGISTIC()), "binary"),
        (MultiOutputRegressor(linear_model.HuberRegressor()), "several"),
        (ensemble.BaggingRegressor(RIDGE(), bootstrap_features=True, **FEW), "value"),
        (ensemble.VotingRegressor([("a", RIDGE(90)), ("b", RIDGE())], weights=[3, 1]), "value"),
        (TransformedTargetRegressor(RIDGE(), func=np.log, inverse_func=np.exp), "positive"),
        (TransformedTargetRegressor(RIDGE(), transformer=StandardScaler()), "value"),
    ],
    "tree": [
        (tree.DecisionTreeRegressor(), "several"),
        (tree.DecisionTreeRegressor(min_samples_split=1000), "value"),
        (tree.DecisionTreeClassifier(max_leaf_nodes=9, class_weight={"bad": 5}), "binary"),
        (tree.ExtraTreeClassifier(ccp_alpha=0.004, random_state=0), "multiclass"),
        (ensemble.RandomForestClassifier(**FEW), "multiclass"),
        (ensemble.RandomForestClassifier(monotonic_cst=[1, 0, -1, 0], **FEW), "binary"),
        (ensemble.ExtraTreesRegressor(**FEW), "several"),
        *(
            (ensemble.GradientBoostingRegressor(loss=loss, **FEW), "value")
            for loss in ("squared_error", "absolute_error", "huber", "quantile")
        ),
        (ensemble.GradientBoostingRegressor(init="zero", **FEW), "value"),
        (ensemble.GradientBoostingClassifier(**FEW), "binary"),
        (ensemble.GradientBoostingClassifier(loss="exponential", **FEW), "binary"),
        (ensemble.GradientBoostingClassifier(**FEW), "multiclass"),
        *(
            (ensemble.HistGradientBoostingRegressor(loss, quantile=0.8, **ROUNDS), "positive")
            for loss in ("squared_error", "absolute_error", "gamma", "poisson", "quantile")
        ),
        (ensemble.HistGradientBoostingClassifier(**ROUNDS), "binary"),
        (ensemble.HistGradientBoostingClassifier(**ROUNDS), "multiclass"),
        (ensemble.AdaBoostClassifier(STUMPY, **FEW), "binary"),
        (ensemble.AdaBoostClassifier(STUMPY, learning_rate=0.5, **FEW), "multiclass"),
        (ensemble.BaggingClassifier(max_features=3, **FEW), "multiclass"),
        (ensemble.BaggingRegressor(bootstrap_features=True, **FEW), "value"),
        (ensemble.VotingClassifier(CLASS_TREES, voting="soft", weights=[1, 4]), "multiclass"),
        (
            ensemble.VotingRegressor(
                [("a", FOREST), ("b", "drop"), ("c", BOOSTER)], weights=[1, 5, 2]
            ),
            "value",
        ),
        (MultiOutputRegressor(BOOSTER), "several"),
        (OneVsRestClassifier(ensemble.GradientBoostingClassifier(**FEW)), "multiclass"),
        (TransformedTargetRegressor(FOREST, transformer=StandardScaler()), "value"),
    ],
}

# Each with words from the reason that its user is given.
BLACK_BOXES = [
    (ensemble.StackingRegressor([("a", RIDGE())], FOREST, cv=2), "value", "Stacking"),
    (KNeighborsClassifier(), "multiclass", "neighbours"),
    (GaussianNB(), "binary", "GaussianNB"),
    (QuadraticDiscriminantAnalysis(), "multiclass", "Quadratic"),
    (svm.SVC(), "multiclass", "votes"),
    (svm.SVR(kernel="poly"), "value", "kernel"),
    (ensemble.AdaBoostRegressor(**FEW), "value", "median"),
    (ensemble.AdaBoostClassifier(LOGISTIC(), **FEW), "binary", "not single trees"),
    (ensemble.GradientBoostingRegressor(init=RIDGE(), **FEW), "value", "Ridge"),
    (TransformedTargetRegressor(RIDGE(), func=np.sqrt, inverse_func=np.square), "positive", "log"),
]


def name_of(value):
    return value if isinstance(value, str) else type(value).__name__


def fitted_on_numbers(model, kind):
    table, score = numbers()
    return fit(model, table, outcome(score, kind)), table


@pytest.mark.parametrize(
    ("model", "kind", "method"),
    [(*case, method) for method, cases in CASES.items() for case in cases],
    ids=name_of,
)
def test_closed_forms_match_brute_force(model, kind, method):
    assert_explained(*fitted_on_numbers(model, kind), method)


@pytest.mark.parametrize(("model", "kind"), [*CASES["linear"], *CASES["tree"]], ids=name_of)
def test_every_converted_scale_reproduces_the_library(model, kind):
    """Verification would hide a wrong link behind a black box, so look before it does."""
    assert_converts(*fitted_on_numbers(model, kind))


def assert_converts(model, table):
    signature = scikit_learn.signature(model, Hints())
    scorers = scikit_learn.convert(model, signature)
    if getattr(model, "loss", None) != "modified_huber":
        assert scorers.keys() == signature.units.keys()
    for scale, scorer in scorers.items():
        expected = scikit_learn.predict(model, signature, Rows(table), scale)
        np.testing.assert_allclose(scorer.predict(Rows(table)), expected, rtol=1e-9, atol=1e-11)
    return scorers[signature.default_scale].head


@pytest.mark.parametrize(
    ("model", "kind", "form"),
    [
        (MLPRegressor(hidden_layer_sizes=(6, 4), max_iter=20, random_state=0), "several", Network),
        (MLPClassifier((6,), "tanh", max_iter=20, random_state=0), "binary", Network),
        (MLPClassifier((6,), "logistic", max_iter=20, random_state=0), "multiclass", Network),
        (svm.SVC(), "binary", RbfMachine),
        (svm.NuSVC(gamma=0.7), "binary", RbfMachine),
        (svm.SVR(gamma="auto"), "value", RbfMachine),
        (svm.OneClassSVM(), "value", RbfMachine),
        (KernelRidge(kernel="rbf"), "several", RbfMachine),
    ],
    ids=name_of,
)
def test_networks_and_kernel_machines(model, kind, form):
    model, table = fitted_on_numbers(model, kind)
    assert isinstance(assert_converts(model, table), form)
    assert_explained(model, table, "exact" if form is Network else "quadrature")


@needs_version("1.7")
def test_a_poisson_network_has_a_log_link():
    model = MLPRegressor(loss="poisson", hidden_layer_sizes=(5,), max_iter=20, random_state=0)
    explainer = assert_explained(*fitted_on_numbers(model, "positive"), "exact")
    assert list(explainer.signature.units) == ["raw", "response"]


def test_a_log1p_target_is_raw_before_its_inverse():
    logged = TransformedTargetRegressor(
        tree.DecisionTreeRegressor(), func=np.log1p, inverse_func=np.expm1
    )
    model, table = fitted_on_numbers(logged, "positive")
    assert_explained(model, table, "tree", output=model.regressor_.predict)
    # A mean of such models is not a sum of their trees.
    mean = fit(ensemble.VotingRegressor([("a", logged), ("b", logged)]), table, table[:, 3])
    assert "no portable form" in assert_explained(mean, table, "exact").why()


@pytest.mark.parametrize(("model", "kind", "words"), BLACK_BOXES, ids=name_of)
def test_black_boxes_are_right_and_say_why(model, kind, words):
    model, table = fitted_on_numbers(model, kind)
    with pytest.raises(NoFastPath, match=words):
        scikit_learn.convert(model, scikit_learn.signature(model, Hints()))
    assert_explained(model, table, "exact")


def test_scores_for_pairs_of_classes_are_not_taken_for_scores_of_classes():
    pairwise, table = fitted_on_numbers(svm.SVC(decision_function_shape="ovo"), "multiclass")
    by_class, _ = fitted_on_numbers(svm.SVC(), "multiclass")
    assert_explained(pairwise, table, "exact", output=by_class.decision_function)


def test_a_classifier_without_scores_is_explained_by_its_label():
    model, table = fitted_on_numbers(ensemble.VotingClassifier(CLASS_TREES), "multiclass")
    explainer = assert_explained(
        model, table, "exact", output=lambda rows: model.predict(rows)[:, None] == model.classes_
    )
    assert list(explainer.signature.units) == ["raw"]


def test_wrappers_that_need_no_fit():
    model, table = fitted_on_numbers(LOGISTIC(), "binary")
    assert_explained(FrozenEstimator(model), table, "linear")


def test_a_subclass_is_not_trusted_to_predict_as_its_parent():
    class Capped(RIDGE):
        def predict(self, rows):
            return np.minimum(super().predict(rows), 50)

    model, table = fitted_on_numbers(Capped(), "value")
    assert_explained(model, table, "exact", rows=table[:2] + 100)


@pytest.mark.parametrize("wants_frame", [True, False])
def test_any_object_that_predicts(wants_frame):
    class Rule:
        def predict(self, rows):
            return rows["a"] * rows["b"] if wants_frame else rows[:, 0] * rows[:, 1]

    background = pd.DataFrame({"a": [0.0], "b": [0.0]})
    result = whyphi.Explainer(Rule(), background).explain({"a": 2, "b": 3})
    np.testing.assert_allclose(result.phi, [[3, 3]])


@pytest.mark.parametrize(
    "model",
    [FOREST, ensemble.HistGradientBoostingRegressor(**ROUNDS), tree.ExtraTreeRegressor()],
    ids=name_of,
)
@pytest.mark.parametrize("trained_with_gaps", [True, False])
def test_missing_values_follow_the_trees(model, trained_with_gaps):
    table, score = numbers(gaps=trained_with_gaps)
    assert_explained(fit(model, table, score), numbers(gaps=True)[0], "tree")


@pytest.mark.parametrize(
    "kind",
    [
        ensemble.HistGradientBoostingRegressor,
        *(
            pytest.param(kind, marks=needs_version("1.10"))
            for kind in (
                tree.DecisionTreeRegressor,
                tree.ExtraTreeRegressor,
                ensemble.RandomForestRegressor,
                ensemble.ExtraTreesRegressor,
            )
        ),
    ],
)
def test_native_categories_with_gaps_and_unseen_labels(kind):
    frame, score = mixed()
    model = kind(categorical_features=["home", "grade"], max_depth=5, random_state=0)
    model.set_params(**{name: 5 for name in ("max_iter", "n_estimators") if hasattr(model, name)})
    rows = frame[20:23].assign(home=["castle", np.nan, "007"], grade=[3, 7, 40])
    assert_explained(fit(model, frame, score), frame, "tree", rows=rows)
