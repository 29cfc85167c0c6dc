"""How often a value's 95% interval, 1.96 standard errors either side, holds the true value.

    OMP_NUM_THREADS=1 python -m benchmarks.coverage

Exits with 1 unless every share is between 93% and 98%.
"""

import sys
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.black_boxes import TUNED_ON, BlackBox, Case, print_header, print_row

WIDE = [
    Case("credit_data", "MLP", 13),
    Case("mlc_churn", "LightGBM", 13),
    Case("lending_club", "XGBoost", 13),
    Case("attrition", "MLP", 13),
]
# The truth against 10,000 rows is in reach only with few features.
LONG = [
    Case("diamonds", "MLP regression", 9),
    Case("diamonds", "LightGBM regression", 8),
]
VALUES_PER_CASE = 1000
LOWEST, HIGHEST = 0.93, 0.98


class Trial(NamedTuple):
    explainer: str
    n_references: int
    max_evaluations: int
    # Of the largest true value of the row. The cap leaves it room in most runs.
    relative_tolerance: float | None = None


TRIALS = [
    Trial("kernel", 1, 800),
    Trial("kernel", 1, 3_000),
    Trial("kernel", 100, 4_000),
    Trial("kernel", 100, 10_000),
    Trial("kernel", 10_000, 10_000),
    Trial("kernel", 100, 40_000, 0.02),
    Trial("permutation", 1, 800),
    Trial("permutation", 100, 10_000),
    Trial("permutation", 10_000, 5_000),
    Trial("permutation", 100, 40_000, 0.03),
    Trial("sampling", 100, 15_000),
    Trial("sampling", 10_000, 20_000),
    Trial("sampling", 10_000, 100_000, 0.1),
]

black_box = cache(BlackBox)


@cache
def questions(case, n_references):
    """(row, explainer, truth). With one reference, each row gets another."""
    n_rows, n_backgrounds = {1: (1, 60), 100: (3, 3), 10_000: (3, 1)}[n_references]
    found = []
    for index in range(n_backgrounds):
        rows, _, explainer, truth = black_box(case).question(n_rows, n_references, skip=10 * index)
        found += [(row, explainer, values) for row, values in zip(rows, truth, strict=True)]
    return found


def cases_for(trial):
    if trial.n_references == 10_000:
        return LONG
    # `sampling` enumerates at least 24 rows, which only a narrow model makes affordable.
    return [case._replace(n_features=9) for case in WIDE] if trial.explainer == "sampling" else WIDE


def covered(trial, case):
    """Whether each sampled value's interval held. A true 0 that is given as 0 is not counted."""
    held, asked = [], questions(case, trial.n_references)
    for seed in range(100 * len(asked)):
        row, explainer, truth = asked[seed % len(asked)]
        tolerance = trial.relative_tolerance and trial.relative_tolerance * np.abs(truth).max()
        result = explainer.explain(
            row[None],
            explainer=trial.explainer,
            max_evaluations=trial.max_evaluations,
            tolerance=tolerance,
            seed=seed,
        )
        if result.exact[0] or not result.converged[0]:
            continue
        miss, error = np.abs(result.phi[0] - truth), result.sampling_error[0]
        is_sampled = np.maximum(miss, error) > 1e-12
        held.extend((miss <= 1.96 * error)[is_sampled])
        if len(held) >= VALUES_PER_CASE:
            break
    return held


def main():
    print_header(
        "Explainer", "Background", "Stops at", "Values", "Covered", "Held out", "Range over cases"
    )
    shares = []
    for trial in TRIALS:
        by_case = {case: covered(trial, case) for case in cases_for(trial)}
        held = np.concatenate(list(by_case.values()))
        held_out = np.concatenate([by_case[case] for case in by_case if case.table not in TUNED_ON])
        each = [np.mean(values) for values in by_case.values() if values]
        shares.append(held.mean())
        print_row(
            f"`{trial.explainer}`",
            f"{trial.n_references:,}",
            "`tolerance`" if trial.relative_tolerance else f"{trial.max_evaluations:,} evaluations",
            f"{len(held):,}",
            f"{held.mean():.1%}",
            f"{held_out.mean():.1%}",
            f"{min(each):.1%} to {max(each):.1%}",
        )
    return int(not LOWEST <= min(shares) <= max(shares) <= HIGHEST)


if __name__ == "__main__":
    sys.exit(main())
