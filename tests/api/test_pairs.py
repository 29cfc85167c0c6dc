"""Pairs over HTTP: rows, batches, jobs, records and replay."""

import io

import pandas as pd
import pytest

from tests.jobs.support import finish, start
from tests.support.examples import credit, neighbours
from tests.support.oracle import brute_force_pairs
from tests.support.server import ok, problem
from whyphi import Explainer
from whyphi.audit.replay import Evidence, compare
from whyphi.schemas.explanations import Options

CHANCE = {"model": "credit", "scale": "probability", "target": "bad"}


def values(answer):
    return {tuple(pair["players"]): pair["value"] for pair in answer["interactions"]["pairs"]}


def test_a_row_gets_its_largest_pairs_and_its_record_keeps_them(any_server):
    model, background, rows = credit()[:3]
    answer = any_server.explain(**CHANCE, row=credit().row(0), interactions=3)
    truth = brute_force_pairs(lambda table: model.predict_proba(table)[:, 0], rows[:1], background)
    names = list(background)
    expected = {(a, b): truth[i, j] for j, b in enumerate(names) for i, a in enumerate(names[:j])}
    largest = sorted(expected, key=lambda pair: -abs(expected[pair]))[:3]
    assert (answer["interactions"]["index"], list(values(answer))) == ("SII", largest)
    assert values(answer) == pytest.approx({pair: expected[pair] for pair in largest}, abs=1e-9)
    plain = any_server.explain(**CHANCE, row=credit().row(0))
    assert (plain["phi"], plain["interactions"]) == (answer["phi"], None)
    path = f"/explanations/{answer['id']}"
    assert ok(any_server.http.get(path))["interactions"] == answer["interactions"]
    assert ok(any_server.http.post(f"{path}/replay"))["outcome"] == "match"


@pytest.mark.parametrize("count", [0, 1001, "all", True])
def test_a_wrong_count_is_refused(any_server, count):
    body = {**CHANCE, "row": credit().row(0), "interactions": count}
    assert "interactions" in problem(any_server.http.post("/explain", json=body), 422)["detail"]


@pytest.mark.parametrize(
    ("accept", "read"),
    [
        ("text/csv", pd.read_csv),
        ("application/vnd.apache.parquet", pd.read_parquet),
        ("application/x-ndjson", lambda file: pd.read_json(file, lines=True, precise_float=True)),
    ],
)
def test_a_table_has_columns_for_each_pair(any_server, accept, read):
    rows = credit().rows[:3].astype(object)
    rows.iloc[1, list(rows).index("debt")] = "plenty"
    headers = {"Content-Type": "text/csv", "Accept": accept}
    response = any_server.http.post(
        "/explain/batch",
        params={**CHANCE, "interactions": 2},
        content=rows.to_csv(index=False),
        headers=headers,
    )
    table = read(io.BytesIO(response.content))
    alone = values(any_server.explain(**CHANCE, row=credit().row(2), interactions=2))
    line = table.iloc[2]
    found = {
        (line[f"pair_{n}_first"], line[f"pair_{n}_second"]): line[f"pair_{n}_value"] for n in (1, 2)
    }
    assert found == pytest.approx(alone)
    assert table.pair_2_value.isna().tolist() == [False, True, False]
    assert "pair_3_value" not in table


@pytest.mark.parametrize(
    "effort", [{"explainer": "exact"}, {"explainer": "kernel", "max_evaluations": 3000}]
)
def test_a_job_gives_the_pairs_of_the_inline_call(any_server, effort):
    body = {"model": "neighbours", "row": neighbours().row(0), "interactions": 66, **effort}
    body["background"] = {"description": "Some", "rows": neighbours().rows[1:31].values.tolist()}
    job, inline = finish(any_server.http, start(any_server.http, body)), any_server.explain(**body)
    assert values(job["result"]) == pytest.approx(values(inline), abs=1e-12)
    is_exact = effort["explainer"] == "exact"
    assert (inline["interactions"]["pairs"][0]["sampling_error"] is None) == is_exact
    if is_exact:  # only a row that is split counts its hybrids as it goes
        assert job["progress"]["total"] == 30 * (2**12 - 2)
    replay = ok(any_server.http.post(f"/explanations/{job['result']['id']}/replay"))
    assert replay["outcome"] == "match"


def test_a_replay_notices_other_pairs(any_server):
    answer = any_server.explain(**CHANCE, row=credit().row(0), interactions=4)
    record = ok(any_server.http.get(f"/explanations/{answer['id']}"))
    engine = Explainer(credit().model, credit().background)._engine
    plan = engine.plan(Options(scale="probability", target="bad", interactions=3))
    again = engine.explain(plan, engine.parser.parse([record["values"]]))
    first, second, third, fourth = record["interactions"]["pairs"]
    for pairs, cause in [
        ([first, second, third], None),
        ([first, second, {**third, "value": -third["value"]}], "The pairs differ."),
        ([first, second, fourth], "The pairs differ."),
        ([first, second], "The pairs differ."),
    ]:
        changed = {**record, "interactions": {"pairs": pairs}}
        evidence = Evidence(changed, f"{answer['explainer']['type']}/1", None, None)
        assert compare([evidence], again, engine)[0].cause == cause
