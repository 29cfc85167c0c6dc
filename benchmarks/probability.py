"""The time that a booster's probability takes, against the error of its values.

    python -m benchmarks.probability [CASE ...] [--rows 12] [--no-peers]

A row's error is that of its worst value, as a share of its largest true value, and the table gives
the mean over rows and seeds. The truth is enumerated. Times are processor time per row, on one
thread, and the time at an error of 1% is interpolated between budgets. shap's Permutation estimates
the same values through `predict`. Its TreeExplainer rescales the values of the log-odds, which is
another quantity. Exits with 1 unless whyphi's 95% intervals hold 93% to 98% of the true values.
"""

import argparse
import sys
import time
from functools import partial

import numpy as np
import shap
from lightgbm import LGBMClassifier
from threadpoolctl import threadpool_limits

import whyphi
from benchmarks.output import figure, heading, line
from benchmarks.tree_models import MODELS, fit

CASES = {
    "xgboost": ("XGBoost 300 x depth 6 (lending_club, 22)", MODELS["xgboost"]),
    "lightgbm": (
        "LightGBM 200 x 31 leaves (wa_churn, 19; held out)",
        lambda: fit(LGBMClassifier(n_estimators=200, n_jobs=1, verbose=-1), "wa_churn"),
    ),
}
BACKGROUNDS = (100, 1000)
BUDGETS = tuple(7_500 << doubling for doubling in range(9))
SEEDS = range(3)
PEER_BUDGET = 120_000
ERROR = 0.01
OUTPUT = {"scale": "probability", "target": 1}


def _timed(explain, rows):
    """The milliseconds per row and the result, after a row to warm up."""
    explain(rows[:1])
    start = time.process_time()
    result = explain(rows)
    return 1000 * (time.process_time() - start) / len(rows), result


def _error(phi, truth):
    return np.mean(np.abs(phi - truth).max(axis=1) / np.abs(truth).max(axis=1))


def _covered(result, truth):
    """Whether each sampled value's 95% interval holds the truth."""
    is_sampled = ~result.exact[:, None] & (truth != 0)
    return (np.abs(result.phi - truth) <= 1.96 * result.sampling_error)[is_sampled]


def _peers(model, background):
    """Functions from rows to their values, by name."""
    masker = shap.maskers.Independent(background, max_samples=len(background))
    orderings = shap.PermutationExplainer(
        lambda rows: model.predict_proba(rows)[:, 1], masker, seed=0
    )
    trees = shap.TreeExplainer(model, masker, model_output="probability")
    each = PEER_BUDGET // len(background)
    return {
        f"shap Permutation, {PEER_BUDGET:,}": lambda rows: (
            orderings(rows, max_evals=each, silent=True).values
        ),
        "shap TreeExplainer": partial(trees.shap_values, check_additivity=False),
    }


def measure(label, fitted, n_references, options):
    """Print a case's lines. Returns whether each sampled value's interval held."""
    background, rows = fitted.background(n_references), fitted.rows(options.rows)
    explainer = whyphi.Explainer(fitted.model, background, threads=1)
    truth = explainer.explain(rows, explainer="exact", **OUTPUT).phi
    report, curve, held = partial(line, label, f"{n_references:,}"), [], []
    for budget in BUDGETS:
        explain = partial(explainer.explain, max_evaluations=budget, **OUTPUT)
        times, results = zip(*(_timed(partial(explain, seed=s), rows) for s in SEEDS), strict=True)
        error, took = np.mean([_error(each.phi, truth) for each in results]), np.mean(times)
        curve.append((error, took))
        held.append(np.concatenate([_covered(each, truth) for each in results]))
        report(f"whyphi, {budget:,}", figure(took), f"{error:.2%}", f"{held[-1].mean():.1%}")
        if error < ERROR:
            break
    errors, times = np.log(sorted(curve)).T
    took = np.exp(np.interp(np.log(ERROR), errors, times, left=np.nan))
    report("**whyphi**", f"**{figure(took)}**", f"{ERROR:.0%}", "")
    for name, peer in ({} if options.no_peers else _peers(fitted.model, background)).items():
        took, phi = _timed(peer, rows)
        report(name, figure(took), f"{_error(phi, truth):.2%}", "")
    return np.concatenate(held)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--rows", type=int, default=12, help="to explain")
    parser.add_argument("--no-peers", action="store_true", help="time whyphi alone")
    options, coverage = parser.parse_args(), {}
    columns = "Model (data, features)", "Background", "Method, model rows", "ms", "Error", "Covered"
    heading(*columns, text=(0, 2))
    for label, fit_model in map(CASES.get, options.cases or CASES):
        held = [measure(label, fit_model(), size, options) for size in BACKGROUNDS]
        coverage[label] = np.concatenate(held).mean()
    for label, share in coverage.items():
        print(f"\n{label}: intervals held {share:.1%}.")
    return int(not all(0.93 <= share <= 0.98 for share in coverage.values()))


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
