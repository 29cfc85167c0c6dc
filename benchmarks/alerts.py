"""The shipped alerts over a simulated quiet week, and then over incidents.

A boosted loan model explains generated applicants. Their volume follows the day and the week, and
incomes at night are 5% lower. The server's own code works out the shift gauge, every five minutes,
and promtool evaluates the rules over the series. It fails on a false alarm or a missed outage.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.output import heading, line
from whyphi import Explainer
from whyphi.cohorts.columns import table_of
from whyphi.service.operations.shifts import ROWS_PER_SLICE, SLICES, measure

RULES = Path(__file__).parents[1] / "docker/prometheus/alerts.yaml"
DAY = 1440  # all times are in minutes
QUIET_END = 8 * DAY + 720  # a day and a half to fill the baseline, and then the week
INCIDENT = 120
GAUGE_EVERY = 5
INCIDENTS = {
    "income null": lambda rows: rows.assign(income=np.nan),
    "income null in 30%": lambda rows: rows.assign(income=rows.income.mask(rows.index % 10 < 3)),
    "income in thousands": lambda rows: rows.assign(income=rows.income / 1000),
    "debt stuck at median": lambda rows: rows.assign(debt=0.25),
}


def applicants(count, rng):
    return pd.DataFrame(
        {
            "income": rng.lognormal(10.8, 0.4, count),
            "amount": rng.lognormal(9.3, 0.5, count),
            "debt": rng.beta(2.5, 7, count),
            "late": rng.poisson(0.5, count),
            "years": np.where(rng.random(count) < 0.1, np.nan, rng.poisson(6, count)),
        }
    )


def traffic(model, explainer, per_hour, start, stop, seed, fault=lambda rows: rows):
    """A table of decisions in the order of their times, with their outcomes."""
    rng, minutes = np.random.default_rng(seed), np.arange(start, stop)
    cycle = (1 - 0.7 * np.cos(2 * np.pi * minutes / DAY)) * np.where(minutes // DAY % 7 > 4, 0.6, 1)
    times = np.repeat(minutes, rng.poisson(per_hour / 60 * cycle))
    rows = applicants(len(times), rng)
    rows["income"] *= np.where(times % DAY < 360, 0.95, 1)
    table = table_of(explainer.explain(rows := fault(rows)))
    is_adverse = model.predict_proba(rows)[:, 1] >= 0.3
    replaced = {
        "time": times * 60_000,
        "position": np.arange(len(times)) + start * 10**6,
        "outcome": np.where(is_adverse, "adverse", "favourable"),
    }
    for name, column in replaced.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(column))
    return table


def sample(times, start, stop):
    ends = np.searchsorted(times, np.linspace(start, stop, SLICES + 1))
    if ends[-1] - ends[0] <= SLICES * ROWS_PER_SLICE:
        return np.arange(ends[0], ends[-1])
    return np.concatenate([np.arange(max(a, b - ROWS_PER_SLICE), b) for a, b in pairwise(ends)])


def gauges(table, start, stop):
    """The shift at each minute, from the rows that the server would have sampled."""
    times, found = table["time"].to_numpy() // 60_000, {}
    for now in range(start, stop, GAUGE_EVERY):
        rows = np.r_[sample(times, now - 60 - DAY, now - 60), sample(times, now - 60, now)]
        reading = measure([table.take(rows)], datetime.fromtimestamp(now * 60, UTC), {})
        if reading and reading.shift is not None:
            found |= dict.fromkeys(range(now, now + GAUGE_EVERY), reading)
    return found


def firing(table, readings, first, start, stop):
    """The minutes for which each alert fires from `start` to `stop`. Series begin at `first`."""
    events = defaultdict(list)
    rows = table.select(["time", "outcome", "warnings"]).to_pydict().values()
    for time, outcome, warnings in zip(*rows, strict=True):
        events[f'whyphi_decisions_total{{model="loans",outcome="{outcome}"}}'].append(time)
        for code in warnings:
            events[f'whyphi_warnings_total{{model="loans",code="{code}"}}'].append(time)
    minutes = np.arange(first, stop + 1)
    series = {
        name: [count or "_" for count in np.searchsorted(times, minutes * 60_000).tolist()]
        for name, times in events.items()
    }
    for player in {reading.player for reading in readings.values()}:
        series[f'whyphi_largest_shift{{model="loans",player="{player}"}}'] = [
            f"{each.shift:f}"
            if (each := readings.get(minute)) and each.player == player
            else "stale"
            for minute in minutes.tolist()
        ]
    # promtool only compares. Expecting nothing makes it print what it found.
    query = f'count_over_time(ALERTS{{alertstate="firing"}}[{stop - start}m])'
    case = {
        "interval": "1m",
        "input_series": [{"series": n, "values": " ".join(map(str, v))} for n, v in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{stop - first}m", "exp_samples": []}],
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"rule_files": [str(RULES)], "tests": [case]}, file)
        file.flush()
        done = subprocess.run(
            ["promtool", "test", "rules", file.name], capture_output=True, text=True
        )
    found = re.findall(
        r'\{alertname="Whyphi(\w+)"(.*?)\} (\S+?)(?:,|$)', done.stderr + done.stdout, re.M
    )
    if done.returncode and not found:
        raise RuntimeError(done.stdout + done.stderr)
    return {
        " ".join([name, *re.findall(r'(?:player|code)="(.*?)"', labels)]): round(float(count))
        for name, labels, count in found
    }


def main(volumes):
    rng = np.random.default_rng(0)
    rows = applicants(4000, rng)
    risk = (
        5 * rows.amount / rows.income + 4 * rows.debt + 0.7 * rows.late - rows.years.fillna(3) / 10
    )
    model = HistGradientBoostingClassifier(max_iter=40, max_depth=3, random_state=0)
    model.fit(rows, risk + rng.logistic(size=len(rows)) > 3.5)
    explainer = Explainer(model, rows[:200])
    is_good = True
    heading("an hour", "traffic", "decisions", "alerts", text=(1, 3))
    for per_hour in volumes:
        quiet = traffic(model, explainer, per_hour, 0, QUIET_END, seed=per_hour)
        start = QUIET_END - 7 * DAY
        alarms = firing(quiet, gauges(quiet, start, QUIET_END), 0, start, QUIET_END)
        said = ", ".join(f"{name} for {count} min" for name, count in alarms.items())
        line(per_hour, "quiet week", len(quiet), said or "none")
        is_good &= not alarms
        stop = QUIET_END + INCIDENT
        for name, fault in INCIDENTS.items():
            broken = traffic(model, explainer, per_hour, QUIET_END, stop, per_hour + 1, fault)
            both = pa.concat_tables([quiet, broken])
            readings = gauges(both, QUIET_END, stop)
            alarms = firing(both, readings, QUIET_END - DAY - 120, QUIET_END, stop)
            # The minutes without an alert are a bound on the wait for it.
            said = ", ".join(f"{key} within {INCIDENT - n + 1} min" for key, n in alarms.items())
            line(per_hour, name, len(broken), said or "none")
            is_good &= name != "income null" or "FeatureShifted income" in alarms
    return is_good


if __name__ == "__main__":
    sys.exit(not main([*map(int, sys.argv[1:])] or [60, 200, 600]))
