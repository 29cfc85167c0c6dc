"""Following, sharing, limiting and cancelling jobs."""

import uuid

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import KNeighborsRegressor

from tests.jobs.support import (
    ASYNC,
    RAISING,
    against,
    cancel,
    finish,
    look,
    reach,
    records_of,
    row,
    slow,
    start,
)
from tests.support.server import eventually, ok, problem


def test_large_work_is_a_job_unasked_and_a_small_one_overtakes_it(pool):
    large = ok(pool.http.post("/explain", json=slow(background=against(3000))), 202)
    assert large["progress"]["total"] == 3000 * (2**12 - 2)
    eventually(lambda: reach(pool.http, large)["progress"]["seconds_left"], seconds=120)
    small = finish(pool.http, start(pool.http, slow(background=against(10))))
    pool.check_equals_tree(small["result"], background=against(10))
    assert look(pool.http, large)["status"] == "running"
    assert len(pool.workers()) == 2
    problem(pool.http.get(f"/jobs/{large['id']}/result"), 409, "job_not_finished")


def test_cancelling_frees_a_worker_that_is_in_a_long_block(pool):
    # An estimate can't be split, so this is one block of a minute or more.
    body = slow(explainer="sampling", max_evaluations=5 * 10**6, background=against(3000))
    job = start(pool.http, body)
    # Until its block is out, the tally may be that of an earlier test's last block.
    eventually(lambda: look(pool.http, job)["status"] == "running", seconds=120)
    before = pool.evaluations()
    eventually(lambda: pool.evaluations() > before, seconds=120)
    workers = pool.workers()
    assert cancel(pool.http, job)["status"] == "cancelled"
    eventually(lambda: not all(worker.is_running() for worker in workers), seconds=10)
    problem(pool.http.get(f"/jobs/{job['id']}/result"), 409, "job_cancelled")
    finish(pool.http, start(pool.http, {"model": "forest", "row": row()}))


def test_a_cancelled_batch_keeps_the_rows_that_it_had_recorded(pool):
    rows = [row(index % 100) for index in range(200)]
    job = start(pool.http, {"model": "slow", "rows": rows, "max_evaluations": 5000})
    reach(pool.http, job)
    problem(pool.http.get(f"/batches/{job['id']}"), 409, "job_not_finished")
    done = cancel(pool.http, job)["progress"]["done"]
    batch = ok(pool.http.get(f"/batches/{job['id']}"))
    assert 0 < len(batch["results"]) == done < 200
    assert batch["unanswered_rows"] == 200 - done


def test_a_repeat_gets_the_same_job_and_then_its_result(pool):
    key, decision = {"Idempotency-Key": str(uuid.uuid4())}, str(uuid.uuid4())
    body = slow(background=against(30), decision_id=decision)
    cancelled = cancel(pool.http, start(pool.http, body, key))
    job = start(pool.http, body, key)
    assert job["id"] != cancelled["id"]
    assert ok(pool.http.post("/explain", json=body, headers=key), 202)["id"] == job["id"]
    problem(pool.http.post("/explain", json=slow(1), headers=key), 409, "idempotency_key_reused")
    result = finish(pool.http, job)["result"]
    assert ok(pool.http.post("/explain", json=body, headers=key | ASYNC)) == result
    assert len(records_of(pool.http, decision_id=decision)) == 1
    assert cancel(pool.http, job)["status"] == "succeeded"

    batch = {"model": "forest", "rows": [row(0), row(1)]}
    result = finish(pool.http, start(pool.http, batch, key))["result"]
    assert ok(pool.http.post("/explain/batch", json=batch, headers=key)) == result


def test_a_row_whose_mixtures_the_model_refuses_costs_only_itself(pool):
    body = {"model": "slow", "explainer": "exact", "background": against(30)}
    job = finish(pool.http, start(pool.http, {**body, "rows": [row(f0=RAISING), row(1)]}))
    bad, good = job["result"]["results"]
    assert bad["error"]["code"] == "model_rejected_input"
    record = ok(pool.http.get(f"/explanations/{good['id']}"))
    pool.check_equals_tree(record, background=against(30))


def test_who_may_see_and_cancel_a_job(pool):
    owner, other = pool.client_as("explainer"), pool.client_as("explainer")
    first, second = (start(owner, slow(index, background=against(3000))) for index in (0, 1))
    page = ok(owner.get("/jobs", params={"limit": 1}))
    rest = ok(owner.get("/jobs", params={"cursor": page["next_cursor"]}))
    assert [job["id"] for job in page["items"] + rest["items"]] == [second["id"], first["id"]]
    path = f"/jobs/{first['id']}"
    for stranger in (other, pool.client_as("investigator", models=["forest"])):
        assert "slow" not in {job["model"]["name"] for job in ok(stranger.get("/jobs"))["items"]}
        for response in (stranger.get(path), stranger.get(f"{path}/result"), stranger.delete(path)):
            problem(response, 404)
    for role in ("auditor", "investigator"):
        onlooker = pool.client_as(role)
        ok(onlooker.get(path))
        problem(onlooker.delete(path), 403)
    cancel(owner, first)
    listed = ok(owner.get("/jobs", params={"status": "cancelled"}))["items"]
    assert [job["id"] for job in listed] == [first["id"]]


def test_the_queue_is_bounded(pool):
    body = slow(background=against(1000))
    jobs = [start(pool.http, body) for _ in range(4)]
    refused = pool.http.post("/explain", json=body)
    problem(refused, 429)
    assert "retry-after" in refused.headers
    pool.explain("forest", row())
    cancel(pool.http, jobs[0])
    start(pool.http, body)


def test_a_job_past_the_cost_limit_is_refused_with_what_to_do(pool):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(21, 70))).add_prefix("x")
    ok(
        pool.register(
            "wide", skops.io.dumps(KNeighborsRegressor().fit(table, table.x0)), table[1:]
        ),
        201,
    )
    http = pool.client_as("explainer")
    body = {"model": "wide", "row": table.iloc[0].to_dict()}
    detail = problem(http.post("/explain", json={**body, "explainer": "exact"}), 413)["detail"]
    assert f"{20 * (2**70 - 2):,} model evaluations" in detail
    advised = detail.split("'")[1]
    assert pool.explain(**body, explainer=advised)["sampling_error"]
    refused = problem(http.post("/explain", json={**body, "max_evaluations": 10**9}), 413)
    assert "max_evaluations" in refused["detail"]
    assert ok(http.get("/jobs"))["items"] == []


def test_many_rows_of_a_deep_forest_are_a_job(pool):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 4))).add_prefix("x")
    forest = ExtraTreesRegressor(8, random_state=0).fit(table, table.prod(axis=1))
    ok(pool.register("deep", skops.io.dumps(forest), table[:1000]), 201)
    for rows, status in ((table[:50], 200), (pd.concat([table] * 4), 202)):
        ok(pool.http.post("/explain/batch?model=deep", content=rows.to_csv(index=False)), status)


@pytest.mark.soak
def test_a_replay_that_is_too_large_is_a_job_unasked(pool):
    job = finish(pool.http, start(pool.http, slow(background=against(620))))
    replay = ok(pool.http.post(f"/explanations/{job['result']['id']}/replay"), 202)
    assert finish(pool.http, replay)["result"]["outcome"] == "match"
