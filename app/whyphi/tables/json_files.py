"""JSON and JSON Lines files, in the shapes that people and pandas write."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TextIO

from whyphi.schemas.errors import InvalidInput, TooLarge
from whyphi.schemas.signature import Feature
from whyphi.tables.lines import MAX_LINE, SkipLog, bounded_lines
from whyphi.tables.raw import Table, from_lists, from_mappings, keys_of, refuse_repeats
from whyphi.tables.spelling import quote

MAX_DOCUMENT = 128_000_000
"""The most characters of one JSON document, which can't be read in parts."""

_MAX_CONTAINERS = 4_000_000
_HEAD_ROWS = 1000
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SHAPES = "Write a list of rows, each an object of values by name or a list of values."


def read_json(
    text: TextIO, features: Sequence[Feature], rows_per_chunk: int, skipped: SkipLog
) -> Iterator[Table]:
    lines: list[int] = []  # of the rows that are read but not yet in a table
    names = [feature.name for feature in features]
    if _has_a_row_per_line(text):
        records = _lines(text, lines, skipped)
    else:
        records = iter(_document(text, names))
    head = list(islice(records, _HEAD_ROWS))
    records = chain(head, records)
    keys = keys_of(head)
    by_name = bool(head) and isinstance(head[0], dict)
    if head and not isinstance(head[0], dict | list):
        raise InvalidInput(f"The JSON file is not a table. {_SHAPES}", code="invalid_file")
    width = len(head[0]) if head else 0
    start = 0
    while True:
        chunk = islice(records, rows_per_chunk)
        table = from_mappings(chunk, keys, start) if by_name else from_lists(chunk, width, start)
        yield replace(table, lines=lines[: len(table)] or None)
        del lines[: len(table)]
        start += len(table)
        if len(table) < rows_per_chunk:
            return


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidInput(f"an object repeats the key {quote(key)}")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def _decode(text: str, line: int | None = None) -> Any:
    try:
        decoded = _DECODER.decode(text)
        if _SURROGATE.search(text):
            json.dumps(decoded, ensure_ascii=False).encode()
        return decoded
    except UnicodeEncodeError:
        cause = "it has half of a surrogate pair, which is not valid Unicode text"
    except json.JSONDecodeError as error:
        line, cause = line or error.lineno, f"{error.msg.lower()}, at column {error.colno}"
    except InvalidInput as error:
        cause = error.detail
    except ValueError:
        cause = "a number has thousands of digits"
    except RecursionError:
        cause = "it is nested too deeply"
    where = f"Line {line} of the JSON file" if line else "The JSON file"
    raise InvalidInput(f"{where} can't be read: {cause}.", code="invalid_file")


def _has_a_row_per_line(text: TextIO) -> bool:
    """Whether the first line is whole JSON, and either more follows or it is a single row."""
    start = text.tell()
    filled = (line for line in iter(lambda: text.readline(MAX_LINE), "") if line.strip())
    first, *others = islice(filled, 2)
    text.seek(start)
    if not others and first.count("[") + first.count("{") > 1:
        return False
    try:
        return bool(json.loads(first) or others)
    except (ValueError, RecursionError):
        return False


def _lines(text: TextIO, numbers: list[int], skipped: SkipLog) -> Iterator[Any]:
    """Adds each row's line to `numbers`."""
    for number, line in enumerate(bounded_lines(text), 1):
        if line.strip():
            numbers.append(number)
            yield _decode(line, number)
        else:
            skipped.add(number, number, "blank")


def _document(text: TextIO, names: Sequence[str]) -> list[Any]:
    content = text.read(MAX_DOCUMENT + 1)
    if len(content) > MAX_DOCUMENT or content.count("[") + content.count("{") > _MAX_CONTAINERS:
        raise TooLarge(
            f"The JSON file has more than {MAX_DOCUMENT:,} characters, or {_MAX_CONTAINERS:,} "
            "lists and objects. Use JSON Lines or Parquet."
        )
    document = _decode(content)
    if isinstance(document, dict):
        return _records(document, names)
    return [document] if document and not isinstance(document[0], dict | list) else document


def _records(document: dict[str, Any], names: Sequence[str]) -> list[Any]:
    """The rows of a document that is an object."""
    values = list(document.values())
    if not any(isinstance(value, dict | list) for value in values):
        return [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return _named(document["columns"], document["data"])
    if all(isinstance(value, dict) for value in values):
        return _from_nested(document, names)
    tables = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict | list)]
    if len(tables) == 1 and not any(name in document for name in names):
        return tables[0]
    if not tables and all(isinstance(value, list) for value in values):
        if len(set(map(len, values))) > 1:
            raise InvalidInput("The JSON file's columns differ in length.", code="invalid_file")
        return _named(list(document), list(map(list, zip(*values, strict=True))))
    if any(name in document for name in names):
        return [document]
    raise InvalidInput(f"The JSON file is not a table. {_SHAPES}", code="invalid_file")


def _named(columns: list[Any], rows: list[Any]) -> list[Any]:
    names = [str(column) for column in columns]
    refuse_repeats(names)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise InvalidInput(f"Row {number} is not a list of {len(names)} values.")
    return [dict(zip(names, row, strict=True)) for row in rows]


def _from_nested(document: dict[str, dict[str, Any]], names: Sequence[str]) -> list[Any]:
    """pandas writes columns of rows by default, and rows of columns on request."""
    inner = next(iter(document.values()))
    by_column = any(name in document for name in names) or all(map(str.isdecimal, inner))
    by_row = any(name in inner for name in names) or all(map(str.isdecimal, document))
    if by_row == by_column:
        raise InvalidInput(
            f"The JSON file's objects could be rows or columns. {_SHAPES}", code="invalid_file"
        )
    if by_row:
        return list(document.values())
    if any(column.keys() != inner.keys() for column in document.values()):
        raise InvalidInput("The JSON file's columns have different rows.", code="invalid_file")
    return [{name: column[key] for name, column in document.items()} for key in inner]
