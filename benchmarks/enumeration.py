"""Exact values for models that are not sums of trees, beside shap's Exact and lightshap.

Run `python -m benchmarks.enumeration [CASE ...]` with the extra `bench`. Every library gets the
same fitted model, rows and background, on one thread, and explains another row first to warm up.
Times are processor time per row. The run fails if any library's values differ from whyphi's.
"""

import sys
import time
import warnings
from typing import Any, NamedTuple

import lightshap
import numpy as np
import shap
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from threadpoolctl import threadpool_limits

import whyphi
from benchmarks.data import as_numbers, load
from benchmarks.tree_models import draw

TOLERANCE = 1e-9  # of the largest output


class Case(NamedTuple):
    label: str
    table: str
    estimator: Any
    method: str = "exact"
    is_encoded: bool = True  # one-hot and scaled, by a pipeline
    is_opaque: bool = False  # whyphi, like the peers, gets only the function
    n_features: int | None = None  # if given, the first few, against their mean row
    n_rows: int = 3


def network():
    return MLPClassifier((64, 32), max_iter=40, random_state=0)


def booster():
    return LGBMClassifier(random_state=0, n_jobs=1, verbose=-1)


CASES = {
    "network": Case("MLP pipeline", "credit_data", network(), n_rows=5),
    "function": Case("The same, as a function", "credit_data", network(), is_opaque=True),
    "boosted": Case("LightGBM", "credit_data", booster(), is_encoded=False, n_rows=2),
    "multiclass": Case("LightGBM, 4 classes", "hpc_data", booster(), is_encoded=False),
    "twenty": Case("MLP", "ames", network(), n_features=20, n_rows=1),
    "machine": Case("SVR pipeline", "concrete", SVR(C=100), "quadrature"),
    "logistic": Case("Logistic pipeline", "credit_data", LogisticRegression(), "quadrature"),
}


def fit(case):
    """The fitted model, its background, and the rows to explain after one to warm up on."""
    features, target = load(case.table)
    if case.n_features:
        features = features.select_dtypes("number").iloc[:, : case.n_features]
        target = target > target.median()
    numbers, model = as_numbers(features), case.estimator
    if case.is_encoded:
        labels = np.flatnonzero(~features.columns.isin(features.select_dtypes("number").columns))
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        encoder = make_column_transformer((one_hot, labels), remainder=StandardScaler())
        model = make_pipeline(encoder, model)
    # Arrays, on which the peers are fastest.
    model.fit(numbers.to_numpy(), as_numbers(target.to_frame()).to_numpy()[:, 0])
    background = numbers.mean().to_frame().T if case.n_features else draw(numbers, 100, seed=0)
    return model, background.to_numpy(), draw(numbers, case.n_rows + 1, seed=1).to_numpy()


def explainers(case, model, background):
    """By library, a function from rows to phi; and the size of the explained output."""
    is_classifier = hasattr(model, "predict_proba")
    predict = (lambda rows: model.predict_proba(rows)[:, 1]) if is_classifier else model.predict
    options = {"explainer": case.method}
    if is_classifier and not case.is_opaque:
        options |= {"scale": "probability", "target": 1}
    ours = whyphi.Explainer(predict if case.is_opaque else model, background, threads=1)
    theirs = shap.ExactExplainer(
        predict, shap.maskers.Independent(background, max_samples=len(background))
    )
    return {
        "whyphi": lambda rows: ours.explain(rows, **options).phi,
        "shap": lambda rows: theirs(rows, max_evals=2 ** rows.shape[1], silent=True).values,
        "lightshap": lambda rows: (
            lightshap.explain_any(
                predict, rows, background, method="permutation", how="exact", verbose=False
            ).shap_values
        ),
    }, np.abs(predict(background)).max()


def measure(case):
    """One line of the table, and whether the values agreed."""
    model, background, rows = fit(case)
    libraries, scale = explainers(case, model, background)
    seconds, values = {}, {}
    for name, explain in libraries.items():
        explain(rows[:1])
        start = time.process_time()
        values[name] = explain(rows[1:])
        seconds[name] = (time.process_time() - start) / case.n_rows
    gap = max(np.abs(phi - values["whyphi"]).max() for phi in values.values()) / scale
    cells = [
        f"{case.label} ({case.table}, {rows.shape[1]})",
        str(len(background)),
        f"`{case.method}`",
        *(f"{1000 * duration:,.1f}" for duration in seconds.values()),
        f"{min(seconds['shap'], seconds['lightshap']) / seconds['whyphi']:,.1f}x",
        f"{gap:.0e}",
    ]
    return f"| {' | '.join(cells)} |", gap <= TOLERANCE


def main(names):
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(
        "| Model (data, features) | Background | Method | whyphi, ms | shap, ms | lightshap, ms "
        "| Against the faster | Largest gap |"
    )
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    disagreeing = []
    for name in names or CASES:
        line, agrees = measure(CASES[name])
        print(line, flush=True)
        if not agrees:
            disagreeing.append(name)
    if disagreeing:
        sys.exit(f"The values differ for: {', '.join(disagreeing)}.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main(sys.argv[1:])
