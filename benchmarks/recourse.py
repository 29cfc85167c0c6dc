"""The cheapest change that turns a decision, beside treecf.

Run `python -m benchmarks.recourse` with the extra `bench`. Both libraries get the same model, rows,
background and ranges, with continuous steps, no cap on changes and one plan, on one thread. Each
first answers another row, to warm up. Times are mean processor time per row. The run fails if a
plan doesn't hold by the model's own prediction, or if two proved costs differ.
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import treecf
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

import whyphi
from benchmarks.data import as_numbers, load

# The table, trees, depth and cutoff. Few of lending_club's loans are bad.
CASES = [("credit_data", 200, 4, 0.5), ("lending_club", 300, 6, 0.5), ("lending_club", 300, 6, 0.2)]
ROWS = 12
PEER_SECONDS = 3  # for one row; a proof that takes longer counts as if it had ended then
# treecf steps past a split by one float32, and whyphi by one float64.
TOLERANCE = 1e-4


def searches(model, table, cutoff):
    """By name, a function from a row to the changed row, its cost and whether that is proved."""
    ours = whyphi.Explainer(model, table, threads=1)
    names = [feature.name for feature in ours.signature.features]
    question = {
        "changeable": {name: {"step": 0} for name in names},
        "decision": {"adverse_class": 1, "cutoff": cutoff},
        "max_changes": len(names),
        "plans": 1,
    }

    def with_whyphi(row, **budget):
        [plan] = ours.recourse(row, **question, **budget).plans
        changed = [
            plan.changes[n].to if n in plan.changes else v for n, v in zip(names, row, strict=True)
        ]
        return changed, plan.cost, plan.optimal

    ends = zip(table.min(axis=0), table.max(axis=0), strict=True)
    ranges = [treecf.Range(f"f{at}", low, high) for at, (low, high) in enumerate(ends)]
    theirs = treecf.Explainer(model, table, constraints=ranges)
    target = treecf.Target.probability(range=(0, cutoff))

    def with_treecf(row, **options):
        found = theirs.explain(row, target, seed=0, time_budget_s=PEER_SECONDS, **options)
        return found.x_cf, found.distance, found.proof == "optimal"

    return {
        "proved": partial(with_whyphi, max_evaluations=10**8),
        "exact": partial(with_treecf, backend="exact"),
        "exact, cold": partial(with_treecf, backend="exact", warm_start=False),
        "default": with_whyphi,
        "genetic": with_treecf,
    }


def measure(name, trees, depth, cutoff):
    """One line of the table, and whether every plan held and the proofs agreed."""
    features, target = load(name)
    table = as_numbers(features).to_numpy()
    model = XGBClassifier(n_estimators=trees, max_depth=depth, learning_rate=0.1, n_jobs=1)
    model.fit(table, target == "bad")
    declined = table[model.predict_proba(table)[:, 1] >= cutoff]
    first, *rows = np.random.default_rng(0).permutation(declined)[: ROWS + 1]
    ms, costs, proved, holds = {}, {}, {}, True
    for label, search in searches(model, table, cutoff).items():
        search(first)
        start = time.process_time()
        found = [search(row) for row in rows]
        ms[label] = 1000 * (time.process_time() - start) / len(rows)
        changed, costs[label], proved[label] = map(np.array, zip(*found, strict=True))
        holds &= (model.predict_proba(changed)[:, 1] <= cutoff).all()
    exact = min("exact", "exact, cold", key=ms.get)
    gaps = costs["proved"] - costs[exact]
    agrees = (gaps < TOLERANCE).all() and (gaps[proved[exact]] > -TOLERANCE).all()
    cells = [
        f"XGBoost {trees} x depth {depth} ({name}, {table.shape[1]})",
        cutoff,
        f"{ms['proved']:.1f} / {ms[exact]:,.0f}",
        f"{ms[exact] / ms['proved']:.0f}x",
        f"{proved['proved'].sum()} / {proved[exact].sum()}",
        f"{ms['default']:.1f} / {ms['genetic']:,.0f}",
        f"{ms['genetic'] / ms['default']:.1f}x",
        f"{costs['default'].mean():.3f} / {costs['genetic'].mean():.3f}",
        (costs["default"] > costs["genetic"] + TOLERANCE).sum(),
    ]
    return f"| {' | '.join(map(str, cells))} |", holds and agrees and proved["proved"].all()


def main():
    warnings.simplefilter("ignore", treecf.TreecfWarning)
    print(
        "| Model (data, features) | Cutoff | Proving, ms: whyphi / treecf `exact` | Ratio "
        f"| Proved, of {ROWS} | Default budget, ms: whyphi / treecf `genetic` | Ratio | Mean cost "
        "| Rows where whyphi's costs more |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    all_right = True
    for case in CASES:
        line, is_right = measure(*case)
        print(line, flush=True)
        all_right &= is_right
    if not all_right:
        sys.exit("A plan did not hold, was not proved, or differs in cost from treecf's proof.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
