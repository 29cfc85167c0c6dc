"""The requests that ask for explanations."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from whyphi.client.encoding import (
    JsonRow,
    json_bytes,
    parquet_bytes,
    table_rows,
)
from whyphi.client.files import FilePath
from whyphi.client.options import given
from whyphi.client.steps import Call
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.explanations import RowTags
from whyphi.tables.columns import plain_value
from whyphi.tables.table import Table

_IDS = ("decision_id", "subject_id")


def row_call(model: str, row: JsonRow, options: Mapping[str, Any]) -> Call:
    return _json_call("/explain", {"model": model, "row": row, **given(options)})


def rows_call(model: str, rows: list[JsonRow], options: Mapping[str, Any]) -> Call:
    options = given(options)
    for key in RowTags.model_fields.keys() & options.keys():
        tags = _per_row(key, options[key])
        options[key] = tags if key == "expected_prediction" else list(map(_id, tags))
    return _json_call("/explain/batch", {"model": model, "rows": rows, **options})


def _id(tag: Any) -> Any:
    """Whole numbers turn into floats in a column that has gaps."""
    tag = plain_value(tag)
    return int(tag) if isinstance(tag, float) and tag.is_integer() else tag


def needs_json(options: Mapping[str, Any]) -> bool:
    """Whether an option has no place in the query that goes with a file."""
    options = given(options)
    is_inline = not isinstance(options.get("background", ""), str)
    return is_inline or "expected_prediction" in options or "derived_from" in options


def table_as_json_call(
    model: str, table: Table, features: Sequence[str], options: Mapping[str, Any]
) -> Call:
    """Leaves out the columns that the model doesn't take, as the server does for a file."""
    options = given(options)
    for key in _IDS:
        if (column := _id_column(key, options)) is not None:
            options[key] = table.labels(column)
            del options[f"{key}_column"]
    return rows_call(model, table_rows(table, features), options)


def parquet_call(model: str, table: Table, options: Mapping[str, Any]) -> Call:
    options, ids = given(options), {}
    for key in _IDS:
        if _id_column(key, options) is None and key in options:
            tags = _per_row(key, options.pop(key))
            if len(tags) != len(table):
                raise invalid_field(key, f"It has {len(tags)} entries for {len(table)} rows.")
            options[f"{key}_column"] = column = f"whyphi:{key}"
            ids[column] = tags
    return _file_call(model, parquet_bytes(table, ids), options)


def path_call(model: str, source: FilePath, options: Mapping[str, Any]) -> Call:
    if needs_json(options):
        raise invalid_field(
            "rows",
            "A file can't go with an inline background, `expected_prediction` or `derived_from`. "
            "Pass a DataFrame or a list of rows.",
        )
    path = Path(source)
    # A pipe can be read only once, and a request may be sent twice.
    return _file_call(model, path if path.is_file() else path.read_bytes(), given(options))


def _id_column(key: str, options: Mapping[str, Any]) -> str | None:
    column: str | None = options.get(f"{key}_column")
    if column is not None and key in options:
        raise invalid_field(key, f"Give this or `{key}_column`, not both.")
    return column


def _per_row(key: str, tags: Any) -> list[Any]:
    if isinstance(tags, str | Mapping) or not hasattr(tags, "__len__"):
        raise invalid_field(key, "In a batch this is a list, with an entry or None for each row.")
    return list(tags)


def _json_call(path: str, content: dict[str, Any]) -> Call:
    headers = _headers(content.pop("idempotency_key", None), "application/json")
    return Call("POST", path, headers=headers, body=json_bytes(content), repeatable=True)


def _file_call(model: str, body: bytes | Path, options: dict[str, Any]) -> Call:
    headers = _headers(options.pop("idempotency_key", None), "application/octet-stream")
    query = {"model": model, **options}
    return Call("POST", "/explain/batch", query, headers, body, repeatable=True)


def _headers(key: str | None, media_type: str) -> dict[str, str]:
    key = uuid.uuid4().hex if key is None else str(key)
    if not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise invalid_field("idempotency_key", "Use printable ASCII, with no outer spaces.")
    return {"Idempotency-Key": key, "Content-Type": media_type}
