"""Shapley values and interaction indices by the definition. Shares no code with whyphi."""

from itertools import combinations
from math import factorial

import numpy as np
import pandas as pd


def brute_force(predict, row, background, *, weights=None, players=None):
    """Return (phi, base value), with every hybrid passed through `predict`.

    `row` and `background` are a vector and a matrix, or a one-row frame and a frame. `players`
    lists the column positions of each player. If `predict` gives (n, k), phi is (players, k).
    """
    value = coalition_values(predict, row, background, weights, players)
    count = len(value).bit_length() - 1
    phi = np.zeros((count, *value.shape[1:]))
    for coalition in range(2**count - 1):
        size = coalition.bit_count()
        weight = factorial(size) * factorial(count - size - 1) / factorial(count)
        for player in range(count):
            if not coalition >> player & 1:
                phi[player] += weight * (value[coalition | 1 << player] - value[coalition])
    return phi, value[0]


def brute_force_pairs(predict, row, background, *, weights=None, players=None):
    """The Shapley interaction indices (players, players), whole on each side and 0 between."""
    value = coalition_values(predict, row, background, weights, players)
    count = len(value).bit_length() - 1
    pairs = np.zeros((count, count, *value.shape[1:]))
    for first, second in combinations(range(count), 2):
        one, two = 1 << first, 1 << second
        for rest in range(2**count):
            if not rest & (one | two):
                size = rest.bit_count()
                weight = factorial(size) * factorial(count - size - 2) / factorial(count - 1)
                joint = (
                    value[rest | one | two] - value[rest | one] - value[rest | two] + value[rest]
                )
                pairs[first, second] += weight * joint
        pairs[second, first] = pairs[first, second]
    return pairs


def coalition_values(predict, row, background, weights, players):
    """v of every coalition, by the number whose bits are its members."""
    n_references, n_columns = background.shape
    players = players or [[column] for column in range(n_columns)]
    count = len(players)
    from_row = np.zeros((2**count, n_columns), bool)
    for position, columns in enumerate(players):
        from_row[:, columns] = (np.arange(2**count)[:, None] >> position) & 1
    # Index 0 is the row, and 1 onwards are the background's rows.
    origin = np.where(from_row[:, None, :], 0, np.arange(1, n_references + 1)[None, :, None])
    origin = origin.reshape(-1, n_columns)
    if isinstance(background, pd.DataFrame):
        both = pd.concat([row[background.columns], background], ignore_index=True)
        hybrids = pd.DataFrame(
            {
                name: both[name].iloc[origin[:, column]].reset_index(drop=True)
                for column, name in enumerate(both)
            }
        )
    else:
        hybrids = np.vstack([row, background])[origin, np.arange(n_columns)]
    outputs = np.asarray(predict(hybrids), dtype=np.float64)
    outputs = outputs.reshape(2**count, n_references, *outputs.shape[1:])
    return np.average(outputs, axis=1, weights=weights)
