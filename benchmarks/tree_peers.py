"""Times one tree explainer in a process of its own, since some peers crash or never finish."""

import multiprocessing
import os
import pickle
import resource
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

ONE_ROW_AT_A_TIME = ("shap", "shapiq", "catboost")  # their time is in proportion to the rows
_SECONDS_PER_TIMING = 1.0
_READY = "ready"
# No library is timed on its imports, including those that it leaves until it meets a model.
_IMPORTED = [
    *("__main__", "shap", "shapiq", "woodelf", "treelite", "whyphi.explainer"),
    *(f"whyphi.models.adapters.{name}" for name in ("xgboost", "lightgbm", "catboost")),
    "whyphi.models.adapters.scikit_learn",
]


class Task(NamedTuple):
    model: Any
    background: pd.DataFrame
    rows: pd.DataFrame
    batches: tuple[int, ...]
    scale: str
    target: int | None


class Timing(NamedTuple):
    seconds_per_row: float
    phi: np.ndarray  # of the first rows: all those of the batch, or as many as were timed
    setup_seconds: float
    megabytes: float  # how far the process's peak memory has grown
    total_seconds: float  # from the fitted model to the batch's values: set-up and the first call


class Stopped(NamedTuple):
    """A peer that had not answered after this long."""

    seconds: float

    def __str__(self):
        return f"no answer in {self.seconds:.0f} s"


def _plain(table):
    """An array where one will do, so that nobody is timed on slicing a DataFrame."""
    is_numeric = all(map(pd.api.types.is_numeric_dtype, table.dtypes))
    return np.array(table, np.float64, order="C") if is_numeric else table


def _whyphi(task):
    import whyphi

    explainer = whyphi.Explainer(task.model, task.background, threads=1)

    def explain(rows):
        return explainer.explain(rows, scale=task.scale, target=task.target).phi

    explain(task.background[:1])  # the first call prepares
    return explain


def _shap(task):
    import shap

    masker = shap.maskers.Independent(task.background, max_samples=len(task.background))
    explainer = shap.TreeExplainer(task.model, masker)

    def explain(rows):
        phi = explainer.shap_values(rows, check_additivity=False)
        return phi[..., task.target] if phi.ndim == 3 else phi

    return explain


def _shapiq(task):
    import shapiq

    explainer = shapiq.TreeExplainer(
        task.model,
        mode="interventional",
        reference_dataset=task.background.to_numpy(),
        index="SV",
        max_order=1,
        class_index=task.target,
        backend="shapiq",
    )
    return lambda rows: np.array([explainer.explain(row).get_n_order_values(1) for row in rows])


def _woodelf(task):
    import woodelf

    explainer = woodelf.WoodelfExplainer(task.model, task.background)
    columns = task.background.columns
    return lambda rows: explainer.shap_values(pd.DataFrame(rows, columns=columns), verbose=False)


def _catboost(task):
    from catboost import Pool

    background = Pool(task.background, np.zeros(len(task.background)))  # it insists on labels
    return lambda rows: task.model.get_feature_importance(
        Pool(rows, np.zeros(len(rows)), feature_names=list(task.background)),
        type="ShapValues",
        reference_data=background,
        thread_count=1,
    )[:, :-1]


_EXPLAINERS = {
    "whyphi": _whyphi,
    "shap": _shap,
    "shapiq": _shapiq,
    "woodelf": _woodelf,
    "catboost": _catboost,
}


def _coded(table):
    return table.apply(lambda cells: cells.cat.codes if cells.dtype == "category" else cells)


def rows_for(name, task):
    """The rows in the form that a library takes. Making that is no part of its time."""
    if name == "whyphi":
        return _plain(task.rows)
    return task.rows if isinstance(task.model, Pipeline) else _plain(_coded(task.rows))


def set_up(name, task):
    """A function from rows to values."""
    if name == "whyphi":
        return _whyphi(task)
    if not isinstance(task.model, Pipeline):
        return _EXPLAINERS[name](task._replace(background=_coded(task.background)))
    encoder = task.model[:-1]
    names = list(encoder.get_feature_names_out())
    background = pd.DataFrame(encoder.transform(task.background), columns=names)
    explain = _EXPLAINERS[name](task._replace(model=task.model[-1], background=background))
    order = [names.index(column) for column in task.rows]
    return lambda rows: explain(encoder.transform(rows))[:, order]


def _time(explain, batches):
    """The seconds per row of as many batches as fit the time, and their values."""
    times, values, deadline = [], [], time.perf_counter() + _SECONDS_PER_TIMING
    for rows in batches:
        started = time.perf_counter()
        values.append(explain(rows))
        times.append((time.perf_counter() - started) / len(rows))
        if time.perf_counter() > deadline:
            break
    return times, values


def _peak_megabytes():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def _measure(name, task, connection):
    warnings.simplefilter("ignore")
    for stream in (sys.stdout, sys.stderr):  # progress bars
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    try:
        if name == "whyphi":
            from whyphi.shapley.tree.warm_up import warm_up

            warm_up()
        task.model.predict(task.background)  # its library imports some modules only now
        rows = rows_for(name, task)
        connection.send(_READY)
        baseline, started = _peak_megabytes(), time.perf_counter()
        explain = set_up(name, task)
        setup, seconds = time.perf_counter() - started, 0.0
        connection.send(_READY)
        for size in task.batches:
            row_by_row = name in ONE_ROW_AT_A_TIME and seconds
            if size == 1:
                times, values = _time(explain, [rows[row : row + 1] for row in range(200)])
                phi = np.concatenate(values)
            # Beside a row that fills a whole timing, what a batch could save is nothing.
            elif not (row_by_row and seconds > _SECONDS_PER_TIMING):
                count = max(2, int(_SECONDS_PER_TIMING / seconds)) if row_by_row else size
                times, (phi, *_) = _time(explain, [rows[: min(count, size)]] * 5)
            seconds = statistics.median(times)
            # A time that is scaled up from a few rows must not scale up a slow first call.
            total = setup + size * (seconds if name in ONE_ROW_AT_A_TIME else times[0])
            connection.send(Timing(seconds, phi, setup, _peak_megabytes() - baseline, total))
    except Exception as error:
        connection.send(f"failed with {type(error).__name__}")


def measure(name, task, patience):
    """For each batch size, a `Timing` or the reason why there is none."""
    # Each process is forked from one that has imported the libraries but never run them.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(name, task, theirs))
    process.start()
    theirs.close()
    results, failure = {}, None
    try:
        # Its start and its set-up, which must not use up the patience for the first batch.
        for seconds in (None, patience):
            if failure is None:
                message = ours.recv() if ours.poll(seconds) else f"no set-up in {patience:.0f} s"
                failure = None if message == _READY else message
        for size in task.batches:
            if failure is None:
                result = ours.recv() if ours.poll(patience) else Stopped(patience)
                results[size], failure = result, None if isinstance(result, Timing) else result
        if failure is None:
            process.join(5)
    except EOFError:
        failure = "crashed"
    finally:
        process.kill()
        process.join()
    return {size: results.get(size, failure) for size in task.batches}


def measure_peer(name, label, task, patience):
    """Like `measure`, but only once for each case if BENCHMARK_PEER_TIMINGS names a folder.

    The peers take most of a run, and don't change between two benchmarks or two commits.
    """
    if name == "woodelf":  # it prepares in every call, so one row would be unfair to it
        task = task._replace(batches=tuple(size for size in task.batches if size > 1))
    if not task.batches:
        return {}
    if not (folder := os.environ.get("BENCHMARK_PEER_TIMINGS")):
        return measure(name, task, patience)
    path = Path(folder, "-".join(map(str, (label, name, len(task.background), *task.batches))))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(measure(name, task, patience)))
    return pickle.loads(path.read_bytes())


def fastest(results, seconds_of):
    """The fastest peer's name, its seconds, and "over " if those are only a lower bound.

    `results` has each peer's result for one batch, and `seconds_of` gives the seconds
    that a `Timing` stands for. Returns None if no peer was timed.
    """
    known = [
        (name, result.seconds, "over ")
        if isinstance(result, Stopped)
        else (name, seconds_of(result), "")
        for name, result in results.items()
        if not isinstance(result, str)
    ]
    return min(known, key=lambda each: each[1], default=None)
