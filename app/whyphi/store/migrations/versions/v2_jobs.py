"""Jobs, and the parts that hold their inputs and checkpoints."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text, text

from whyphi.store.migrations.versions.v1_registry_and_records import Id

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "jobs",
        Column("id", Id, primary_key=True),
        *(
            Column(name, Text, nullable=False)
            for name in ("kind", "caller", "model", "label", "status", "unit")
        ),
        *(Column(name, Integer, nullable=False) for name in ("rows", "rows_done", "epoch")),
        *(Column(name, BigInteger, nullable=False) for name in ("done", "total")),
        Column("lease_until", Double, nullable=False),
        Column("seconds_left", Double),
        *(Column(name, Text) for name in ("holder", "error", "replay")),
    )
    op.create_index("ix_jobs_status", "jobs", ["status"])
    op.create_index("jobs_caller", "jobs", ["caller", "id"])
    op.create_table(
        "job_parts",
        Column("position", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True),
        Column("job", Id, nullable=False),
        Column("kind", Text, nullable=False),
        Column("first_row", Integer, nullable=False),
        Column("links", LargeBinary),
        Column("data", LargeBinary),
    )
    is_live = text("data IS NOT NULL")
    op.create_index(
        "job_parts_live",
        "job_parts",
        ["job", "kind", "first_row"],
        sqlite_where=is_live,
        postgresql_where=is_live,
    )
