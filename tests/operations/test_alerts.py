"""The metrics of each model, and the rules that are shipped for them."""

import re
import shutil
import subprocess
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import wasserstein_distance

from tests.operations.support import metric
from tests.support.console import fresh
from tests.support.examples import APPLICANT, credit, register
from tests.support.incident import decide, incident
from tests.support.server import eventually, ok
from whyphi.schemas.keys import Caller
from whyphi.service.operations.shifts import ShiftGauges
from whyphi.store.database import Database

RULES = Path(__file__).parents[2] / "docker" / "prometheus"
TIMES = 8  # a shift among only 100 decisions is within the gauge's four standard errors
SAME_APPLICANTS = slice(150, 210)  # in both hours, so that nothing but the salaries has moved


def test_the_metrics_show_an_incident_to_the_keys_that_reach_its_model(server):
    name, healthy, broken = incident(server, TIMES, SAME_APPLICANTS)
    own = server.client_as("explainer", models=[name])
    outcomes = Counter(each["outcome"] for each in healthy + broken)
    for outcome in ("adverse", "favourable"):
        assert metric(own, "whyphi_decisions_total", outcome=outcome) == outcomes[outcome] > 0
    assert metric(own, "whyphi_warnings_total", code="unexpected_missing") == 40 * TIMES

    mean = np.mean([each["prediction"] for each in broken])
    assert metric(own, "whyphi_mean_score", model=name, version="1") == pytest.approx(mean)
    distance = wasserstein_distance(*([e["phi"]["salary"] for e in s] for s in (healthy, broken)))
    expected = distance / np.std([each["prediction"] for each in healthy])
    assert metric(own, "whyphi_largest_shift", player="salary") == pytest.approx(expected, rel=0.02)

    assert name not in server.client_as("investigator", models=["credit"]).get("/metrics").text
    assert set(re.findall(r'model="(.*?)"', own.get("/metrics").text)) == {name}


def test_only_decisions_as_issued_count_and_a_few_give_no_gauge(any_server):
    name = fresh("loans")
    register(any_server, name, credit())
    first = any_server.explain(name, APPLICANT, decision_id="once", outcome="adverse")
    any_server.explain(name, APPLICANT, decision_id="once", outcome="adverse")
    any_server.explain(name, APPLICANT, derived_from=first["id"], outcome="adverse")
    as_job, ids = {"Prefer": "respond-async"}, ["once", "a", "a", None]
    sent = decide(any_server, name, credit().rows[:4], datetime.now(UTC), as_job, decision_id=ids)
    assert ok(any_server.http.get(f"/jobs/{ok(sent, 202)['id']}?wait=60"))["status"] == "succeeded"
    http = any_server.client_as("auditor", models=[name])
    eventually(lambda: metric(http, "whyphi_decisions_total", outcome="unknown") == 2)
    assert metric(http, "whyphi_decisions_total", outcome="adverse") == 1
    assert not re.search(r"^whyphi_(mean_score|largest_shift)", http.get("/metrics").text, re.M)


def test_a_process_that_served_none_of_the_traffic_has_the_same_gauges(server):
    name, *_ = incident(server, TIMES, SAME_APPLICANTS)
    caller = Caller(id="scraper", name="scraper", role="auditor", models=[name])
    with closing(Database(server.data_dir, server.settings.get("database_url"))) as database:
        gauges = ShiftGauges(database).collect(caller)
    for [sample] in (gauge.samples for gauge in gauges):
        assert metric(server.http, sample.name, **sample.labels) == sample.value != 0


def test_the_rules_pass_their_tests_and_use_the_metrics_that_are_served(any_server):
    if shutil.which("promtool") is None:
        pytest.skip("There is no promtool on PATH")
    for command in ("check rules --lint-fatal alerts.yaml", "test rules alerts.test.yaml"):
        subprocess.run(["promtool", *command.split()], cwd=RULES, check=True)
    text = any_server.http.get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    used = set(re.findall(r"(?<!:)whyphi_\w+", (RULES / "alerts.yaml").read_text()))
    assert used <= set(re.findall(r"^# TYPE (\w+)", text, re.M))
