"""Helpers for following jobs, and a model that is slow without using the processor."""

import os
import signal
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import skops.io
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import RandomForestRegressor

from tests.support.server import Server, eventually, ok

ASYNC = {"Prefer": "respond-async"}
FEATURES = [f"f{index}" for index in range(12)]
CRASHING, RAISING = 666.0, 777.0


class Toll(RegressorMixin, BaseEstimator):
    """Makes a black box of a model, takes its time, and tallies the rows that it sees.

    Among many rows, one whose first value is `CRASHING` ends the job worker that started this
    model's own worker; `RAISING` raises.
    """

    def __init__(self, model=None, tally=""):
        self.model = model
        self.tally = tally

    def fit(self, rows, target=None):
        self.is_fitted_ = True
        return self

    def predict(self, rows):
        if len(rows) > 1000:
            first = np.asarray(rows)[:, 0]
            if CRASHING in first:
                os.kill(os.getppid(), signal.SIGKILL)
            if RAISING in first:
                raise ArithmeticError("not this one")
            with Path(self.tally).open("a") as tally:
                tally.write(f"{len(rows)}\n")
            time.sleep(len(rows) * 2e-5)
        return self.model.predict(rows)


@cache
def _forest():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 12)), columns=FEATURES)
    forest = RandomForestRegressor(3, max_depth=6, random_state=0)
    return forest.fit(table, table.f0 * table.f1 + table.sum(axis=1)), table


def row(index=0, **changes):
    return {**_forest()[1].iloc[200 + index].to_dict(), **changes}


def slow(index=0, **more):
    """A request that takes 409,400 evaluations, and eight seconds of one worker."""
    return {"model": "slow", "explainer": "exact", "row": row(index), **more}


def against(count):
    """An inline background, which sets how long a request takes."""
    rows = np.random.default_rng(1).normal(size=(count, 12)).tolist()
    return {"description": "Made up", "rows": rows}


class JobServer(Server):
    """With two workers, and the same forest as `forest` and as the black box `slow`."""

    def __init__(self, data_dir, *arguments, **settings):
        ours = {"job_workers": 2, "job_niceness": 0, "job_lease_seconds": 2}
        # Confined, `Toll` could neither keep its tally nor end a job's worker.
        super().__init__(data_dir, *arguments, model_code="unconfined", **ours | settings)
        self.tally = data_dir.with_name(f"{data_dir.name}-tally")

    def register_models(self):
        forest, table = _forest()
        black_box = Toll(forest, str(self.tally)).fit(table)
        for name, model in (("forest", forest), ("slow", black_box)):
            ok(self.register(name, skops.io.dumps(model), table[:100]), 201)
        return self

    def evaluations(self):
        return sum(map(int, self.tally.read_text().split())) if self.tally.exists() else 0

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        return [each for each in self.descendants() if "LokyProcess" in _command(each)]

    def live_parts(self):
        with self.sql() as store:
            query = "SELECT count(*) FROM job_parts WHERE data IS NOT NULL OR links IS NOT NULL"
            return store.exec_driver_sql(query).scalar()

    def holds_bytes(self, text):
        return any(text in path.read_bytes() for path in self.data_dir.iterdir())

    def check_equals_tree(self, result, **more):
        expected = self.explain("forest", result["values"], **more)
        assert (result["explainer"]["type"], expected["explainer"]["type"]) == ("exact", "tree")
        assert result["phi"] == pytest.approx(expected["phi"], abs=1e-12)


def _command(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def are_gone(processes):
    return not any(map(_command, processes))  # a zombie has no command


def start(http, body, headers=None):
    path = "/explain/batch" if "rows" in body else "/explain"
    return ok(http.post(path, json=body, headers={**ASYNC, **(headers or {})}), 202)


def look(http, job, **query):
    return ok(http.get(f"/jobs/{job['id']}", params=query))


def reach(http, job, share=0.0):
    """The job, once more than this share of it is checkpointed."""

    def reached():
        seen = look(http, job, wait=0.1)
        assert seen["status"] in ("queued", "running"), seen
        return seen["progress"]["done"] > share * seen["progress"]["total"] and seen

    return eventually(reached, seconds=120)


def finish(http, job, status="succeeded", seconds=180):
    def ended():
        seen = look(http, job, wait=30)
        return seen["status"] not in ("queued", "running") and seen

    job = eventually(ended, seconds)
    assert job["status"] == status, job
    return job


def cancel(http, job):
    return ok(http.delete(f"/jobs/{job['id']}"))


def records_of(http, **query):
    return ok(http.get("/explanations", params={"limit": 1000, **query}))["items"]
