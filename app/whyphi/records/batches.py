"""A batch's answer, written from its rows a piece at a time, whether fresh or read back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any, Literal, cast

import numpy as np
import orjson
from sqlalchemy import select

from whyphi.explain.importance import Importance
from whyphi.records.erasure import ERASED_ROW
from whyphi.records.issuing import RequestMetadata, RowJSON
from whyphi.records.record import answer_text
from whyphi.records.recorder import RECORDS_PER_COMMIT
from whyphi.schemas.base import Label
from whyphi.schemas.explanations import Attribution
from whyphi.schemas.flat import flatten
from whyphi.shapley.pairs import count_pairs
from whyphi.store.database import Database
from whyphi.store.ids import created_at, row_id
from whyphi.store.tables import records
from whyphi.tables.spelling import spell
from whyphi.tables.writing import Format, write_chunks

BatchFormat = Literal["json", "kserve"] | Format

SPECIMEN_ROW = {
    **dict.fromkeys(("prediction", "probability", "base_value", "cutoff", "decision_score"), 0.0),
    **dict.fromkeys(("evaluations", "seed", "line", "decision_revision"), 0),
    **dict.fromkeys(("exact", "converged"), True),
}
"""Shows the type of each of a result's columns that is not text."""

_SPOOL_BYTES = 2**20
_ATTRIBUTION_KEYS = tuple(Attribution.model_fields)
_ERASED = cast(RowJSON, {"error": ERASED_ROW.problem().model_dump()})  # nothing else is left


def render_batch(
    metadata: RequestMetadata,
    pieces: Iterable[list[RowJSON]],
    format: BatchFormat,
    targets: Sequence[Label] = (),
    unanswered_rows: int = 0,
) -> Iterator[bytes]:
    """Rows leave as they are read. Parquet needs the model's `targets`, to know their type."""
    summary = _BatchSummary(metadata, unanswered_rows)
    if format not in ("json", "kserve"):
        yield from _as_table(summary, pieces, format, targets)
        return
    opening = b'{"results":[' if format == "json" else b'{"explanations":['
    with SpooledTemporaryFile(_SPOOL_BYTES) as predictions:
        for place, piece in enumerate(pieces):
            summary.add(piece)
            yield (b"," if place else opening) + orjson.dumps(list(map(as_result, piece)))[1:-1]
            if format == "kserve":
                predictions.write(b"," if place else b'],"predictions":[')
                predictions.write(orjson.dumps([each.get("prediction") for each in piece])[1:-1])
        predictions.seek(0)
        yield from iter(lambda: predictions.read(_SPOOL_BYTES), b"")
    yield b"]," + orjson.dumps(summary.labels())[1:]


def _as_table(
    summary: "_BatchSummary",
    pieces: Iterable[list[RowJSON]],
    format: Format,
    targets: Sequence[Label],
) -> Iterator[bytes]:
    labels, players = summary.labels(), summary.metadata.players
    numbers = dict.fromkeys(players, 0.0)
    n_pairs = min(summary.metadata.request.get("interactions") or 0, count_pairs(len(players)))
    pairs = {"pairs": [{"players": ("", ""), "value": 0.0, "sampling_error": 0.0}] * n_pairs}
    specimen = {**SPECIMEN_ROW, "phi": numbers, "sampling_error": numbers, "interactions": pairs}

    def chunks() -> Iterator[dict[str, list[Any]]]:
        for piece in pieces:
            yield flatten(labels, list(map(as_result, piece)), players, n_pairs)
            labels["skipped_lines"] = None  # only the first row has them

    columns = flatten(labels, [specimen], players, n_pairs) | {"target": list(targets)}
    return write_chunks(format, columns, chunks())


def read_pieces(database: Database, batch_id: str, rows: int) -> Iterator[list[RowJSON]]:
    """The same pieces as a fresh answer has, so that importance is summed to the same last bit."""
    for start in range(0, rows, RECORDS_PER_COMMIT):
        last = min(start + RECORDS_PER_COMMIT, rows) - 1
        within = records.c.id.between(row_id(batch_id, start), row_id(batch_id, last))
        with database.read() as connection:
            payloads = connection.scalars(
                select(records.c.payload).where(within).order_by("id")
            ).all()
        yield [orjson.loads(answer_text(payload)) if payload else _ERASED for payload in payloads]


def as_result(answer: RowJSON) -> dict[str, Any]:
    """A `RowResult` or a `RowFailure`."""
    if "error" in answer:
        return {key: answer.get(key) for key in ("error", "line", "decision_id", "subject_id")}
    result = {key: answer.get(key) for key in _ATTRIBUTION_KEYS}
    result.update(answer["explainer"], target=answer["output"]["target"], line=answer.get("line"))
    result["explainer"] = result.pop("type")
    result.setdefault("structure", None)
    return result


class _BatchSummary:
    """Gathers the `BatchLabels` that depend on the rows."""

    def __init__(self, metadata: RequestMetadata, unanswered_rows: int) -> None:
        self.metadata = metadata
        self._unanswered_rows = unanswered_rows
        self._importance: dict[Label | None, Importance] = {}
        self._exact = self._converged = True
        self._evaluations = 0
        self._structure: dict[str, str] = {}  # the label, once a row has one

    def add(self, piece: list[RowJSON]) -> None:
        by_target = defaultdict(list)
        for answer in piece:
            if "error" not in answer:
                by_target[answer["output"]["target"]].append(answer)
                self._exact &= answer["explainer"]["exact"]
                self._converged &= answer["explainer"]["converged"]
                self._evaluations += answer["explainer"]["evaluations"]
                if "structure" in answer["explainer"]:
                    self._structure = {"structure": answer["explainer"]["structure"]}
        for target, rows in by_target.items():
            importance = self._importance.setdefault(target, Importance(self.metadata.players))
            importance.add(np.array([list(row["phi"].values()) for row in rows]))
            for row in rows:
                if row["sampling_error"] is not None:
                    importance.add_error(np.array(list(row["sampling_error"].values())))

    def labels(self) -> dict[str, Any]:
        metadata = self.metadata
        means = {target: each.mean() for target, each in self._importance.items()}
        errors = {target: each.standard_error() for target, each in self._importance.items()}
        target = next(iter(means)) if len(means) == 1 else None
        several = [label for label in means if len(means) > 1 and label is not None]
        return {
            "id": metadata.id,
            "created_at": created_at(metadata.id),
            "model": metadata.model,
            "background": metadata.background,
            "output": {"scale": metadata.scale, "unit": metadata.unit, "target": target},
            "explainer": {
                "type": metadata.explainer,
                "exact": self._exact and bool(means),
                "evaluations": self._evaluations,
                "seed": metadata.request.get("seed"),
                "converged": self._converged,
                **self._structure,
            },
            "catalogue_revision": metadata.catalogue_revision,
            "importance": means.get(target),
            "importance_error": errors.get(target),
            "importance_by_target": {spell(label): means[label] for label in several} or None,
            "importance_error_by_target": {
                spell(label): errors[label] for label in several if errors[label]
            }
            or None,
            "skipped_lines": metadata.skipped_lines,
            "unanswered_rows": self._unanswered_rows,
        }
