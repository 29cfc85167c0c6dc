"""Keep each revision of a version's decision rule."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "decision_rules",
        Column("model", Text, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("revision", Integer, primary_key=True),
        Column("rule", Text, nullable=False),
    )
