"""A backtest, against the two models' own predictions."""

import fcntl
import uuid

import numpy as np
import pytest
import skops.io
from sklearn.base import clone
from sqlalchemy import select

from tests.support.cohorts import RULE, applicants, new_model, send, summary
from tests.support.examples import credit
from tests.support.server import ADMIN_KEY, Server, ok, problem
from whyphi import Client
from whyphi.records.acts import SERVICE
from whyphi.records.erasure import blank
from whyphi.store.tables import records


def test_a_backtest_finds_who_flips_and_forgets_the_erased(server):
    name, rows = new_model(server), credit().rows[:100]
    people = [uuid.uuid4().hex for _ in range(100)]
    issued = send(server, name, applicants(0, 100), subject_id=people)
    labels = np.where(credit().rows.salary < 38000, "bad", "good")
    second = clone(credit().model).fit(credit().rows, labels)
    ok(server.register(name, skops.io.dumps(second), credit().background, decision=RULE), 201)
    old, new = credit().model.predict(rows), second.predict(rows)

    with Client(server.url, ADMIN_KEY) as client:
        found = client.backtest(name, 2, {"version": 1})
        [job] = [each for each in client.jobs().items if each.model.name == name]
        assert [flip.subject_id for flip in found.flips] == [*np.array(people)[old != new]]
        assert found.to_adverse == sum((old == "good") & (new == "bad")) > 0
        assert found.to_favourable == sum((old == "bad") & (new == "good")) > 0
        change = (second.decision_function(rows) - credit().model.decision_function(rows)).mean()
        assert abs(found.prediction_change) == pytest.approx(abs(change))
        moves = sum(each.change for each in found.players) + found.base_value_change
        assert moves == pytest.approx(found.prediction_change)

        assert summary(server, name)["count"] == 100
        assert {each.id for each in client.records(model=name)} == {each["id"] for each in issued}
        assert client.erase(subject_id=found.flips[0].subject_id).erased == 2
        after = client.wait(job.id)
        assert (after.count, after.flips) == (99, found.flips[1:])
        assert client.verify().ok


def test_a_backtest_that_would_mislead_or_leak_is_refused(any_server):
    server, name = any_server, new_model(any_server)

    def start(**cohort):
        return server.http.post(f"/models/{name}/backtest", json={"cohort": cohort, "version": 1})

    problem(start(), 422, "empty_cohort")
    send(server, name, applicants(0, 2), scale="raw", protected=[{"age": "old"}] * 2)
    assert "who is in this group" in problem(start(protected={"age": "old"}), 422)["detail"]
    send(server, name, applicants(0, 2), scale="probability")
    problem(start(), 422, "mixed_cohort")


def test_a_rerun_does_not_outlive_a_decision_that_expired_meanwhile(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with (folder / "jobs.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # no job starts until this is released
        with Server(folder) as server:
            name = new_model(server)
            old, young = send(server, name, applicants(0, 2))
            body = {"cohort": {}, "version": 1}
            job = ok(server.http.post(f"/models/{name}/backtest", json=body), 202)
            with server.sql() as store:
                blank(store, SERVICE, [old["id"]], "retention")
            assert summary(server, name)["count"] == 1
            fcntl.flock(lock, fcntl.LOCK_UN)
            assert ok(server.http.get(f"/jobs/{job['id']}?wait=60"))["result"]["count"] == 1
            with server.sql() as store:
                live = select(records.c.derived_from).where(records.c.payload.is_not(None))
                assert store.scalars(live.filter_by(kind="backtest")).all() == [young["id"]]
