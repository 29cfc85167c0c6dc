"""Brings a store, new or old, to today's tables."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from whyphi.schemas.errors import Unavailable
from whyphi.store.database import Database


def upgrade(database: Database) -> None:
    config = Config()
    scripts = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    with database.write() as connection:
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise Unavailable(f"A newer whyphi wrote this store. Upgrade it. {error}") from error
