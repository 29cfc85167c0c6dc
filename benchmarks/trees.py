"""Exact values for tree ensembles, beside the peers, on the same rows and on one thread.

python -m benchmarks.trees [--tuned | --untuned] [--cases ...] [--backgrounds ...] [--batches ...]

One row is timed warm, for every library. A batch is timed from the fitted model to the values,
set-up included, for every library; the warm columns leave set-up out. Every library's own time
goes to stderr as it is measured, and the tables to stdout at the end.
"""

import argparse
import os
import sys

from benchmarks.output import figure, heading, line, ratio
from benchmarks.tree_cases import CASES, TUNED, UNTUNED
from benchmarks.tree_peers import Task, Timing, fastest, measure, measure_peer
from benchmarks.tree_referee import dispute

# A peer is stopped after this many seconds, or this many times whyphi's time if that is longer.
_LEAST_PATIENCE, _PATIENCE_FACTOR = 30, 5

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


def _compare(own, results, seconds_of, unit=1):
    """The cells for whyphi, the fastest peer and their ratio; then that peer's result."""
    ours = seconds_of(own)
    if not (best := fastest(results, seconds_of)):
        return [figure(unit * ours), "", ""], None
    name, theirs, over = best
    peer = f"{name} {over}{figure(unit * theirs)}"
    return [figure(unit * ours), peer, over + ratio(theirs / ours)], results[name]


def _cells(own, results, size):
    if size == 1:
        return _compare(own, results, lambda timing: timing.seconds_per_row, unit=1000)[0]
    whole, peer = _compare(own, results, lambda timing: timing.total_seconds)
    (warm, _, warm_ratio), _ = _compare(own, results, lambda timing: size * timing.seconds_per_row)
    memory = " / ".join(f"{each.megabytes:.0f}" for each in (own, peer) if isinstance(each, Timing))
    return [f"{size:,}", *whole, warm, warm_ratio, memory]


def _run(label, task, peers, patience, lines, notes):
    """Add a line for each batch size, and return whether whyphi did all of them right."""
    ours = measure("whyphi", task, None)
    totals = [size * own.seconds_per_row for size, own in ours.items() if isinstance(own, Timing)]
    patience = patience or max(_LEAST_PATIENCE, _PATIENCE_FACTOR * max(totals, default=0))
    theirs = {name: measure_peer(name, label, task, patience) for name in peers}
    is_right = True
    for size, own in ours.items():
        where = f"{label}, {len(task.background):,} background rows, {size:,} explained"
        results = {name: result[size] for name, result in theirs.items() if size in result}
        described = (_describe(*item, size) for item in ({"whyphi": own} | results).items())
        print(f"{where}: {'; '.join(described)}", file=sys.stderr, flush=True)
        if not isinstance(own, Timing):
            notes.append(f"- {where}: whyphi {own}.")
            is_right = False
            continue
        timed = {name: result for name, result in results.items() if isinstance(result, Timing)}
        if not timed:
            notes.append(f"- {where}: no peer checked the values.")
        for name, result in timed.items():
            if found := dispute(task, own.phi, result.phi):
                notes.append(f"- {where}: {name} {found[0]}.")
                is_right &= not found[1]
        cells = [CASES[label].title, f"{len(task.background):,}", *_cells(own, results, size)]
        lines[_ONE_ROW if size == 1 else _BATCH].append(cells)
    return is_right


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

    lines, notes, is_right = {_ONE_ROW: [], _BATCH: []}, [], True
    for label in options.cases or CASES:
        case = CASES[label]
        fitted, batches = case.fit(), tuple(sorted(options.batches or case.batches))
        rows = fitted.rows(max(*batches, 200))
        peers = case.peers if options.peers is None else options.peers
        for size in options.backgrounds or case.backgrounds:
            task = Task(
                fitted.model, fitted.background(size), rows, batches, case.scale, case.target
            )
            is_right &= _run(label, task, peers, options.patience, lines, notes)
    for columns, table in lines.items():
        if table:
            heading(*_CASE, *columns)
            for cells in table:
                line(*cells)
            print()
    print("\n".join(notes) or "The values agree.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
