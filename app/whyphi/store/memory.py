"""What a process remembers of the store, so that a request need not read it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from sqlalchemy import Connection, select, update

from whyphi.store.database import Database
from whyphi.store.tables import generation

Value = TypeVar("Value")


class Memory:
    """Everything is forgotten as soon as any replica is seen to have changed anything."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._generation: int | None = None
        self._values: dict[Hashable, Any] = {}

    def recall(self, key: Hashable) -> Any:
        """The remembered value, or None. Never touches the store."""
        return self._values.get(key)

    def learn(self, key: Hashable, read: Callable[[Connection], Value]) -> Value:
        # Taken first, so that a value read before a change is dropped along with the old ones.
        values = self._values
        with self._database.read() as connection:
            values[key] = value = read(connection)
        return value

    def forget(self) -> None:
        self._values = {}

    def watch(self) -> None:
        """Call this a few times a second."""
        with self._database.read() as connection:
            current = connection.scalar(select(generation.c.number))
        if current != self._generation:
            self.forget()
            self._generation = current


def announce_change(connection: Connection) -> None:
    connection.execute(update(generation).values(number=generation.c.number + 1))
