"""Exact values for tree ensembles, beside the peers, on the same rows and on one thread.

python -m benchmarks.trees [--tuned | --untuned] [--cases ...] [--backgrounds ...] [--batches ...]

One row is timed warm, for every library. A batch is timed from the fitted model to the values,
set-up included, for every library; the warm columns leave set-up out. Every library's own time
goes to stderr as it is measured, and the tables to stdout at the end. A ratio that misses its
target is in italics. Exits with 1 if there is one, or if whyphi's values are wrong.
"""

import argparse
import os
import sys

from benchmarks.output import figure, heading, line, ratio
from benchmarks.tree_cases import CASES, TUNED, UNTUNED
from benchmarks.tree_peers import Task, Timing, fastest, measure, measure_peer
from benchmarks.tree_referee import dispute

# The targets, against the fastest peer. They are for at least 100 background rows.
_ONE_ROW_TARGET, _SHALLOW_TARGET, _DEEP_TARGET = 15, 30, 10
_TARGET_BACKGROUND, _TARGET_BATCH = 100, 10_000
# A peer is stopped after this many seconds, or once it is safely past the target if that is later.
_LEAST_PATIENCE, _PATIENCE_MARGIN = 30, 1.05

_CASE = "Model (data, features)", "Background"
_ONE_ROW = "whyphi, ms", "Fastest peer, ms", "Ratio"
_BATCH = (
    "Rows",
    "whyphi, s",
    "Fastest peer, s",
    "Ratio",
    "whyphi warm, s",
    "Warm ratio",
    "Memory, MB",
)


def _describe(name, result, size):
    if not isinstance(result, Timing):
        return f"{name}: {result}"
    fewer = f" (on {len(result.phi):,} rows)" if len(result.phi) < size else ""
    milliseconds = figure(1000 * result.seconds_per_row)
    return f"{name} {milliseconds} ms a row{fewer} after {result.setup_seconds:.2f} s of set-up"


def _target(label, task, size):
    """The least ratio that is wanted, or 0."""
    batch = _DEEP_TARGET if CASES[label].is_deep else _SHALLOW_TARGET
    targets = {1: _ONE_ROW_TARGET, _TARGET_BATCH: batch}
    return targets.get(size, 0) if len(task.background) >= _TARGET_BACKGROUND else 0


def _compare(own, results, seconds_of, unit=1, target=0):
    """Cells for whyphi, the fastest peer and their ratio; that peer's result; and the verdict."""
    ours = seconds_of(own)
    if not (best := fastest(results, seconds_of)):
        return [figure(unit * ours), "", ""], None, True
    name, theirs, over = best
    peer, shown = f"{name} {over}{figure(unit * theirs)}", over + ratio(theirs / ours)
    is_met = theirs / ours >= target
    return [figure(unit * ours), peer, shown if is_met else f"*{shown}*"], results[name], is_met


def _cells(own, results, size, target):
    """A line of a table, and whether it meets the target."""
    if size == 1:
        cells, _, is_met = _compare(own, results, lambda each: each.seconds_per_row, 1000, target)
        return cells, is_met
    whole, peer, is_met = _compare(own, results, lambda each: each.total_seconds, target=target)
    (warm, _, warm_ratio), *_ = _compare(own, results, lambda each: size * each.seconds_per_row)
    memory = " / ".join(f"{each.megabytes:.0f}" for each in (own, peer) if isinstance(each, Timing))
    return [f"{size:,}", *whole, warm, warm_ratio, memory], is_met


def _run(label, task, peers, patience, lines, notes):
    """Add a line for each batch size, and return whether all are right and meet their targets."""
    ours = measure("whyphi", task, None)
    needed = [
        _target(label, task, size) * (own.seconds_per_row if size == 1 else own.total_seconds)
        for size, own in ours.items()
        if isinstance(own, Timing)
    ]
    patience = patience or max(_LEAST_PATIENCE, _PATIENCE_MARGIN * max(needed, default=0))
    theirs = {name: measure_peer(name, label, task, patience) for name in peers}
    passes = True
    for size, own in ours.items():
        where = f"{label}, {len(task.background):,} background rows, {size:,} explained"
        results = {name: result[size] for name, result in theirs.items() if size in result}
        described = (_describe(*item, size) for item in ({"whyphi": own} | results).items())
        print(f"{where}: {'; '.join(described)}", file=sys.stderr, flush=True)
        if not isinstance(own, Timing):
            notes.append(f"- {where}: whyphi {own}.")
            passes = False
            continue
        timed = {name: result for name, result in results.items() if isinstance(result, Timing)}
        if not timed:
            notes.append(f"- {where}: no peer checked the values.")
        for name, result in timed.items():
            if found := dispute(task, own.phi, result.phi):
                notes.append(f"- {where}: {name} {found[0]}.")
                passes &= not found[1]
        cells, is_met = _cells(own, results, size, _target(label, task, size))
        case = CASES[label].title, f"{len(task.background):,}"
        lines[_ONE_ROW if size == 1 else _BATCH].append([*case, *cells])
        passes &= is_met
    return passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    for name, cases in (("tuned", TUNED), ("untuned", UNTUNED)):
        choice.add_argument(f"--{name}", dest="cases", action="store_const", const=list(cases))
    choice.add_argument("--cases", nargs="+", choices=CASES)
    parser.add_argument("--backgrounds", nargs="+", type=int)
    parser.add_argument("--batches", nargs="+", type=int, help="numbers of rows")
    parser.add_argument("--peers", nargs="*", choices=["shap", "shapiq", "woodelf", "catboost"])
    parser.add_argument("--patience", type=float, help="seconds to wait for a peer's timing")
    options = parser.parse_args()
    for pool in ("OMP", "OPENBLAS", "MKL", "NUMBA"):  # for the processes that do the timing
        os.environ[f"{pool}_NUM_THREADS"] = "1"

    lines, notes, passes = {_ONE_ROW: [], _BATCH: []}, [], True
    for label in options.cases or CASES:
        case = CASES[label]
        fitted, batches = case.fit(), tuple(sorted(options.batches or case.batches))
        rows = fitted.rows(max(*batches, 200))
        peers = case.peers if options.peers is None else options.peers
        for size in options.backgrounds or case.backgrounds:
            task = Task(
                fitted.model, fitted.background(size), rows, batches, case.scale, case.target
            )
            passes &= _run(label, task, peers, options.patience, lines, notes)
    for columns, table in lines.items():
        if table:
            heading(*_CASE, *columns)
            for cells in table:
                line(*cells)
            print()
    print("\n".join(notes) or "The values agree.")
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
