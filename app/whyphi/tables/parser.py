"""Users' rows become typed `Rows`. A bad row costs only itself."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np

from whyphi.schemas.base import Cell, Label
from whyphi.schemas.errors import FieldError, InvalidInput
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats
from whyphi.tables.columns import ABSENT, Column, plain_value
from whyphi.tables.fields import LARGEST, Fault, Faults, FieldReader, Reading
from whyphi.tables.rows import ParsedRows, Rows, to_cells
from whyphi.tables.spelling import quote
from whyphi.tables.table import (
    Table,
    as_plain_rows,
    as_records,
    as_table,
    by_label,
    column_name,
    is_pandas,
)

MAX_FAULTS = 200
"""The most bad fields that one error lists."""

# Up to this many rows of a DataFrame, reading row by row beats reading column by column.
_FEW_ROWS = 32
# Up to this many cells, fetching each beats converting columns of categories or Arrow strings.
_FEW_CELLS = 32


class RowParser:
    """Built once for a model and a background, and safe to share between threads."""

    def __init__(self, features: Sequence[Feature], unseen: Sequence[Label] = ()) -> None:
        self.features = tuple(features)
        self.unseen = tuple(unseen)
        self._known = {label: place for place, label in enumerate(self.unseen)}
        self._names = [feature.name for feature in features]
        self._name_set = frozenset(self._names)
        self._readers = [FieldReader(feature) for feature in features]
        self._lookups = [
            (place, {**reader.codes, None: None})
            for place, reader in enumerate(self._readers)
            if not reader.is_number
        ]
        self._required = [place for place, f in enumerate(features) if not f.accepts_missing]
        self._largest = min((reader.largest for reader in self._readers), default=LARGEST)
        self._layout = f"{len(features)}d"

    def parse(self, records: Sequence[Any]) -> ParsedRows:
        """Parse JSON rows, each a dict by feature name or a list in the model's order."""
        return self._parse_records(records, strict=True)

    def parse_table(self, table: Table, *, allow_extra: bool = False) -> ParsedRows:
        """Raises if a column is missing or ambiguous, or is extra and that isn't allowed."""
        rows, faults = self._read_table(table, allow_extra)
        by_row: dict[int, list[Fault]] = defaultdict(list)
        for column in faults:
            for row, code in zip(column.rows.tolist(), column.codes.tolist(), strict=True):
                by_row[row].append(column.distinct[code])
        # Rows with the same faults share an error, since a bad column makes a million of them.
        keys = {row: tuple(by_row[row]) for row in sorted(by_row)}
        errors = {key: _error(key) for key in set(keys.values())}
        return ParsedRows(rows, {row: errors[key] for row, key in keys.items()})

    def parse_whole(self, table: Table) -> Rows:
        """For a table that is of no use in part: raises at its first bad row. Extra is allowed."""
        rows, faults = self._read_table(table, allow_extra=True)
        if not faults:
            return rows
        first = min(int(column.rows[0]) for column in faults)
        count = len(np.unique(np.concatenate([column.rows for column in faults])))
        place = f"Row {first + 1}" + (f" (the first of {count:,} bad rows)" if count > 1 else "")
        line = f" It is on line {table.lines[first]}." if table.lines else ""
        found = [one.distinct[int(one.codes[0])] for one in faults if one.rows[0] == first]
        raise _error(found, f"{place}, column ", line)

    def parse_any(self, obj: Any) -> ParsedRows:
        """Whatever `as_table` takes. NaN is a missing value here, as it is in numpy and pandas."""
        if type(obj) is dict:
            return self._parse_records([obj], strict=False)
        if type(obj) is not np.ndarray or obj.dtype.kind not in "fiub":
            obj = as_plain_rows(obj, self.features)
        if type(obj) is np.ndarray:
            parsed = self._parse_matrix(obj[None] if obj.ndim == 1 else obj)
        elif is_pandas(obj, "DataFrame"):
            parsed = self._parse_frame(obj)
        elif isinstance(obj, Table | np.ndarray | str | PathLike):
            parsed = None
        else:
            parsed = self._parse_records(as_records(obj), strict=False)
        return parsed or self.parse_table(as_table(obj, self.features, is_batch=True))

    def extra_columns(self, table: Table) -> tuple[str, ...]:
        """The table's columns that the model doesn't take."""
        used = {table.find(name, self._name_set) for name in self._names}
        return tuple(name for name in table.columns or () if name not in used)

    def cells(self, rows: Rows) -> list[list[Cell]]:
        return to_cells(rows, self.features)

    def _parse_records(self, records: Sequence[Any], *, strict: bool) -> ParsedRows:
        packed = bytearray()
        errors = {}
        reading = None
        for place, record in enumerate(records):
            numbers = self._ordinary_row(record)
            if numbers is None:
                reading = reading or Reading(self._known, strict=strict)
                numbers = [reader.filler for reader in self._readers]
                found = self._fill_row(numbers, record, reading)
                if faults := list(islice(found, MAX_FAULTS)):
                    errors[place] = _error(faults)
            packed += struct.pack(self._layout, *numbers)
        values = np.ndarray((len(records), len(self._names)), np.float64, packed)
        return ParsedRows(self._rows(values, reading), errors)

    def _ordinary_row(self, record: Any) -> list[Any] | None:
        """A row of numbers, known categories and allowed gaps; None for any other."""
        try:
            if len(record) != len(self._names):
                return None
            if type(record) is dict:
                cells = [record[name] for name in self._names]
            elif type(record) is list:
                cells = record.copy()
            else:
                return None
            for place, codes in self._lookups:
                cells[place] = codes[cells[place]]
            # One call finds text, NaN, infinity and huge numbers alike.
            try:
                return cells if math.hypot(*cells) <= self._largest else None
            except TypeError:
                if not math.hypot(*[cell for cell in cells if cell is not None]) <= self._largest:
                    return None
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return None
        if None in [cells[place] for place in self._required]:
            return None
        return [math.nan if cell is None else cell for cell in cells]

    def _fill_row(self, numbers: list[float], record: Any, reading: Reading) -> Iterator[Fault]:
        """Writes the good cells into `numbers`, and yields the faults."""
        record = by_label(record, self._names)
        if isinstance(record, Mapping):
            if not reading.strict:  # a frame's labels may be integers, and a feature's name is text
                record = {column_name(name): cell for name, cell in record.items()}
            yield from self._unknown_names(record, reading)
            record = [record.get(name, ABSENT) for name in self._names]
        elif not isinstance(record, list | tuple):
            yield Fault("invalid_value", "row", "Expected values by feature name, or a list.")
            return
        elif len(record) != len(self._names):
            yield self._wrong_width("row", len(record), "values")
            return
        for place, (reader, cell) in enumerate(zip(self._readers, record, strict=True)):
            as_it_is = reading.strict and type(cell) is float  # JSON's gap is null, not NaN
            result = reader.read(cell if as_it_is else plain_value(cell), reading)
            if isinstance(result, Fault):
                yield result
            else:
                numbers[place] = result

    def _unknown_names(self, names: Any, reading: Reading) -> Iterator[Fault]:
        for name in names:
            if name not in self._name_set:
                hint = reading.suggest("", str(name), self._names)
                field = str(name)[:200].encode(errors="replace").decode()
                yield Fault("unknown_feature", field, f"The model has no such feature.{hint}")

    def _wrong_width(self, field: str, width: int, noun: str) -> Fault:
        count = len(self._names)
        names = ", ".join(self._names[:20]) + (", ..." if count > 20 else ".")
        return Fault(
            "missing_feature" if width < count else "unknown_feature",
            field,
            f"It has {width} unnamed {noun}, but the model takes {count}: {names}",
        )

    def _parse_matrix(self, matrix: Any) -> ParsedRows | None:
        """Numbers for a model that takes only numbers; None for any other array, or a bad one."""
        if self._lookups or matrix.dtype.kind not in "fiub":
            return None
        if matrix.shape[1:] != (len(self._names),) or not matrix.size:
            return None
        values = np.array(matrix, dtype=np.float64, order="C")
        top, bottom = np.fmax.reduce(values, axis=None), np.fmin.reduce(values, axis=None)
        if max(top, -bottom) > self._largest:
            return None
        if self._required and np.isnan(values)[:, self._required].any():
            return None
        return ParsedRows(Rows(values, self.unseen), {})

    def _parse_frame(self, frame: Any) -> ParsedRows | None:
        columns = frame.columns.tolist()
        order: Sequence[int] = range(len(columns))
        is_reordered = columns != self._names
        if is_reordered:
            places = {name: place for place, name in enumerate(columns)}
            if len(places) < len(columns) or places.keys() != self._name_set:
                return None
            order = [places[name] for name in self._names]
        if not self._lookups:
            matrix = frame.to_numpy()
            return self._parse_matrix(matrix[:, order] if is_reordered else matrix)
        count = len(frame)
        if count > _FEW_ROWS:
            return None
        if count * len(columns) <= _FEW_CELLS:
            cell = frame.iat
            records = [[cell[row, place] for place in order] for row in range(count)]
        else:
            records = frame.to_numpy(dtype=object)[:, order].tolist()
        parsed = self._parse_records(records, strict=False)
        return None if parsed.errors else parsed

    def _read_table(self, table: Table, allow_extra: bool) -> tuple[Rows, list[Faults]]:
        reading = Reading(self._known)
        columns = self._match_columns(table, allow_extra, reading)
        values = np.empty((len(table), len(columns)))
        faults = []
        for place, (reader, column) in enumerate(zip(self._readers, columns, strict=True)):
            values[:, place], found = reader.read_column(column, reading)
            if found:
                faults.append(found)
        return self._rows(values, reading), faults

    def _match_columns(self, table: Table, allow_extra: bool, reading: Reading) -> Sequence[Column]:
        owners: dict[str, str] = {}
        missing = []
        for name in self._names:
            own = table.find(name, self._name_set)
            if own is None:
                missing.append(name)
            elif owners.setdefault(own, name) != name:
                message = f"{quote(own)} could be this or {quote(owners[own])}. Spell it exactly."
                raise _error([Fault("ambiguous_column", name, message)])
        if missing and table.columns is None:
            if table.n_columns != len(self._names):
                raise _error([self._wrong_width("table", table.n_columns, "columns")])
            return table.data
        extra = [name for name in table.columns or () if name not in owners]
        faults = [
            Fault("missing_feature", name, f"No such column.{reading.suggest('?', name, extra)}")
            for name in missing
        ]
        if not allow_extra:
            faults += self._unknown_names(extra, reading)
        if faults:
            raise _error(faults)
        return [table.column(own) for own in owners]

    def _rows(self, values: Floats, reading: Reading | None) -> Rows:
        if reading is None or not reading.added:
            return Rows(values, self.unseen)
        return Rows(values, (*self.unseen, *reading.added))


def _error(faults: Sequence[Fault], prefix: str = "", suffix: str = "") -> InvalidInput:
    detail = " ".join(f"{fault.field}: {fault.message}" for fault in faults[:5])
    if len(faults) > 5:
        detail += " More are listed in `errors`."
    errors = [FieldError(field=fault.field, message=fault.message) for fault in faults[:MAX_FAULTS]]
    return InvalidInput(prefix + detail + suffix, code=faults[0].code, errors=errors)
