"""Keeps the table of models, scales and explainers in the manual true."""

from pathlib import Path

import numpy as np
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from onnx.parser import parse_model
from sklearn import ensemble, linear_model, neighbors, neural_network, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge
from sklearn.naive_bayes import GaussianNB
from xgboost import XGBClassifier, XGBRegressor

import whyphi
from tests.support.models import fit, numbers, outcome

PAGE = Path(__file__).parents[3] / "docs" / "models.md"
SCALES = ("raw", "probability", "response")

FEW = {"n_estimators": 2}
LIGHT = {"verbose": -1, **FEW}
CAT = {"verbose": False, "allow_writing_files": False, **FEW}
NETWORK = {"hidden_layer_sizes": 3, "max_iter": 2}
LINEARS = [("a", linear_model.Ridge()), ("b", linear_model.Lasso())]
TREES = [("a", tree.DecisionTreeRegressor()), ("b", tree.ExtraTreeRegressor())]
VOTERS = [("a", tree.DecisionTreeClassifier()), ("b", tree.ExtraTreeClassifier())]


def trained(kind, *models):
    table, score = numbers(rows=100)
    return lambda: [fit(model, table, outcome(score, kind)) for model in models]


def onnx_graphs(*last_nodes):
    text = """
        <ir_version: 9, opset_import: ["": 17]>
        model (float[n, 4] x) => (float[n, 2] y)
        <float[4, 2] w = {1, -1, 0.5, 2, -0.3, 0, 0.1, 0.7}>
        { h = MatMul(x, w) LAST }
    """
    return lambda: [parse_model(text.replace("LAST", node)) for node in last_nodes]


EXAMPLES = {
    "Linear regressors, PLS, linear SVR": trained(
        "value", linear_model.Lasso(), PLSRegression(), svm.LinearSVR()
    ),
    "Poisson, gamma and Tweedie GLMs": trained(
        "positive",
        linear_model.PoissonRegressor(),
        linear_model.GammaRegressor(),
        linear_model.TweedieRegressor(power=1.5),
    ),
    "Logistic regression and LDA, two classes": trained(
        2, linear_model.LogisticRegression(), LinearDiscriminantAnalysis()
    ),
    "Logistic regression and LDA, more classes": trained(
        3, linear_model.LogisticRegression(), LinearDiscriminantAnalysis()
    ),
    "Ridge classifier, linear SVC": trained(2, linear_model.RidgeClassifier(), svm.LinearSVC()),
    "Regression trees, forests and gradient boosting": trained(
        "value",
        tree.DecisionTreeRegressor(),
        ensemble.RandomForestRegressor(**FEW),
        ensemble.GradientBoostingRegressor(**FEW),
        ensemble.HistGradientBoostingRegressor(max_iter=2),
    ),
    "Classification trees and forests": trained(
        3, tree.DecisionTreeClassifier(), ensemble.ExtraTreesClassifier(**FEW)
    ),
    "Gradient boosting and AdaBoost classifiers": trained(
        2,
        ensemble.GradientBoostingClassifier(**FEW),
        ensemble.HistGradientBoostingClassifier(max_iter=2),
        ensemble.AdaBoostClassifier(**FEW),
    ),
    "Histogram gradient boosting with a Poisson or gamma loss": trained(
        "positive", ensemble.HistGradientBoostingRegressor("gamma", max_iter=2)
    ),
    "Bagging, voting and stacking regressors of trees, or of trees and linear models": trained(
        "value",
        ensemble.BaggingRegressor(**FEW),
        ensemble.VotingRegressor([TREES[0], LINEARS[1]]),
        ensemble.StackingRegressor(TREES, cv=2),
    ),
    "Bagging, voting and stacking regressors of linear models": trained(
        "value",
        ensemble.BaggingRegressor(linear_model.Ridge(), **FEW),
        ensemble.VotingRegressor(LINEARS),
        ensemble.StackingRegressor(LINEARS, cv=2),
    ),
    "Bagging and soft voting classifiers of trees": trained(
        2, ensemble.BaggingClassifier(**FEW), ensemble.VotingClassifier(VOTERS, voting="soft")
    ),
    "Soft voting of forests and logistic regressions, two classes": trained(
        2,
        ensemble.VotingClassifier(
            [VOTERS[0], ("line", linear_model.LogisticRegression())], voting="soft"
        ),
    ),
    "Stacking classifiers of forests": trained(2, ensemble.StackingClassifier(VOTERS, cv=2)),
    "Calibrated trees, forests and boosters": trained(
        2, CalibratedClassifierCV(ensemble.RandomForestClassifier(**FEW), cv=2)
    ),
    "Linear classifiers with sigmoid calibration, two classes": trained(
        2, CalibratedClassifierCV(cv=2)
    ),
    "RBF SVR, two-class SVC and kernel ridge": trained(
        2, svm.SVR(), svm.SVC(), KernelRidge(kernel="rbf")
    ),
    "SVC with more classes or another kernel": lambda: [
        *trained(3, svm.SVC())(),
        *trained(2, svm.SVC(kernel="poly"))(),
    ],
    "MLP, nearest-neighbour and AdaBoost regressors": trained(
        "value",
        neural_network.MLPRegressor(**NETWORK),
        neighbors.KNeighborsRegressor(),
        ensemble.AdaBoostRegressor(**FEW),
    ),
    "MLP, nearest-neighbour and naive Bayes classifiers": trained(
        2,
        neural_network.MLPClassifier(**NETWORK),
        neighbors.KNeighborsClassifier(),
        GaussianNB(),
    ),
    "Hard voting, other outlier detectors than an SVM or an isolation forest": trained(
        2, ensemble.VotingClassifier(VOTERS), neighbors.LocalOutlierFactor(novelty=True)
    ),
    "XGBoost, LightGBM and CatBoost regressors": trained(
        "value", XGBRegressor(**FEW), LGBMRegressor(**LIGHT), CatBoostRegressor(**CAT)
    ),
    "XGBoost, LightGBM and CatBoost classifiers": trained(
        3, XGBClassifier(**FEW), LGBMClassifier(**LIGHT), CatBoostClassifier(**CAT)
    ),
    "XGBoost, LightGBM and CatBoost with a log link": trained(
        "positive",
        XGBRegressor(objective="reg:gamma", **FEW),
        LGBMRegressor(objective="tweedie", **LIGHT),
        CatBoostRegressor(loss_function="Poisson", **CAT),
    ),
    "XGBoost's linear booster, as a regressor": trained(
        "value", XGBRegressor(booster="gblinear", **FEW)
    ),
    "LightGBM linear trees, as a regressor": trained(
        "value", LGBMRegressor(linear_tree=True, **LIGHT)
    ),
    "ONNX graphs that are one affine map": onnx_graphs("y = Identity(h)"),
    "Other ONNX regressors, dense networks among them": onnx_graphs("y = Tanh(h)", "y = Mul(h, h)"),
    "Other ONNX classifiers with probabilities": onnx_graphs("y = Softmax(h)"),
    "A function": lambda: [lambda rows: np.prod(rows, axis=1)],
}


def documented():
    text = PAGE.read_text().partition("| Model | `raw` | `probability` | `response` |\n")[2]
    lines = text.partition("\n\n")[0].splitlines()[1:]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {name: cells for name, *cells in rows}


def test_every_row_has_examples():
    assert list(documented()) == list(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_row_is_true(name):
    for model in EXAMPLES[name]():
        explainer = whyphi.Explainer(model, numbers(rows=10)[0])
        signature = explainer.signature
        cells = dict.fromkeys(SCALES, "-")
        cells |= {scale: explainer.why(scale).partition(":")[0] for scale in signature.units}
        cells[signature.default_scale] = f"**{cells[signature.default_scale]}**"
        assert list(cells.values()) == documented()[name], model
