"""A user's table, before any model has said what its columns mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from whyphi.schemas.errors import InvalidInput, TooLarge, did_you_mean, invalid_field
from whyphi.schemas.signature import Container
from whyphi.tables.columns import (
    ABSENT,
    Column,
    Unusable,
    Written,
    as_coded,
    from_values,
)
from whyphi.tables.spelling import INFINITIES, fold_name, quote, spell

MAX_COLUMNS = 20_000
MAX_CELLS = 50_000_000
"""The most cells of a file that are held in memory at once."""

# The names that pandas gives to an index that had none.
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")


@dataclass(frozen=True, eq=False)
class Table:
    """`columns` is None for a bare array.

    `aside` holds what came with the table but is not counted among its columns, such as an index.
    It is read only when it is asked for by name. `dtypes` are those of a source that has them, by
    each column's name, or else its place.
    """

    columns: tuple[str, ...] | None
    data: tuple[Column, ...]
    n_rows: int
    aside: Mapping[str, Column] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    original: Any = None  # the DataFrame or array that this was made from
    lines: Sequence[int] | None = None  # where each row starts in a text file, from 1
    container: Container | None = None
    native: Any = None  # the Polars, Arrow or sparse table that `original` was made from

    def __len__(self) -> int:
        return self.n_rows

    @property
    def n_columns(self) -> int:
        return len(self.data)

    def text_columns(self) -> frozenset[int]:
        """The positions of the columns that hold something other than numbers and gaps."""
        return frozenset(place for place, column in enumerate(self.data) if _has_text(column))

    def dtype_at(self, place: int) -> str | None:
        """The source's dtype for a column. In CSV only integers and booleans show one."""
        if isinstance(column := self.data[place], Written):
            from whyphi.tables.written import whole_dtype

            return whole_dtype(column)
        return self.dtypes.get(self._name_at(place))

    def as_given(self, places: Sequence[int], n_rows: int) -> Any:
        """A copy of these columns of the first rows, in the kind of table that was given."""
        if self.container == "sparse":
            return self.native.tocsr()[:n_rows][:, places]
        if isinstance(self.original, np.ndarray):
            return self.original[:n_rows, places]
        if self.native is not None:  # Polars and Arrow both have these
            return self.native.select([self._name_at(place) for place in places]).slice(0, n_rows)
        return (
            self.original.iloc[:n_rows, self._original_places(places)].reset_index(drop=True).copy()
        )

    def original_column(self, place: int) -> Any:
        """The Series of `original` that a column was made from."""
        return self.original.iloc[:, self._original_places([place])[0]]

    def _original_places(self, places: Sequence[int]) -> list[int]:
        own = {name: place for place, name in enumerate(self.dtypes)}
        return [own[self._name_at(place)] for place in places]

    def _name_at(self, place: int) -> str:
        return self.columns[place] if self.columns else str(place)

    def without(self, *names: str) -> "Table":
        if not names:
            return self
        dropped = {self._require(name) for name in names}
        columns = self.columns or ()
        kept = [place for place, name in enumerate(columns) if name not in dropped]
        return replace(
            self,
            columns=self.columns and tuple(columns[place] for place in kept),
            data=self.data if self.columns is None else tuple(self.data[place] for place in kept),
            aside={name: column for name, column in self.aside.items() if name not in dropped},
        )

    def labels(self, name: str) -> list[str | None]:
        """A column of ids, as they were written. An empty cell is None."""
        coded = as_coded(self.column(name))
        labels: list[str | None] = []
        for value in coded.distinct:
            if isinstance(value, Unusable):
                if value != ABSENT:
                    raise invalid_field(name, f"An id is text or a number, not a {value.kind}.")
                value = None
            labels.append(None if value is None else spell(value).strip() or None)
        return [labels[code] for code in coded.codes.tolist()]

    def tags(self, names: Sequence[str]) -> list[dict[str, str] | None]:
        """For each row, its cells in these columns as text, by name. Empty ones are left out."""
        return [
            {name: cell for name, cell in zip(names, cells, strict=True) if cell} or None
            for cells in zip(*map(self.labels, names), strict=True)
        ]

    def column(self, name: str) -> Column:
        return self._by_name[self._require(name)]

    def find(self, name: str, taken: Collection[str] = ()) -> str | None:
        """The table's spelling of a name: itself, or else the one that differs in case or spaces.

        A column whose name is in `taken` answers to that name only.
        """
        if name in self._by_name:
            return name
        alike = [own for own in self._by_folded_name.get(fold_name(name), ()) if own not in taken]
        if len(alike) > 1:
            raise invalid_field(
                name,
                f"Both {quote(alike[0])} and {quote(alike[1])} could be this column. Rename one.",
                code="ambiguous_column",
            )
        return alike[0] if alike else None

    def _require(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            hint = did_you_mean(name, self._by_name)
            raise invalid_field(name, f"The table has no such column.{hint}", code="missing_column")
        return found

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {**self.aside, **dict(zip(self.columns or (), self.data, strict=False))}

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self._by_name:
            names[fold_name(name)].append(name)
        return names


def _has_text(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return False
    if isinstance(column, Written):
        from whyphi.tables.written import has_text

        return has_text(column)
    return any(isinstance(value, str) and value not in INFINITIES for value in column.distinct)


def named_table(
    names: Sequence[str], data: Sequence[Column], n_rows: int, index: Collection[str] = ()
) -> Table:
    """Make a table of named columns. Those in `index`, and those without a name, go in `aside`."""
    names = [name if name.strip() else f"Unnamed: {place}" for place, name in enumerate(names)]
    refuse_repeats(names)
    columns = dict(zip(names, data, strict=True))
    aside = {name: columns.pop(name) for name in names if name in index or _UNNAMED.fullmatch(name)}
    bare = counts_from_zero(list(columns))
    if bare:
        aside |= columns
    return Table(None if bare else tuple(columns), tuple(columns.values()), n_rows, aside)


def refuse_repeats(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        [(name, count)] = Counter(names).most_common(1)
        raise InvalidInput(
            f"The column {quote(name)} appears {count} times. Remove or rename the repeats.",
            code="repeated_column",
        )


def counts_from_zero(names: Sequence[str]) -> bool:
    """Whether these are the names that pandas gives to the columns of a bare array."""
    return bool(names) and all(name == str(place) for place, name in enumerate(names))


def check_size(n_rows: int, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise TooLarge(f"The table has {n_columns:,} columns; the limit is {MAX_COLUMNS:,}.")
    if n_rows * n_columns > MAX_CELLS:
        raise TooLarge(f"The table has more than {MAX_CELLS:,} cells. Send fewer rows or columns.")


def keys_of(records: Sequence[Any]) -> dict[Any, bool]:
    """Every key, and whether enough of the rows have it to make it a column."""
    counts = Counter(key for record in records if isinstance(record, Mapping) for key in record)
    return {key: 2 * count >= len(records) for key, count in counts.items()}


def from_mappings(records: Iterable[Any], keys: Mapping[Any, bool], start: int = 0) -> Table:
    """Make a table of these rows. `start` is how many came before them, for error messages."""

    def rows() -> Iterator[list[Any]]:
        for number, record in enumerate(records, start + 1):
            if not isinstance(record, dict | Mapping):
                raise InvalidInput(f"Row {number} is not an object of values by name, as row 1 is.")
            yield [record.get(key, ABSENT) for key in keys]

    bare = from_lists(rows(), len(keys))
    rare = {str(key) for key, is_column in keys.items() if not is_column}
    names = [str(key) for key in keys]
    dtypes = {names[int(place)]: dtype for place, dtype in bare.dtypes.items()}
    return replace(named_table(names, bare.data, len(bare), rare), dtypes=dtypes)


def from_lists(records: Iterable[Any], width: int, start: int = 0) -> Table:
    """Make a table of these rows. `start` is how many came before them, for error messages."""
    cells: list[Any] = []
    n_rows = 0
    for n_rows, record in enumerate(records, 1):
        if not is_list(record) or len(record) != width:
            raise InvalidInput(f"Row {start + n_rows} is not a list of {width} values.")
        check_size(n_rows, width)
        cells.extend(record)
    data = tuple(from_values(cells[place::width]) for place in range(width))
    whole = [at for at in range(width) if all(type(cell) is int for cell in cells[at::width])]
    return Table(None, data, n_rows, dtypes=dict.fromkeys(map(str, whole), "int64"))


def is_list(obj: object) -> bool:
    return isinstance(obj, list | tuple) or (isinstance(obj, np.ndarray) and obj.ndim == 1)
