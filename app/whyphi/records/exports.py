"""Found records as a flat table, with a batch's columns and a few more."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson

from whyphi.records.batches import SPECIMEN_ROW, as_result
from whyphi.schemas.flat import as_json_text, by_column, flatten
from whyphi.tables.spelling import spell
from whyphi.tables.writing import Format, write_chunks

_NO_OUTPUT = {"scale": None, "unit": None}
_SPECIMEN_LABELS = {
    "model": {"name": "", "version": 0},
    "background": {"name": "", "description": "", "rows": 0, "summary": None},
    "output": _NO_OUTPUT,
}


def render_records(
    pages: Iterable[list[dict[str, Any]]], players: Sequence[str], format: Format, protected: bool
) -> Iterator[bytes]:
    """`players` are those of every version that a record may be of."""

    def line(record: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
        labels = {"output": _NO_OUTPUT, **record, "unanswered_rows": 0, "skipped_lines": None}
        columns = flatten(labels, by_column([result], players), players)
        cells = {name: cell for name, [cell] in columns.items()}
        del cells["unanswered_rows"], cells["skipped_lines"]
        cells |= {key: record.get(key) for key in ("id", "derived_from", "kind", "created_at")}
        # Models differ in the types of their classes, and in their features.
        cells["target"] = None if cells["target"] is None else spell(cells["target"])
        cells["values"] = orjson.dumps(record["values"]).decode() if "values" in record else None
        cells["interactions"] = as_json_text(record.get("interactions"))
        if protected:
            cells["protected"] = as_json_text(record.get("protected"))
        return cells

    numbers = dict.fromkeys(players, 0.0)
    specimen = line(_SPECIMEN_LABELS, {**SPECIMEN_ROW, "phi": numbers, "sampling_error": numbers})

    def chunks() -> Iterator[dict[str, list[Any]]]:
        for page in pages:
            lines = [line(record, as_result(record)) for record in page]
            yield {name: [each[name] for each in lines] for name in specimen}

    return write_chunks(format, {name: [cell] for name, cell in specimen.items()}, chunks())
