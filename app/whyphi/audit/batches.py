"""A batch's answer, written from its rows a piece at a time, whether fresh or read back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, Literal, cast

import numpy as np
import orjson
from sqlalchemy import select

from whyphi.audit.erasure import ERASED_ROW
from whyphi.audit.issuing import Heading, Issued
from whyphi.audit.recorder import RECORDS_PER_COMMIT
from whyphi.explain.importance import Importance
from whyphi.schemas.base import Label
from whyphi.schemas.explanations import Attribution
from whyphi.schemas.flat import flatten
from whyphi.store.database import Database
from whyphi.store.ids import created_at, row_id
from whyphi.store.tables import records
from whyphi.tables.spelling import spell
from whyphi.tables.writing import Format, TableWriter

BatchFormat = Literal["json"] | Format

_SPOOL_BYTES = 8 * 2**20
_ATTRIBUTION_KEYS = tuple(Attribution.model_fields)
_ERASED = {"error": ERASED_ROW.problem().model_dump()}


def render_batch(
    heading: Heading, pieces: Iterable[list[Issued]], format: BatchFormat
) -> Iterator[bytes]:
    """Each piece leaves as soon as it is read, except in Parquet, which is written at the end."""
    tally = _Tally(heading)
    if format == "json":
        separator = b'{"results":['
        for piece in pieces:
            tally.add(piece)
            yield separator + orjson.dumps(list(map(_result, piece)))[1:-1]
            separator = b","
        yield b"]," + orjson.dumps(tally.labels())[1:]
        return
    with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        file = cast(BinaryIO, spool)
        with TableWriter(file, format) as writer:
            for piece in pieces:
                writer.write(flatten(tally.labels(), list(map(_result, piece)), heading.players))
                yield from _drain(file)
        yield from _drain(file)


def _drain(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    yield from iter(lambda: file.read(_SPOOL_BYTES), b"")
    file.seek(0)
    file.truncate()


def read_pieces(database: Database, batch_id: str, rows: int) -> Iterator[list[Issued]]:
    for start in range(0, rows, RECORDS_PER_COMMIT):
        last = min(start + RECORDS_PER_COMMIT, rows) - 1
        within = records.c.id.between(row_id(batch_id, start), row_id(batch_id, last))
        with database.read() as connection:
            payloads = connection.scalars(select(records.c.payload).where(within).order_by("id"))
            piece = [
                orjson.loads(payload)["answer"] if payload else _ERASED for payload in payloads
            ]
        yield piece


def _result(issued: Issued) -> dict[str, Any]:
    """A `RowResult` or a `RowFailure`."""
    if "error" in issued:
        return {key: issued.get(key) for key in ("error", "decision_id", "subject_id")}
    result = {key: issued[key] for key in _ATTRIBUTION_KEYS}
    result.update(issued["explainer"], target=issued["output"]["target"])
    result["explainer"] = result.pop("type")
    return result


class _Tally:
    """Gathers the `BatchLabels` that depend on the rows."""

    def __init__(self, heading: Heading) -> None:
        self._heading = heading
        self._importance: dict[Label | None, Importance] = {}
        self._exact = self._converged = True
        self._evaluations = 0

    def add(self, piece: list[Issued]) -> None:
        by_target = defaultdict(list)
        for issued in piece:
            if "error" not in issued:
                by_target[issued["output"]["target"]].append(issued)
                self._exact &= issued["explainer"]["exact"]
                self._converged &= issued["explainer"]["converged"]
                self._evaluations += issued["explainer"]["evaluations"]
        for target, rows in by_target.items():
            importance = self._importance.setdefault(target, Importance(self._heading.players))
            importance.add(np.array([list(row["phi"].values()) for row in rows]))
            for row in rows:
                if row["sampling_error"] is not None:
                    importance.add_error(np.array(list(row["sampling_error"].values())))

    def labels(self) -> dict[str, Any]:
        heading = self._heading
        means = {target: each.mean() for target, each in self._importance.items()}
        errors = {target: each.standard_error() for target, each in self._importance.items()}
        target = next(iter(means)) if len(means) == 1 else None
        several = [label for label in means if len(means) > 1 and label is not None]
        return {
            "id": heading.id,
            "created_at": created_at(heading.id),
            "model": heading.model,
            "background": heading.background,
            "output": {"scale": heading.scale, "unit": heading.unit, "target": target},
            "explainer": {
                "type": heading.explainer,
                "exact": self._exact and bool(means),
                "evaluations": self._evaluations,
                "seed": heading.request.get("seed"),
                "converged": self._converged,
            },
            "catalogue_revision": heading.catalogue_revision,
            "importance": means.get(target),
            "importance_error": errors.get(target),
            "importance_by_target": {spell(label): means[label] for label in several} or None,
            "importance_error_by_target": {
                spell(label): errors[label] for label in several if errors[label]
            }
            or None,
        }
