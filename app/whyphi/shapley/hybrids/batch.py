"""Hybrids of one row with reference rows."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.native.compiled import compiled


class Hybrids(NamedTuple):
    """n mixtures of a row with references. Neighbours with one reference are a *run*."""

    row: Floats  # (columns,)
    background: Floats  # (references, columns)
    player_of_column: Integers
    references: Integers  # (n,)
    coalitions: Flags  # (n, players); true where the player comes from `row`

    def between(self, start: int, stop: int) -> "Hybrids":
        return self._replace(
            references=self.references[start:stop], coalitions=self.coalitions[start:stop]
        )


@compiled(_nrt=False)
def mark_differences(
    rows: Floats, background: Floats, is_read: Flags, player_of_column: Integers, differs: Flags
) -> None:
    """Set `differs` (references, players) where a column that is read differs. NaN equals NaN.

    `rows` has one row, or one for each reference.
    """
    for reference in range(len(background)):
        row = rows[min(reference, len(rows) - 1)]
        for column in range(len(row)):
            own, other = row[column], background[reference, column]
            is_same = (own == other) | (np.isnan(own) & np.isnan(other))
            differs[reference, player_of_column[column]] |= is_read[column] & (not is_same)


@compiled(inline="always")
def end_of_run(references: Integers, start: int) -> int:
    stop = start + 1
    while stop < len(references) and references[stop] == references[start]:
        stop += 1
    return stop


@compiled()
def mix(hybrids: Hybrids) -> Floats:
    """The hybrid rows themselves, (n, columns)."""
    row, background, player_of_column, references, coalitions = hybrids
    mixed = np.empty((len(references), len(row)))
    # Looking a cell up in its two sources is faster than a branch that can't be foreseen.
    sources, current = np.empty((len(row), 2)), -1
    for hybrid in range(len(references)):
        if references[hybrid] != current:
            current = references[hybrid]
            for column in range(len(row)):
                sources[column, 0], sources[column, 1] = background[current, column], row[column]
        for column in range(len(row)):
            is_held = coalitions[hybrid, np.uint64(player_of_column[column])]
            mixed[hybrid, column] = sources[column, np.uint64(is_held)]
    return mixed
