import uuid
from datetime import UTC, datetime, timedelta

import pytest

import whyphi
from tests.support.examples import APPLICANT
from whyphi.schemas.errors import Conflict, InvalidInput, NotFound, Unauthorized


def test_records_are_read_across_pages(client):
    subject = uuid.uuid4().hex
    batch = client.explain_batch("credit", [APPLICANT] * 501, subject_id=[subject] * 501)
    ids = [result.id for result in batch.results][::-1]
    hour_ago = datetime.now(UTC).astimezone() - timedelta(hours=1)
    assert [record.id for record in client.records(subject_id=subject, since=hour_ago)] == ids
    page = client.search(subject_id=subject, limit=2)
    assert client.search(subject_id=subject, limit=1, cursor=page.next_cursor).items[0].id == ids[2]
    assert client.replay(ids[0]).outcome == "match"


@pytest.mark.parametrize("subject", ["..", ".", "a/../b", "a/", "50%2F ü?x=1#y", " pad "])
def test_erasure_reaches_exactly_the_id_that_was_named(client, subject):
    bystander = client.explain("credit", APPLICANT, subject_id="a")
    explanation = client.explain("credit", APPLICANT, subject_id=subject)
    assert client.erase(subject_id=subject).erased == 1
    with pytest.raises(NotFound, match="erased"):
        client.record(explanation.id)
    assert client.record(bystander.id).phi == bystander.phi


def test_holds_and_the_chain(client):
    decision = uuid.uuid4().hex
    client.explain("credit", APPLICANT, decision_id=decision)
    hold = client.place_hold("A dispute", decision_id=decision)
    assert hold in client.holds()
    with pytest.raises(Conflict):
        client.erase(decision_id=decision)
    with pytest.raises(InvalidInput, match="exactly one"):
        client.erase(decision_id=decision, subject_id="another")
    client.release_hold(hold.id)
    assert client.acts(limit=1).items[0].action == "hold.released"
    assert client.verify(client.checkpoint().checkpoint).ok


def test_keys(client, any_server):
    new = client.create_key("backend", "explainer", models=["credit"])
    with whyphi.Client(any_server.url, new.key) as backend:
        assert [listing.name for listing in backend.models()] == ["credit"]
        client.revoke_key(new.id)
        with pytest.raises(Unauthorized):
            backend.models()
