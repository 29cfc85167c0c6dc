"""Verifies the chain: reads records and seals side by side, and reports each difference.

`plan_walk` fixes the span to check, and a `Walk` goes through it in short steps, beside live
traffic and without locks. Its state can be saved after any step, and taken up by another process.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator
from dataclasses import field
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import orjson
from pydantic import BeforeValidator, ConfigDict, PlainSerializer, TypeAdapter
from pydantic.dataclasses import dataclass
from sqlalchemy import Column, Connection, Select, func, select

from whyphi.audit.sealer import kept_checkpoint, last_seal
from whyphi.audit.seals import NO_SEAL, Mark, Seal
from whyphi.records.erasure import ERASURE_ACT, PERSONAL_KINDS
from whyphi.records.record import (
    IdHasher,
    answer_text,
    hash_envelope,
    hash_payload,
    is_packed,
    unpack_opening,
)
from whyphi.records.search import StoredRow
from whyphi.schemas.audit import Finding, FindingKind, Span, Verification, VerificationRequest
from whyphi.schemas.errors import Unavailable
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database
from whyphi.store.tables import records, seals

MAX_FINDINGS = 100

_RECORDS_PER_PAGE, _SEALS_PER_PAGE = 1000, 100
# Past this many, records out of place are reported without waiting to see whether they were moved.
_MOST_UNEXPLAINED = 10_000
_BITS_PER_BLOCK = 4096

_Bits = Annotated[int, BeforeValidator(lambda text: int(text, 16)), PlainSerializer(hex)]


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


@dataclass(config=ConfigDict(ser_json_bytes="hex", val_json_bytes="hex"))
class WalkState:
    """What a walk is to check, how far it has come, and what it has found."""

    span: Span
    checkpoints: list[Mark]
    position: int | None = None  # of the last record that was checked
    seal: Mark | None = None  # the last one that was opened
    sealed_through: int | None = None  # that seal's last position
    expected: dict[int, bytes] = field(default_factory=dict)  # its hashes that are not yet met
    records: int = 0
    erased: int = 0
    unsealed: int = 0
    seals: int = 0
    findings: list[Finding] = field(default_factory=list)
    # A stray record and a vacancy may yet turn out to be one record that was moved.
    strays: dict[bytes, tuple[int, str, int]] = field(default_factory=dict)
    vacancies: dict[int, tuple[bytes, int]] = field(default_factory=dict)
    # Erased records that no act has accounted for yet, as a bit for each position. Under a
    # retention period that is most of the store, since the acts come years later.
    blank: dict[int, _Bits] = field(default_factory=dict)

    @property
    def total(self) -> int:
        """Positions in the span. That is at least its records, since PostgreSQL skips some."""
        return max(self.span.last_position - self.span.after_position, 0)

    @property
    def done(self) -> int:
        return max((self.position or 0) - self.span.after_position, 0)

    def to_text(self) -> str:
        return b64encode(zlib.compress(_STATE.dump_json(self), 1)).decode()

    @staticmethod
    def from_text(text: str) -> "WalkState":
        return _STATE.validate_json(zlib.decompress(b64decode(text)))


_STATE = TypeAdapter(WalkState)


def plan_walk(
    database: Database, public_keys: Collection[bytes], request: VerificationRequest, data_dir: Path
) -> WalkState:
    """A walk to the present end of the store, from its start or from `request.after`.

    If the store doesn't hold that checkpoint, the walk covers everything, to find out why. The
    chain must also contain the latest checkpoint that is kept in `data_dir`.
    """
    given = None if request.checkpoint is None else Mark.parse(request.checkpoint)
    after = None if request.after is None else Mark.parse(request.after, "after")
    checkpoints = [*filter(None, (given, kept_checkpoint(data_dir)))]
    with database.read() as connection:
        head = last_seal(connection)
        newest = connection.scalar(select(func.max(records.c.position))) or 0
        start = after and _starting_seal(connection, public_keys, checkpoints, after)
    span = Span(
        whole=start is None,
        after_seal=start.number if start else 0,
        after_position=start.last_position if start else 0,
        last_seal=head.number if head else 0,
        last_position=max(newest, head.last_position if head else 0),
    )
    # The head counts as a checkpoint, so that it can't be cut off during a long walk.
    state = WalkState(span, [*checkpoints, *filter(None, (after, head and head.mark()))])
    if start:
        state.seal = start.mark()
        state.position = state.sealed_through = start.last_position
    return state


def _starting_seal(
    connection: Connection,
    public_keys: Collection[bytes],
    checkpoints: Collection[Mark],
    after: Mark,
) -> Seal | None:
    """The seal of `after`, if it is trusted and the store holds every checkpoint up to it."""
    for mark in [*(each for each in checkpoints if each.number <= after.number), after]:
        row = connection.execute(select(seals).filter_by(number=mark.number)).first()
        if row is None or (seal := Seal(*row)).mark() != mark:
            return None
    return seal if after.is_signed_by(public_keys) else None


class Walk:
    def __init__(
        self, database: Database, hasher: IdHasher, public_keys: Collection[bytes], state: WalkState
    ) -> None:
        self._database = database
        self._hasher = hasher
        self._public_keys = set(public_keys)
        self._state = state
        self._whole_files: set[bytes] = set()

    def run(self) -> Verification:
        for _ in self.steps():
            pass
        return self.result()

    def steps(self) -> Iterator[None]:
        """Check the rest of the span. The state can be saved whenever this yields."""
        state, span = self._state, self._state.span
        sealed = select(seals).where(seals.c.number <= span.last_seal)
        opened = state.seal and state.seal.number
        coming = map(Seal._make, self._in_pages(sealed, seals.c.number, opened, _SEALS_PER_PAGE))
        columns = select(*records.c[_Row._fields])
        in_span = columns.where(records.c.position <= span.last_position)
        for row in self._rows(in_span, state.position):
            while not self._is_sealed(row) and (seal := next(coming, None)):
                self._open_seal(seal)
                yield
            self._check_record(row)
            if state.records % _RECORDS_PER_PAGE == 0:
                yield
        for seal in coming:
            self._open_seal(seal)
            yield
        # A record may have been erased during the walk, by an act that lies beyond the span.
        if state.blank:
            for row in self._rows(columns.where(records.c.kind == "act"), span.last_position):
                if _is_intact(row):
                    self._is_indexed_rightly(row)
                yield

    def result(self) -> Verification:
        """Finish the walk and report what it found. Call it once, after the last step."""
        state = self._state
        self._close_seal()
        self._explain_strays()
        self._report_blank()
        reached = state.seal.number if state.seal else 0
        if any(kept.number > reached for kept in state.checkpoints):
            detail = f"The chain ends at seal {reached}, before the checkpoint's."
            state.findings.insert(0, Finding(kind="cut_off", detail=detail, seal=reached + 1))
        return Verification(
            ok=not state.findings,
            span=state.span,
            records=state.records,
            erased=state.erased,
            unsealed=state.unsealed,
            seals=state.seals,
            public_keys=sorted(key.hex() for key in self._public_keys),
            checkpoint=str(state.seal) if state.seal and not state.findings else None,
            findings=state.findings[:MAX_FINDINGS],
        )

    def _rows(self, query: Select[*tuple[Any, ...]], after: int | None) -> Iterator[_Row]:
        return map(_Row._make, self._in_pages(query, records.c.position, after, _RECORDS_PER_PAGE))

    def _in_pages(
        self, query: Select[*tuple[Any, ...]], key: Column[int], after: int | None, size: int
    ) -> Iterator[StoredRow]:
        while True:
            remaining = query if after is None else query.where(key > after)
            with self._database.read() as connection:
                page = connection.execute(remaining.order_by(key).limit(size)).all()
            yield from page
            if len(page) < size:
                return
            after = page[-1]._mapping[key]

    def _is_sealed(self, row: _Row) -> bool:
        """Whether the seals that are open so far reach this record."""
        through = self._state.sealed_through
        return through is not None and row.position <= through

    def _open_seal(self, seal: Seal) -> None:
        self._close_seal()
        state, mark = self._state, seal.mark()
        number, previous = (state.seal.number, state.seal.hash) if state.seal else (0, NO_SEAL)
        state.seal, state.sealed_through = mark, seal.last_position
        state.expected = seal.hashes_by_position()
        state.seals += 1
        if seal.public_key not in self._public_keys:
            detail = f"The seal is signed by an unknown key, {seal.public_key.hex()}."
            self._found("bad_seal", detail, seal=seal.number)
        elif not mark.is_signed_by(self._public_keys):
            self._found("bad_seal", "The seal is not as it was signed.", seal=seal.number)
        if (seal.number, seal.previous) != (number + 1, previous):
            self._found("bad_seal", f"The seal does not follow seal {number}.", seal=seal.number)
        if any(kept.number == seal.number and kept.hash != mark.hash for kept in state.checkpoints):
            detail = "The chain up to this seal is not the one that the checkpoint was taken of."
            self._found("rewritten", detail, seal=seal.number)

    def _close_seal(self) -> None:
        state = self._state
        if state.seal is not None:
            for position, expected in state.expected.items():
                state.vacancies[position] = expected, state.seal.number
        if len(state.vacancies) > _MOST_UNEXPLAINED:
            self._explain_strays()

    def _check_record(self, row: _Row) -> None:
        state = self._state
        state.position = row.position
        state.records += 1
        if state.seal is None or not self._is_sealed(row):
            state.unsealed += 1
        elif state.expected.get(row.position) == (actual := hash_envelope(row)):
            del state.expected[row.position]
        else:
            state.strays[actual] = row.position, row.id, state.seal.number
            if expected := state.expected.pop(row.position, None):
                state.vacancies[row.position] = expected, state.seal.number
            if len(state.strays) > _MOST_UNEXPLAINED:
                self._explain_strays()
        self._check_contents(row)

    def _explain_strays(self) -> None:
        strays, vacancies = self._state.strays, self._state.vacancies
        home_of = {expected: position for position, (expected, _) in vacancies.items()}
        for actual in [actual for actual in strays if actual in home_of]:
            position, record_id, seal = strays.pop(actual)
            del vacancies[home_of[actual]]
            detail = f"The record was sealed at position {home_of[actual]}."
            self._found("reordered", detail, record_id=record_id, position=position, seal=seal)
        for position, record_id, seal in strays.values():
            where = {"record_id": record_id, "position": position, "seal": seal}
            if vacancies.pop(position, None):
                self._found("edited", "The envelope is not the one that was sealed.", **where)
            else:
                self._found("inserted", "No seal lists this record.", **where)
        for position, (_, seal) in vacancies.items():
            self._found("removed", "A sealed record is gone.", position=position, seal=seal)
        strays.clear()
        vacancies.clear()

    def _report_blank(self) -> None:
        positions = (
            block * _BITS_PER_BLOCK + bit
            for block, bits in self._state.blank.items()
            for bit in range(bits.bit_length())
            if bits >> bit & 1
        )
        for position in islice(positions, MAX_FINDINGS):
            with self._database.read() as connection:
                record_id = connection.scalar(select(records.c.id).filter_by(position=position))
            detail = "The payload is gone, and no erasure was recorded."
            self._found("erased_without_act", detail, record_id=record_id, position=position)

    def _set_blank(self, position: int, is_blank: bool) -> None:
        blank, (block, bit) = self._state.blank, divmod(position, _BITS_PER_BLOCK)
        bits = blank.pop(block, 0)
        if bits := bits | 1 << bit if is_blank else bits & ~(1 << bit):
            blank[block] = bits

    def _check_contents(self, row: _Row) -> None:
        where = {"record_id": row.id, "position": row.position}
        if row.payload is None:
            self._state.erased += 1
            self._set_blank(row.position, True)
        elif not _is_intact(row):
            self._found("edited", "The payload is not the one that was recorded.", **where)
        elif is_packed(row.payload) and not self._has_its_file(row.payload):
            self._found("edited", "The shared file that it names is missing or altered.", **where)
        elif not self._is_indexed_rightly(row):
            self._found("hidden_from_search", "Its index entries don't fit its payload.", **where)

    def _has_its_file(self, payload: bytes) -> bool:
        try:
            if (digest := unpack_opening(payload).shared) not in self._whole_files:
                get_blob(self._database, digest.hex())
                self._whole_files.add(digest)
        except (ValueError, Unavailable) as error:
            if isinstance(error, Unavailable) and error.code != "file_damaged":
                raise
            return False
        return True

    def _is_indexed_rightly(self, row: _Row) -> bool:
        """Also takes note of erasures. An act always follows the records that it erased."""
        try:
            if row.kind not in PERSONAL_KINDS:
                content = orjson.loads(row.payload)
                if row.kind == "act" and content["action"] == ERASURE_ACT:
                    for position in content["details"]["positions"]:
                        self._set_blank(position, False)
                return True
            decision_id, subject_id, derived_from = _ids_in(row.payload)
            return (row.decision_hash, row.subject_hash, row.derived_from) == (
                self._hasher.decision(decision_id),
                self._hasher.subject(subject_id),
                derived_from,
            )
        except (ValueError, LookupError, TypeError):
            return False

    def _found(self, kind: FindingKind, detail: str, **where: Any) -> None:
        if len(self._state.findings) < MAX_FINDINGS:
            self._state.findings.append(Finding(kind=kind, detail=detail, **where))


def _ids_in(payload: bytes) -> tuple[str | None, str | None, str | None]:
    """A row's `decision_id`, `subject_id` and `derived_from`, without parsing the rest."""
    if is_packed(payload):
        row = unpack_opening(payload)
        return row.decision_id, row.subject_id, row.derived_from
    text = answer_text(payload)  # it ends with them
    answer = orjson.loads(b"{" + text[text.rindex(b'"decision_id":') :])
    return answer["decision_id"], answer["subject_id"], answer["derived_from"]


def _is_intact(row: _Row) -> bool:
    # An edit by hand in SQLite can leave text where bytes were.
    are_bytes = isinstance(row.salt, bytes) and isinstance(row.payload, bytes)
    return are_bytes and hash_payload(row.salt, row.payload) == row.payload_hash
