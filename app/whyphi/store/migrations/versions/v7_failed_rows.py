"""Keep the count of a batch job's rows that got no explanation."""

from alembic import op
from sqlalchemy import Column, Integer

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.add_column("jobs", Column("rows_failed", Integer, nullable=False, server_default="0"))
    # A row's id is its job's, but for the last six digits.
    op.execute("""
        UPDATE jobs SET rows_failed = (
            SELECT count(*) FROM records
            WHERE records.id > jobs.id AND records.id <= substr(jobs.id, 1, 30) || 'ffffff'
            AND records.kind IN ('failure', 'mismatch')
        )
        WHERE kind = 'batch'
    """)
