"""How often a value's 95% interval, 1.96 standard errors either side, holds the true value.

    OMP_NUM_THREADS=1 python -m benchmarks.coverage

Narrow models are checked against enumeration, and wide ones against `tree`. Exits with 1 unless
every line's overall share is between 93% and 98%, and on wide models at most 0.5% of values are
over 4 errors off. `narrow` or `wide` as an argument runs that table alone.
"""

import sys
from functools import cache
from typing import NamedTuple

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from xgboost import XGBRegressor

import whyphi
from benchmarks.black_boxes import TUNED_ON, BlackBox, Case
from benchmarks.output import heading, line

THIRTEEN = [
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
    max_evaluations: int | None
    # Of the largest true value of the row. The cap leaves it room in most runs.
    relative_tolerance: float | None = None

    def stops_at(self):
        if self.relative_tolerance:
            return "`tolerance`"
        return f"{self.max_evaluations:,} evaluations" if self.max_evaluations else "The default"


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
    if trial.explainer == "sampling":
        return [case._replace(n_features=9) for case in THIRTEEN]
    return THIRTEEN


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
        is_sampled = (miss > 1e-12) | (np.minimum(np.abs(truth), error) > 1e-12)
        held.extend((miss <= 1.96 * error)[is_sampled])
        if len(held) >= VALUES_PER_CASE:
            break
    return held


def narrow():
    heading(
        "Explainer", "Background", "Stops at", "Values", "Covered", "Held out", "Range over cases"
    )
    shares = []
    for trial in TRIALS:
        by_case = {case: covered(trial, case) for case in cases_for(trial)}
        held = np.concatenate(list(by_case.values()))
        held_out = np.concatenate([by_case[case] for case in by_case if case.table not in TUNED_ON])
        each = [np.mean(values) for values in by_case.values() if values]
        shares.append(held.mean())
        line(
            f"`{trial.explainer}`",
            f"{trial.n_references:,}",
            trial.stops_at(),
            f"{len(held):,}",
            f"{held.mean():.1%}",
            f"{held_out.mean():.1%}",
            f"{min(each):.1%} to {max(each):.1%}",
        )
    return LOWEST <= min(shares) <= max(shares) <= HIGHEST


WIDE_MODELS = {
    "LightGBM": LGBMRegressor(n_estimators=60, max_bin=63, n_jobs=1, verbose=-1),
    "XGBoost": XGBRegressor(n_estimators=40, max_depth=5, max_bin=64, n_jobs=1),
    "random forest": RandomForestRegressor(15, max_depth=8, max_features=0.3, random_state=0),
}
HELD_OUT = "random forest"  # no forest was looked at while the errors' floor was designed
N_INFORMATIVE = 30
MOST_FAR_OFF = 0.005
# Players, rows for each model, and the trial. A cap of None is the default budget.
WIDE_TRIALS = [
    (75, 16, Trial("auto", 100, None)),
    (75, 16, Trial("kernel", 100, 12_000)),
    (75, 16, Trial("permutation", 100, 10_000)),
    (75, 16, Trial("permutation", 10, 4_000)),
    (75, 12, Trial("auto", 100, 100_000, 0.05)),
    (300, 12, Trial("auto", 100, None)),
    (300, 16, Trial("auto", 1, 12_000)),
    (300, 6, Trial("auto", 100, 200_000, 0.1)),
    (1000, 6, Trial("auto", 100, None)),
]


@cache
def wide_model(name, n_players):
    """A table of normal columns, and a model of a target that depends on the first few."""
    generator = np.random.default_rng([n_players, 1])
    table = generator.normal(size=(4000, n_players))
    target = table[:, :N_INFORMATIVE] @ generator.normal(size=N_INFORMATIVE)
    target += 2 * table[:, 0] * table[:, 1] + generator.normal(size=len(table))
    return table[2000:], clone(WIDE_MODELS[name]).fit(table[:2000], target[:2000])


def errors_off(name, n_players, n_rows, trial):
    """By how many errors each value misses (rows, players), and each player's true value.

    The first is NaN where the value is right to rounding, which says nothing of its error.
    """
    table, model = wide_model(name, n_players)
    misses, truths = [], []
    for seed in range(n_rows):
        row, background = table[seed][None], table[100 * (seed + 1) :][: trial.n_references]
        truth = whyphi.Explainer(model, background, threads=1).explain(row, explainer="tree").phi[0]
        largest = np.abs(truth).max()
        result = whyphi.Explainer(lambda rows: model.predict(rows), background, threads=1).explain(
            row,
            explainer=trial.explainer,
            max_evaluations=trial.max_evaluations,
            tolerance=trial.relative_tolerance and trial.relative_tolerance * largest,
            seed=seed,
        )
        if result.converged[0]:
            miss = np.abs(result.phi[0] - truth)
            with np.errstate(divide="ignore", invalid="ignore"):
                off = miss / result.sampling_error[0]
            misses.append(np.where(miss > 1e-6 * largest, off, np.nan))
            truths.append(truth)
    return np.reshape(misses, (-1, n_players)), np.reshape(truths, (-1, n_players))


def wide():
    heading(
        *("Players", "Explainer", "Background", "Stops at", "Values", "Covered", "Over 4 errors"),
        *("Informative", "Noise", "Held out", "True zeros"),
    )
    passed = True
    for n_players, n_rows, trial in WIDE_TRIALS:
        by_model = {name: errors_off(name, n_players, n_rows, trial) for name in WIDE_MODELS}
        off, truth = map(np.concatenate, zip(*by_model.values(), strict=True))
        held_out = np.concatenate(
            [[name == HELD_OUT] * len(by_model[name][0]) for name in by_model]
        )
        # A floor on the errors covers true zeros for free, so they are kept out of the share.
        counted, zeros = ~np.isnan(off) & (truth != 0), ~np.isnan(off) & (truth == 0)
        informative, held = np.arange(n_players) < N_INFORMATIVE, off <= 1.96
        share, far_off = held[counted].mean(), (off[counted] > 4).mean()
        passed &= LOWEST <= share <= HIGHEST and far_off <= MOST_FAR_OFF
        parts = (counted & informative, counted & ~informative, counted & held_out[:, None], zeros)
        line(
            f"{n_players:,}",
            f"`{trial.explainer}`",
            trial.n_references,
            trial.stops_at(),
            f"{counted.sum():,}",
            f"{share:.1%}",
            f"{far_off:.2%}",
            *(f"{held[part].mean():.1%}" if part.any() else "-" for part in parts),
        )
    return passed


if __name__ == "__main__":
    tables = {"narrow": narrow, "wide": wide}
    passed = [tables[name]() for name in sys.argv[1:] or tables]
    sys.exit(not all(passed))
