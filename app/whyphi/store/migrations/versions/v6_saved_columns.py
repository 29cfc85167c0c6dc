"""Keep cohorts' columns in the store, and drop them with any record that they hold."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, Text, text

revision = "6"
down_revision = "5"

# A trigger, so that it also happens when an earlier release that is still running erases.
_DROP_COLUMNS = """
UPDATE saved_columns SET data = NULL WHERE after_position < OLD.position AND number = (
    SELECT number FROM saved_columns
    WHERE model = OLD.model AND data IS NOT NULL AND last_position >= OLD.position
    ORDER BY last_position LIMIT 1
);
"""
_TRIGGER = """
CREATE TRIGGER records_drop_saved_columns AFTER UPDATE OF payload ON records
FOR EACH ROW WHEN (OLD.kind = 'explanation')
"""


def upgrade() -> None:
    op.create_table(
        "saved_columns",
        Column("number", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True),
        Column("model", Text, nullable=False),
        Column("after_position", BigInteger, nullable=False),
        Column("last_position", BigInteger, nullable=False),
        Column("data", LargeBinary),
    )
    op.create_index("saved_columns_model", "saved_columns", ["model"])
    is_live = text("data IS NOT NULL")
    op.create_index(
        "saved_columns_live",
        "saved_columns",
        ["model", "last_position"],
        sqlite_where=is_live,
        postgresql_where=is_live,
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute(f"{_TRIGGER} BEGIN {_DROP_COLUMNS} END")
        return
    # The data is compressed already.
    op.execute(
        "ALTER TABLE saved_columns ALTER data SET STATISTICS 0, ALTER data SET STORAGE EXTERNAL"
    )
    op.execute(
        "CREATE FUNCTION drop_saved_columns() RETURNS trigger LANGUAGE plpgsql"
        f" AS $$ BEGIN {_DROP_COLUMNS} RETURN NULL; END $$"
    )
    op.execute(f"{_TRIGGER} EXECUTE FUNCTION drop_saved_columns()")
