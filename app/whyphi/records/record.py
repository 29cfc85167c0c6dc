"""A record is an envelope, which never changes, and a payload, which can be erased."""

import os
import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b, sha256
from itertools import chain
from typing import Any, Literal, NamedTuple

import orjson
from sqlalchemy import Connection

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


def salted(content: dict[str, Any]) -> tuple[bytes, bytes, bytes]:
    """A payload's hash, salt and bytes. Once the salt is gone, the hash confirms no guess."""
    salt, payload = os.urandom(16), dump_with_rows(content)
    return hash_payload(salt, payload), salt, payload


def answer_text(payload: bytes) -> bytes:
    """The JSON of a row's answer, which is the first key of its payload and under half of it."""
    end = _END_OF_ANSWER.search(payload)
    if end is None:
        raise ValueError("the payload is not a row's")
    return payload[len(b'{"answer":') : end.end()]


def outcome_and_warnings(payload: bytes) -> tuple[str | None, list[str]]:
    """Of a new explanation's payload, with the warnings as codes. Far quicker than parsing it."""
    # No feature's value is a list, and a quote inside any text is escaped, so these are the keys.
    start = payload.index(b'"warnings":[') + len(b'"warnings":')
    end = payload.index(b'],"interactions":', start) + 1
    outcome = payload.index(b',"outcome":', end) + len(b',"outcome":')
    codes = [each["code"] for each in orjson.loads(payload[start:end])]
    return orjson.loads(payload[outcome : payload.index(b",", outcome)]), codes


def hash_payload(salt: bytes, payload: bytes) -> bytes:
    return sha256(salt + payload).digest()


def hash_envelope(envelope: Sequence[Any]) -> bytes:
    """`envelope` begins with the fields of `ENVELOPE`, in order."""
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
    row = f"({','.join([mark] * len(Record._fields))})"
    for start in range(0, len(records), ROWS_PER_STATEMENT):
        some = records[start : start + ROWS_PER_STATEMENT]
        values = ",".join([row] * len(some))
        statement = f"INSERT INTO records ({','.join(Record._fields)}) VALUES {values}"
        yield statement, tuple(chain.from_iterable(some))
