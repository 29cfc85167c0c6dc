"""A batch's rows, from JSON or from a file, in the one form that the rest of the work takes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from whyphi.audit.issuing import Chunk
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.explanations import BatchRequest, FileBatchQuery, RowTags
from whyphi.tables.files import read_chunks
from whyphi.tables.lines import SkipLog
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows
from whyphi.tables.spelling import is_gap, spell


class FileBatch(NamedTuple):
    query: FileBatchQuery
    file: BinaryIO


def read_batch(
    batch: BatchRequest | FileBatch, parser: RowParser, size: int, skipped: SkipLog
) -> Iterator[Chunk]:
    """Chunks of `size` rows, but for the last. A file's other lines are added to `skipped`."""
    if isinstance(batch, FileBatch):
        return _file_chunks(batch, parser, size, skipped)
    return (
        _json_chunk(batch, parser, slice(start, start + size))
        for start in range(0, len(batch.rows), size)
    )


def _json_chunk(batch: BatchRequest, parser: RowParser, span: slice) -> Chunk:
    rows = batch.rows[span]
    tags = {key: given[span] for key in RowTags.model_fields if (given := getattr(batch, key))}
    if expected := tags.get("expected_prediction"):
        tags["expected_prediction"] = [each and vars(each) for each in expected]
    return Chunk(parser.parse(rows), _by_row(tags, len(rows)), rows)


def _file_chunks(
    batch: FileBatch, parser: RowParser, size: int, skipped: SkipLog
) -> Iterator[Chunk]:
    query = batch.query
    named = {"decision_id": query.decision_id_column, "subject_id": query.subject_id_column}
    columns = {key: column for key, column in named.items() if column is not None}
    batch.file.seek(0)
    is_empty = True
    for table in read_chunks(batch.file, parser.features, size, skipped):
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
