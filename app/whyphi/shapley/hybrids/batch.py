"""Hybrids of one row with reference rows."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.compiled import compiled


class Hybrids(NamedTuple):
    """Neighbours with the same reference form a run, and share whatever work they can."""

    row: Floats  # (columns,)
    background: Floats  # (references, columns)
    player_of_column: Integers
    references: Integers  # (n,)
    coalitions: Flags  # (n, players); true where the player comes from `row`

    def between(self, start: int, stop: int) -> "Hybrids":
        return self._replace(
            references=self.references[start:stop], coalitions=self.coalitions[start:stop]
        )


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
    sides = np.empty((2, len(row)))  # indexed, since a branch here can't be predicted
    for hybrid in range(len(references)):
        if hybrid == 0 or references[hybrid] != references[hybrid - 1]:
            for column in range(len(row)):
                sides[0, column] = background[references[hybrid], column]
                sides[1, column] = row[column]
        for column in range(len(row)):
            mixed[hybrid, column] = sides[int(coalitions[hybrid, player_of_column[column]]), column]
    return mixed
