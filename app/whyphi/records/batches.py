"""A batch's answer, written from its rows a piece at a time, whether fresh or read back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from tempfile import SpooledTemporaryFile
from typing import Any, Literal

import msgspec
import numpy as np
import orjson
from sqlalchemy import select

from whyphi.explain.importance import Importance
from whyphi.records.erasure import ERASED_ROW
from whyphi.records.issuing import Issued, RequestMetadata
from whyphi.records.record import (
    FLOAT,
    JSON,
    RECORDS_PER_COMMIT,
    Packed,
    PayloadReader,
    by_name,
    is_packed,
    unpack,
)
from whyphi.records.search import is_row_of
from whyphi.schemas.base import Label
from whyphi.schemas.explanations import Attribution
from whyphi.schemas.flat import ROW_KEYS, by_column, flatten
from whyphi.shapley.pairs import count_pairs
from whyphi.store.database import Database
from whyphi.store.ids import created_at, row_id
from whyphi.store.tables import records
from whyphi.tables.spelling import spell
from whyphi.tables.writing import Format, write_chunks

Results = dict[str, Any]
"""Some rows' results as `flatten` takes them, with `phi` as a (players, rows) matrix."""

BatchFormat = Literal["json", "kserve"] | Format

SPECIMEN_ROW = {
    **dict.fromkeys(("prediction", "probability", "base_value", "cutoff", "decision_score"), 0.0),
    **dict.fromkeys(("evaluations", "seed", "line", "decision_revision"), 0),
    **dict.fromkeys(("exact", "converged"), True),
}
"""Shows the type of each of a result's columns that is not text."""

_SPOOL_BYTES = 2**20
_ATTRIBUTION_KEYS = tuple(Attribution.model_fields)
_FAILURE_KEYS = ("error", "line", "decision_id", "subject_id")
_ERASED = {"error": ERASED_ROW.problem().model_dump()}  # nothing else is left
# Far quicker to make and to write than a dict.
_RowResult = msgspec.defstruct("RowResult", ROW_KEYS, gc=False)


def render_batch(
    metadata: RequestMetadata,
    pieces: Iterable[Results],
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
            yield (b"," if place else opening) + _as_json(piece, metadata.players)[1:-1]
            if format == "kserve":
                predictions.write(b"," if place else b'],"predictions":[')
                predictions.write(orjson.dumps(piece["prediction"])[1:-1])
        predictions.seek(0)
        yield from iter(lambda: predictions.read(_SPOOL_BYTES), b"")
    yield b"]," + orjson.dumps(summary.labels())[1:]


def _as_json(piece: Results, players: Sequence[str]) -> bytes:
    phi = map(_object_of(tuple(players)), *piece["phi"].tolist())
    rows: list[Any] = [*map(_RowResult, *(phi if key == "phi" else piece[key] for key in ROW_KEYS))]
    for place in _failed(piece):
        rows[place] = {key: piece[key][place] for key in _FAILURE_KEYS}
    return msgspec.json.encode(rows)


@lru_cache(maxsize=64)
def _object_of(keys: tuple[str, ...]) -> Callable[..., Any]:
    """A function from a value for each key to what msgspec writes as their JSON object."""
    names = {f"_{place}": key for place, key in enumerate(keys)}
    try:
        return msgspec.defstruct("Object", names, rename=names, gc=False)
    except ValueError:  # a struct's keys can't have a character that JSON escapes
        return lambda *values: dict(zip(keys, values, strict=True))


def _failed(piece: Results) -> list[int]:
    return [*compress(count(), piece["error"])]


def _as_table(
    summary: "_BatchSummary",
    pieces: Iterable[Results],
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
            yield flatten(labels, piece, players, n_pairs)
            labels["skipped_lines"] = None  # only the first row has them

    columns = flatten(labels, by_column([specimen], players), players, n_pairs)
    return write_chunks(format, columns | {"target": list(targets)}, chunks())


def results_of(issued: Issued) -> Results:
    """The results of packed rows. `as_result` gives the same of one row's answer."""
    shared, ids, rows = issued
    stored = zip(*map(msgspec.structs.astuple, rows), strict=True)
    columns: Results = dict(zip(Packed.__struct_fields__, map(list, stored), strict=True))
    moment, gap = created_at(ids[0]), np.full(len(shared.players), np.nan, FLOAT).tobytes()
    phi = np.frombuffer(b"".join([each or gap for each in columns["phi"]]), FLOAT)
    columns |= {
        "id": [*ids],
        "explainer": columns["method"],
        "phi": phi.reshape(len(rows), -1).T,
        "sampling_error": [e and by_name(shared.players, e) for e in columns["sampling_error"]],
        "engineered": [each and by_name(shared.engineered, each) for each in columns["engineered"]],
        "interactions": [
            None if each is None else {"index": "SII", "pairs": each} for each in columns["pairs"]
        ],
        "warnings": [each or () for each in columns["warnings"]],
        "tags": [each or {} for each in columns["tags"]],
        "decided_at": [each or moment for each in columns["decided_at"]],
    }
    for key in ("cutoff", "decision_output", "decision_revision"):
        columns[key] = [getattr(shared, key)] * len(rows)
    for place in _failed(columns):
        columns["error"][place] = {**columns["error"][place], "record_id": ids[place]}
        for key in set(ROW_KEYS) - {"phi", *_FAILURE_KEYS}:
            columns[key][place] = None
    return columns


def read_pieces(database: Database, metadata: RequestMetadata, rows: int) -> Iterator[Results]:
    """The same pieces as a fresh answer has, so that importance is summed to the same last bit."""
    for start in range(0, rows, RECORDS_PER_COMMIT):
        within = is_row_of(metadata.id, start, min(start + RECORDS_PER_COMMIT, rows))
        with database.read() as connection:
            wanted = select(records.c.id, records.c.payload).where(within).order_by("id")
            stored = connection.execute(wanted).all()
            piece = _stored_results(PayloadReader(connection), stored, metadata.players)
        yield piece


def _stored_results(
    reader: PayloadReader, stored: Sequence[Any], players: Sequence[str]
) -> Results:
    ids, payloads = zip(*stored, strict=True)
    if all(payloads) and all(map(is_packed, payloads)):
        rows = [*map(unpack, payloads)]
        return results_of(Issued(reader.shared(rows[0].shared), [*ids], rows))
    answers = [reader.answer(*each) if each.payload else _ERASED for each in stored]
    columns = by_column([*map(as_result, answers)], players)
    return columns | {"phi": np.array(columns["phi"], float)}


def read_answer(database: Database, request_id: str) -> JSON:
    """The answer of a request that recorded its one row."""
    record_id = row_id(request_id, 0)
    with database.read() as connection:
        payload = connection.scalar(select(records.c.payload).filter_by(id=record_id))
        return PayloadReader(connection).answer(record_id, payload) if payload else _ERASED


def as_result(answer: JSON) -> JSON:
    """A `RowResult` or a `RowFailure`."""
    if "error" in answer:
        return {key: answer.get(key) for key in _FAILURE_KEYS}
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

    def add(self, piece: Results) -> None:
        self._exact &= False not in piece["exact"]
        self._converged &= False not in piece["converged"]
        self._evaluations += sum(filter(None, piece["evaluations"]))
        if structure := next(filter(None, reversed(piece["structure"])), None):
            self._structure = {"structure": structure}
        by_target = defaultdict(list)
        for place, (target, error) in enumerate(zip(piece["target"], piece["error"], strict=True)):
            if not error:
                by_target[target].append(place)
        for target, places in by_target.items():
            importance = self._importance.setdefault(target, Importance(self.metadata.players))
            importance.add(np.ascontiguousarray(piece["phi"].T[places]))
            for errors in filter(None, map(piece["sampling_error"].__getitem__, places)):
                importance.add_error(np.array([*errors.values()]))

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
