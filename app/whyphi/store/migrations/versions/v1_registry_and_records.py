"""The registry, keys, records and their seals."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, String, Text, text

revision = "1"
down_revision = None

Id = String(36).with_variant(String(36, collation="C"), "postgresql")


def _create(table: str, key: dict[str, Any], required: dict[str, Any], **optional: Any) -> None:
    counts_itself = table == "records"
    op.create_table(
        table,
        *(
            Column(name, kind, primary_key=True, autoincrement=counts_itself)
            for name, kind in key.items()
        ),
        *(Column(name, kind, nullable=False) for name, kind in required.items()),
        *(Column(name, kind) for name, kind in optional.items()),
    )


def upgrade() -> None:
    version = {"model": Text, "version": Integer}
    _create("blobs", {"sha256": String(64), "part": Integer}, {"data": LargeBinary})
    _create("secrets", {"name": Text}, {"value": LargeBinary})
    _create("keys", {"id": Id}, {"sha256": String(64), "caller": Text}, revoked_at=Text)
    op.create_index("ix_keys_sha256", "keys", ["sha256"], unique=True)
    _create("models", {"name": Text}, {}, retention_days=Integer)
    _create("versions", version, {"facts": Text}, retired_at=Text)
    _create("aliases", {"model": Text, "alias": Text}, {"version": Integer})
    _create("backgrounds", {**version, "position": Integer}, {"background": Text})
    _create("catalogues", {**version, "revision": Integer}, {"catalogue": Text})
    _create(
        "records",
        {"position": BigInteger().with_variant(Integer(), "sqlite")},
        {"id": Id, "kind": Text, "caller": Text, "payload_hash": LargeBinary},
        **version,
        method=Text,
        decision_hash=LargeBinary,
        subject_hash=LargeBinary,
        derived_from=Id,
        idempotency_hash=LargeBinary,
        request_hash=LargeBinary,
        salt=LargeBinary,
        payload=LargeBinary,
    )
    op.create_index("records_id", "records", ["id"], unique=True)
    for name, columns, where in (
        ("model", ["model", "id"], "salt IS NOT NULL"),
        ("caller", ["caller", "id"], "salt IS NOT NULL"),
        ("acts", ["id"], "kind = 'act'"),
        ("decision", ["decision_hash"], "decision_hash IS NOT NULL"),
        ("subject", ["subject_hash"], "subject_hash IS NOT NULL"),
        ("derived", ["derived_from"], "derived_from IS NOT NULL"),
        ("idempotency", ["idempotency_hash"], "idempotency_hash IS NOT NULL"),
    ):
        op.create_index(
            f"records_{name}",
            "records",
            columns,
            unique=name == "idempotency",
            sqlite_where=text(where),
            postgresql_where=text(where),
        )
    _create(
        "seals",
        {"number": BigInteger},
        {
            "last_position": BigInteger,
            "sealed_at": Text,
            **dict.fromkeys(("previous", "public_key", "signature", "leaves"), LargeBinary),
        },
    )
    op.create_index("ix_seals_last_position", "seals", ["last_position"], unique=True)
    _create(
        "holds",
        {"id": Id},
        {"reason": Text},
        model=Text,
        decision_hash=LargeBinary,
        subject_hash=LargeBinary,
    )
    _create(
        "sessions",
        {"sha256": String(64)},
        {"kind": Text, "key_sha256": String(64), "expires_at": Text},
    )
    _create("generation", {}, {"number": BigInteger})
    op.execute("INSERT INTO generation VALUES (0)")
