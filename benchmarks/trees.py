"""Exact values for tree ensembles, beside the peers, on the same rows and on one thread.

python -m benchmarks.trees [--tuned | --untuned] [--cases ...] [--backgrounds ...] [--batches ...]
"""

import argparse
import math
import os
import sys

from benchmarks.tree_cases import TUNED, UNTUNED
from benchmarks.tree_peers import TOO_SLOW, Task, Timing, measure
from benchmarks.tree_referee import dispute

# A peer is stopped after this many seconds, or this many times whyphi's time if that is longer.
_LEAST_PATIENCE, _PATIENCE_FACTOR = 30, 5

_HEADER = """\
| Case | Background | Rows | whyphi | Peers | Fastest | Ratio | Memory, MB | Set-up, s | Values |
|---|--:|--:|--:|---|---|--:|--:|--:|---|"""

_LEGEND = """
Times are ms per row, after set-up; for one row, the median over different rows. A peer that works
row by row is timed on as many rows as are given in brackets. Memory (the growth of the process's
peak) and set-up are whyphi's, then the fastest peer's. whyphi's set-up includes checking the model
against its own `predict`. Woodelf prepares in each call, so is timed only on batches. A ratio
of "over" comes from a peer that was stopped; a longer --patience gives the figure itself.
"""


def _describe(name, result, size):
    if isinstance(result, str):
        return f"{name}: {result}"
    fewer = f" ({len(result.phi):,})" if len(result.phi) < size else ""
    return f"{name} {1000 * result.seconds_per_row:.3g}{fewer}"


def _compare(ours, peers, at_best):
    """The cells for the fastest peer, the ratio, memory and set-up.

    `at_best` is the least time per row that a peer which was cut off might have needed.
    """
    if all(at_best <= result.seconds_per_row for result in peers.values()):
        bound = f"over {at_best / ours.seconds_per_row:.1f}x" if at_best < math.inf else ""
        return ["unknown", bound, f"{ours.megabytes:.0f}", f"{ours.setup_seconds:.2f}"]
    name, best = min(peers.items(), key=lambda item: item[1].seconds_per_row)
    return [
        name,
        f"**{best.seconds_per_row / ours.seconds_per_row:.1f}x**",
        f"{ours.megabytes:.0f} / {best.megabytes:.0f}",
        f"{ours.setup_seconds:.2f} / {best.setup_seconds:.2f}",
    ]


def _run(label, task, peers, patience, notes):
    """Print a line for each batch size, and return whether whyphi did all of them right."""
    in_bulk = task._replace(batches=tuple(size for size in task.batches if size > 1))
    ours = measure("whyphi", task, None)
    totals = [size * own.seconds_per_row for size, own in ours.items() if isinstance(own, Timing)]
    patience = patience or max(_LEAST_PATIENCE, _PATIENCE_FACTOR * max(totals, default=0))
    theirs = {
        name: measure(name, in_bulk if name == "woodelf" else task, patience) for name in peers
    }
    is_right = True
    for size, own in ours.items():
        cells = [label, f"{len(task.background):,}", f"{size:,}"]
        if isinstance(own, str):
            print("|", " | ".join([*cells, own]), "|", flush=True)
            is_right = False
            continue
        results = {name: result[size] for name, result in theirs.items() if size in result}
        timed = {name: result for name, result in results.items() if isinstance(result, Timing)}
        is_cut_off = any(results[name].startswith(TOO_SLOW) for name in results.keys() - timed)
        differing = []
        for name, result in timed.items():
            if found := dispute(task, own.phi, result.phi):
                differing.append(name)
                notes.append(f"- {' / '.join(cells[:3])}: {name} {found[0]}.")
                is_right &= not found[1]
        cells += [
            f"{1000 * own.seconds_per_row:.3g}",
            ", ".join(_describe(name, result, size) for name, result in results.items()),
            *_compare(own, timed, patience / size if is_cut_off else math.inf),
            f"differ: {', '.join(differing)}" if differing else "agree" if timed else "unchecked",
        ]
        print("|", " | ".join(cells), "|", flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    for name, cases in (("tuned", TUNED), ("untuned", UNTUNED)):
        choice.add_argument(f"--{name}", dest="cases", action="store_const", const=list(cases))
    choice.add_argument("--cases", nargs="+", choices=[*TUNED, *UNTUNED])
    parser.add_argument("--backgrounds", nargs="+", type=int)
    parser.add_argument("--batches", nargs="+", type=int, help="numbers of rows")
    parser.add_argument("--peers", nargs="*", choices=["shap", "shapiq", "woodelf", "catboost"])
    parser.add_argument("--patience", type=float, help="seconds to wait for a peer's timing")
    options = parser.parse_args()
    for pool in ("OMP", "OPENBLAS", "MKL", "NUMBA"):  # for the processes that do the timing
        os.environ[f"{pool}_NUM_THREADS"] = "1"

    print(_HEADER, flush=True)
    notes, is_right = [], True
    for label in options.cases or TUNED | UNTUNED:
        case = (TUNED | UNTUNED)[label]
        fitted, batches = case.fit(), tuple(sorted(options.batches or case.batches))
        rows = fitted.rows(max(*batches, 200))
        peers = case.peers if options.peers is None else options.peers
        for size in options.backgrounds or case.backgrounds:
            task = Task(
                fitted.model, fitted.background(size), rows, batches, case.scale, case.target
            )
            is_right &= _run(label, task, peers, options.patience, notes)
    print(_LEGEND, *notes, sep="\n")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
