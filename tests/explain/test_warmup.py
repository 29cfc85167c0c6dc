"""No request waits for a compile."""

import sys

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVR

import whyphi
from whyphi.explain.methods import RECIPES
from whyphi.explain.warmup import compile_kernels
from whyphi.schemas.errors import InvalidInput


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_real_models_need_no_kernel_that_warming_up_left_out():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 11))
    score = rows[:, 0] * rows[:, 1] + rows.sum(axis=1)
    models = [
        RandomForestRegressor(3, random_state=0).fit(rows, score),
        GradientBoostingClassifier(n_estimators=5).fit(rows, np.digitize(score, [-1, 1])),
        LogisticRegression().fit(rows, score > 0),
        MLPClassifier((5,), activation="tanh", max_iter=5).fit(rows, np.digitize(score, [-1, 1])),
        SVR().fit(rows[:40], score[:40]),
        lambda table: np.sin(table.sum(axis=1)),
    ]
    compile_kernels()
    warmed = signatures()
    used = set()
    for model in models:
        for size in (1, 40):
            explainer = whyphi.Explainer(model, rows[:size], {"pair": ["x0", "x1"]})
            for scale in explainer.signature.units:
                for method in RECIPES:
                    many = np.asfortranarray(rows[100 : 400 if method == "tree" else 102])
                    try:
                        explainer.explain(many, explainer=method, scale=scale, tolerance=0.01)
                    except InvalidInput as error:
                        if error.code != "explainer_does_not_fit":
                            raise
                    else:
                        used.add(method)
    assert used == set(RECIPES)
    assert signatures() - warmed == set()


def signatures():
    return {
        (kernel.py_func.__module__, kernel.__name__, signature)
        for name, module in list(sys.modules.items())
        if name.startswith("whyphi.shapley")
        for kernel in vars(module).values()
        if isinstance(kernel, Dispatcher)
        for signature in kernel.signatures
    }
