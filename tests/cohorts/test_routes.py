"""Summaries and comparisons over HTTP, against sums of the answers that the callers got."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from tests.support.cohorts import (
    AFTER,
    BEFORE,
    MONDAY,
    RULE,
    TUESDAY,
    applicants,
    compare,
    new_model,
    send,
    summary,
)
from tests.support.examples import APPLICANT, credit
from tests.support.server import ADMIN_KEY, ok, problem
from whyphi import Client


def mean_phi(answers, player):
    return np.mean([each["phi"][player] for each in answers])


def test_a_summary_counts_each_decision_once(server):
    name, rows = new_model(server), applicants(0, 120)
    ids = [f"{name}-{index}" for index in range(120)]
    tags = [{"channel": "web"} if index % 3 else None for index in range(120)]
    answers = send(server, name, rows, MONDAY, decision_id=ids, tags=tags, reasons=2)
    assert summary(server, name)["count"] == 120
    send(server, name, rows[:7], decision_id=ids[:7])
    server.explain(name, APPLICANT, derived_from=answers[0]["id"])
    send(server, name, [{"salary": "lots"}])
    late = server.explain(name, APPLICANT | {"debt": 1e7}, decided_at=TUESDAY)

    found = summary(server, name, **BEFORE, by="tags.channel")
    assert found["count"] == 120
    assert found["adverse_rate"] == np.mean([each["outcome"] == "adverse" for each in answers])
    assert found["mean_prediction"] == pytest.approx(np.mean([a["prediction"] for a in answers]))
    assert found["players"]["debt"]["mean_phi"] == pytest.approx(mean_phi(answers, "debt"))
    assert found["missing_rate"]["bonus"] == np.mean([row["bonus"] is None for row in rows])
    reasons = Counter(reason["code"] for each in answers for reason in each["reasons"] or ())
    assert found["reasons"] == reasons != {}
    assert (found["groups"]["web"]["count"], found["ungrouped"]["count"]) == (80, 40)

    def counts(by):
        return {k: group["count"] for k, group in summary(server, name, by=by)["groups"].items()}

    assert counts("day") == {"2026-03-02": 120, "2026-03-03": 1}
    assert counts("hour") == {"2026-03-02T10:00:00Z": 120, "2026-03-03T00:00:00Z": 1}
    assert counts("version") == {"1": 121}
    assert counts("outcome") == Counter(each["outcome"] for each in [*answers, late])
    for cohort, count in [
        ({"reason": "R02", **BEFORE}, reasons["R02"]),
        ({"warning": "outside_background_range", **AFTER}, 1),
        ({"warning": "unseen_category"}, 0),
        ({"tags": {"channel": "web"}, "version": "default"}, 80),
        ({"tags": {"channel": "post"}}, 0),
        ({"batch": answers[0]["id"][:-6] + "000000"}, 120),
        ({"outcome": "adverse"}, counts("outcome")["adverse"]),
    ]:
        assert summary(server, name, **cohort)["count"] == count, cohort


def test_a_comparison_names_the_feature_that_went_missing(server):
    name = new_model(server)
    old = send(server, name, applicants(0, 180), MONDAY)
    new = send(server, name, applicants(180, 360, debt=None), TUESDAY)
    with Client(server.url, ADMIN_KEY) as client:
        found = client.compare(name, BEFORE, AFTER)
        assert client.summary(name, since=TUESDAY).count == 180
        assert not client.compare(name, BEFORE, BEFORE).alert
        empty = client.compare(name, BEFORE, {"since": "2030-01-01"})
    assert found.headline.startswith("debt is missing in 100% of rows, up from 0%. That ")
    assert [each.player for each in found.players if each.shifted] == ["debt"]
    assert found.players[0].change == pytest.approx(mean_phi(new, "debt") - mean_phi(old, "debt"))
    assert sum(each.change for each in found.players) == pytest.approx(found.prediction_change)
    assert (found.alert, found.base_value_change, found.sample_rows) == (True, 0, None)
    assert (empty.too_small, empty.alert, empty.prediction_change) == (True, False, None)


def test_unlike_decisions_are_never_averaged(any_server):
    server, name = any_server, new_model(any_server)
    send(server, name, applicants(0, 40), MONDAY, scale="raw")
    send(server, name, applicants(0, 40), TUESDAY, scale="probability")
    mixed = summary(server, name)
    assert (mixed["count"], mixed["mean_prediction"], mixed["players"]) == (80, None, {})
    assert sorted(part["basis"]["scale"] for part in mixed["parts"]) == ["probability", "raw"]
    problem(compare(server, name, {}, AFTER), 422, "mixed_cohort")
    problem(compare(server, name, BEFORE, AFTER), 422, "unlike_cohorts")

    send(server, name, applicants(0, 1), MONDAY, scale="probability")
    ok(server.register(name, credit().file, credit().rows[:20], decision=RULE), 201)
    send(server, name, applicants(0, 40), TUESDAY, scale="raw", version=2)
    found = ok(compare(server, name, BEFORE, {"version": 2}))
    codes = [each["code"] for each in found["warnings"]]
    assert codes == ["left_out", "different_versions", "different_backgrounds"]
    assert found["prediction_change"] == pytest.approx(0, abs=1e-12)
    assert sum(p["change"] for p in found["players"]) == pytest.approx(-found["base_value_change"])
    assert found["base_value_change"] != 0


def test_protected_groups_are_for_auditors(any_server):
    server, name = any_server, new_model(any_server)
    first = send(server, name, applicants(0, 150), protected=[{"age": "under 62"}] * 150)
    rows = [row | {"debt": 2 * row["debt"]} for row in applicants(150, 250)]
    second = send(server, name, rows, protected=[{"age": "62+"}] * 100)
    path, older = f"/models/{name}/summary", {"protected": {"age": "62+"}}
    found = ok(server.client_as("auditor").post(path, json={"by": "protected.age"}))
    rates = [np.mean([a["outcome"] == "adverse" for a in answers]) for answers in (first, second)]
    gap = found["groups"]["62+"]["gap"]
    assert (found["reference"], gap["players"][0]["player"]) == ("under 62", "debt")
    assert gap["adverse_rate_ratio"]["value"] == pytest.approx(rates[1] / rates[0])
    assert 1 < gap["adverse_rate_ratio"]["interval"][0] < rates[1] / rates[0]

    investigator = server.client_as("investigator")
    assert "62+" not in investigator.post(path, json={}).raise_for_status().text
    for body in ({"by": "protected.age"}, older):
        problem(investigator.post(path, json=body), 403)
    both = {"baseline": {}, "current": older}
    problem(investigator.post(f"/models/{name}/compare", json=both), 403)
    problem(server.client_as("auditor", models=["credit"]).post(path, json={}), 403)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"by": "week"}, 422),
        ({"by": "day", "reference": "x"}, 422),
        ({"by": "tags.none", "reference": "x"}, 422),
        ({"since": TUESDAY, "until": MONDAY}, 422),
        ({"background": "defualt"}, 422),
        ({"version": 99}, 404),
    ],
)
def test_a_bad_cohort_is_refused(any_server, body, status):
    problem(any_server.http.post("/models/credit/summary", json=body), status)


def test_the_commands(any_server):
    server, name = any_server, new_model(any_server)
    send(server, name, applicants(0, 100), MONDAY, tags=[{"channel": "shop"}] * 100, reasons=2)
    send(server, name, applicants(100, 180, debt=None), tags=[{"channel": "web"}] * 80)

    def run(*arguments):
        connection = ["--url", server.url, "--key", ADMIN_KEY]
        command = [sys.executable, "-m", "whyphi", *arguments, *connection]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stdout + done.stderr)
        return done.stdout + done.stderr

    assert "web against shop: adverse-rate ratio" in run("summary", name, "--by", "tags.channel")
    compared = run("compare", name, "--baseline", "tags.channel=shop", "--current", "since=1h")
    assert compared.startswith("debt is missing in 100% of rows")
    assert "0 of 80 decisions would flip" in run("backtest", name, "1", "--where", "since=1h")
    assert "tags.NAME" in run("summary", name, "--where", "channel=web")
