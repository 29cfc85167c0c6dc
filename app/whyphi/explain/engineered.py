"""Turns raw rows and backgrounds into engineered ones, for a model with `explain_after`."""

from collections.abc import Sequence

import numpy as np

from whyphi.explain.background.rows import Background, background_of
from whyphi.models.model import Engineering
from whyphi.schemas.base import Label
from whyphi.schemas.errors import InvalidInput
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import ParsedRows, Rows, find_refused, to_cells

_ROWS_PER_CALL = 20_000


def engineer(engineering: Engineering, rows: Rows, unseen: Sequence[Label] = ()) -> Rows:
    """Return the engineered rows. Labels in `unseen` keep their codes, so rows can be mixed."""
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
    """Engineer a request's rows. One that the steps refuse gets an error, and the rest go on."""
    errors, unseen = dict(parsed.errors), engineered.rows.unseen
    rows = raw.stand_in(parsed.rows, errors)
    try:
        return ParsedRows(engineer(engineering, rows, unseen), errors)
    except InvalidInput:
        errors = find_refused(engineering.transform, rows) | errors
        return ParsedRows(engineer(engineering, raw.stand_in(rows, errors), unseen), errors)
