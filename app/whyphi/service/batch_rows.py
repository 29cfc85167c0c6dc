"""A batch's rows, from JSON or from a file, in the one form that the rest of the work takes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from whyphi.audit.issuing import Chunk
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.explanations import BatchRequest, FileBatchQuery, RowTags
from whyphi.tables.files import read_chunks
from whyphi.tables.parser import RowParser


class FileBatch(NamedTuple):
    query: FileBatchQuery
    file: BinaryIO


def read_batch(batch: BatchRequest | FileBatch, parser: RowParser, size: int) -> Iterator[Chunk]:
    """Chunks of `size` rows, but for the last."""
    if isinstance(batch, FileBatch):
        return _file_chunks(batch, parser, size)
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


def _file_chunks(batch: FileBatch, parser: RowParser, size: int) -> Iterator[Chunk]:
    query = batch.query
    named = {"decision_id": query.decision_id_column, "subject_id": query.subject_id_column}
    columns = {key: column for key, column in named.items() if column is not None}
    batch.file.seek(0)
    is_empty = True
    for table in read_chunks(batch.file, parser.features, size):
        is_empty = False
        tags = {key: table.labels(column) for key, column in columns.items()}
        yield Chunk(parser.parse_table(table, allow_extra=True), _by_row(tags, len(table)))
    if is_empty:
        raise invalid_field("body", "The file has no rows.")


def _by_row(tags: Mapping[str, Sequence[Any]], count: int) -> list[dict[str, Any]]:
    asked: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in tags.items():
        for row, value in zip(asked, values, strict=True):
            if value is not None:
                row[key] = value
    return asked
