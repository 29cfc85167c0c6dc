"""Reads a model's decisions as columns, one range of the store's positions at a time.

Parsing records is slow, so a range's columns are saved in the store for other processes and later
starts. A trigger drops them in the transaction that erases any of their records. They are signed,
because verifying the chain doesn't look at them.
"""

import time
from collections import defaultdict
from contextlib import suppress
from hashlib import sha256
from threading import Event
from typing import NamedTuple, Protocol

import numpy as np
import orjson
import pyarrow as pa
from sqlalchemy import ColumnElement, Connection, insert, select, update

from whyphi.cohorts.stored import STORED_COLUMNS, version_tables
from whyphi.records.erasure import ERASURE_ACT
from whyphi.records.record import PayloadReader
from whyphi.records.search import StoredRow
from whyphi.registry.reading import read_model
from whyphi.schemas.errors import Unavailable
from whyphi.shapley.arrays import Integers
from whyphi.store.database import Database, settled_position
from whyphi.store.tables import records, saved_columns

_LAYOUT = 1  # raise it when the columns change, and saved ones are then made again
_STEP_POSITIONS = 50_000  # the longest range
_STEP_BYTES = 8 * 2**20  # of a range's payloads
_POSITIONS_WORTH_SAVING = 10_000
_LOADED_BYTES = 16 * 2**20  # of saved columns, in one step
_BACKGROUND_SHARE = 0.2  # of one thread's time, for `save_missing`
_SIGNATURE_BYTES = 64

_IS_SAVED = saved_columns.c.data.is_not(None)


class Signer(Protocol):
    def sign(self, statement: bytes) -> bytes: ...

    def has_signed(self, statement: bytes, signature: bytes) -> bool: ...


class Head(NamedTuple):
    """The store's last record at some moment. No act can appear before it: acts run alone."""

    position: int = 0
    id: str = ""

    @classmethod
    def read(cls, connection: Connection) -> "Head":
        last = select(records.c.position, records.c.id).order_by(records.c.position.desc())
        return cls(*connection.execute(last.limit(1)).first() or ())

    def is_in(self, connection: Connection) -> bool:
        """False once the store has been restored from a backup that lacks this record."""
        found = connection.scalar(select(records.c.id).filter_by(position=self.position))
        return bool(found == self.id)


class _Range(NamedTuple):
    after: int
    last: int


def erased_between(connection: Connection, earlier: Head, later: Head) -> Integers:
    """The positions of the records that were erased between two moments, in order."""
    acts = select(records.c.payload).where(
        _between(earlier.position, later.position), records.c.kind + "" == "act"
    )
    contents = map(orjson.loads, filter(None, connection.scalars(acts)))
    erased = [each["details"]["positions"] for each in contents if each["action"] == ERASURE_ACT]
    return np.unique(np.concatenate([[], *erased])).astype(np.int64)


class ColumnReader:
    def __init__(self, database: Database, signer: Signer) -> None:
        self._database = database
        self._signer = signer

    def read(
        self, connection: Connection, name: str, after: int, end: int
    ) -> tuple[dict[int, list[pa.Table]], int]:
        """The next decisions after a position, by version, and the position that they reach.

        No record may still be on its way to a position up to `end`. Saved columns may go past it.
        """
        tables: defaultdict[int, list[pa.Table]] = defaultdict(list)
        reached, size = after, 0
        for saved in _saved_ranges(connection, name, after, limit=100):
            if saved.after > reached or size > _LOADED_BYTES:
                end = min(end, saved.after)
                break
            if (loaded := self._load(connection, name, saved)) is None:
                end = min(end, saved.last)
                break
            for version, table in loaded.items():
                size += table.nbytes
                start = np.searchsorted(table["position"].to_numpy(), reached, "right")
                if start < len(table):
                    tables[version].append(table.slice(start))
            reached = saved.last
        if reached > after:
            return tables, reached
        parsed, reached = self._parse(connection, name, after, end)
        return {version: [table] for version, table in parsed.items()}, reached

    def follow(self, connection: Connection, name: str) -> None:
        """Have `catch_up` keep this model's columns saved from now on, on every replica."""
        if not connection.scalar(select(saved_columns.c.number).filter_by(model=name).limit(1)):
            with suppress(Unavailable), self._database.write() as writing:
                empty = {"model": name, "after_position": 0, "last_position": 0}
                writing.execute(insert(saved_columns), empty)

    def catch_up(self, until: Event) -> None:
        """Save what each followed model lacks."""
        with self._database.read() as connection:
            names = connection.scalars(select(saved_columns.c.model).distinct()).all()
        for name in names:
            self.save_missing(name, until)

    def save_missing(self, name: str, until: Event) -> None:
        """Save a model's new and dropped ranges, with pauses that leave time for requests."""
        with self._database.read() as connection:
            after, settled = 0, settled_position(connection)
        while not until.is_set():
            started = time.monotonic()
            with self._database.read() as connection:
                if (gap := _first_gap(connection, name, after, settled)) is None:
                    return
                _, after = self._parse(connection, name, *gap)
            until.wait((time.monotonic() - started) * (1 / _BACKGROUND_SHARE - 1))

    def _parse(
        self, connection: Connection, name: str, after: int, end: int
    ) -> tuple[dict[int, pa.Table], int]:
        """As `read`, from the records. It saves the range, unless more records may yet join it."""
        head = Head.read(connection)
        rows, last = _next_rows(connection, name, after, end)
        versions = read_model(connection, name).versions if rows else []
        features = {each.version: each.features for each in versions}
        tables = version_tables(PayloadReader(connection), rows, features)
        is_closed = last < end or _saved_ranges(connection, name, last, limit=1)
        if is_closed or last - after >= _POSITIONS_WORTH_SAVING:
            with suppress(Unavailable):  # a full disk need not stop a question
                self._save(name, _Range(after, last), tables, head)
        return tables, last

    def _save(self, name: str, span: _Range, tables: dict[int, pa.Table], read_at: Head) -> None:
        data = _to_bytes(tables)
        data += self._signer.sign(_statement(name, span, data))
        with self._database.write() as connection:
            erased = erased_between(connection, read_at, Head.read(connection))
            following = _saved_ranges(connection, name, span.after, limit=1)
            if (
                read_at.is_in(connection)
                and not np.any((erased > span.after) & (erased <= span.last))
                and all(each.after >= span.last for each in following)  # or another was quicker
            ):
                where = {"after_position": span.after, "last_position": span.last}
                connection.execute(insert(saved_columns), {"model": name, **where, "data": data})

    def _load(self, connection: Connection, name: str, span: _Range) -> dict[int, pa.Table] | None:
        """None if the range was just dropped. One that no trusted key signed is dropped now."""
        this = _IS_SAVED, saved_columns.c.model == name, saved_columns.c.last_position == span.last
        stored = connection.scalar(select(saved_columns.c.data).where(*this))
        if isinstance(stored, bytes):
            data, signature = memoryview(stored)[:-_SIGNATURE_BYTES], stored[-_SIGNATURE_BYTES:]
            if self._signer.has_signed(_statement(name, span, data), signature):
                return _from_bytes(data)
        if stored is not None:
            with suppress(Unavailable), self._database.write() as writing:
                writing.execute(update(saved_columns).where(*this).values(data=None))
        return None


def _statement(name: str, span: _Range, data: bytes | memoryview) -> bytes:
    digest = sha256(data).hexdigest()
    return f"whyphi columns {_LAYOUT} {name} {span.after} {span.last} {digest}".encode()


def _to_bytes(tables: dict[int, pa.Table]) -> bytes:
    """An Arrow stream for each version, one after another."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    for version, table in tables.items():
        schema = table.schema.with_metadata({"version": str(version)})
        with pa.ipc.new_stream(sink, schema, options=options) as writer:
            writer.write_table(table)
    return bytes(sink.getvalue())


def _from_bytes(data: memoryview) -> dict[int, pa.Table]:
    source, tables = pa.BufferReader(pa.py_buffer(data)), {}
    while source.tell() < len(data):
        options = pa.ipc.IpcReadOptions(use_threads=False)
        table = pa.ipc.open_stream(source, options=options).read_all()
        tables[int(table.schema.metadata[b"version"])] = table.replace_schema_metadata()
    return tables


def _saved_ranges(
    connection: Connection, name: str, after: int, limit: int | None = None
) -> list[_Range]:
    """Those that end after a position, in order. They never overlap."""
    last = saved_columns.c.last_position
    query = select(saved_columns.c.after_position, last).filter_by(model=name)
    found = connection.execute(query.where(_IS_SAVED, last > after).order_by(last).limit(limit))
    return list(map(_Range._make, found))


def _first_gap(connection: Connection, name: str, after: int, end: int) -> _Range | None:
    """The first positions after this one that are not saved, and are worth saving."""
    for saved in _saved_ranges(connection, name, after):
        if saved.after > after:
            return _Range(after, saved.after)
        after = saved.last
    return _Range(after, end) if end - after >= _POSITIONS_WORTH_SAVING else None


def _between(after: int, last: int) -> ColumnElement[bool]:
    return (records.c.position > after) & (records.c.position <= last)


def _next_rows(
    connection: Connection, name: str, after: int, head: int
) -> tuple[list[StoredRow], int]:
    """A model's next live explanations that are not derived, and the position that they reach."""
    last = min(after + _STEP_POSITIONS, head)
    wanted = select(*records.c[STORED_COLUMNS]).where(
        # Appending nothing keeps the database from choosing the model's index over the positions.
        records.c.model + "" == name,
        records.c.kind == "explanation",
        records.c.derived_from.is_(None),
        records.c.payload.is_not(None),
    )
    rows: list[StoredRow] = []
    size = 0
    while size < _STEP_BYTES:
        # About a megabyte at a time, once the size of a record is known.
        limit = max(2**20 * len(rows) // size, 1) if rows else 16
        query = wanted.where(_between(after, last)).order_by(records.c.position).limit(limit)
        rows += (more := connection.execute(query).all())
        if len(more) < limit:
            return rows, last
        size += sum(len(row[-1]) for row in more)
        after = more[-1].position
    return rows, after
