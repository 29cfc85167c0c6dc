"""The columns follow the records: on every replica, on disk, and in what the release wrote."""

import uuid
from pathlib import Path

import orjson
import psutil
import pytest
from sqlalchemy import select, update

from tests.support.cohorts import (
    AFTER,
    MONDAY,
    TUESDAY,
    applicants,
    compare,
    new_model,
    send,
    summary,
)
from tests.support.examples import APPLICANT
from tests.support.server import ADMIN_KEY, Server, eventually, ok
from whyphi.records.record import PayloadReader
from whyphi.store.tables import records

NEW_KEYS = ("outcome", "cutoff", "decision_score", "decision_revision", "decided_at", "tags")


def column_files(server):
    """What is in the nameless files that the server has open in its data directory."""
    contents = b""
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        try:
            target = str(link.readlink())
            if target.startswith(str(server.data_dir)) and target.endswith("(deleted)"):
                contents += link.read_bytes()
        except FileNotFoundError:
            pass
    return contents


@pytest.mark.skipif(not psutil.LINUX, reason="it reads /proc")
def test_a_period_of_one_person_is_forgotten_by_every_replica(server, tmp_path):
    name, secret = new_model(server), uuid.uuid4().hex
    send(server, name, applicants(0, 300) * 8, MONDAY)
    person = {"subject_id": secret, "tags": {"branch": secret}, "protected": {"age": secret}}
    server.explain(name, APPLICANT, decided_at=TUESDAY, **person)
    url = server.settings["database_url"]
    key = {"signing_key": (server.data_dir / "signing.key").read_text()} if url else {}
    folder = tmp_path / "data" if url else server.data_dir
    with Server(folder, database_url=url, admin_key=ADMIN_KEY, **key) as other:
        for replica in (server, other):
            assert summary(replica, name, **AFTER, by="protected.age")["groups"].keys() == {secret}
            assert secret.encode() in column_files(replica)
        ok(server.http.post("/erasures", json={"subject_id": secret}))
        assert secret.encode() not in column_files(server)
        eventually(lambda: secret.encode() not in column_files(other))  # though nobody asks it
        for replica in (server, other):
            assert summary(replica, name, **AFTER)["count"] == 0
            assert summary(replica, name, by="day")["groups"].keys() == {"2026-03-02"}
            assert ok(compare(replica, name, {}, AFTER))["players"] == []
            assert summary(replica, name)["count"] == 2400


def test_records_without_a_repeat_mark_count_once(database_url, tmp_path):
    with Server(tmp_path / "data", database_url=database_url) as server:
        name = new_model(server)
        ids = ["a", "b", None, None, "a"]
        first = send(server, name, applicants(0, 5), decision_id=ids)
        later = send(server, name, applicants(5, 7), decision_id=["b", "c"])
        with server.sql() as store:  # as the first release wrote them
            for row in store.execute(select(records).filter_by(kind="explanation")).all():
                content = PayloadReader(store).content(row.id, row.payload)
                for key in (*NEW_KEYS, "repeat_of"):
                    del content["answer"][key]
                store.execute(
                    update(records).filter_by(id=row.id).values(payload=orjson.dumps(content))
                )
        found = summary(server, name, by="day")
        issued = [each["prediction"] for each in (*first[:4], later[1])]
        assert found["mean_prediction"] == pytest.approx(sum(issued) / 5)
        assert (found["outcomes"]["unknown"], found["adverse_rate"]) == (5, None)
        assert min(found["groups"]) == server.explain(name, APPLICANT)["created_at"][:10]
        ok(server.http.post("/erasures", json={"decision_id": "b"}))
        assert summary(server, name)["count"] == 5
