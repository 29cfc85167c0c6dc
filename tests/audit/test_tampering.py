"""Each way of altering the store is found and located. Every test puts the store back."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import delete, insert, select, update

from tests.operations.support import metric, whyphi
from tests.support.examples import APPLICANT, credit, register
from tests.support.server import Server, new_store, ok, problem
from whyphi.audit.seals import Seal, make_seal
from whyphi.records.record import ENVELOPE, ERASABLE, hash_envelope, hash_payload, pack
from whyphi.store.tables import records, seals


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def sealed(request, tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("chain") / "data"
    with new_store(request.param) as url, Server(data_dir, database_url=url) as server:
        register(server, "credit", credit())
        for index in range(6):
            server.explain("credit", APPLICANT, decision_id=f"decision-{index}")
            server.checkpoint = ok(server.http.get("/audit/checkpoint"))
        yield server


@pytest.fixture
def chain(sealed):
    with sealed.sql() as store:
        saved = {t: store.execute(select(t)).mappings().all() for t in (records, seals)}
    sealed.rows = sorted(saved[records], key=lambda row: row["position"])
    assert verify(sealed) == []
    yield sealed
    with sealed.sql() as store:
        for table, rows in saved.items():
            store.execute(delete(table))
            store.execute(insert(table), rows)
    (sealed.data_dir / "latest.checkpoint").unlink()
    assert ok(sealed.http.get("/audit/checkpoint")) == sealed.checkpoint


def verify(server, **query):
    result = ok(server.http.get("/audit/verify", params=query))
    assert result["ok"] == (result["findings"] == [])
    return [(each["kind"], each["record_id"], each["position"]) for each in result["findings"]]


def change(server, row, **values):
    with server.sql() as store:
        store.execute(update(records).where(records.c.id == row["id"]).values(values))


def found(kind, row):
    return [(kind, row["id"], row["position"])]


def test_an_edited_payload(chain):
    row = chain.rows[3]
    forged = row["payload"].replace(pack(21000), pack(61000))
    change(chain, row, payload=forged)
    assert verify(chain) == found("edited", row)
    assert ok(chain.http.post(f"/explanations/{row['id']}/replay"))["outcome"] == "mismatch"
    change(chain, row, payload_hash=hash_payload(row["salt"], forged))
    assert verify(chain) == found("edited", row)


@pytest.mark.parametrize("values", [{"caller": "someone"}, {"version": 2}, {"method": "exact/1"}])
def test_an_edited_envelope(chain, values):
    change(chain, chain.rows[2], **values)
    assert verify(chain) == found("edited", chain.rows[2])


def test_an_edited_act(chain):
    act = chain.rows[0]
    change(chain, act, payload=act["payload"].replace(b'"version":1', b'"version":2'))
    assert verify(chain) == found("edited", act)


@pytest.mark.parametrize("index", [0, 3, -1])
def test_a_removed_record(chain, index):
    with chain.sql() as store:
        store.execute(delete(records).where(records.c.id == chain.rows[index]["id"]))
    assert verify(chain) == [("removed", None, chain.rows[index]["position"])]


def test_reordered_records(chain):
    one, other = chain.rows[2], chain.rows[4]
    with chain.sql() as store:
        for row, position in ((one, -1), (other, one["position"]), (one, other["position"])):
            store.execute(update(records).filter_by(id=row["id"]).values(position=position))
    assert verify(chain) == [
        ("reordered", other["id"], one["position"]),
        ("reordered", one["id"], other["position"]),
    ]


def test_an_inserted_record(chain):
    forged = {**chain.rows[2], "id": "0" + chain.rows[2]["id"][1:-1] + "f", "position": 0}
    with chain.sql() as store:
        store.execute(insert(records), forged)
    assert verify(chain) == found("inserted", forged)


def test_a_payload_erased_without_an_act(chain):
    change(chain, chain.rows[3], **dict.fromkeys(ERASABLE))
    assert verify(chain) == found("erased_without_act", chain.rows[3])


def test_a_record_hidden_from_search(chain):
    change(chain, chain.rows[3], decision_hash=None)
    assert verify(chain) == found("hidden_from_search", chain.rows[3])


def test_a_record_removed_with_its_seal(chain):
    position = chain.rows[3]["position"]
    with chain.sql() as store:
        store.execute(delete(records).filter_by(position=position))
        store.execute(delete(seals).filter_by(last_position=position))
    assert verify(chain) == [("bad_seal", None, None)]


@pytest.mark.parametrize("claims_our_key", [False, True])
def test_a_record_sealed_again_without_the_key(chain, claims_our_key):
    row = {**chain.rows[-1], "caller": "someone"}
    change(chain, row, caller="someone")
    with chain.sql() as store:
        *_, previous, last = map(Seal._make, store.execute(select(seals).order_by("number")))
        leaf = row["position"], hash_envelope([row[name] for name in ENVELOPE])
        forged = make_seal(previous, [leaf], Ed25519PrivateKey.generate())
        if claims_our_key:
            forged = forged._replace(public_key=last.public_key)
        store.execute(update(seals).filter_by(number=last.number).values(forged._asdict()))
    assert verify(chain) == [("bad_seal", None, None), ("rewritten", None, None)]


def test_a_seal_by_another_key_is_not_continued(chain):
    with chain.sql() as store:
        last = Seal(*store.execute(select(seals).order_by(seals.c.number.desc())).first())
        # If the server went on from this one, it would sign every record again.
        forged = make_seal(last, [(0, bytes(32))], Ed25519PrivateKey.generate())
        store.execute(insert(seals), forged._asdict())
    problem(chain.http.get("/audit/checkpoint"), 503, "chain_broken")


def test_a_cut_off_tail_is_not_sealed_again_until_the_operator_accepts_it(chain):
    kept = {"checkpoint": chain.checkpoint["checkpoint"]}
    assert verify(chain, **kept) == []
    change(chain, chain.rows[-1], caller="someone")
    with chain.sql() as store:
        store.execute(delete(seals).filter_by(number=chain.checkpoint["seal"]))
    problem(chain.http.get("/audit/checkpoint"), 503, "chain_broken")
    problem(chain.http.post("/audit/export", json={"decision_id": "decision-5"}), 503)
    assert verify(chain) == verify(chain, **kept) == [("cut_off", None, None)]

    assert "whyphi restore" in problem(chain.http.get("/readyz"), 503, "chain_broken")["detail"]
    assert metric(chain.http, "whyphi_sealing_stopped") == 1
    assert metric(chain.http, "whyphi_unsealed_records") == 1

    chain.stop()
    assert whyphi("restore", "--in-place", env=chain.environment).returncode == 0
    chain.start()
    assert metric(chain.http, "whyphi_sealing_stopped") == 0
    assert metric(chain.http, "whyphi_unsealed_records") == 0
    assert verify(chain) == []
    assert verify(chain, **kept) == [("rewritten", None, None)]
    problem(chain.http.get("/audit/verify", params={"checkpoint": "1" + kept["checkpoint"]}), 422)
