"""The transformed mixtures of one row, from which any hybrid's columns can be looked up."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.mixtures.design import MAX_BITS, Design
from whyphi.shapley.native.compiled import compiled
from whyphi.shapley.pairs import weigh_hybrids
from whyphi.shapley.tree.leaf import gain_shares

_SHARES = gain_shares(MAX_BITS)


class Mixtures(NamedTuple):
    """One row's mixtures with every background row, transformed."""

    design: Design
    background: Floats  # (background rows, columns): mixture 0
    mixed: Floats  # mixture 1 of each background row, then mixture 2 and so on, and last x alone


@compiled(_nrt=False, forceinline=True)
def cell(mixtures: Mixtures, column: int, pattern: int | np.int64, other: int) -> float:
    """A column's value where its players in `pattern` come from x, and the rest from `other`."""
    mixture = mixtures.design.mixture[column, pattern]
    if mixture == 0:
        return float(mixtures.background[other, column])
    line = min((mixture - 1) * len(mixtures.background) + other, len(mixtures.mixed) - 1)
    return float(mixtures.mixed[line, column])


def look_up(mixtures: Mixtures, others: Integers, coalitions: Flags) -> Floats:
    """The (n, columns) of n hybrids, given by background row and by (n, players) taken from x."""
    columns = np.empty((len(others), len(mixtures.design.sizes)))
    _look_up(mixtures, others, coalitions, columns)
    return columns


@compiled(_nrt=False)
def _look_up(mixtures: Mixtures, others: Integers, coalitions: Flags, columns: Floats) -> None:
    _, sizes, players, _ = mixtures.design
    for hybrid, other in enumerate(others):
        for column in range(len(sizes)):
            pattern = np.int64(0)
            for place in range(sizes[column]):
                pattern |= np.int64(coalitions[hybrid, players[column, place]]) << place
            columns[hybrid, column] = cell(mixtures, column, pattern, other)


@compiled()
def players_that_matter(mixtures: Mixtures, is_read: Flags) -> Flags:
    """(background rows, players): false where the player changes no column that `is_read`."""
    coalitions, sizes, players, _ = mixtures.design
    matters = np.zeros((len(mixtures.background), coalitions.shape[1]), np.bool_)
    for other in range(len(matters)):
        for column in range(len(sizes)):
            for place in range(sizes[column] if is_read[column] else 0):
                for pattern in range(1 << sizes[column]):
                    one = cell(mixtures, column, pattern, other)
                    two = cell(mixtures, column, pattern ^ 1 << place, other)
                    if one != two and not (np.isnan(one) and np.isnan(two)):
                        matters[other, players[column, place]] = True
    return matters


@compiled()
def linear_values(mixtures: Mixtures, coefficients: Floats, weights: Floats) -> Floats:
    """The (players,) values of a weighted sum of the columns: one small game for each column."""
    coalitions, sizes, players, _ = mixtures.design
    phi = np.zeros(coalitions.shape[1])
    means = np.empty(mixtures.design.mixture.shape[1])
    for column, size in enumerate(sizes):
        if coefficients[column] == 0:
            continue
        for pattern in range(1 << size):
            means[pattern] = 0.0
            for other, weight in enumerate(weights):
                # Measured from the background row's own value, so a large offset costs no digits.
                change = cell(mixtures, column, pattern, other) - cell(mixtures, column, 0, other)
                means[pattern] += weight * change
        for pattern in range(1 << size):
            held = 0
            for place in range(size):
                held += pattern >> place & 1
            for place in range(size):
                gain = means[pattern] - means[pattern & ~(1 << place)]
                share = _SHARES[size - held, held]
                phi[players[column, place]] += coefficients[column] * share * gain
    return phi


def linear_pairs(mixtures: Mixtures, coefficients: Floats, weights: Floats) -> Floats:
    """The interaction indices (players, players) of the same sum. They arise within columns."""
    coalitions, sizes, players, mixture = mixtures.design
    columns = np.flatnonzero((sizes > 1) & (coefficients != 0))
    background, mixed = mixtures.background[:, columns], mixtures.mixed[:, columns]
    inner = mixed[:-1].reshape(len(coalitions) - 2, *background.shape)
    means = np.array([weights @ (each - background) for each in (background, *inner, mixed[-1])])
    # Each column is a game of its own players, with one hybrid for each of its patterns.
    reads = np.zeros((len(columns), coalitions.shape[1]), np.bool_)
    games, places = (np.arange(players.shape[1]) < sizes[columns, None]).nonzero()
    reads[games, players[columns[games], places]] = True
    games, patterns = (np.arange(mixture.shape[1]) < 1 << sizes[columns, None]).nonzero()
    chosen = mixture[columns[games], patterns]
    amounts = coefficients[columns[games]] * means[chosen, games]
    return weigh_hybrids(reads, games.copy(), coalitions[chosen], amounts)
