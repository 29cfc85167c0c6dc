"""Verifies the chain: reads records and seals side by side, and reports each difference."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Column, Select, select

from whyphi.audit.sealer import last_seal
from whyphi.audit.seals import NO_SEAL, Mark, Seal
from whyphi.records.erasure import ERASURE_ACT, PERSONAL_KINDS
from whyphi.records.record import IdHasher, answer_text, hash_envelope, hash_payload
from whyphi.records.search import StoredRow
from whyphi.schemas.audit import Finding, FindingKind, Verification
from whyphi.store.database import Database
from whyphi.store.tables import records, seals

MAX_FINDINGS = 100


class _Row(NamedTuple):
    """Its fields are read much faster than those of SQLAlchemy's row. The envelope's come first."""

    id: str
    kind: str
    caller: str
    model: str | None
    version: int | None
    method: str | None
    payload_hash: bytes
    position: int
    salt: Any
    payload: Any
    decision_hash: bytes | None
    subject_hash: bytes | None
    derived_from: str | None


def verify_chain(
    database: Database,
    hasher: IdHasher,
    public_keys: Collection[bytes],
    checkpoints: Collection[Mark],
) -> Verification:
    """Runs beside live traffic: it reads in short pieces and locks nothing."""
    with database.read() as connection:
        head = last_seal(connection)
    walk = _Walk(hasher, {*public_keys}, checkpoints)
    rows = map(
        _Row._make, _in_pages(database, select(*records.c[_Row._fields]), records.c.position, 1000)
    )
    row = next(rows, None)
    sealed = select(seals).where(seals.c.number <= (head.number if head else 0))
    for seal in map(Seal._make, _in_pages(database, sealed, seals.c.number, 100)):
        walk.open_seal(seal)
        while row is not None and row.position <= seal.last_position:
            walk.sealed_record(row)
            row = next(rows, None)
        walk.close_seal()
    while row is not None:
        walk.unsealed_record(row)
        row = next(rows, None)
    return walk.finish()


def _in_pages(
    database: Database, query: Select[*tuple[Any, ...]], key: Column[int], size: int
) -> Iterator[StoredRow]:
    remaining = query
    while True:
        with database.read() as connection:
            page = connection.execute(remaining.order_by(key).limit(size)).all()
        yield from page
        if len(page) < size:
            return
        remaining = query.where(key > page[-1]._mapping[key])


class _Walk:
    def __init__(
        self, hasher: IdHasher, public_keys: set[bytes], checkpoints: Collection[Mark]
    ) -> None:
        self._hasher = hasher
        self._public_keys = public_keys
        self._checkpoints = checkpoints
        self._last: Mark | None = None
        self._expected: dict[int, bytes] = {}
        self._findings: list[Finding] = []
        self._records = self._erased = self._unsealed = self._seals = 0
        # Until the walk ends, a stray record and a vacancy may turn out to be one that was moved.
        self._strays: dict[bytes, tuple[int, str, int]] = {}
        self._vacancies: dict[int, tuple[bytes, int]] = {}
        self._blank: dict[int, str] = {}  # erased, and no act has yet accounted for it

    def open_seal(self, seal: Seal) -> None:
        number, previous = (self._last.number, self._last.hash) if self._last else (0, NO_SEAL)
        self._last = mark = seal.mark()
        self._seals += 1
        self._expected = seal.hashes_by_position()
        if seal.public_key not in self._public_keys:
            detail = f"The seal is signed by an unknown key, {seal.public_key.hex()}."
            self._found("bad_seal", detail, seal=seal.number)
        elif not mark.is_signed_by(self._public_keys):
            self._found("bad_seal", "The seal is not as it was signed.", seal=seal.number)
        if (seal.number, seal.previous) != (number + 1, previous):
            self._found("bad_seal", f"The seal does not follow seal {number}.", seal=seal.number)
        if any(kept.number == seal.number and kept.hash != mark.hash for kept in self._checkpoints):
            detail = "The chain up to this seal is not the one that the checkpoint was taken of."
            self._found("rewritten", detail, seal=seal.number)

    def sealed_record(self, row: _Row) -> None:
        assert self._last is not None
        actual = hash_envelope(row)
        if self._expected.get(row.position) == actual:
            del self._expected[row.position]
        else:
            self._strays[actual] = row.position, row.id, self._last.number
        self._check_contents(row)

    def close_seal(self) -> None:
        assert self._last is not None
        for position, expected in self._expected.items():
            self._vacancies[position] = expected, self._last.number

    def unsealed_record(self, row: _Row) -> None:
        self._unsealed += 1
        self._check_contents(row)

    def finish(self) -> Verification:
        self._explain_strays()
        for position, record_id in self._blank.items():
            detail = "The payload is gone, and no erasure was recorded."
            self._found("erased_without_act", detail, record_id=record_id, position=position)
        reached = self._last.number if self._last else 0
        if any(kept.number > reached for kept in self._checkpoints):
            detail = f"The chain ends at seal {reached}, before the checkpoint's."
            self._findings.insert(0, Finding(kind="cut_off", detail=detail, seal=reached + 1))
        return Verification(
            ok=not self._findings,
            records=self._records,
            erased=self._erased,
            unsealed=self._unsealed,
            seals=self._seals,
            public_keys=sorted(key.hex() for key in self._public_keys),
            checkpoint=str(self._last) if self._last and not self._findings else None,
            findings=self._findings[:MAX_FINDINGS],
        )

    def _explain_strays(self) -> None:
        home_of = {expected: position for position, (expected, _) in self._vacancies.items()}
        for actual in [actual for actual in self._strays if actual in home_of]:
            position, record_id, seal = self._strays.pop(actual)
            del self._vacancies[home_of[actual]]
            detail = f"The record was sealed at position {home_of[actual]}."
            self._found("reordered", detail, record_id=record_id, position=position, seal=seal)
        for position, record_id, seal in self._strays.values():
            where = {"record_id": record_id, "position": position, "seal": seal}
            if self._vacancies.pop(position, None):
                self._found("edited", "The envelope is not the one that was sealed.", **where)
            else:
                self._found("inserted", "No seal lists this record.", **where)
        for position, (_, seal) in self._vacancies.items():
            self._found("removed", "A sealed record is gone.", position=position, seal=seal)

    def _check_contents(self, row: _Row) -> None:
        self._records += 1
        where = {"record_id": row.id, "position": row.position}
        if row.payload is None:
            self._erased += 1
            self._blank[row.position] = row.id
        elif not _is_intact(row):
            self._found("edited", "The payload is not the one that was recorded.", **where)
        elif not self._is_indexed_rightly(row):
            self._found("hidden_from_search", "Its index entries don't fit its payload.", **where)

    def _is_indexed_rightly(self, row: _Row) -> bool:
        """Also takes note of erasures. An act always follows the records that it erased."""
        try:
            if row.kind not in PERSONAL_KINDS:
                content = orjson.loads(row.payload)
                if row.kind == "act" and content["action"] == ERASURE_ACT:
                    for position in content["details"]["positions"]:
                        self._blank.pop(position, None)
                return True
            text = answer_text(row.payload)  # it ends with the caller's ids
            answer = orjson.loads(b"{" + text[text.rindex(b'"decision_id":') :])
            return (row.decision_hash, row.subject_hash, row.derived_from) == (
                self._hasher.decision(answer["decision_id"]),
                self._hasher.subject(answer["subject_id"]),
                answer["derived_from"],
            )
        except (ValueError, LookupError, TypeError):
            return False

    def _found(self, kind: FindingKind, detail: str, **where: Any) -> None:
        if len(self._findings) < MAX_FINDINGS:
            self._findings.append(Finding(kind=kind, detail=detail, **where))


def _is_intact(row: _Row) -> bool:
    # An edit by hand in SQLite can leave text where bytes were.
    are_bytes = isinstance(row.salt, bytes) and isinstance(row.payload, bytes)
    return are_bytes and hash_payload(row.salt, row.payload) == row.payload_hash
