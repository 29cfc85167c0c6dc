"""The error of whyphi's estimates beside its peers', at equal model rows and at equal time.

    OMP_NUM_THREADS=1 python -m benchmarks.estimates

Exits with 1 unless every error is at most half the best peer's.
"""

import sys
import time
import warnings
from functools import partial
from typing import NamedTuple

import lightshap
import numpy as np
import shap
import shapiq
from shapiq.approximator import LeverageSHAP, OddSHAP, RegressionMSR

from benchmarks.black_boxes import BlackBox, Case, print_header, print_row

CASES = [
    Case("credit_data", "MLP", 13),
    Case("credit_data", "LightGBM", 13),
    Case("mlc_churn", "MLP", 16),
    Case("mlc_churn", "LightGBM", 15),
    Case("attrition", "random forest", 16),
    Case("lending_club", "XGBoost", 15),
    Case("wa_churn", "MLP", 19),
]
N_ROWS, N_REFERENCES = 8, 100
BUDGETS = (10_000, 50_000)
# For equal time, whyphi gets the largest of these budgets that it spends as fast as the peer.
LADDER = (2_500, 5_000, 7_500, 10_000, 15_000, 25_000, 35_000, 50_000, 100_000)
OURS = ("auto", "permutation")  # the target is for the first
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
    rounds = max(round(budget / len(background) / (2 * len(row))), 2)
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
    "lightshap kernel": partial(lightshap_method, "kernel", "h1"),
}


class Measure(NamedTuple):
    error: float  # root mean square
    seconds: float  # for each row
    model_rows: float  # for each row


def measure(box, rows, truth, explain):
    box.rows_asked, start = 0, time.perf_counter()
    phi = np.array([explain(row, seed) for seed, row in enumerate(rows)])
    seconds = (time.perf_counter() - start) / len(rows)
    return Measure(np.sqrt(np.mean((phi - truth) ** 2)), seconds, box.rows_asked / len(rows))


def measure_peer(peer, box, background, rows, truth):
    """By budget. A peer that spends less than it is given, having merged rows, is given more."""

    def run(budget, count):
        def explain(row, seed):
            np.random.seed(seed)  # noqa: NPY002 (shap draws from the global generator)
            return peer(box.predict, background, row, budget, seed)

        return measure(box, rows[:count], truth[:count], explain)

    top_up = max(BUDGETS[0] / run(BUDGETS[0], 2).model_rows, 1)  # warms it up too
    return {budget: run(int(budget * top_up), len(rows)) for budget in BUDGETS}


def compare(case):
    """Print a line for each budget, and return the ratios."""
    box = BlackBox(case)
    rows, background, explainer, truth = box.question(N_ROWS, N_REFERENCES)

    def ours(budget, method):
        def explain(row, seed):
            options = {"explainer": method, "max_evaluations": budget, "seed": seed}
            return explainer.explain(row[None], **options).phi[0]

        explain(rows[0], 0)
        return measure(box, rows, truth, explain)

    ladder, walks = ({budget: ours(budget, name) for budget in LADDER} for name in OURS)
    peers = {name: measure_peer(peer, box, background, rows, truth) for name, peer in PEERS.items()}

    def ratio_in_time(theirs, ladder=ladder):
        in_time = [own for own in ladder.values() if own.seconds <= theirs.seconds]
        return in_time[-1].error / theirs.error if in_time else np.inf

    ratios = []
    for budget in BUDGETS:
        best = min(peers, key=lambda name: peers[name][budget].error)
        nearest = max(peers, key=lambda name: ratio_in_time(peers[name][budget]))
        theirs = peers[best][budget]
        ratios += [ladder[budget].error / theirs.error, ratio_in_time(peers[nearest][budget])]
        print_row(
            case,
            f"{budget:,}",
            f"{ladder[budget].error * 1e4:.1f}",
            f"{walks[budget].error * 1e4:.1f}",
            f"{theirs.error * 1e4:.1f} ({best}, {theirs.model_rows:,.0f} rows)",
            f"{ratios[-2]:.2f}",
            f"{ratios[-1]:.2f} ({nearest})",
            f"{max(ratio_in_time(peer[budget], walks) for peer in peers.values()):.2f}",
        )
    return ratios


def main():
    warnings.simplefilter("ignore")  # the peers warn whenever they stop short of convergence
    print(f"RMSE x 1e-4 over {N_ROWS} rows, against {N_REFERENCES} background rows.")
    print(f"shap {shap.__version__}, shapiq {shapiq.__version__}.\n")
    print_header(
        "Case",
        "Model rows",
        "`auto`",
        "`permutation`",
        "Best peer",
        "`auto` / best peer",
        "Worst ratio at equal time",
        "The same for `permutation`",
    )
    worst = max(ratio for case in CASES for ratio in compare(case))
    print(f"\nThe worst ratio is {worst:.2f}, against a target of {TARGET}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
