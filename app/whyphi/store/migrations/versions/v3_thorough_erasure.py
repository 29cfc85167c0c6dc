"""Keep what can be erased out of indexes and statistics, and list the batches being stored."""

from alembic import op
from sqlalchemy import Column, Integer

from whyphi.store.migrations.versions.v1_registry_and_records import Id

revision = "3"
down_revision = "2"

_ERASABLE = {
    "records": "decision_hash subject_hash derived_from idempotency_hash request_hash salt payload",
    "job_parts": "links data",
    "holds": "reason decision_hash subject_hash",
}
_TYPES = {"derived_from": 'varchar(36) COLLATE "C"', "reason": "text"}


def upgrade() -> None:
    op.create_table(
        "open_batches",
        Column("id", Id, primary_key=True),
        Column("rows_stored", Integer, nullable=False),
    )
    if op.get_bind().dialect.name == "sqlite":
        _index_only_prefixes()
    else:
        _stop_statistics()


def _index_only_prefixes() -> None:
    # Under `secure_delete`, the pages of the old indexes are zeroed as they are freed.
    for name, length in (("decision", 2), ("subject", 2), ("idempotency", 3)):
        op.drop_index(f"records_{name}")
        op.execute(
            f"CREATE INDEX records_{name} ON records (substr({name}_hash, 1, {length}))"
            f" WHERE {name}_hash IS NOT NULL"
        )
    op.execute(
        "CREATE TRIGGER records_idempotency_is_unique BEFORE INSERT ON records"
        " WHEN NEW.idempotency_hash IS NOT NULL BEGIN"
        " SELECT RAISE(ABORT, 'This idempotency key is taken') FROM records"
        " WHERE substr(idempotency_hash, 1, 3) = substr(NEW.idempotency_hash, 1, 3)"
        " AND idempotency_hash IS NOT NULL AND +idempotency_hash = NEW.idempotency_hash; END"
    )
    # Released holds may have left copies in the table's pages.
    op.execute("CREATE TABLE holds_kept AS SELECT * FROM holds")
    op.execute("DELETE FROM holds")
    op.execute("INSERT INTO holds SELECT * FROM holds_kept")
    op.drop_table("holds_kept")


def _stop_statistics() -> None:
    # Restating a column's type drops its statistics. It rewrites no row and needs no superuser.
    for table, columns in _ERASABLE.items():
        changes = (
            f"ALTER {name} TYPE {_TYPES.get(name, 'bytea')}, ALTER {name} SET STATISTICS 0"
            for name in columns.split()
        )
        op.execute(f"ALTER TABLE {table} {', '.join(changes)}")
