"""Columns that are saved in the store give the same answers, and go with their records."""

import time
import uuid
from contextlib import closing
from threading import Event

import pyarrow as pa
import pytest
from sqlalchemy import select, update

from tests.support.cohorts import MONDAY, applicants, new_model, send, summary
from tests.support.examples import APPLICANT, credit, register
from tests.support.server import ADMIN_KEY, ok
from whyphi.cohorts import columns, reading
from whyphi.cohorts.index import DecisionIndex
from whyphi.cohorts.summary import summarise
from whyphi.schemas.cohorts import Cohort
from whyphi.service.core import Service
from whyphi.service.settings import Settings
from whyphi.store.tables import saved_columns


class Replica:
    """Another process on the server's store, whose ranges hold a few records."""

    def __init__(self, server, service):
        self.server, self.service = server, service
        self.name, self.secret = new_model(server), uuid.uuid4().hex
        send(server, self.name, applicants(0, 60), MONDAY)
        self.add_person()
        register(server, self.name, credit())
        send(server, self.name, applicants(60, 120), MONDAY, version=2)
        self.restart()

    def add_person(self):
        self.server.explain(self.name, APPLICANT, subject_id=self.secret, tags={"t": self.secret})

    def erase_person(self):
        ok(self.server.http.post("/erasures", json={"subject_id": self.secret}))

    def restart(self):
        it = self.service
        self.index = DecisionIndex(it.database, it.settings.data_dir, it.sealer, it.recorder)

    def summary(self):
        return summarise(self.index.snapshot(self.name).tables(Cohort()), "tags.t")

    def saved(self):
        live = select(saved_columns).filter_by(model=self.name).where(reading._IS_SAVED)
        with self.server.sql() as store:
            return store.execute(live.order_by("last_position")).all()

    def saved_rows(self):
        found = (reading._from_bytes(memoryview(row.data)[:-64]) for row in self.saved())
        return [row for each in found for table in each.values() for row in table.to_pylist()]


@pytest.fixture
def replica(server, monkeypatch):
    monkeypatch.setattr(reading, "_STEP_BYTES", 1)
    monkeypatch.setattr(reading, "_POSITIONS_WORTH_SAVING", 1)
    monkeypatch.setattr(reading, "_BACKGROUND_SHARE", 1)
    url = server.settings["database_url"]
    settings = Settings(data_dir=server.data_dir, database_url=url, admin_key=ADMIN_KEY)
    with closing(Service(settings)) as service:
        yield Replica(server, service)


def test_a_later_start_parses_no_record_and_gives_the_same(replica, monkeypatch):
    first = replica.summary()
    assert (first.count, len(replica.saved_rows()), len(replica.saved()) > 5) == (121, 121, True)
    replica.restart()
    monkeypatch.setattr(reading, "_next_rows", None)
    again = replica.summary()
    served = summary(replica.server, replica.name, by="tags.t")
    for part, same, on_server in zip(first.parts, again.parts, served["parts"], strict=True):
        assert part.count == same.count == on_server["count"]
        assert part.mean_prediction == pytest.approx(same.mean_prediction, abs=1e-12)
    assert again.groups == first.groups


def test_a_process_in_the_middle_of_a_saved_range_counts_each_record_once(replica):
    assert summary(replica.server, replica.name)["count"] == 121
    send(replica.server, replica.name, applicants(0, 40))
    replica.summary()
    assert len(replica.saved_rows()) == 161
    assert summary(replica.server, replica.name)["count"] == 161


def test_an_erasure_drops_just_its_range_which_is_then_saved_again(replica):
    replica.summary()
    before = replica.saved()
    assert replica.secret in str(replica.saved_rows())
    replica.erase_person()
    assert replica.secret not in str(replica.saved_rows())
    [dropped] = set(before) - set(replica.saved())
    if replica.service.database.is_sqlite:
        files = b"".join(path.read_bytes() for path in replica.server.data_dir.glob("whyphi.db*"))
        assert dropped.data[-64:] not in files

    send(replica.server, replica.name, applicants(0, 20))
    replica.restart()
    replica.index.reader.save_missing(replica.name, Event())
    assert len(replica.saved_rows()) == 140
    assert (replica.summary().count, replica.summary().groups) == (140, {})


def test_a_model_is_followed_once_anyone_has_asked_about_it(replica, monkeypatch):
    followed = []
    monkeypatch.setattr(replica.index.reader, "save_missing", lambda name, _: followed.append(name))
    replica.index.reader.catch_up(Event())
    assert replica.name not in followed
    summary(replica.server, replica.name)
    replica.index.reader.catch_up(Event())
    assert replica.name in followed


def test_a_record_erased_while_its_range_is_parsed_is_not_saved(replica, monkeypatch):
    to_bytes = reading._to_bytes

    def erasing(tables):
        if any(replica.secret in str(table["tags"].to_pylist()) for table in tables.values()):
            replica.erase_person()
        return to_bytes(tables)

    monkeypatch.setattr(reading, "_to_bytes", erasing)
    assert replica.summary().count == 120
    assert replica.secret not in str(replica.saved_rows())


def test_columns_that_were_changed_in_the_store_are_made_again(replica):
    replica.summary()
    one, other, *_ = (row for row in replica.saved() if len(row.data) > 64)
    with replica.server.sql() as store:
        for row, data in ((one, other.data), (other, b"")):
            store.execute(update(saved_columns).filter_by(number=row.number).values(data=data))
    replica.restart()
    positions = [
        at
        for table in replica.index.snapshot(replica.name).tables(Cohort())
        for at in table["position"].to_pylist()
    ]
    assert len(positions) == len(set(positions)) == len(replica.saved_rows()) == 121


def test_a_question_pauses_only_beside_explanations(replica, monkeypatch):
    snapshot, pauses = replica.index.snapshot(replica.name), []
    monkeypatch.setattr(time, "sleep", pauses.append)
    snapshot.pause()
    assert pauses == []
    started = time.thread_time()
    replica.service.recorder.submit([]).result()
    while time.thread_time() < started + 0.05:
        pass
    snapshot.pause()
    assert pauses == [pytest.approx(0.25, rel=0.3)]


def test_labels_are_found_in_sliced_and_chunked_tables():
    labels = [{"a": "1", "b": "2"}, None, {}, {"b": "3"}, {"a": ""}] * 3
    whole = pa.table({"tags": pa.array(labels, pa.map_(pa.string(), pa.string()))})
    table = pa.concat_tables([whole.slice(3, 7), whole.slice(1, 2), whole.slice(0, 0), whole])
    for name in "abc":
        expected = [dict(each or {}).get(name) for each in table["tags"].to_pylist()]
        assert columns.label(table, "tags", name).to_pylist() == expected
