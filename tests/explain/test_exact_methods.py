"""Fitted models, from `Explainer` down, against brute force through their own predictions."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR

from tests.support.oracle import brute_force
from whyphi import Explainer, WhyphiError

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(rng.normal(size=(200, 4)), columns=list("abcd"))
TABLE["home"] = rng.choice(["rent", "own", "other"], 200)
SCORE = TABLE["a"] * TABLE["b"] + TABLE["c"] + (TABLE["home"] == "own")
BACKGROUND, ROWS = TABLE[:12], TABLE[11:14]


def fit(estimator, n_classes):
    one_hot = OneHotEncoder(sparse_output=False)
    encoder = make_column_transformer((one_hot, ["home"]), remainder=StandardScaler())
    target = pd.qcut(SCORE, n_classes, labels=False) if n_classes else SCORE
    return make_pipeline(encoder, estimator).fit(TABLE, target)


def network():
    return MLPClassifier((8, 4), tol=0.1, random_state=0)


def booster():
    return LGBMClassifier(n_estimators=15, n_jobs=1, verbose=-1)


def assert_true_values(result, predict, rows=ROWS):
    for index, phi in enumerate(result.phi):
        truth, _ = brute_force(predict, rows[index : index + 1], BACKGROUND)
        np.testing.assert_allclose(phi, truth, rtol=0, atol=1e-9)
    assert result.exact.all()


@pytest.mark.parametrize(
    ("estimator", "n_classes", "output"),
    [
        (SVC(), 2, "decision_function"),
        (SVR(), None, "predict"),
        (KernelRidge(kernel="rbf"), None, "predict"),
    ],
)
def test_auto_integrates_an_rbf_machine(estimator, n_classes, output):
    model = fit(estimator, n_classes)
    result = Explainer(model, BACKGROUND).explain(ROWS)
    assert result.explainer == "quadrature"
    assert_true_values(result, getattr(model, output))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    ("make", "n_classes", "method"),
    [
        (LogisticRegression, 2, "quadrature"),
        (LogisticRegression, 3, "exact"),
        (booster, 2, "exact"),
        (booster, 3, "exact"),
        (network, 2, "exact"),
        (network, 3, "exact"),
    ],
)
def test_probabilities_get_their_own_shapley_values(make, n_classes, method):
    model = fit(make(), n_classes)
    result = Explainer(model, BACKGROUND, threads=2).explain(ROWS, scale="probability", target=0)
    assert result.explainer == method
    assert_true_values(result, lambda rows: model.predict_proba(rows)[:, 0])


def test_auto_moves_on_from_a_row_that_quadrature_declines():
    model, rows = fit(LogisticRegression(), 2), ROWS.assign(c=[0, 1e6, 1])
    explainer = Explainer(model, BACKGROUND)
    result = explainer.explain(rows, scale="probability")
    assert [each.method for each in result.stats] == ["quadrature", "exact", "quadrature"]
    assert_true_values(result, lambda rows: model.predict_proba(rows)[:, 1], rows)
    with pytest.raises(WhyphiError, match="log-odds"):
        explainer.explain(rows, scale="probability", explainer="quadrature")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_deep_and_gradient_are_never_exact(n_classes):
    explainer = Explainer(fit(network(), n_classes), BACKGROUND)
    deep, gradient = (
        explainer.explain(ROWS, explainer=method, target=0, max_evaluations=5000)
        for method in ("deep", "gradient")
    )
    assert not deep.exact.any()
    assert not gradient.exact.any()
    assert deep.sampling_error is None
    assert deep.additivity_error.max() < 1e-12
    assert (gradient.additivity_error < 4 * gradient.sampling_error.sum(axis=1)).all()
