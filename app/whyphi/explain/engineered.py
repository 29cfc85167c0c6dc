"""The engineered rows, background and results of a model with `explain_after`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from whyphi.explain.background.rows import Background, background_of
from whyphi.explain.result import Explanations
from whyphi.models.model import Engineering
from whyphi.schemas.base import Cell, Label
from whyphi.schemas.errors import InvalidInput
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows, Rows, find_refused, to_cells

_ROWS_PER_CALL = 20_000


@dataclass
class EngineeredExplanations(Explanations):
    """A result that can also hold the rows that a step made of its raw `rows`."""

    engineered_rows: Rows | None = field(default=None, repr=False)


def fields_of(result: Explanations) -> dict[str, Any]:
    """The arguments that would make the same result."""
    own = fields(EngineeredExplanations)
    return {each.name: getattr(result, each.name, None) for each in own if each.init}


def with_raw_rows(result: Explanations, raw: Rows) -> EngineeredExplanations:
    """From the result for the engineered rows."""
    changes: dict[str, Any] = {"rows": raw, "engineered_rows": result.rows}
    return EngineeredExplanations(**fields_of(result) | changes)


def explained_rows(result: Explanations) -> Rows:
    """The rows of the columns of which players are formed."""
    return getattr(result, "engineered_rows", None) or result.rows


def explained_values(result: Explanations) -> list[list[Cell]]:
    return to_cells(explained_rows(result), result.signature.explained)


def provided_values(result: Explanations) -> list[list[Cell]]:
    """As `explained_values`, but a gap that a step has filled in is still a gap.

    A column stands for the raw feature whose name it has, with or without a step's `prefix__`.
    """
    signature, explained = result.signature, explained_values(result)
    if not signature.engineered:
        return explained
    places = {feature.name: place for place, feature in enumerate(signature.features)}
    sources = [
        places.get(column.name, places.get(column.name.rpartition("__")[2]))
        for column in signature.engineered
    ]
    return [
        [
            None if source is not None and raw[source] in (None, signature.missing) else cell
            for source, cell in zip(sources, cells, strict=True)
        ]
        for raw, cells in zip(result.values, explained, strict=True)
    ]


def engineered_values(result: Explanations) -> list[dict[str, Cell]] | None:
    """With `explain_after`, each row's engineered values by name."""
    names = [column.name for column in result.signature.engineered]
    return (
        [dict(zip(names, row, strict=True)) for row in explained_values(result)] if names else None
    )


def engineer(engineering: Engineering, rows: Rows, unseen: Sequence[Label] = ()) -> Rows:
    """The engineered rows. Labels in `unseen` keep their codes, so that rows can be mixed."""
    features, blocks = engineering.rest.signature.features, []
    for start in range(0, max(len(rows.values), 1), _ROWS_PER_CALL):
        block = engineering.transform(Rows(rows.values[start:][:_ROWS_PER_CALL], rows.unseen))
        if block.unseen and engineering.steps is None:  # portable steps make only numbers
            block = RowParser(features, unseen).parse(to_cells(block, features)).rows
            unseen = block.unseen
        blocks.append(block.values)
    return Rows(np.vstack(blocks), tuple(unseen))


def engineer_background(engineering: Engineering, raw: Background) -> Background:
    rows = engineer(engineering, raw.rows)
    return background_of(rows, raw.weights, engineering.rest.signature.features)


def engineer_request(
    engineering: Engineering, parsed: ParsedRows, raw: Background, engineered: Background
) -> ParsedRows:
    """A row that the first steps refuse gets an error, and costs only itself."""
    errors, unseen = dict(parsed.errors), engineered.rows.unseen
    rows = raw.stand_in(parsed.rows, errors)
    try:
        return ParsedRows(engineer(engineering, rows, unseen), errors)
    except InvalidInput:
        errors = find_refused(engineering.transform, rows) | errors
        return ParsedRows(engineer(engineering, raw.stand_in(rows, errors), unseen), errors)
