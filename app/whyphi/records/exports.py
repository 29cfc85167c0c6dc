"""Found records as a flat table, with a batch's columns and a few more."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from whyphi.records.batches import SPECIMEN_ROW, as_result
from whyphi.schemas.flat import as_json_text, by_column, flatten, label_cells
from whyphi.tables.spelling import spell
from whyphi.tables.writing import Format, write_chunks

_NO_OUTPUT = {"scale": None, "unit": None}
_SPECIMEN_LABELS = {
    "model": {"name": "", "version": 0},
    "background": {"name": "", "description": "", "rows": 0, "summary": None},
    "output": _NO_OUTPUT,
    "unanswered_rows": 0,
    "skipped_lines": None,
}


def render_records(
    pages: Iterable[list[dict[str, Any]]], players: Sequence[str], format: Format, protected: bool
) -> Iterator[bytes]:
    """`players` are those of every version that a record may be of."""

    def table(records: list[dict[str, Any]], results: list[dict[str, Any]]) -> dict[str, Any]:
        columns = flatten(_SPECIMEN_LABELS, by_column(results, players), players)
        del columns["unanswered_rows"], columns["skipped_lines"]
        # Unlike a batch's rows, each record has labels of its own.
        labels = [label_cells({"output": _NO_OUTPUT, **record}) for record in records]
        columns |= {name: [each[name] for each in labels] for name in label_cells(_SPECIMEN_LABELS)}
        for key in ("id", "derived_from", "kind", "created_at"):
            columns[key] = [record.get(key) for record in records]
        # Models differ in the types of their classes, and in their features.
        columns["target"] = [None if each is None else spell(each) for each in columns["target"]]
        for key in ("values", "interactions", *(["protected"] if protected else [])):
            columns[key] = [as_json_text(record.get(key)) for record in records]
        return columns

    numbers = dict.fromkeys(players, 0.0)
    row = {**SPECIMEN_ROW, "phi": numbers, "sampling_error": numbers}
    chunks = (table(page, list(map(as_result, page))) for page in pages)
    return write_chunks(format, table([_SPECIMEN_LABELS], [row]), chunks)
