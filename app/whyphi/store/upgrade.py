"""Brings a store, new or old, to today's tables."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from whyphi.schemas.errors import NotFound, Unavailable
from whyphi.store.database import Database


def upgrade(database: Database) -> None:
    config = _config()
    with database.write() as connection:
        _revision(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def require_known_revision(connection: Connection) -> None:
    """Raises unless this is a store that `upgrade` could bring to today's tables."""
    if _revision(connection) is None:
        raise NotFound("This database is not a whyphi store: no server has run on it.")


def _revision(connection: Connection) -> str | None:
    revision = MigrationContext.configure(connection).get_current_revision()
    known = [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]
    if revision not in (None, *known):
        raise Unavailable(f"A newer whyphi wrote this store (revision {revision}). Upgrade whyphi.")
    return revision


def _config() -> Config:
    config = Config()
    scripts = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    return config
