"""Mean |phi| over rows, gathered in pieces so that a batch need not be held whole."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from whyphi.shapley.arrays import Floats


class Importance:
    """For rows that share a target."""

    def __init__(self, players: Sequence[str]) -> None:
        self._players = players
        self._rows = 0
        self._total = np.zeros(len(players))
        self._variance = np.zeros(len(players))
        self._repeats: Counter[int] = Counter()

    def add(self, phi: Floats) -> None:
        """(n, players)."""
        self._rows += len(phi)
        self._total += np.abs(phi).sum(axis=0)

    def add_error(self, standard_error: Floats) -> None:
        """That of one sampled row."""
        # A repeated row draws the same sample, so its k copies have k squared times the variance.
        row = hash(standard_error.tobytes())
        self._repeats[row] += 1
        self._variance += (2 * self._repeats[row] - 1) * standard_error**2

    def mean(self) -> dict[str, float]:
        """Largest first."""
        return self._ranked(self._total / self._rows)

    def standard_error(self) -> dict[str, float] | None:
        """That due to sampling within rows; the rows themselves are taken as given."""
        return self._ranked(np.sqrt(self._variance) / self._rows) if self._repeats else None

    def _ranked(self, numbers: Floats) -> dict[str, float]:
        order = np.argsort(-self._total, kind="stable").tolist()
        return {self._players[player]: float(numbers[player]) for player in order}
