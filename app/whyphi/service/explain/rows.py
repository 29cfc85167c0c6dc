"""Reads the rows of a request, whether it has one, a JSON list or a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, BinaryIO

import numpy as np

from whyphi.records import search
from whyphi.records.issuing import Chunk
from whyphi.records.record import PayloadReader
from whyphi.registry.resolve import ResolvedRequest
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput, NotFound, invalid_field
from whyphi.schemas.explanations import (
    BatchRequest,
    ExpectedPrediction,
    ExplainRequest,
    FileBatchQuery,
    RowFacts,
)
from whyphi.schemas.keys import Caller
from whyphi.schemas.signature import Feature
from whyphi.schemas.validation import validate
from whyphi.service.core import Service
from whyphi.store.ids import timestamp
from whyphi.tables.files import read_chunks
from whyphi.tables.lines import SkipLog
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows
from whyphi.tables.spelling import fold_name, is_gap, spell
from whyphi.tables.table import Table

_FACT_KEYS = tuple(RowFacts.model_fields)


@dataclass
class FileBatch:
    query: FileBatchQuery
    file: BinaryIO
    skipped: SkipLog = field(default_factory=SkipLog)  # fills as the file is read


RequestBody = ExplainRequest | BatchRequest | FileBatch


def read_rows(body: RequestBody, resolved: ResolvedRequest, size: int) -> Iterator[Chunk]:
    """Yield the rows in chunks of `size`.

    A batch's bad rows keep their places, with their errors. A lone bad row is raised.
    """
    parser = resolved.engine.parser
    if isinstance(body, FileBatch):
        yield from _file_chunks(body, parser, resolved.plan.scale, size)
    elif isinstance(body, BatchRequest):
        for start in range(0, len(body.rows), size):
            yield _json_chunk(body, parser, slice(start, start + size))
    else:
        if (parsed := parser.parse([body.row])).errors:
            raise parsed.errors[0]
        asked: dict[str, Any] = {"row": body.row}
        for key in _FACT_KEYS:
            if (fact := getattr(body, key)) is not None:
                asked[key] = _as_data(fact)
        yield Chunk(parsed, [asked])


def inherit_ids(service: Service, caller: Caller, rows: Sequence[dict[str, Any]]) -> None:
    """File each row that re-examines a record under that record's decision and subject."""
    if not any("derived_from" in asked for asked in rows):
        return
    with service.database.read() as connection:
        reader = PayloadReader(connection)
        for asked in rows:
            if "derived_from" not in asked:
                continue
            try:
                parent = search.payload_of(search.find(connection, asked["derived_from"], caller))
            except NotFound as error:
                raise invalid_field("derived_from", error.detail) from error
            answer = reader.answer(asked["derived_from"], parent)
            for key in ("decision_id", "subject_id"):
                if answer[key] is not None:
                    asked.setdefault(key, answer[key])


def _json_chunk(batch: BatchRequest, parser: RowParser, span: slice) -> Chunk:
    rows = batch.rows[span]
    facts = {key: given[span] for key in _FACT_KEYS if (given := getattr(batch, key))}
    return Chunk(parser.parse(rows), _by_row(facts, len(rows)), rows)


def _file_chunks(batch: FileBatch, parser: RowParser, scale: Scale, size: int) -> Iterator[Chunk]:
    query = batch.query
    named = {"decision_id": query.decision_id_column, "subject_id": query.subject_id_column}
    columns = {key: column for key, column in named.items() if column is not None}
    _refuse_exposed_columns(query, parser)
    batch.file.seek(0)
    batch.skipped = SkipLog()
    is_empty = True
    for table in read_chunks(batch.file, parser.features, size, batch.skipped):
        is_empty = False
        ids = {key: table.labels(column) for key, column in columns.items()}
        parsed = _refuse_empty_rows(parser.parse_table(table, allow_extra=True), parser, ids)
        lines = {} if table.lines is None else {"line": table.lines}
        asked = _by_row({**ids, **lines}, len(table))
        errors = _add_decisions(asked, table, query) | _add_expected(asked, table, query, scale)
        yield Chunk(parsed._replace(errors=errors | parsed.errors), asked)
    if is_empty:
        raise invalid_field("body", "The file has no rows.")


def _refuse_exposed_columns(query: FileBatchQuery, parser: RowParser) -> None:
    shown = [
        *(feature.name for feature in parser.features),
        *(query.tag_columns or ()),
        *filter(None, (query.decision_id_column, query.subject_id_column)),
        *filter(None, (query.outcome_column, query.decided_at_column)),
        *filter(None, [query.expected_prediction_column]),
    ]
    for column in query.protected_columns or ():
        if fold_name(column) in map(fold_name, shown):
            message = (
                f"{column!r} is also a feature or in another option, so other roles can read it."
            )
            raise invalid_field("protected_columns", message)


def _add_decisions(
    asked: list[dict[str, Any]], table: Table, query: FileBatchQuery
) -> dict[int, InvalidInput]:
    """Give each row its outcome, time and tags from their columns. Returns the bad rows' errors."""
    named = {"outcome": query.outcome_column, "decided_at": query.decided_at_column}
    facts: dict[str, list[Any]] = {key: table.labels(name) for key, name in named.items() if name}
    if "outcome" in facts:
        facts["outcome"] = [cell and cell.lower() for cell in facts["outcome"]]
    for key, names in (("tags", query.tag_columns), ("protected", query.protected_columns)):
        if names:
            facts[key] = table.tags(names)
    errors = {}
    for row, given in enumerate(_by_row(facts, len(table)) if facts else ()):
        try:
            checked = validate(RowFacts, given)
        except InvalidInput as error:
            errors[row] = error
        else:
            asked[row] |= {key: _as_data(getattr(checked, key)) for key in given}
    return errors


def _add_expected(
    asked: list[dict[str, Any]], table: Table, query: FileBatchQuery, scale: Scale
) -> dict[int, InvalidInput]:
    """The same for the scores that the caller acted on. A row with an empty cell isn't checked."""
    if (name := query.expected_prediction_column) is None:
        return {}
    table.column(name)  # raises if there is none
    scores = RowParser([Feature(name=name)]).parse_table(table, allow_extra=True)
    terms: dict[str, Any] = {"scale": query.expected_prediction_scale or scale}
    if query.expected_prediction_tolerance is not None:
        terms["tolerance"] = query.expected_prediction_tolerance
    for row, value in enumerate(scores.rows.values[:, 0].tolist()):
        if row not in scores.errors and np.isfinite(value):
            asked[row]["expected_prediction"] = {"value": value, **terms}
    return scores.errors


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


def _by_row(facts: Mapping[str, Sequence[Any]], count: int) -> list[dict[str, Any]]:
    asked: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in facts.items():
        for row, value in zip(asked, values, strict=True):
            if value is not None:
                row[key] = _as_data(value)
    return asked


def _as_data(fact: Any) -> Any:
    """One of the `RowFacts` as it is recorded."""
    if isinstance(fact, datetime):
        return timestamp(fact)
    return vars(fact) if type(fact) is ExpectedPrediction else fact
