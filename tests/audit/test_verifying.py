"""Verification as a job, from a checkpoint, and in bounded memory."""

import sys
import tracemalloc
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import delete, func, insert, select, update

import whyphi
from tests.operations.support import ROW, explain_line, register_line
from tests.operations.support import whyphi as command
from tests.support.console import session_as
from tests.support.server import ADMIN_KEY, Server, eventually, new_store, ok, problem
from whyphi.audit import verification
from whyphi.audit.sealer import Sealer
from whyphi.audit.verification import Walk, WalkState, plan_walk
from whyphi.records.acts import SERVICE, record_act
from whyphi.records.erasure import blank
from whyphi.records.record import ERASABLE, IdHasher
from whyphi.schemas.audit import VerificationRequest
from whyphi.store.database import Database
from whyphi.store.tables import jobs, records, seals
from whyphi.store.upgrade import upgrade

AS_JOB = {"Prefer": "respond-async"}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def chain(request, tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("verifying") / "data"
    with (
        new_store(request.param) as url,
        Server(data_dir, database_url=url, job_lease_seconds=1) as server,
    ):
        register_line(server)
        server.early = ok(explain_line(server.http, subject_id="early"))["id"]
        server.middle = ok(server.http.get("/audit/checkpoint"))
        ok(server.http.post("/explain/batch", json={"model": "line", "rows": [ROW] * 1500}))
        server.late = ok(explain_line(server.http))["id"]
        server.end = ok(server.http.get("/audit/checkpoint"))
        yield server


def start(http, **query):
    return ok(http.get("/audit/verify", params=query, headers=AS_JOB), 202)["id"]


def ended(http, job_id):
    return ok(http.get(f"/jobs/{job_id}", params={"wait": 60}))


def set_version(server, record_id, version):
    with server.sql() as store:
        store.execute(update(records).filter_by(id=record_id).values(version=version))


def test_a_job_gives_what_the_request_would_and_only_to_auditors(chain):
    auditor, investigator = (
        chain.client_as("auditor", models=["x"]),
        chain.client_as("investigator"),
    )
    ok(chain.http.get("/audit/checkpoint"))
    inline, job = ok(auditor.get("/audit/verify")), ended(auditor, start(auditor))
    assert (job["kind"], job["model"], job["result"]) == ("verification", None, inline)
    assert (inline["ok"], inline["span"]["whole"]) == (True, True)
    assert job["progress"]["done"] == job["progress"]["total"] == inline["span"]["last_position"]
    assert ok(auditor.get(f"/jobs/{job['id']}/result")) == inline
    problem(investigator.get(f"/jobs/{job['id']}"), 404)
    assert ok(investigator.get("/jobs"))["items"] == []


def test_a_span_after_a_checkpoint_holds_exactly_the_later_records(chain):
    after = chain.middle["checkpoint"]
    with chain.sql() as store:
        rows = store.execute(select(records.c.id, records.c.position).order_by("position")).all()
    place = [row.id for row in rows].index(chain.early)
    with whyphi.Client(chain.url, ADMIN_KEY) as client:
        result = client.wait(client.submit_verification(after=after).id)
        assert (result.ok, result.records) == (True, len(rows) - place - 1)
        assert vars(result.span) == {
            "whole": False,
            "after_seal": chain.middle["seal"],
            "last_seal": chain.middle["seal"] + result.seals,
            "after_position": rows[place].position,
            "last_position": rows[-1].position,
        }
        assert client.verify(after=result.checkpoint).records == 0
        for record_id, is_seen in ((chain.early, False), (chain.late, True)):
            set_version(chain, record_id, 9)
            found = [each.record_id for each in client.verify(after=after).findings]
            set_version(chain, record_id, 1)
            assert found == [record_id] * is_seen
    assert "after" in str(problem(chain.http.get("/audit/verify?after=1.2"), 422)["errors"])


def test_a_starting_checkpoint_that_the_store_lacks_fails_and_all_is_checked(chain):
    middle = update(seals).filter_by(number=chain.middle["seal"])
    with chain.sql() as store:
        sealed_at = store.scalar(select(seals.c.sealed_at).filter_by(number=chain.middle["seal"]))
        store.execute(middle.values(sealed_at="2000"))
    results = [
        ok(chain.http.get("/audit/verify", params=query))
        for query in (
            {"after": chain.middle["checkpoint"]},
            {"after": chain.end["checkpoint"], "checkpoint": chain.middle["checkpoint"]},
        )
    ]
    with chain.sql() as store:
        store.execute(middle.values(sealed_at=sealed_at))
    for result in results:
        assert result["span"]["whole"]
        assert "rewritten" in [each["kind"] for each in result["findings"]]


def test_a_result_that_was_changed_in_the_store_is_refused(chain):
    good = ended(chain.http, start(chain.http))
    set_version(chain, chain.late, 9)
    bad = ended(chain.http, start(chain.http))
    set_version(chain, chain.late, 1)
    assert (good["result"]["ok"], bad["result"]["ok"]) == (True, False)
    with chain.sql() as store:
        stored = dict(store.execute(select(jobs.c.id, jobs.c.replay)).all())
    for changes in (
        {"replay": stored[bad["id"]].replace('"ok":false', '"ok":true')},
        {"replay": stored[good["id"]]},
        {"replay": stored[good["id"]].partition(" ")[2], "kind": "replay"},
    ):
        with chain.sql() as store:
            store.execute(update(jobs).filter_by(id=bad["id"]).values(changes))
        for path in ("", "/result"):
            problem(chain.http.get(f"/jobs/{bad['id']}{path}"), 409, "verification_untrusted")
    with chain.sql() as store:  # nor is a result taken for a job's state
        store.execute(update(jobs).filter_by(id=good["id"]).values(status="queued"))
    assert ended(chain.http, good["id"])["error"]["code"] == "verification_untrusted"


def test_a_large_span_becomes_a_job_by_itself_which_the_console_and_command_follow(chain):
    with chain.sql() as store:
        row = store.execute(select(records).filter_by(id=chain.late)).one()._asdict()
        far = {**row, "id": "0" * 36, "position": 10**9, "idempotency_hash": None}
        store.execute(insert(records), far)
        if store.dialect.name == "postgresql":  # or later records would land behind its seal
            sequence = func.pg_get_serial_sequence("records", "position")
            store.execute(select(func.setval(sequence, far["position"])))
    ok(chain.http.get("/audit/checkpoint"))
    response = chain.http.get("/audit/verify")
    assert response.headers["location"] == f"/jobs/{ok(response, 202)['id']}"
    console = session_as(chain, "auditor")
    page = console.post("/console/audit/verify", after=chain.middle["checkpoint"])
    eventually(lambda: "only what comes after" in console.text(page.headers["location"]))
    assert "Verification" in console.text("/console/jobs")
    after = "--after", chain.middle["checkpoint"]
    for way in (("--url", chain.url, "--key", ADMIN_KEY), ("--data-dir", chain.data_dir)):
        done = command("audit", "verify", *after, *way, env=chain.environment)
        assert done.returncode == 0, done.stderr
        assert f"only what comes after seal {chain.middle['seal']} " in done.stdout


# Runs the server with walks that mark time at record 2,000. A whole walk is too quick to interrupt.
STALLING = """
import sys, time
from whyphi.audit.verification import Walk
from whyphi.cli import main

def steps(walk, steps=Walk.steps):
    for _ in steps(walk):
        while walk._state.records == 2000:
            time.sleep(0.01)
            yield

Walk.steps = steps
sys.argv = sys.argv[sys.argv.index("whyphi") :]
main()
"""


def test_a_job_outlives_its_server_and_an_auditor_can_cancel_one(tmp_path):
    server = Server(tmp_path / "data", job_lease_seconds=1)
    server.launcher = [sys.executable, "-c", STALLING]
    with server:
        auditor = server.client_as("auditor")
        add_blank_records(server.sql, 5000)
        ok(server.http.get("/audit/checkpoint"))
        cancelled, resumed = start(auditor), start(auditor)

        def progress(job_id):
            return ok(auditor.get(f"/jobs/{job_id}"))["progress"]["done"]

        eventually(lambda: progress(cancelled))
        assert ok(auditor.delete(f"/jobs/{cancelled}"))["status"] == "cancelled"
        eventually(lambda: progress(resumed))
        server.stop()
        with server.sql() as store:
            job = store.execute(select(jobs).filter_by(id=resumed)).one()
            assert WalkState.from_text(job.replay.split()[1]).done == job.done == 2000 < job.total
            # A walk that began again would find both of these edits.
            either_side = records.c.position.in_([2000, 2001])
            store.execute(update(records).where(either_side).values(caller="someone"))
        server.launcher = []
        server.start()
        result = ended(auditor, resumed)["result"]
        assert (result["records"], result["erased"]) == (5001, 5000)
        edited = [each["position"] for each in result["findings"] if each["kind"] == "edited"]
        assert edited == [2001]
        assert progress(cancelled) == 2000
        problem(auditor.get(f"/jobs/{cancelled}/result"), 409, "job_cancelled")


def add_blank_records(transaction, count):
    row = {"kind": "explanation", "caller": "", "payload_hash": b""}
    with transaction() as store:
        store.execute(insert(records), [{**row, "id": f"{n:036}"} for n in range(count)])


@pytest.fixture
def store(tmp_path):
    """A store with no server."""
    key = Ed25519PrivateKey.generate()
    keys = [key.public_key().public_bytes_raw()]
    with closing(Database(tmp_path)) as database:
        upgrade(database)
        database.seal = Sealer(database, tmp_path, key, keys).seal_pending
        database.plan = lambda: plan_walk(database, keys, VerificationRequest(), tmp_path)
        database.walk = lambda state: Walk(database, IdHasher(bytes(32)), keys, state)
        yield database


def add_acts(store, count):
    with store.write() as connection:
        for _ in range(count):
            record_act(connection, SERVICE, "test", None)
    store.seal()


def test_a_walk_resumed_after_every_step_finds_the_same(store, monkeypatch):
    monkeypatch.setattr(verification, "_RECORDS_PER_PAGE", 3)
    for _ in range(5):
        add_acts(store, 8)
    with store.write() as connection:
        at = update(records).filter_by
        connection.execute(at(position=2).values(caller="someone"))
        connection.execute(at(position=5).values(dict.fromkeys(ERASABLE)))
        connection.execute(delete(records).where(records.c.position.in_([12, 30])))
        connection.execute(at(position=20).values(position=30))
    expected = store.walk(store.plan()).run()
    assert {(each.kind, each.position) for each in expected.findings} == {
        ("edited", 2),
        ("erased_without_act", 5),
        ("removed", 12),
        ("reordered", 30),
        ("removed", 30),
    }
    state, resumptions = store.plan(), 0
    while state.position != 40:
        next(store.walk(state).steps(), None)
        state, resumptions = WalkState.from_text(state.to_text()), resumptions + 1
    assert (store.walk(state).run(), resumptions > 15) == (expected, True)


def test_an_erasure_during_a_walk_is_no_finding_but_a_cut_is(store):
    add_acts(store, 3)
    add_acts(store, 3)
    erasing, cutting = store.plan(), store.plan()
    with store.write() as connection:
        blank(connection, SERVICE, connection.scalars(select(records.c.id)).all()[:2], "test")
    result = store.walk(erasing).run()
    assert (result.ok, result.records, result.erased) == (True, 6, 2)
    with store.write() as connection:
        connection.execute(delete(seals).filter_by(number=2))
    assert [each.kind for each in store.walk(cutting).run().findings] == ["cut_off"]


def test_memory_does_not_grow_with_what_is_wrong(store, monkeypatch):
    monkeypatch.setattr(verification, "_MOST_UNEXPLAINED", 500)
    add_blank_records(store.write, 20_000)
    store.seal()
    with store.write() as connection:
        connection.execute(update(records).values(caller="someone"))
    walk = store.walk(store.plan())
    tracemalloc.start()
    result = walk.run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [each.kind for each in result.findings] == ["edited"] * 100
    assert peak < 4 * 2**20
