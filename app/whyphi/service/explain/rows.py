"""Reads the rows of a request, whether it has one, a JSON list or a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import orjson

from whyphi.records import search
from whyphi.records.issuing import Chunk
from whyphi.schemas.errors import InvalidInput, NotFound, invalid_field
from whyphi.schemas.explanations import BatchRequest, ExplainRequest, FileBatchQuery, RowTags
from whyphi.schemas.keys import Caller
from whyphi.service.core import Service
from whyphi.tables.files import read_chunks
from whyphi.tables.lines import SkipLog
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows
from whyphi.tables.spelling import is_gap, spell

_TAG_KEYS = tuple(RowTags.model_fields)


@dataclass
class FileBatch:
    query: FileBatchQuery
    file: BinaryIO
    skipped: SkipLog = field(default_factory=SkipLog)  # fills as the file is read


RequestBody = ExplainRequest | BatchRequest | FileBatch


def read_rows(body: RequestBody, parser: RowParser, size: int) -> Iterator[Chunk]:
    """Yield the rows in chunks of `size`.

    A batch's bad rows keep their places, with their errors. A lone bad row is raised.
    """
    if isinstance(body, FileBatch):
        yield from _file_chunks(body, parser, size)
    elif isinstance(body, BatchRequest):
        for start in range(0, len(body.rows), size):
            yield _json_chunk(body, parser, slice(start, start + size))
    else:
        if (parsed := parser.parse([body.row])).errors:
            raise parsed.errors[0]
        asked: dict[str, Any] = {"row": body.row}
        for key in _TAG_KEYS:
            if (tag := getattr(body, key)) is not None:
                asked[key] = vars(tag) if key == "expected_prediction" else tag
        yield Chunk(parsed, [asked])


def inherit_ids(service: Service, caller: Caller, rows: Sequence[dict[str, Any]]) -> None:
    """File each row that re-examines a record under that record's decision and subject."""
    if not any("derived_from" in asked for asked in rows):
        return
    with service.database.read() as connection:
        for asked in rows:
            if "derived_from" not in asked:
                continue
            try:
                parent = search.payload_of(search.find(connection, asked["derived_from"], caller))
            except NotFound as error:
                raise invalid_field("derived_from", error.detail) from error
            answer = orjson.loads(parent)["answer"]
            for key in ("decision_id", "subject_id"):
                if answer[key] is not None:
                    asked.setdefault(key, answer[key])


def _json_chunk(batch: BatchRequest, parser: RowParser, span: slice) -> Chunk:
    rows = batch.rows[span]
    tags = {key: given[span] for key in _TAG_KEYS if (given := getattr(batch, key))}
    if expected := tags.get("expected_prediction"):
        tags["expected_prediction"] = [each and vars(each) for each in expected]
    return Chunk(parser.parse(rows), _by_row(tags, len(rows)), rows)


def _file_chunks(batch: FileBatch, parser: RowParser, size: int) -> Iterator[Chunk]:
    query = batch.query
    named = {"decision_id": query.decision_id_column, "subject_id": query.subject_id_column}
    columns = {key: column for key, column in named.items() if column is not None}
    batch.file.seek(0)
    batch.skipped = SkipLog()
    is_empty = True
    for table in read_chunks(batch.file, parser.features, size, batch.skipped):
        is_empty = False
        ids = {key: table.labels(column) for key, column in columns.items()}
        parsed = _refuse_empty_rows(parser.parse_table(table, allow_extra=True), parser, ids)
        lines = {} if table.lines is None else {"line": table.lines}
        yield Chunk(parsed, _by_row({**ids, **lines}, len(table)))
    if is_empty:
        raise invalid_field("body", "The file has no rows.")


def _refuse_empty_rows(
    parsed: ParsedRows, parser: RowParser, ids: Mapping[str, Sequence[str | None]]
) -> ParsedRows:
    """A row of only gaps is a spacer or a row of units, unless an id shows that it is someone's."""
    values, unseen = parsed.rows
    is_missing = np.isnan(values)
    # Among labels, "-" is read as a label that the model hasn't seen.
    dashes = [-1 - place for place, label in enumerate(unseen) if is_gap(spell(label))]
    labelled = [place for place, each in enumerate(parser.features) if each.type != "number"]
    is_missing[:, labelled] |= np.isin(values[:, labelled], dashes)
    error = InvalidInput(
        "The row has no value for any feature, so it was not explained. If it is a real case, "
        "give it an id in `decision_id_column` or `subject_id_column`.",
        code="empty_row",
    )
    empty = {
        row: error
        for row in np.flatnonzero(is_missing.all(axis=1)).tolist()
        if all(is_gap(column[row] or "") for column in ids.values())
    }
    return parsed._replace(errors=empty | parsed.errors)


def _by_row(tags: Mapping[str, Sequence[Any]], count: int) -> list[dict[str, Any]]:
    asked: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in tags.items():
        for row, value in zip(asked, values, strict=True):
            if value is not None:
                row[key] = value
    return asked
