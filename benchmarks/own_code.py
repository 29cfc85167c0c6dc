"""Exact values through the owner's own feature engineering, beside shap's Exact.

Run `python -m benchmarks.own_code` with the extra `bench`. Both libraries get the same pipeline,
rows and background, on one thread, and explain another row first to warm up. shap is timed in
process only, which spares it a service's overhead. The run fails if the values differ.
"""

import sys
import tempfile
from itertools import cycle

import numpy as np
import pandas as pd
import shap
from lightgbm import LGBMClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from threadpoolctl import threadpool_limits

import whyphi
from benchmarks.data import as_numbers, load
from benchmarks.output import heading, line
from benchmarks.serving import KEY, timed, whyphi_server
from benchmarks.tree_models import draw

TOLERANCE = 1e-9  # in log-odds
_ROWS, _PEER_ROWS, _BATCH = 200, 3, 1000


def add_ratios(table):
    income = table["Income"] + 1
    return table.assign(
        debt_to_income=table["Debt"] / income,
        loan_to_price=table["Amount"] / table["Price"],
        expenses_to_income=table["Expenses"] / income,
        instalment_to_income=table["Amount"] / table["Time"] / income,
        cover=(table["Assets"] - table["Debt"]) / table["Amount"],
    )


def tidy_columns(table):
    return table.assign(
        Income=np.log1p(table["Income"]),
        Assets=np.log1p(table["Assets"]),
        Debt=table["Debt"].clip(upper=5000),
        Age=table["Age"] // 5,
        is_new=(table["Seniority"] < 1).astype(float),
    )


def fit(front):
    """The pipeline, its background, and rows to explain."""
    features, target = load("credit_data")
    table = as_numbers(features)
    trees = LGBMClassifier(n_estimators=200, random_state=0, n_jobs=1, verbose=-1)
    model = make_pipeline(FunctionTransformer(front), trees).fit(table, target == "bad")
    return model, draw(table, 100, seed=0), draw(table, _BATCH, seed=1)


def each_row(explain, rows):
    """The median seconds for a row, after one to warm up."""
    explain(rows[-1])
    turns = cycle(rows)
    return timed(lambda: explain(next(turns)), len(rows))[0]


def ours(server, name, model, background, rows):
    """Seconds for a row in process, in a batch and over HTTP; and the values from the last two."""
    records = rows.head(_ROWS).to_dict("records")
    explainer = whyphi.Explainer(model, background, threads=1)
    alone = each_row(explainer.explain, records)
    in_batch, batch = timed(lambda: explainer.explain(rows))
    whyphi.Client(str(server.base_url), KEY).register(name, model, background, description="Rows")

    def post(row):
        return server.post("/explain", json={"model": name, "row": row}).raise_for_status().json()

    answers = [post(row) for row in records[:_PEER_ROWS]]
    if not (batch.exact.all() and all(answer["explainer"]["exact"] for answer in answers)):
        sys.exit(f"The values for {name} are not exact.")
    phi = [batch.phi[:_PEER_ROWS], [list(answer["phi"].values()) for answer in answers]]
    return alone, in_batch / len(rows), each_row(post, records), np.array(phi)


def theirs(model, background, rows):
    """shap's seconds for a row, and its values."""

    def log_odds(values):
        return model.predict(pd.DataFrame(values, columns=background.columns), raw_score=True)

    masker = shap.maskers.Independent(background.to_numpy(), max_samples=len(background))
    explainer, values = shap.ExactExplainer(log_odds, masker), []

    def explain(row):
        values.append(explainer(row[None], max_evals=2 ** len(row), silent=True).values[0])

    return each_row(explain, rows.to_numpy()[:_PEER_ROWS]), np.array(values[1:])


def main():
    heading(
        *("LightGBM behind (credit_data, 13)", "shap, ms", "In process, ms", "Over HTTP, ms"),
        *("In a batch, ms", "Its own `predict`, ms", "Largest gap"),
    )
    gaps = []
    with tempfile.TemporaryDirectory() as folder, whyphi_server(folder) as server:
        for label, front in (("Five ratios", add_ratios), ("Column by column", tidy_columns)):
            model, background, rows = fit(front)
            alone, in_batch, served, phi = ours(server, front.__name__, model, background, rows)
            peer, expected = theirs(model, background, rows)
            own = each_row(model.predict, [rows.iloc[[index]] for index in range(_ROWS)])
            gaps.append(np.abs(phi - expected).max())
            line(
                label,
                f"{1000 * peer:,.0f}",
                *(f"{1000 * time:.1f} (**{peer / time:,.0f}x**)" for time in (alone, served)),
                f"{1000 * in_batch:.2f}",
                f"{1000 * own:.1f}",
                f"{gaps[-1]:.0e}",
            )
    if not max(gaps) <= TOLERANCE:
        sys.exit("The values differ from shap's.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
