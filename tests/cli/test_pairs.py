"""Pairs on the command line, and so through the client."""

import json

import pandas as pd

from tests.support.examples import APPLICANT, credit


def test_a_row_and_a_file(run, any_server):
    [best] = any_server.explain("credit", APPLICANT, interactions=1)["interactions"]["pairs"]
    shown = run("explain", "credit", json.dumps(APPLICANT), "--interactions", 1).out
    assert " and ".join(best["players"]) in shown
    pd.DataFrame([APPLICANT])[list(credit().rows)].to_csv("rows.csv", index=False)
    run("explain", "credit", "rows.csv", "-o", "out.csv", "--interactions", 1)
    [line] = pd.read_csv("out.csv").itertuples()
    assert [line.pair_1_first, line.pair_1_second] == best["players"]
