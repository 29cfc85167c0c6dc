"""Exact values for models that are not sums of trees, beside shap's Exact and lightshap.

    python -m benchmarks.enumeration [CASE ...] [--no-peers]

The peers can only call `predict`. whyphi is timed twice: given that same function, and given the
model, whose weights or trees it reads. Every library gets the same rows and background, on one
thread. Times are processor time per row, after set-up and one row to warm up. The run fails if
any values differ.
"""

import argparse
import sys
import time
import warnings
from functools import partial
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
from benchmarks.output import figure, heading, line, ratio
from benchmarks.tree_models import draw

TOLERANCE = 1e-9  # of the largest output


class Case(NamedTuple):
    label: str
    table: str
    estimator: Any
    method: str = "exact"
    is_encoded: bool = True  # one-hot and scaled, by a pipeline
    n_features: int | None = None  # if given, the first few, against their mean row
    n_rows: int = 3


def network():
    return MLPClassifier((64, 32), max_iter=40, random_state=0)


def booster():
    return LGBMClassifier(random_state=0, n_jobs=1, verbose=-1)


CASES = {
    "network": Case("One-hot, scaler and MLP pipeline", "credit_data", network(), n_rows=5),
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


def _timed(explain, rows):
    """The seconds per row and the values, for all rows but the first, which warms up."""
    explain(rows[:1])
    start = time.process_time()
    phi = explain(rows[1:])
    return (time.process_time() - start) / len(phi), phi


def _whyphi(model, background, rows, **options):
    explainer = whyphi.Explainer(model, background, threads=1)
    return _timed(lambda some: explainer.explain(some, **options).phi, rows)


def _shap(predict, background, rows):
    masker = shap.maskers.Independent(background, max_samples=len(background))
    explainer, most = shap.ExactExplainer(predict, masker), 2 ** rows.shape[1]
    return _timed(lambda some: explainer(some, max_evals=most, silent=True).values, rows)


def _lightshap(method, predict, background, rows):
    """lightshap sets up again in every call, which would count against it on so few rows.

    It calls `predict` once for each row, so the clock runs from the end of the first row's call
    to the end of the last row's.
    """
    ends = []

    def noting_the_time(hybrids):
        outputs = predict(hybrids)
        ends.append(time.process_time())
        return outputs

    result = lightshap.explain_any(
        noting_the_time, rows, background, method=method, how="exact", verbose=False
    )
    return (ends[-1] - ends[-len(rows)]) / (len(rows) - 1), result.shap_values[1:]


PEERS = {
    "shap": _shap,
    "lightshap permutation": partial(_lightshap, "permutation"),
    "lightshap kernel": partial(_lightshap, "kernel"),
}


def measure(case, peers):
    """Print a line of the table. Returns the largest gap between values, over the output's size."""
    model, background, rows = fit(case)
    is_classifier = hasattr(model, "predict_proba")
    predict = (lambda some: model.predict_proba(some)[:, 1]) if is_classifier else model.predict
    output = {"scale": "probability", "target": 1} if is_classifier else {}
    ours = [
        _whyphi(predict, background, rows, explainer="exact"),
        _whyphi(model, background, rows, explainer=case.method, **output),
    ]
    theirs = {name: peer(predict, background, rows) for name, peer in peers.items()}
    best = min(theirs, key=lambda name: theirs[name][0], default=None)
    cells = [f"{best} {figure(1000 * theirs[best][0])}" if best else ""]
    for seconds, _ in ours:
        cells += [figure(1000 * seconds), ratio(theirs[best][0] / seconds) if best else ""]
    line(
        f"{case.label} ({case.table}, {rows.shape[1]})", len(background), *cells, f"`{case.method}`"
    )
    gap = max(np.abs(phi - ours[0][1]).max() for _, phi in (*ours, *theirs.values()))
    return gap / np.abs(predict(background)).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--no-peers", action="store_true", help="time whyphi alone")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    heading(
        *("Model (data, features)", "Background", "Fastest peer, calling `predict`"),
        *("whyphi, calling `predict`", "Ratio", "whyphi, reading the model", "Ratio", "Method"),
        text=(0, 7),
    )
    peers = {} if options.no_peers else PEERS
    gaps = {name: measure(CASES[name], peers) for name in options.cases or CASES}
    if disagreeing := [name for name, gap in gaps.items() if not gap <= TOLERANCE]:
        sys.exit(f"The values differ for: {', '.join(disagreeing)}.")
    print(f"\nAll values agree to {max(gaps.values()):.0e} of the largest output.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
