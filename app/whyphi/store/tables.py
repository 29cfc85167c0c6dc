"""The tables as they are today. Every change needs a migration; a test compares the two."""

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    func,
    literal_column,
    text,
)

metadata = MetaData()

# SQLite numbers rows by itself only in a column that is declared INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")
# Ids are compared as ranges, which needs the order of their bytes.
Id = String(36).with_variant(String(36, collation="C"), "postgresql")

blobs = Table(
    "blobs",
    metadata,
    Column("sha256", String(64), primary_key=True),
    Column("part", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

secrets = Table(
    "secrets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", LargeBinary, nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Id, primary_key=True),
    Column("sha256", String(64), nullable=False, unique=True, index=True),
    Column("caller", Text, nullable=False),  # a `Caller`
    Column("revoked_at", Text),
)

models = Table(
    "models",
    metadata,
    Column("name", Text, primary_key=True),
    Column("retention_days", Integer),
)

versions = Table(
    "versions",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("facts", Text, nullable=False),  # `VersionFacts`
    Column("retired_at", Text),
)

aliases = Table(
    "aliases",
    metadata,
    Column("model", Text, primary_key=True),
    Column("alias", Text, primary_key=True),
    Column("version", Integer, nullable=False),
)

backgrounds = Table(
    "backgrounds",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("background", Text, nullable=False),  # a `RegisteredBackground`
)

catalogues = Table(
    "catalogues",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("catalogue", Text, nullable=False),  # a `CatalogueRevision`
)

decision_rules = Table(
    "decision_rules",
    metadata,
    Column("model", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("rule", Text, nullable=False),  # a `DecisionRevision`
)

# Rows are only appended, and erasure only shrinks them. SQLite then never moves a row between
# pages, which is what leaves stale copies of deleted data in a file.
records = Table(
    "records",
    metadata,
    Column("position", Serial, primary_key=True),
    # The envelope, which is sealed and never changes.
    Column("id", Id, nullable=False),
    Column("kind", Text, nullable=False),
    Column("caller", Text, nullable=False),
    Column("model", Text),
    Column("version", Integer),
    Column("method", Text),
    Column("payload_hash", LargeBinary, nullable=False),
    # The rest is erased together.
    Column("decision_hash", LargeBinary),
    Column("subject_hash", LargeBinary),
    Column("derived_from", Id),
    Column("idempotency_hash", LargeBinary),
    Column("request_hash", LargeBinary),
    Column("salt", LargeBinary),
    Column("payload", LargeBinary),
)


def _index(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    return Index(
        f"records_{name}",
        *(records.c[column] for column in columns),
        unique=unique,
        sqlite_where=text(where),
        postgresql_where=text(where),
    )


Index("records_id", records.c.id, unique=True)
_index("model", "model", "id", where="salt IS NOT NULL")
_index("caller", "caller", "id", where="salt IS NOT NULL")
_index("acts", "id", where="kind = 'act'")
_index("derived", "derived_from", where="derived_from IS NOT NULL")
_index("decision", "decision_hash", where="decision_hash IS NOT NULL")
_index("subject", "subject_hash", where="subject_hash IS NOT NULL")
_index("idempotency", "idempotency_hash", where="idempotency_hash IS NOT NULL", unique=True)

INDEXED_BYTES = {"decision_hash": 2, "subject_hash": 2, "idempotency_hash": 3}
"""How much of each hash the last three indexes hold on SQLite.

SQLite moves index entries between pages and leaves copies that no statement can remove. So it
indexes only a prefix that many ids share, and a trigger keeps idempotency hashes unique.
"""


def has_hash(name: str, value: bytes | None) -> ColumnElement[bool]:
    """The condition that finds records by one of these hashes, through its index."""
    length = INDEXED_BYTES[name]
    # Written out, because bound values would not match the index's expression.
    prefix = func.substr(records.c[name], literal_column("1"), literal_column(str(length)))
    return (prefix == (value and value[:length])) & (records.c[name] == value)


# Batches that are partly committed. An erasure waits for them to be whole.
open_batches = Table(
    "open_batches",
    metadata,
    Column("id", Id, primary_key=True),
    Column("rows_stored", Integer, nullable=False),
)

seals = Table(
    "seals",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("last_position", BigInteger, nullable=False, unique=True, index=True),
    Column("sealed_at", Text, nullable=False),
    Column("previous", LargeBinary, nullable=False),
    Column("public_key", LargeBinary, nullable=False),
    Column("signature", LargeBinary, nullable=False),
    Column("leaves", LargeBinary, nullable=False),
)

holds = Table(
    "holds",
    metadata,
    Column("id", Id, primary_key=True),
    Column("reason", Text, nullable=False),
    Column("model", Text),
    Column("decision_hash", LargeBinary),
    Column("subject_hash", LargeBinary),
)

# These rows change all the time, so they hold nothing about a subject.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True),  # also that of its request record
    Column("kind", Text, nullable=False),
    Column("caller", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("label", Text, nullable=False),  # a `ModelLabel`
    Column("status", Text, nullable=False, index=True),
    Column("rows", Integer, nullable=False),
    Column("rows_done", Integer, nullable=False),  # the first so many are recorded
    Column("rows_failed", Integer, nullable=False, server_default="0"),  # of those
    Column("unit", Text, nullable=False),
    Column("done", BigInteger, nullable=False),
    Column("total", BigInteger, nullable=False),
    # Counted up by each claim and each erasure. Work begun in an earlier epoch is not stored.
    Column("epoch", Integer, nullable=False),
    Column("lease_until", Double, nullable=False),
    Column("holder", Text),
    Column("seconds_left", Double),
    Column("error", Text),  # a `Problem`
    Column("replay", Text),  # a `Replay`, or a verification's signed state and then its result
)
Index("jobs_caller", jobs.c.caller, jobs.c.id)

OPEN_STATUSES = ("staging", "queued", "running")
"""Of a job that has not ended. One that is `staging` is still being stored, and is not shown."""

# What an open job holds about its subjects. As in `records`, rows are appended and later emptied.
job_parts = Table(
    "job_parts",
    metadata,
    Column("position", Serial, primary_key=True),
    Column("job", Id, nullable=False),
    Column("kind", Text, nullable=False),
    Column("first_row", Integer, nullable=False),
    Column("links", LargeBinary),  # keyed hashes of the ids that erasure looks for
    Column("data", LargeBinary),
)
Index(
    "job_parts_live",
    job_parts.c.job,
    job_parts.c.kind,
    job_parts.c.first_row,
    sqlite_where=text("data IS NOT NULL"),
    postgresql_where=text("data IS NOT NULL"),
)

# A model's decisions in a range of positions, as `cohorts.reading` writes them. Rows are appended,
# and a trigger empties one when any of its records is erased.
saved_columns = Table(
    "saved_columns",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("model", Text, nullable=False),
    Column("after_position", BigInteger, nullable=False),
    Column("last_position", BigInteger, nullable=False),
    Column("data", LargeBinary),
)
Index("saved_columns_model", saved_columns.c.model)
Index(
    "saved_columns_live",
    saved_columns.c.model,
    saved_columns.c.last_position,
    sqlite_where=text("data IS NOT NULL"),
    postgresql_where=text("data IS NOT NULL"),
)

ERASABLE_TABLES = (records.name, job_parts.name, holds.name, saved_columns.name)
"""Those with personal data. On PostgreSQL, such a column needs `SET STATISTICS 0`."""

# The console's sessions, and the links that start one.
sessions = Table(
    "sessions",
    metadata,
    Column("sha256", String(64), primary_key=True),  # of its token
    Column("kind", Text, nullable=False),
    Column("key_sha256", String(64), nullable=False),
    Column("expires_at", Text, nullable=False),
)

# One row, counted up by every change that a replica may have remembered the old state of.
generation = Table("generation", metadata, Column("number", BigInteger, nullable=False))
