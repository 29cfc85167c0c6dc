"""A change of both keys that rolls across two replicas."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import insert

from tests.operations.support import explain_line, register_line, whyphi
from tests.support.server import Server, new_store, ok, problem
from whyphi.audit.sealer import last_seal
from whyphi.audit.seals import make_seal
from whyphi.service.credentials import write_shared
from whyphi.store.tables import seals


def checkpoint_after_a_record(replica):
    ok(explain_line(replica.http))
    return ok(replica.http.get("/audit/checkpoint"))


def findings(replica):
    return [each["kind"] for each in ok(replica.http.get("/audit/verify"))["findings"]]


def test_a_rolling_change_raises_no_finding_and_a_forgery_still_does(tmp_path):
    with (
        new_store("postgresql") as url,
        Server(tmp_path / "old", database_url=url, signing_key="01" * 32) as old,
    ):
        register_line(old)
        former = checkpoint_after_a_record(old)["public_key"]
        keys = {"signing_key": "02" * 32, "former_public_keys": former, "admin_key": "new"}
        with Server(tmp_path / "new", database_url=url, **keys) as new:
            for replica in (new, old, new, new):
                assert checkpoint_after_a_record(replica)["public_key"] == former
                assert findings(old) == findings(new) == []
                ok(old.http.get("/readyz"))

            old.stop()
            current = checkpoint_after_a_record(new)["public_key"]
            assert current != former
            refused = whyphi("serve", "--port", 0, env=old.environment)
            assert "a signing key that this server doesn't have" in refused.stderr
            with Server(old.data_dir, database_url=url, **keys) as replaced:
                assert checkpoint_after_a_record(replaced)["public_key"] == current
                assert findings(replaced) == findings(new) == []
            actions = [act["action"] for act in ok(new.http.get("/audit/acts"))["items"]]
            assert actions.count("admin_key.changed") == actions.count("signing_key.changed") == 1

            # The store's owner does all that a replica with a new key would.
            forger = Ed25519PrivateKey.generate()
            with new.sql() as store:
                write_shared(store, "public key", forger.public_key().public_bytes_raw())
                head = last_seal(store)
                forged = make_seal(head, [(head.last_position + 1, bytes(32))], forger)
                store.execute(insert(seals), forged._asdict())
            assert "bad_seal" in findings(new)
            problem(new.http.get("/audit/checkpoint"), 503, "chain_broken")
