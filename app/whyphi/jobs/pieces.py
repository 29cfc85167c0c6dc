"""A job's rows are stored in pieces, so that neither a process nor a transaction holds them all."""

from collections.abc import Collection
from typing import Any, NamedTuple, cast

import numpy as np
import orjson

from whyphi.records.erasure import ERASED_ROW
from whyphi.records.issuing import Chunk
from whyphi.records.record import IdHasher, dump_with_rows
from whyphi.schemas.errors import InvalidInput, Problem, from_problem
from whyphi.tables.rows import ParsedRows, Rows

ROWS_PER_PIECE = 2000
LINK_BYTES = 16


class Piece(NamedTuple):
    chunk: Chunk
    # The rows that are enumerated in several blocks, each with its count of hybrids for each plan.
    splits: dict[int, list[int]]
    grain: int  # the hybrids that are summed as one term, however many terms a block takes
    label_columns: list[int]  # the features whose negative values point into `unseen`
    shared_labels: int  # how many of `unseen` are the background's

    @property
    def size(self) -> int:
        return len(self.chunk.asked)

    def to_bytes(self) -> bytes:
        (rows, errors), asked, as_sent = self.chunk
        header = {
            **self._asdict(),
            "chunk": [asked, as_sent, rows.unseen],
            "splits": list(self.splits.items()),
            "errors": [(row, error.problem().model_dump()) for row, error in errors.items()],
        }
        return dump_with_rows(header) + b"\n" + rows.values.astype("<f8").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Piece":
        text, _, numbers = data.partition(b"\n")
        header = orjson.loads(text)
        asked, as_sent, unseen = header.pop("chunk")
        values = np.frombuffer(numbers, "<f8").astype(np.float64).reshape(len(asked), -1)
        errors = {row: as_row_error(problem) for row, problem in header.pop("errors")}
        chunk = Chunk(ParsedRows(Rows(values, tuple(unseen)), errors), asked, as_sent)
        return cls(chunk, dict(header.pop("splits")), **header)

    def cut(self, start: int, stop: int) -> Chunk:
        (rows, errors), asked, as_sent = self.chunk
        within = {row - start: errors[row] for row in range(start, stop) if row in errors}
        parsed = ParsedRows(Rows(rows.values[start:stop].copy(), rows.unseen), within)
        return Chunk(parsed, asked[start:stop], as_sent and as_sent[start:stop])

    def without(self, erased: Collection[int]) -> "Piece":
        """The piece with these rows blanked. They keep their places, as errors."""
        (rows, errors), asked, as_sent = self.chunk
        errors = errors | dict.fromkeys(erased, cast(InvalidInput, ERASED_ROW))
        values = rows.values.copy()
        values[list(errors)] = 0
        left = Rows(values, rows.unseen).with_only_used_labels(
            self.label_columns, self.shared_labels
        )
        chunk = Chunk(
            ParsedRows(left, errors),
            [{} if row in erased else each for row, each in enumerate(asked)],
            as_sent and [None if row in erased else each for row, each in enumerate(as_sent)],
        )
        splits = {row: counts for row, counts in self.splits.items() if row not in erased}
        return self._replace(chunk=chunk, splits=splits)

    def links(self, hasher: IdHasher) -> bytes:
        """Hashes of the ids in these rows, so that erasure can skip a piece without reading it."""
        return b"".join({link for asked in self.chunk.asked for link in links_of(asked, hasher)})


def links_of(asked: dict[str, Any], hasher: IdHasher) -> set[bytes]:
    """The keyed hashes of a row's subject, its decision, and the record that it derives from."""
    links = {
        hasher.subject(asked.get("subject_id")),
        hasher.decision(asked.get("decision_id")),
        hasher(b"record", asked.get("derived_from")),
    }
    return {link for link in links if link is not None}


def as_row_error(problem: dict[str, Any]) -> InvalidInput:
    return cast(InvalidInput, from_problem(Problem(**problem)))
