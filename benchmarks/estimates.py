"""The error of whyphi's estimates beside its peers', at equal model rows and at equal time.

    OMP_NUM_THREADS=1 python -m benchmarks.estimates [CASE ...] [--rows 16] [--seeds 2]

Exits with 1 unless every error is at most half the best peer's.
"""

import argparse
import math
import sys
import time
import warnings
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

import lightshap
import numpy as np
import shap
from shapiq.approximator import LeverageSHAP, OddSHAP, RegressionMSR

from benchmarks.black_boxes import BlackBox, Case
from benchmarks.output import heading, line

CASES = {
    "credit-mlp": Case("credit_data", "MLP", 13),
    "credit-lightgbm": Case("credit_data", "LightGBM", 13),
    "churn-mlp": Case("mlc_churn", "MLP", 16),
    "churn-lightgbm": Case("mlc_churn", "LightGBM", 15),
    "attrition-forest": Case("attrition", "random forest", 16),
    "lending-xgboost": Case("lending_club", "XGBoost", 15),
    "wa-mlp": Case("wa_churn", "MLP", 19),
}
N_REFERENCES = 100
BUDGETS = (10_000, 50_000)
# For equal time, whyphi gets the largest of these budgets that it spends as fast as the peer.
LADDER = (2_500, 5_000, 7_500, 10_000, 15_000, 25_000, 35_000, 50_000, 100_000)
TARGET = 0.5


def shap_kernel(predict, background, row, budget, seed):
    explainer = shap.KernelExplainer(predict, background)
    return explainer.shap_values(row, nsamples=budget // len(background), l1_reg=False, silent=True)


def shap_permutation(predict, background, row, budget, seed):
    masker = shap.maskers.Independent(background, max_samples=len(background))
    explainer = shap.PermutationExplainer(predict, masker, seed=seed)
    return explainer(row[None], max_evals=budget // len(background), silent=True).values[0]


def shap_sampling(predict, background, row, budget, seed):
    return shap.SamplingExplainer(predict, background).shap_values(row, nsamples=budget // 2)


def shapiq_approximator(approximator, predict, background, row, budget, seed):
    def game(coalitions):
        hybrids = np.where(coalitions[:, None, :], row, background)
        return predict(hybrids.reshape(-1, len(row))).reshape(len(coalitions), -1).mean(axis=1)

    values = approximator(len(row), random_state=seed).approximate(budget // len(background), game)
    return [values[(player,)] for player in range(len(row))]


def lightshap_method(method, how, predict, background, row, budget, seed):
    """With as many rounds as fill the budget. None if its fixed part leaves room for none."""
    # The coalitions of up to `degree` players, and their complements, are evaluated once.
    degree = 1 if method == "permutation" else {"sampling": 0, "h1": 1, "h2": 2}[how]
    fixed = 2 * sum(math.comb(len(row), size) for size in range(1, degree + 1))
    each_round = 2 * (len(row) - 1 - 2 * degree)
    rounds = math.ceil((budget / len(background) - fixed) / each_round)
    if rounds < 1:
        return None
    options = {"max_iter": rounds, "tol": 1e-12, "random_state": seed, "verbose": False}
    result = lightshap.explain_any(
        predict, row[None], background, method=method, how=how, **options
    )
    return result.shap_values[0]


PEERS = {
    "shap Kernel": shap_kernel,
    "shap Permutation": shap_permutation,
    "shap Sampling": shap_sampling,
    "shapiq LeverageSHAP": partial(shapiq_approximator, LeverageSHAP),
    "shapiq RegressionMSR": partial(shapiq_approximator, partial(RegressionMSR, index="SV")),
    "shapiq OddSHAP": partial(shapiq_approximator, OddSHAP),
    "lightshap permutation": partial(lightshap_method, "permutation", "sampling"),
    "lightshap kernel": partial(lightshap_method, "kernel", "sampling"),
    "lightshap kernel h1": partial(lightshap_method, "kernel", "h1"),
    "lightshap kernel h2": partial(lightshap_method, "kernel", "h2"),
}


class Measure(NamedTuple):
    error: float  # root mean square
    seconds: float  # for each row
    model_rows: float  # for each row


def measure(box, rows, truth, n_seeds, explain):
    """Explain each row `n_seeds` times. No two runs share a seed."""
    box.rows_asked, start = 0, time.process_time()
    runs = np.tile(rows, (n_seeds, 1))
    phi = np.array([explain(row, seed) for seed, row in enumerate(runs)])
    seconds = (time.process_time() - start) / len(runs)
    error = np.sqrt(np.mean((phi - np.tile(truth, (n_seeds, 1))) ** 2))
    return Measure(error, seconds, box.rows_asked / len(runs))


def measure_peer(peer, box, background, rows, truth, n_seeds):
    """By each budget that it fits. A peer that spends less, having merged rows, is given more."""

    def explain(budget, row, seed):
        np.random.seed(seed)  # noqa: NPY002 (shap draws from the global generator)
        return peer(box.predict, background, row, budget, seed)

    if explain(BUDGETS[0], rows[0], 0) is None:  # warms it up too
        budgets, top_up = BUDGETS[1:], 1
    else:
        trial = measure(box, rows[:2], truth[:2], 1, partial(explain, BUDGETS[0]))
        budgets, top_up = BUDGETS, max(BUDGETS[0] / trial.model_rows, 1)
    return {
        budget: measure(box, rows, truth, n_seeds, partial(explain, int(budget * top_up)))
        for budget in budgets
    }


def compare(case, options):
    """Print the case's line, and return its ratios. What they come from goes to stderr."""
    box = BlackBox(case)
    rows, background, explainer, truth = box.question(options.rows, N_REFERENCES)

    @cache
    def ours(budget):
        def explain(row, seed):
            choices = {"explainer": options.explainer, "max_evaluations": budget, "seed": seed}
            return explainer.explain(row[None], **choices).phi[0]

        explain(rows[0], 0)
        own = measure(box, rows, truth, options.seeds, explain)
        _report(case, budget, "whyphi", own)
        return own

    def ratio_in_time(theirs):
        in_time = list(takewhile(lambda own: own.seconds <= theirs.seconds, map(ours, LADDER)))
        return in_time[-1].error / theirs.error if in_time else np.inf

    by_budget = {budget: [] for budget in BUDGETS}
    for name, peer in PEERS.items():
        for budget, theirs in measure_peer(
            peer, box, background, rows, truth, options.seeds
        ).items():
            _report(case, budget, name, theirs)
            by_budget[budget].append(theirs)
    ratios = [
        *(ours(budget).error / min(each.error for each in by_budget[budget]) for budget in BUDGETS),
        *(max(map(ratio_in_time, by_budget[budget])) for budget in BUDGETS),
    ]
    line(case, *(f"{ratio:.2f}" for ratio in ratios))
    return ratios


def _report(case, budget, name, result):
    spent = f"{result.model_rows:,.0f} model rows and {1000 * result.seconds:.1f} ms"
    print(f"{case}, {budget:,}, {name}: RMSE {result.error:.2e} in {spent}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--rows", type=int, default=16, help="to explain")
    parser.add_argument("--seeds", type=int, default=2, help="for each row")
    parser.add_argument("--explainer", default="auto")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn whenever they stop short of convergence
    print(f"{options.rows} rows, each with {options.seeds} seeds.\n")
    kinds = "Equal rows", "Equal time"
    heading("Data and model", *(f"{kind}: {budget:,}" for kind in kinds for budget in BUDGETS))
    worst = max(ratio for name in options.cases or CASES for ratio in compare(CASES[name], options))
    print(f"\nThe worst ratio is {worst:.2f}, against a target of {TARGET}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
