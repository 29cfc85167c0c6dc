"""Each feature through the library, HTTP, the client and the command line, at two sizes.

Run `python -m benchmarks.features`. It shows what grows faster than its work, and which interface
is far slower than the one beneath it. No other benchmark uses its table of loans. Each size gets
a new server, whose store holds the batch file three times: once from each interface.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import psutil
from lightgbm import LGBMClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

import whyphi
from benchmarks.data import load
from benchmarks.opaque import add_loan_ratios
from benchmarks.output import figure, heading, line
from benchmarks.serving import KEY, peak_megabytes, whyphi_server

WAYS = ("library", "http", "client", "command")
_FEATURES = [
    *("annual_income", "loan_amount", "total_credit_utilized", "total_credit_limit", "term"),
    *("debt_to_income", "emp_length", "delinq_2y", "inquiries_last_12m", "open_credit_lines"),
    *("total_debit_limit", "num_mort_accounts", "homeownership", "loan_purpose"),
]
_RULE = {"adverse_class": "bad", "cutoff": 0.3}
_CATALOGUE = {
    "adverse_class": "bad",
    "codes": {name: {"code": f"R{place}", "text": name} for place, name in enumerate(_FEATURES)},
}
_CHANGEABLE = {"loan_amount": {"direction": "down"}, "debt_to_income": {}, "total_debit_limit": {}}
_DECISIONS = {
    "reasons": 4,
    "subject_id_column": "subject",
    "tag_columns": "channel",
    "protected_columns": "state",
}
_CATEGORIES = {"homeownership": "category", "loan_purpose": "category"}
_PARQUET = {"Accept": "application/vnd.apache.parquet"}


class Session:
    """A server, a folder of files, and the measurements that were made with them."""

    def __init__(self, server, folder, clock):
        self.server, self.folder, self.clock = server, folder, clock
        self.client = whyphi.Client(str(server.base_url), KEY)
        self.seconds, self.megabytes = {}, {}

    def measure(self, feature, **ways):
        """Each way is a function, or the command line's arguments."""
        self.seconds[feature] = {}
        with peak_megabytes(self.server) as peak:
            for way, work in ways.items():
                started = self.clock(self.server)
                work() if callable(work) else self.run(*work)
                self.seconds[feature][way] = self.clock(self.server) - started
                if self.server.process.is_running():
                    self.client.checkpoint()  # or the next way would pay for sealing
        self.megabytes[feature] = peak.total

    def run(self, *arguments):
        environment = psutil.Process().environ() | {
            "WHYPHI_URL": str(self.server.base_url),
            "WHYPHI_KEY": KEY,
        }
        command = [sys.executable, "-m", "whyphi", *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{command}: {done.stdout}{done.stderr}")

    def http(self, path, method="POST", **request):
        """A function that sends the request, follows its job if any, and reads the answer."""

        def send():
            answer = self.server.request(method, path, **request).raise_for_status()
            if answer.status_code == 202:
                job = f"/jobs/{answer.json()['id']}"
                while self.server.get(job).json()["status"] in ("queued", "running"):
                    time.sleep(0.1)
                result = self.server.get(f"{job}/result", headers=request.get("headers"))
                result.raise_for_status()

        return send

    def explain_file(self, feature, model, explainer, rows, **options):
        source, output = self.folder / "rows.csv", self.folder / "explained.parquet"
        rows.to_csv(source, index=False)
        in_process = {key: options[key] for key in options.keys() & {"reasons", "interactions"}}
        # The first call of each prepares the model.
        explainer.explain(rows[_FEATURES].head(2), **in_process)
        self.client.explain_batch(model, rows.head(2), **in_process)
        query = {"model": model, **options}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        self.measure(
            feature,
            library=partial(explainer.explain, rows[_FEATURES], **in_process),
            http=self.http(
                "/explain/batch", params=query, content=source.read_bytes(), headers=_PARQUET
            ),
            client=partial(self.client.explain_file, model, source, output, **options),
            command=["explain", model, source, "--output", output, *flags],
        )


def wall_clock(server):
    return time.perf_counter()


def cpu_clock(server):
    """The CPU seconds of this thread, and of all descendants of its process, living or not."""
    own = psutil.Process()
    seconds = time.thread_time() + sum(own.cpu_times()[2:4])
    for process in own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def fit():
    """The loans, two versions of a booster, and a pipeline with its owner's code."""
    loans, rate = load("loans_full_schema")
    loans = loans.astype(_CATEGORIES)
    rows, labels = loans[_FEATURES], np.where(rate > 15, "bad", "good")
    trees = partial(LGBMClassifier, n_jobs=1, verbose=-1)
    pipeline = Pipeline([("ratios", FunctionTransformer(add_loan_ratios)), ("trees", trees())])
    models = (trees(), trees(num_leaves=15), pipeline)
    return loans[[*_FEATURES, "state"]], *(model.fit(rows, labels) for model in models)


def own_code(session, pipeline, rows):
    background, saved = session.folder / "background.parquet", session.folder / "code.joblib"
    larger = rows[_FEATURES].head(len(rows) // 20)
    larger.to_parquet(background)
    joblib.dump(pipeline, saved)
    register = partial(session.client.register, model=pipeline, description="Loans")
    usual = rows[_FEATURES].head(100)
    labels = {name: rows[name].cat.categories.tolist() for name in _CATEGORIES}
    stated = {"dtypes": _CATEGORIES, "categories": labels}  # a file doesn't give these
    register("code", background=usual)
    register("after", background=usual, explain_after="ratios")
    explainer = whyphi.Explainer(pipeline, usual, threads=1)
    session.explain_file("Own code, n/100 rows", "code", explainer, rows.head(len(rows) // 100))
    session.measure(
        "Register own code, with a background of n/20",
        library=partial(whyphi.Explainer, pipeline, larger),
        client=partial(register, "other", background=larger),
        command=[
            "register",
            saved,
            "--name=third",
            "--background",
            background,
            "--description=Loans",
            f"--spec={json.dumps(stated)}",
        ],
    )
    explainer = whyphi.Explainer(pipeline, usual, explain_after="ratios", threads=1)
    session.explain_file("`explain_after`, n/2 rows", "after", explainer, rows[::2])


def decisions(session, model, explainer, rows):
    session.client.register(
        "pairs", model, rows[_FEATURES].head(100), description="Loans", decision=_RULE
    )
    session.explain_file("Five pairs, n/2 rows", "pairs", explainer, rows[::2], interactions=5)
    session.explain_file(
        "A rule, reasons, tags and a protected column, n rows",
        "loans",
        explainer,
        rows,
        **_DECISIONS,
    )
    frame = partial(session.client.explain_batch, "pairs", rows[_FEATURES], reasons=4)
    session.measure("A DataFrame in and out, n rows", client=lambda: frame().to_frame())


def recourse(session, model, explainer, rows):
    declined = rows[_FEATURES][model.predict_proba(rows[_FEATURES])[:, 0] > 0.5]
    first, *others = json.loads(declined.head(1 + len(rows) // 200).to_json(orient="records"))
    ways = {
        "library": partial(explainer.recourse, changeable=_CHANGEABLE, decision=_RULE),
        "http": lambda row: session.http(
            "/recourse", json={"model": "loans", "row": row, "changeable": _CHANGEABLE}
        )(),
        "client": partial(session.client.recourse, "loans", changeable=_CHANGEABLE),
    }
    for find in ways.values():
        find(first)
    session.measure(
        "Recourse, n/200 rows in turn",
        **{way: lambda find=find: list(map(find, others)) for way, find in ways.items()},
    )
    changeable = f"--changeable={json.dumps(_CHANGEABLE)}"
    session.measure(
        "Recourse, one row", command=["recourse", "loans", json.dumps(first), changeable]
    )


def cohorts(session, explainer, rows):
    client, path = session.client, "/models/loans"
    web, branch = ({"tags": {"channel": name}} for name in ("web", "branch"))
    session.measure(
        "The first summary of 3n decisions", http=session.http(f"{path}/summary", json={})
    )
    session.measure(
        "Summary of 3n by a protected column",
        http=session.http(f"{path}/summary", json={"by": "protected.state"}),
        client=partial(client.summary, "loans", by="protected.state"),
        command=["summary", "loans", "--by=protected.state"],
    )
    halves = [half[_FEATURES] for _, half in rows.groupby("channel")]
    session.measure(
        "Compare the halves of 3n (library: explain and compare n)",
        library=partial(explainer.compare, *halves),
        http=session.http(f"{path}/compare", json={"baseline": web, "current": branch}),
        client=partial(client.compare, "loans", web, branch),
        command=[
            "compare",
            "loans",
            "--baseline=tags.channel=web",
            "--current=tags.channel=branch",
        ],
    )
    client.backtest("loans", 2, {"warning": "unexpected_missing"})  # starts the workers
    session.measure(
        "Backtest 1.5n",
        http=session.http(f"{path}/backtest", json={"cohort": web, "version": 2}),
        client=partial(client.backtest, "loans", 2, web),
        command=["backtest", "loans", 2, "--where=tags.channel=web"],
    )


def audit(session, period):
    client, found, bundle = session.client, session.folder / "found.csv", session.folder / "b.zip"
    query = {"model": "loans", "outcome": "adverse"}
    session.measure(
        "Search 3n for declines, to a CSV file",
        http=session.http("/explanations", "GET", params=query, headers={"Accept": "text/csv"}),
        client=partial(client.save_records, found, **query),
        command=["search", "--model=loans", "--outcome=adverse", "--output", found],
    )
    flags = [f"--{key}={value}" for key, value in period.items()]
    session.measure(
        "A period's bundle of n",
        http=session.http("/audit/export", json=period),
        client=partial(client.export, bundle, **period),
        command=["audit", "export", "--output", bundle, *flags],
    )
    key = client.checkpoint().public_key
    session.measure(
        "Verify and replay that bundle", command=["audit", "verify", bundle, f"--public-key={key}"]
    )
    session.measure(
        "Erase a subject's 0.03n records",
        http=session.http("/erasures", json={"subject_id": "s1"}),
        client=partial(client.erase, subject_id="s2"),
        command=["erase", "--subject-id=s3", "--yes"],
    )


def measure_all(fitted, n_rows, clock):
    loans, model, successor, pipeline = fitted
    rows = loans.sample(n_rows, replace=True, random_state=0, ignore_index=True)
    rows["channel"] = np.where(rows.index % 2, "web", "branch")
    rows["subject"] = [f"s{place % 100}" for place in rows.index]
    background = rows[_FEATURES].head(100)
    explainer = whyphi.Explainer(model, background, threads=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store = ["--data-dir", folder / "data"]
        with whyphi_server(folder / "data") as server:
            session = Session(server, folder, clock)
            spec = {"description": "Loans", "decision": _RULE, "reasons": _CATALOGUE}
            for version in (model, successor):
                session.client.register("loans", version, background, **spec)
            session.client.set_alias("loans", "default", 1)
            session.measure("Start the command line", command=["models"])
            own_code(session, pipeline, rows)
            decisions(session, model, explainer, rows)
            recourse(session, model, explainer, rows)
            cohorts(session, explainer, rows)
            since = datetime.now(UTC).isoformat()
            session.client.explain_batch("loans", rows, **_DECISIONS)
            audit(session, {"model": "loans", "since": since})
            session.measure("Back up about 8n records", command=["backup", folder / "copy", *store])
        session.measure("Restore them", command=["restore", folder / "copy", *store])
    return session


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000, help="the usual size, n")
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    options = parser.parse_args()
    fitted, clock = fit(), cpu_clock if options.cpu else wall_clock
    sizes = [measure_all(fitted, options.rows * times, clock) for times in (1, 10)]
    unit = "Milliseconds of CPU" if options.cpu else "Milliseconds"
    print(f"{unit}, and the server's peak with its workers, at n = {options.rows:,} / 10n\n")
    heading("Work", "Library", "HTTP", "Client", "Command line", "MB")
    for feature, ways in sizes[0].seconds.items():
        cells = [
            " / ".join(figure(1000 * size.seconds[feature][way]) for size in sizes if way in ways)
            for way in WAYS
        ]
        peaks = filter(None, (size.megabytes[feature] for size in sizes))  # 0 once it has stopped
        line(feature, *cells, " / ".join(map(figure, peaks)))


if __name__ == "__main__":
    main()
