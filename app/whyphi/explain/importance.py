"""Mean |phi| over rows, gathered in pieces so that a batch need not be held whole."""

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from whyphi.shapley.arrays import Floats

_COUNTED_ROWS = 2**15


class Importance:
    """Adds up each player's mean absolute phi, over rows that share a target."""

    def __init__(self, players: Sequence[str]) -> None:
        self._players = players
        self._rows = 0
        self._total = np.zeros(len(players))
        self._variance = np.zeros(len(players))
        self._covariance = np.zeros(len(players))
        self._repeats: Counter[int] = Counter()
        self._sketch: Counter[int] = Counter()

    def add(self, phi: Floats) -> None:
        """Add the values (n, players) of more rows."""
        self._rows += len(phi)
        self._total += np.abs(phi).sum(axis=0)

    def add_error(self, standard_error: Floats) -> None:
        """Add the standard errors (players,) of one sampled row."""
        # A repeated row draws the same sample, so its k copies have k squared times the variance.
        row = int.from_bytes(blake2b(standard_error.tobytes(), digest_size=8).digest())
        self._variance += standard_error**2
        if earlier := self._count_in(row):
            self._covariance += 2 * earlier * standard_error**2

    def mean(self) -> dict[str, float]:
        """Each player's mean absolute phi, the largest first."""
        return self._ranked(self._total / self._rows)

    def standard_error(self) -> dict[str, float] | None:
        """The error of `mean` due to sampling within rows, or None if nothing was sampled."""
        variance = self._variance + np.maximum(self._covariance, 0)
        return self._ranked(np.sqrt(variance) / self._rows) if self._repeats else None

    def _count_in(self, row: int) -> int:
        """How often this row came before.

        Past `_COUNTED_ROWS` distinct rows, a count sketch keeps the memory fixed. Rows that share
        a slot cancel on average, which moves the standard error by about half a percent.
        """
        if row in self._repeats or len(self._repeats) < _COUNTED_ROWS:
            self._repeats[row] += 1
            return self._repeats[row] - 1
        slot, sign = (row >> 1) % _COUNTED_ROWS, 1 if row & 1 else -1
        self._sketch[slot] += sign
        return sign * self._sketch[slot] - 1

    def _ranked(self, numbers: Floats) -> dict[str, float]:
        order = np.argsort(-self._total, kind="stable").tolist()
        return {self._players[player]: float(numbers[player]) for player in order}
