"""A record is an envelope, which never changes, and a payload, which can be erased.

A payload has one of two forms. That of an explained or refused row is `Packed`, and leaves what
many rows have in common to a `Shared` file. Any other, and any that an earlier release wrote, is
JSON. `PayloadReader` gives the same content for both.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import blake2b, sha256
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import orjson
from sqlalchemy import Connection

from whyphi.schemas.base import Method
from whyphi.store.blobs import checked, read_blob
from whyphi.store.ids import created_at, request_id_of

Kind = Literal[
    "explanation",
    "mismatch",  # the caller expected another prediction
    "failure",  # a batch's row that could not be explained
    "recourse",  # the plans that were found for a row
    "backtest",  # what another version would have answered; only its job reads it
    "request",  # what a request's rows share: a batch's labels, an inline background
    "act",  # something that an administrator or an auditor did
]

ENVELOPE = ("id", "kind", "caller", "model", "version", "method", "payload_hash")
ERASABLE = (
    *("salt", "payload", "decision_hash", "subject_hash"),
    *("derived_from", "idempotency_hash", "request_hash"),
)
FACT_FIELDS = {
    **{key: key for key in ("decision_id", "subject_id", "expected_prediction", "derived_from")},
    **{"outcome": "stated_outcome", "decided_at": "decided_at", "tags": "tags"},
}
"""The field of `Packed` for each fact that a record's `request` shows."""
FLOAT = np.dtype("<f8")

JSON = dict[str, Any]

RECORDS_PER_COMMIT = 500
"""A batch is committed in pieces of this size, so that single rows get their turn in between."""
ROWS_PER_STATEMENT = 250
# A feature may be named like either key, but no object of features is followed by "request".
_END_OF_ANSWER = re.compile(rb'"derived_from":(?:null|"[^"]*")}(?=,"request":{)')


class Record(NamedTuple):
    id: str
    kind: Kind
    caller: str
    model: str | None
    version: int | None
    method: str | None  # with its version, as in "kernel/1"
    payload_hash: bytes
    salt: bytes
    payload: bytes
    decision_hash: bytes | None = None
    subject_hash: bytes | None = None
    derived_from: str | None = None
    idempotency_hash: bytes | None = None
    request_hash: bytes | None = None
    shared: bytes | None = None  # not a column: the file that a packed payload names


COLUMNS = Record._fields[:-1]


class Shared(msgspec.Struct):
    """What many rows' records state alike. It is stored once, as JSON, under its SHA-256.

    It is never erased, so it must hold nothing that depends on a row or a subject. Nor does it
    hold an option that a caller may vary without end.
    """

    caller: JSON
    is_batch: bool
    model: JSON
    background: JSON | None  # an inline one is erasable, so each row has its label
    scale: str
    unit: str
    features: list[str]
    engineered: list[str]
    players: list[str]
    catalogue_revision: int | None
    decision_revision: int | None
    cutoff: float | None
    decision_output: JSON | None
    provenance: JSON  # less `max_evaluations`


class Opening(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The first fields of `Packed`, for readers that need no more."""

    shared: bytes  # the SHA-256 of its `Shared`
    request: bytes  # JSON: the options as sent but `model`, and the row unless `sent_as` is set
    max_evaluations: int
    decision_id: str | None = None
    subject_id: str | None = None
    derived_from: str | None = None
    evaluations: int | None = None
    outcome: str | None = None
    warnings: list[Any] | None = None


class Packed(Opening):
    """A row's payload, stored as a MessagePack array of its fields. Add new ones at the end."""

    method: Method | None = None
    exact: bool | None = None
    converged: bool | None = None
    target: Any = None
    prediction: float | None = None
    probability: float | None = None
    base_value: float | None = None
    additivity_error: float | None = None
    values: list[Any] | None = None  # in the order of `Shared.features`
    phi: bytes | None = None  # a `FLOAT` for each of `Shared.players`
    tags: dict[str, str] | None = None
    reasons: list[Any] | None = None
    decision_score: float | None = None
    line: int | None = None
    sent_as: Literal["list", "object"] | None = None  # the request had `values` in this form,
    sent_cells: bytes | None = None  # but for these, in JSON: [place, cell], or a float's place
    protected: dict[str, str] | None = None
    decided_at: str | None = None
    stated_outcome: str | None = None
    expected_prediction: JSON | None = None
    repeat_of: str | None = None
    seed: int | None = None
    sampling_error: bytes | None = None  # as `phi`
    structure: str | None = None
    engineered: list[Any] | None = None
    pairs: list[Any] | None = None
    background: JSON | None = None  # an inline one's label
    error: JSON | None = None  # a `Problem`, in place of the numbers


pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(Packed).decode
unpack_opening = msgspec.msgpack.Decoder(Opening).decode


def is_packed(payload: bytes) -> bool:
    return not payload.startswith(b"{")


class PayloadReader:
    """Reads payloads of either form. It fetches each `Shared` file once."""

    def __init__(self, files: Connection | Callable[[str], bytes]) -> None:
        """`files` is the store, or else a function from a file's SHA-256 to its bytes."""
        self._read_file = partial(read_blob, files) if isinstance(files, Connection) else files
        self._shared: dict[bytes, Shared] = {}

    def shared(self, digest: bytes) -> Shared:
        if digest not in self._shared:
            text = checked(self._read_file(digest.hex()), digest.hex())
            self._shared[digest] = msgspec.json.decode(text, type=Shared)
        return self._shared[digest]

    def content(self, record_id: str, payload: bytes) -> JSON:
        """All that a payload states."""
        if not is_packed(payload):
            content: JSON = orjson.loads(payload)
            return content
        row = unpack(payload)
        return content_of(record_id, row, self.shared(row.shared))

    def answer(self, record_id: str, payload: bytes) -> JSON:
        """Only the answer, of a record that is about a row."""
        if not is_packed(payload):
            answer: JSON = orjson.loads(answer_text(payload))
            return answer
        row = unpack(payload)
        return answer_of(record_id, row, self.shared(row.shared))


def content_of(record_id: str, row: Packed, shared: Shared) -> JSON:
    """A packed row in the layout of a JSON payload."""
    request = {"model": shared.model["name"], **orjson.loads(row.request)}
    if row.sent_as is not None:
        cells = [*(row.values or ())]
        for other in orjson.loads(row.sent_cells or b"[]"):
            place, cell = (other, float(cells[other])) if isinstance(other, int) else other
            cells[place] = cell
        request["row"] = cells if row.sent_as == "list" else by_name(shared.features, cells)
    for key, field in FACT_FIELDS.items():
        if (fact := getattr(row, field)) is not None:
            request[key] = fact
    content = {
        "answer": answer_of(record_id, row, shared),
        "request": request,
        "caller": shared.caller,
        "batch_id": request_id_of(record_id) if shared.is_batch else None,
        "provenance": {**shared.provenance, "max_evaluations": row.max_evaluations},
    }
    if row.protected:
        content["protected"] = row.protected
    return content


def answer_of(record_id: str, row: Packed, shared: Shared) -> JSON:
    """An `Explanation`, or for a row that was refused, its labels and its `error`."""
    moment = created_at(record_id)
    answer: JSON = {
        "id": record_id,
        "created_at": moment,
        "model": shared.model,
        "background": shared.background or row.background,
    }
    if row.error is not None:
        answer["error"] = {**row.error, "record_id": record_id}
    else:
        explainer: JSON = {
            "type": row.method,
            "exact": row.exact,
            "evaluations": row.evaluations,
            "seed": row.seed,
            "converged": row.converged,
        }
        if row.structure is not None:
            explainer["structure"] = row.structure
        answer |= {
            "output": {"scale": shared.scale, "unit": shared.unit, "target": row.target},
            "explainer": explainer,
            "prediction": row.prediction,
            "probability": row.probability,
            "base_value": row.base_value,
            "values": by_name(shared.features, row.values),
            "engineered": by_name(shared.engineered, row.engineered),
            "phi": by_name(shared.players, row.phi),
            "sampling_error": by_name(shared.players, row.sampling_error),
            "additivity_error": row.additivity_error,
            "reasons": row.reasons,
            "warnings": row.warnings or [],
            "interactions": None if row.pairs is None else {"index": "SII", "pairs": row.pairs},
            "outcome": row.outcome,
            "cutoff": shared.cutoff,
            "decision_score": row.decision_score,
            "decision_output": shared.decision_output,
            "decision_revision": shared.decision_revision,
            "decided_at": row.decided_at or moment,
            "tags": row.tags or {},
            "repeat_of": row.repeat_of,
        }
    if row.line is not None:
        answer["line"] = row.line
    answer["catalogue_revision"] = shared.catalogue_revision
    answer["decision_id"], answer["subject_id"] = row.decision_id, row.subject_id
    answer["derived_from"] = row.derived_from
    return answer


def by_name(names: Sequence[str], cells: list[Any] | bytes | None) -> JSON | None:
    if isinstance(cells, bytes):
        cells = np.frombuffer(cells, FLOAT).tolist()
    return None if cells is None else dict(zip(names, cells, strict=True))


def answer_text(payload: bytes) -> bytes:
    """The answer in a JSON payload, which is its first key and under half of it."""
    end = _END_OF_ANSWER.search(payload)
    if end is None:
        raise ValueError("the payload is not a row's")
    return payload[len(b'{"answer":') : end.end()]


class IdHasher:
    """Keyed hashes, by which callers' ids are found without being stored in any index."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def __call__(self, purpose: bytes, text: str | bytes | None) -> bytes | None:
        if text is None:
            return None
        data = text.encode() if isinstance(text, str) else text
        return blake2b(data, digest_size=16, key=self._secret, person=purpose).digest()

    def decision(self, decision_id: str | None) -> bytes | None:
        return self(b"decision", decision_id)

    def subject(self, subject_id: str | None) -> bytes | None:
        return self(b"subject", subject_id)


def dump_with_rows(content: Any) -> bytes:
    """JSON that may hold rows as they were sent, with integers beyond orjson's 64 bits."""
    try:
        return orjson.dumps(content)
    except orjson.JSONEncodeError:
        return orjson.dumps(_with_integers_written(content))


def _with_integers_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_with_integers_written, value)]
    return orjson.Fragment(str(value)) if type(value) is int else value


def salted(content: JSON) -> tuple[bytes, bytes, bytes]:
    """A JSON payload's hash, salt and bytes."""
    [salt], payload = new_salts(1), dump_with_rows(content)
    return hash_payload(salt, payload), salt, payload


def new_salts(count: int) -> list[bytes]:
    """Random salts for payloads. Once its salt is erased, a payload's hash confirms no guess."""
    salts: list[bytes] = np.frombuffer(os.urandom(16 * count), "V16").tolist()
    return salts


def hash_payload(salt: bytes, payload: bytes) -> bytes:
    return sha256(salt + payload).digest()


def hash_envelope(envelope: Sequence[Any]) -> bytes:
    """The hash that a seal lists for a record. `envelope` begins with the `ENVELOPE` fields."""
    return sha256(orjson.dumps(tuple(envelope[: len(ENVELOPE)]), default=bytes.hex)).digest()


def insert_records(connection: Connection, records: Sequence[Record]) -> None:
    """Within a write transaction. Explanations go through `records.appending` instead."""
    mark = "?" if connection.dialect.name == "sqlite" else "%s"
    for statement, parameters in insert_statements(records, mark):
        connection.exec_driver_sql(statement, parameters)


def insert_statements(
    records: Sequence[Record], mark: str
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Statements and their parameters, for a driver whose placeholder is `mark`."""
    # Not SQLAlchemy's insert, which on SQLite runs once for each row and waits for the GIL each
    # time: beside one busy thread, 500 rows keep other requests waiting 20 ms, against 10 ms.
    for shared in shared_files(records):
        statement = f"INSERT INTO blobs VALUES ({mark},0,{mark}) ON CONFLICT DO NOTHING"
        yield statement, (sha256(shared).hexdigest(), shared)
    row = f"({','.join([mark] * len(COLUMNS))})"
    for start in range(0, len(records), ROWS_PER_STATEMENT):
        some = records[start : start + ROWS_PER_STATEMENT]
        parameters = [*chain.from_iterable(some)]
        del parameters[len(COLUMNS) :: len(Record._fields)]
        values = ",".join([row] * len(some))
        yield f"INSERT INTO records ({','.join(COLUMNS)}) VALUES {values}", tuple(parameters)


def shared_files(records: Sequence[Record]) -> list[bytes]:
    """The files to store with these records, in an order that keeps writers from deadlock.

    They go with every commit, since a failover may have lost an earlier one.
    """
    return sorted(filter(None, {record.shared for record in records}))
