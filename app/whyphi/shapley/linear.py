"""Shapley values of an additive model: each coefficient times the distance from the mean."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.native.compiled import compiled


class PreparedLinear(NamedTuple):
    coefficients: Floats  # (columns,)
    mean: Floats  # (columns,)
    player_of_column: Integers
    n_players: int


def prepare(coefficients: Floats, references: EncodedBackground) -> PreparedLinear:
    """Pair the coefficients (columns,) with the background's weighted mean."""
    # Measured from one reference, so that a constant column's mean is exactly that constant.
    origin = references.rows[0]
    mean = origin + references.weights @ (references.rows - origin)
    return PreparedLinear(
        coefficients.copy(), mean, references.player_of_column, references.n_players
    )


@compiled()
def shapley_values(prepared: PreparedLinear, rows: Floats) -> Floats:
    """The values (n, players) of encoded rows (n, columns)."""
    phi = np.zeros((len(rows), prepared.n_players))
    for row in range(len(rows)):
        for column, player in enumerate(prepared.player_of_column):
            distance = rows[row, column] - prepared.mean[column]
            phi[row, player] += prepared.coefficients[column] * distance
    return phi
