"""Time and memory as each dimension of the work grows tenfold. `records` has that of the store.

python -m benchmarks.growth [rows] [features] [background] [models]

Each line has a fresh server. Memory is the peak of its own process, and of it with its children.
"""

import sys
import tempfile
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import pandas as pd
from sklearn.datasets import make_regression
from xgboost import XGBRegressor

import whyphi
from benchmarks.output import heading, line
from benchmarks.serving import KEY, peak_megabytes, timed, whyphi_server
from benchmarks.tree_models import MODELS, Fitted

_MEMORY = "Memory, MB"
_USES = "Registering, s", "One row, ms", "1,000 rows, s", _MEMORY


@contextmanager
def _fresh():
    with (
        tempfile.TemporaryDirectory() as folder,
        whyphi_server(folder) as server,
        peak_megabytes(server) as peak,
    ):
        yield whyphi.Client(str(server.base_url), KEY), Path(folder), peak


def _memory(peak):
    return f"{peak.server:,.0f} / {peak.total:,.0f}"


def _register(client, name, fitted, rows):
    return timed(lambda: client.register(name, fitted.model, rows, description="Benchmark"))[0]


def _one_row_ms(client, names, table):
    """The median, over different rows and the models in turn."""
    names, rows = cycle(names), iter(table.to_dict("records"))
    return f"{1000 * timed(lambda: client.explain(next(names), next(rows)), len(table))[0]:.3g}"


def _file_of_rows(fitted, count):
    with _fresh() as (client, folder, peak):
        _register(client, "m", fitted, fitted.background(100))
        fitted.rows(count).to_csv(folder / "in.csv", index=False)
        # The first time starts the workers, if it takes any.
        seconds, _ = timed(lambda: client.explain_file("m", folder / "in.csv", folder / "o.csv"), 3)
    line(f"{count:,}", f"{seconds:.2f}", f"{1e6 * seconds / count:.0f}", _memory(peak))


def rows():
    """A CSV file in and out. Past 20,000 rows it is a job."""
    heading("Rows of a CSV file, in and out", "Seconds", "Microseconds a row", _MEMORY)
    fitted = MODELS["xgboost"]()
    for count in (1000, 10_000, 100_000):
        _file_of_rows(fitted, count)


def _uses(size, fitted, background_rows):
    background, table = fitted.background(background_rows), fitted.rows(1000)
    with _fresh() as (client, _, peak):
        _register(client, "first", fitted, background[:10])  # starts the sandbox
        registering = _register(client, "m", fitted, background)
        one = _one_row_ms(client, ["m"], table[:200])
        many, _ = timed(lambda: client.explain_batch("m", table), 3)
    line(f"{size:,}", f"{registering:.2f}", one, f"{many:.2f}", _memory(peak))


def features():
    """Synthetic, since no table in the collection is that wide."""
    heading("Features", *_USES)
    for count in (20, 200, 2000):
        values, target = make_regression(2000, count, n_informative=count, random_state=0)
        table = pd.DataFrame(values).add_prefix("x")
        model = XGBRegressor(max_bin=16, colsample_bytree=20 / count, random_state=0, n_jobs=1)
        _uses(count, Fitted(model.fit(table, target), table), 100)


def background():
    heading("Background rows", *_USES)
    fitted = MODELS["xgboost"]()
    for count in (1000, 10_000, 100_000):
        _uses(count, fitted, count)


def _many_models(fitted, count):
    """Each has its own background, so that none shares what another has prepared."""
    pool, table = fitted.background(100 + count), fitted.rows(400)
    names = [f"m{place}" for place in range(count)]
    with _fresh() as (client, _, peak):
        seconds = [
            _register(client, name, fitted, pool[place : place + 100])
            for place, name in enumerate(names)
        ]
        newest = _one_row_ms(client, names[-10:], table)
        oldest = _one_row_ms(client, names[:10], table[:10])
        listing = 1000 * timed(client.models, 20)[0]
    line(count, f"{seconds[-1]:.2f}", newest, oldest, f"{listing:.1f}", _memory(peak))


def models():
    one_row = "One row of the newest, ms", "Of the oldest, ms"
    heading("Models", "Registering the last, s", *one_row, "Listing them, ms", _MEMORY)
    fitted = MODELS["xgboost"]()
    for count in (20, 200):
        _many_models(fitted, count)


def main():
    parts = {part.__name__: part for part in (rows, features, background, models)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
