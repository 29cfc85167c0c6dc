"""Shapley interaction indices beside shapiq's and Woodelf's: trees, and then black boxes.

    OMP_NUM_THREADS=1 python -m benchmarks.pairs [trees] [estimates]

Times are of the processor, on one thread. Exits with 1 if a target is missed.
"""

import argparse
import io
import statistics
import sys
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import numpy as np
import shapiq
import woodelf
from shapiq.approximator import KernelSHAPIQ, ProxySHAP

import whyphi
from benchmarks.black_boxes import BlackBox, Case
from benchmarks.output import figure, heading, line, ratio
from benchmarks.tree_models import MODELS

N_REFERENCES = 100
# name: (title, scale, target, rows in bulk, the target for one row)
TREES = {
    "xgboost": ("XGBoost 300 x depth 6 (lending_club, 22)", "raw", None, 5000, 10),
    "lightgbm": ("LightGBM 500 x 31 leaves (diamonds, 9)", "raw", None, 5000, 10),
    "forest": ("Random forest, 100 full trees (mlc_churn, 19)", "probability", 1, 1000, 5),
}
BULK_TARGET, ERROR_TARGET, COVERAGE = 15, 0.5, (0.93, 0.98)
# Woodelf takes minutes on the forest, so it gets this many of its trees, and is scaled up.
WOODELF_TREES = 10
BLACK_BOXES = (
    Case("credit_data", "MLP", 13),
    Case("credit_data", "LightGBM", 13),
    Case("mlc_churn", "LightGBM", 14),
    Case("attrition", "random forest", 14),
    Case("wa_churn", "MLP", 16),
)
BUDGETS, N_ROWS = (10_000, 50_000), 6
APPROXIMATORS = {
    "ProxySHAP": ProxySHAP,
    "KernelSHAP-IQ": partial(KernelSHAPIQ, pairing_trick=True),
    "KernelSHAP-IQ, unpaired": KernelSHAPIQ,
}


def timed(function, *arguments):
    start = time.process_time()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # progress bars
        result = function(*arguments)
    return time.process_time() - start, result


def second_time(function):
    """Nothing is kept from the first call but each library's imports and compiled code."""
    timed(function)
    return timed(function)


def upper(matrices):
    """The whole index of each pair, from matrices in shap's layout."""
    first, second = np.triu_indices(matrices.shape[-1], 1)
    return 2 * matrices[..., first, second]


def from_shapiq(values):
    first, second = np.triu_indices(values.n_players, 1)
    return np.array([values[pair] for pair in zip(first.tolist(), second.tolist(), strict=True)])


def compare_trees(name):
    """Print the model's line, and say whether it meets the targets."""
    title, scale, target, n_rows, one_row_target = TREES[name]
    fitted = MODELS[name]()
    model, background, table = fitted.model, fitted.background(N_REFERENCES), fitted.rows(n_rows)
    rows = np.array(table, order="C")

    def set_up():
        explainer = whyphi.Explainer(model, background, threads=1)
        explain = partial(explainer.explain, scale=scale, target=target, interactions=True)
        return explain, explain(rows).interactions

    bulk, (explain, matrices) = second_time(set_up)
    one_row = statistics.median(timed(lambda r: explain(r).interactions, r)[0] for r in rows[:200])

    peer = shapiq.TreeExplainer(
        model,
        mode="interventional",
        reference_dataset=background.to_numpy(),
        index="k-SII",
        max_order=2,
        class_index=target,
        backend="shapiq",
    )
    times, answers = zip(*(timed(peer.explain, row) for row in rows[:50]), strict=True)
    their_row = statistics.median(times)
    gap = np.abs(np.array([*map(from_shapiq, answers)]) - upper(matrices[:50])).max()

    share = WOODELF_TREES / len(model.estimators_) if name == "forest" else 1
    if share < 1:
        model.n_estimators, model.estimators_ = WOODELF_TREES, model.estimators_[:WOODELF_TREES]
    seconds, theirs = second_time(
        lambda: woodelf.WoodelfExplainer(model, background).shap_interaction_values(table)
    )
    their_bulk, size = seconds / share, np.abs(upper(matrices)).max()
    agreement = f"{title}: shapiq differs by {gap / size:.1e} of the largest index"
    if share == 1:
        agreement += f", and Woodelf by {np.abs(upper(theirs - matrices)).max() / size:.1e}"
    print(agreement, file=sys.stderr)
    line(
        title,
        *(figure(1000 * one_row), figure(1000 * their_row), ratio(their_row / one_row)),
        *(f"{n_rows:,}", figure(bulk), figure(their_bulk), ratio(their_bulk / bulk)),
        ratio(n_rows * their_row / bulk),
    )
    return their_row / one_row >= one_row_target and their_bulk / bulk >= BULK_TARGET


def compare_estimates(case):
    """whyphi's model rows include those for phi. Each library's error is the root mean square."""
    box = BlackBox(case)
    rows, background = box.table[:N_ROWS], box.table[::-1][:N_REFERENCES]
    explainer = whyphi.Explainer(box.predict, background, threads=1)
    truth = upper(explainer.explain(rows, explainer="exact", interactions=True).interactions)

    def peer_error(approximator, budget):
        def estimate(seed, row):
            def game(coalitions):
                hybrids = np.where(coalitions[:, None, :], row, background).reshape(-1, len(row))
                return box.predict(hybrids).reshape(len(coalitions), -1).mean(axis=1)

            peer = approximator(len(row), max_order=2, index="SII", random_state=seed)
            return from_shapiq(peer.approximate(budget // N_REFERENCES, game))

        return np.sqrt(np.mean(([*map(estimate, range(len(rows)), rows)] - truth) ** 2))

    ratios, covered = [], []
    for budget in BUDGETS:
        ours = explainer.explain(rows, max_evaluations=budget // 2, interactions=True)
        assert ours.evaluations.max() <= budget
        misses = upper(ours.interactions) - truth
        covered.append(np.abs(misses) <= 1.96 * upper(ours.interactions_error))
        errors = {name: peer_error(each, budget) for name, each in APPROXIMATORS.items()}
        own = np.sqrt(np.mean(misses**2))
        ratios.append(own / min(errors.values()))
        figures = ", ".join(f"{name} {error:.2e}" for name, error in errors.items())
        print(f"{case}, {budget:,}: whyphi {own:.2e}, {figures}", file=sys.stderr)
    coverage = np.mean(covered)
    line(case, *(f"{each:.2f}" for each in ratios), f"{coverage:.1%}")
    return max(ratios) <= ERROR_TARGET and COVERAGE[0] <= coverage <= COVERAGE[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["trees", "estimates"])
    parts, met = parser.parse_args().parts or ["trees", "estimates"], []
    warnings.simplefilter("ignore")
    if "trees" in parts:
        one_row = "One row: whyphi, ms", "shapiq, ms", "Ratio"
        bulk = "Rows", "Bulk: whyphi, s", "Woodelf, s", "Ratio", "Ratio to shapiq"
        heading("Model (data, features)", *one_row, *bulk)
        met += [compare_trees(name) for name in TREES]
        print()
    if "estimates" in parts:
        heading("Data and model", *(f"Error ratio: {each:,}" for each in BUDGETS), "Coverage")
        met += [compare_estimates(case) for case in BLACK_BOXES]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
