"""Erasure and search beside requests that are being stored, and with awkward ids."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import func, select

from tests.audit.test_erasure import HASHER, record
from tests.store.test_races import record as packed_record
from tests.support.console import Session, session_as
from tests.support.examples import APPLICANT
from tests.support.server import ADMIN_KEY, eventually, ok, problem
from whyphi import Client
from whyphi.records import search
from whyphi.records.acts import SERVICE
from whyphi.records.erasure import blank, wait_until_stored
from whyphi.records.recorder import BatchPart, Recorder
from whyphi.schemas.audit import ErasureRequest
from whyphi.schemas.errors import Conflict
from whyphi.schemas.records import RecordSearch
from whyphi.service.core import Service
from whyphi.service.records import erasing
from whyphi.service.settings import Settings
from whyphi.store import ids
from whyphi.store.database import Database
from whyphi.store.tables import job_parts, records
from whyphi.store.upgrade import upgrade


def found(server, **query):
    return ok(server.http.get("/explanations", params=query))["items"]


@pytest.fixture
def replica(server, tmp_path):
    """Another process than the server's, on the same store."""
    settings = Settings(
        data_dir=server.data_dir,
        database_url=server.settings.get("database_url"),
        admin_key=ADMIN_KEY,
    )
    with closing(Service(settings)) as service:
        yield service


def erase_on(replica, subject):
    return erasing.erase_records.__wrapped__(replica, SERVICE, ErasureRequest(subject_id=subject))


@pytest.mark.parametrize("as_job", [False, True])
def test_an_erasure_reaches_every_row_of_a_request_that_is_being_stored(server, replica, as_job):
    def has_begun():
        stored = job_parts.c.links.is_not(None) if as_job else records.c.id > began
        with replica.database.read() as connection:
            return connection.scalar(select(func.count()).where(stored))

    subject, size, began = str(uuid.uuid4()), 20_000 if as_job else 5000, ids.new_id()
    subjects = [None if index % (size // 20) else subject for index in range(size)]
    body = {"model": "credit", "rows": [APPLICANT] * size, "subject_id": subjects}
    headers = {"Prefer": "respond-async"} if as_job else {}
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(server.http.post, "/explain/batch", json=body, headers=headers)
        while not (has_begun() or sent.done()):
            time.sleep(0.002)
        assert erase_on(replica, subject).erased == 20
    answer = ok(sent.result(), 202 if as_job else 200)
    if as_job:
        ok(server.http.delete(f"/jobs/{answer['id']}"))
    assert found(server, subject_id=subject) == []
    assert erase_on(replica, subject).erased == 0
    assert ok(server.http.get("/audit/verify"))["ok"]


def test_an_erasure_waits_for_a_batch_that_began_while_it_waited(replica, monkeypatch):
    def store(batch_id, start, who):
        row = record(who)._replace(id=ids.row_id(batch_id, start))
        row = row._replace(subject_hash=replica.hasher.subject(who))
        replica.recorder.submit([row], BatchPart(batch_id, start, start + 1, 2)).result()

    def noting(database, request_ids):
        awaited.extend(request_ids)
        wait_until_stored(database, request_ids)

    subject, earlier, later, awaited = str(uuid.uuid4()), ids.new_id(), ids.new_id(), []
    monkeypatch.setattr(erasing, "wait_until_stored", noting)
    store(earlier, 0, subject)
    with ThreadPoolExecutor() as pool:
        erasure = pool.submit(erase_on, replica, subject)
        eventually(lambda: earlier in awaited)
        store(later, 0, subject)
        store(earlier, 1, subject)
        eventually(lambda: later in awaited)
        store(later, 1, subject)
    assert erasure.result().erased == 4


@pytest.fixture
def store(tmp_path, database_url):
    with closing(Database(tmp_path, database_url)) as database:
        upgrade(database)
        with closing(Recorder(database)) as recorder:
            yield database, recorder


def test_a_batch_that_stalls_can_store_no_more_once_an_erasure_gave_up_on_it(store, monkeypatch):
    database, recorder = store
    monkeypatch.setattr("whyphi.records.erasure._STALLED_SECONDS", 0.05)
    batch_id = ids.new_id()
    recorder.submit([record("ada")], BatchPart(batch_id, 0, 1, 2)).result()
    wait_until_stored(database, [batch_id])
    with pytest.raises(Conflict, match="stalled"):
        recorder.submit([record("ada")], BatchPart(batch_id, 1, 2, 2)).result()


def test_a_single_row_does_not_wait_for_a_batch_that_came_after_it(store):
    database, recorder = store
    stored = []

    def look(_):
        with database.read() as connection:
            stored.extend(connection.scalars(select(records.c.id)))

    first, single, of_batch = record("ada"), record("bob"), record("eve")
    with database.write():
        recorder.submit([first])
        eventually(lambda: recorder.depth == 0)
        recorder.submit([single]).add_done_callback(look)
        piece = recorder.submit([of_batch], BatchPart(ids.new_id(), 0, 1, 1))
    piece.result()
    assert set(stored) == {first.id, single.id}


def test_nothing_is_stored_that_derives_from_a_record_erased_meanwhile(store):
    database, recorder = store
    parent, other = record("ada"), record("bob")
    recorder.submit([parent]).result()
    with database.write() as connection:
        blank(connection, SERVICE, [parent.id], "test")
        child = recorder.submit([record("ada")._replace(derived_from=parent.id)])
        unrelated = recorder.submit([other])
    unrelated.result()
    with pytest.raises(Conflict, match="just been erased"):
        child.result()


def test_a_decisions_records_keep_their_order_when_the_clock_steps_back(store):
    database, recorder = store
    names = ["third", "first", "second"]  # in the order of the clock
    made = {name: packed_record("loan", name) for name in names}
    for name in sorted(names):
        recorder.submit([made[name]]).result()
    listed, cursor = [], None
    with database.read() as connection:
        for _ in names:
            wanted = RecordSearch(decision_id="loan", cursor=cursor, limit=1)
            page = search.search(connection, wanted, SERVICE, HASHER)
            listed += [item["subject_id"] for item in page["items"]]
            cursor = page["next_cursor"]
    assert (listed, cursor) == (["first", "second", "third"], None)


def test_a_refused_batch_row_is_found_by_its_ids(server):
    tags = {"decision_id": str(uuid.uuid4()), "subject_id": str(uuid.uuid4())}
    body = {"model": "credit", "rows": [{**APPLICANT, "salary": "much"}]}
    batch = ok(server.http.post("/explain/batch", json=body | {k: [v] for k, v in tags.items()}))
    refused = batch["results"][0]["error"]["record_id"]
    for key, value in tags.items():
        assert [each["id"] for each in found(server, **{key: value})] == [refused]
    assert "Refused" in Session(server).text("/", q=tags["decision_id"])


@pytest.mark.parametrize("key", ["subject_id", "decision_id"])
def test_any_id_that_is_recorded_can_be_found_exported_and_erased(server, key, tmp_path):
    awkward = ["a\nb", "a\0b", "end\n", " padded ", "..", "a/../b?c#d%2F", "é😀" * 250]
    for each in awkward:
        server.explain("credit", APPLICANT, **{key: each})
    long = "x" * 3000  # only a file can bring one so long
    lines = [[*APPLICANT, "who"], [*map(str, APPLICANT.values()), long]]
    ok(
        server.http.post(
            "/explain/batch",
            params={"model": "credit", f"{key}_column": "who"},
            content="\n".join(map(",".join, lines)),
            headers={"Content-Type": "text/csv"},
        )
    )
    console = Session(server)
    with Client(server.url, ADMIN_KEY) as client:
        for each in (*awkward, long):
            [kept] = client.search(**{key: each}).items
            assert getattr(kept, key) == each
            assert kept.id in console.text("/", q=each)
            client.export(tmp_path / "bundle.zip", **{key: each})
            assert client.erase(**{key: each}).erased == 1
            assert client.search(**{key: each}).items == []


def test_a_path_with_a_line_break_erases_nobody_else(any_server):
    subject = str(uuid.uuid4())
    any_server.explain("credit", APPLICANT, subject_id=subject)
    refused = any_server.http.delete(f"/subjects/{subject}%0A")
    assert len(found(any_server, subject_id=subject)) == 1
    problem(refused, 404)


def test_an_erasure_names_exactly_one_thing(any_server):
    for body in ({}, {"subject_id": "a", "decision_id": "b"}, {"subject_id": ""}, {"record_id": 1}):
        problem(any_server.http.post("/erasures", json=body), 422)
    problem(any_server.http.post("/erasures", json={"record_id": ids.new_id()}), 404)


def test_an_admin_erases_in_the_console(any_server):
    subject, path = str(uuid.uuid4()), "/console/audit/erase"
    any_server.explain("credit", APPLICANT, subject_id=subject)
    for other in (
        session_as(any_server, "auditor"),
        session_as(any_server, "admin", models=["credit"]),
    ):
        assert path not in other.text("/console/audit")
        assert other.post(path, subject_id=subject, confirm="erase").status_code == 403
    admin = Session(any_server)
    assert admin.post(path, subject_id=subject).status_code == 422
    page = admin.post(path, subject_id=subject, confirm="erase").text
    assert ("1 record erased" in page, subject in page) == (True, False)
    assert found(any_server, subject_id=subject) == []
