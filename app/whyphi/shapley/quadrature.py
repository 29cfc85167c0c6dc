"""Exact Shapley values, in polynomial time, for games that are sums of products.

If v(S) is the product of a_j over the players in S and of b_j over the rest, then phi_j is
(a_j - b_j) times the integral over t in [0, 1] of the product, over k != j, of b_k + t (a_k - b_k).
That is a polynomial of degree p - 1, which Gauss-Legendre integrates exactly with p / 2 nodes.
The interaction index of i and j is the same with both left out, times (a_i - b_i) (a_j - b_j).
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import roots_sh_legendre

from whyphi.shapley.arrays import Floats
from whyphi.shapley.forms import RbfMachine
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.hybrids.dense import Units, player_terms, similarities
from whyphi.shapley.native.compiled import compiled

# A sigmoid is summed from waves whose period is this far beyond the largest score that a hybrid
# reaches, and up to this frequency. Each leaves an error below 1e-15.
_SCORE_MARGIN = 36.0
_HIGHEST_FREQUENCY = 11.0
_WAVES_PER_BLOCK = 128


class Rule(NamedTuple):
    nodes: Floats
    weights: Floats


@lru_cache(maxsize=64)
def _rule(n_players: int) -> Rule:
    return Rule(*roots_sh_legendre(max((n_players + 1) // 2, 1)))


def machine_values(machine: RbfMachine, references: EncodedBackground, row: Floats) -> Floats:
    """phi (players,) of a machine with one score: a product for each support vector."""
    phi, rule = np.zeros(references.n_players), _rule(references.n_players)
    for block, units in similarities(machine):
        phi += _similarity_values(units, references, row, rule) @ machine.coefficients[block, 0]
    return phi


def machine_pairs(machine: RbfMachine, references: EncodedBackground, row: Floats) -> Floats:
    """The interaction indices (players, players) of a machine with one score."""
    rows, weights, player_of_column, n_players = references
    pairs = np.zeros((n_players, n_players))
    for block, units in similarities(machine):
        own = player_terms(units, row, player_of_column, n_players)
        for reference, weight in zip(rows, weights, strict=True):
            other = player_terms(units, reference, player_of_column, n_players)
            pairs += _product_pairs(own, other, weight * machine.coefficients[block, 0])
    return pairs


@compiled()
def _similarity_values(
    units: Units, references: EncodedBackground, row: Floats, rule: Rule
) -> Floats:
    """(players, units)."""
    rows, weights, player_of_column, n_players = references
    own = player_terms(units, row, player_of_column, n_players)
    values = np.zeros(own.shape)
    for reference in range(len(rows)):
        other = player_terms(units, rows[reference], player_of_column, n_players)
        _add_product_values(own, other, weights[reference], rule, values)
    return values


def reach(origins: Floats, shifts: Floats) -> Floats:
    """For each reference row, the largest absolute score of any hybrid."""
    highest = origins + np.maximum(shifts, 0).sum(axis=1)
    lowest = origins + np.minimum(shifts, 0).sum(axis=1)
    return np.asarray(np.maximum(highest, -lowest))


def sigmoid_error(reach: float) -> float:
    """A bound on the absolute error of `sigmoid_values`. Rounding the phases is most of it."""
    return 1e-16 * (reach + _SCORE_MARGIN)


def sigmoid_values(origins: Floats, shifts: Floats, weights: Floats) -> Floats:
    """phi (players,) of the sigmoid of a sum: a reference's origin, plus its shifts over S.

    sigmoid(t) - 1/2 is the integral over w > 0 of sin(w t) / sinh(pi w), here by the midpoint
    rule, and sin(w t) is the imaginary part of a product of one exp(i w shift) for each player.
    """
    phi = np.zeros(shifts.shape[1])
    for origin, shift, weight, largest in zip(
        origins, shifts, weights, reach(origins, shifts), strict=True
    ):
        players = np.flatnonzero(shift)
        step = 2 * np.pi / (largest + _SCORE_MARGIN)
        phi[players] += weight * _wave_values(origin, shift[players], step, _rule(len(players)))
    return phi


def sigmoid_pairs(origins: Floats, shifts: Floats, weights: Floats) -> Floats:
    """The interaction indices (players, players) of the game of `sigmoid_values`."""
    pairs = np.zeros((shifts.shape[1],) * 2)
    steps = 2 * np.pi / (reach(origins, shifts) + _SCORE_MARGIN)
    for origin, shift, weight, step in zip(origins, shifts, weights, steps, strict=True):
        players = np.flatnonzero(shift)
        frequencies = (np.arange(int(_HIGHEST_FREQUENCY / step) + 1) + 0.5) * step
        amplitudes = (
            weight * step * np.exp(1j * frequencies * origin) / np.sinh(np.pi * frequencies)
        )
        turns = np.exp(1j * np.outer(shift[players], frequencies))
        pairs[np.ix_(players, players)] += _product_pairs(turns, np.ones(1), amplitudes).imag
    return pairs


def _product_pairs(own: NDArray[Any], other: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """The weighted sum of the indices of product games (players, games), real or complex.

    Two factors are divided out of the whole product, which makes the sum a product of matrices.
    A factor is 0 only where both of its ends underflow, and the player then gains nothing.
    """
    gains, pairs = own - other, np.zeros((len(own), len(own)), own.dtype)
    for node, weight in zip(*_rule(len(own)), strict=True):
        factors = other + node * gains
        shares = gains / np.where(factors == 0, 1, factors)
        pairs += (shares * (weight * weights * factors.prod(axis=0))) @ shares.T
    return pairs


@compiled()
def _wave_values(origin: float, shifts: Floats, step: float, rule: Rule) -> Floats:
    phi, count = np.zeros(len(shifts)), int(_HIGHEST_FREQUENCY / step) + 1
    for first in range(0, count, _WAVES_PER_BLOCK):
        shape = len(shifts), min(_WAVES_PER_BLOCK, count - first)
        turns, values = np.empty(shape, np.complex128), np.zeros(shape, np.complex128)
        for player in range(shape[0]):
            for wave in range(shape[1]):
                turns[player, wave] = _turn((first + wave + 0.5) * step * shifts[player])
        _add_product_values(turns, np.ones(shape, np.complex128), step, rule, values)
        for wave in range(shape[1]):
            frequency = (first + wave + 0.5) * step
            amplitude = _turn(frequency * origin) * (1 / np.sinh(np.pi * frequency))
            for player in range(shape[0]):
                phi[player] += (amplitude * values[player, wave]).imag
    return phi


@compiled(inline="always")
def _turn(angle: float) -> complex:
    return complex(np.cos(angle), np.sin(angle))


@compiled(inline="always")
def _add_product_values(
    own: NDArray[Any], other: NDArray[Any], weight: float, rule: Rule, values: NDArray[Any]
) -> None:
    """Add the weighted values of some product games, real or complex. Arrays are (players, games).

    Products run in from both ends, because dividing a factor out would fail where it is 0.
    """
    n_players, n_games = own.shape
    before, running = np.empty_like(own), np.empty(n_games, own.dtype)
    for index in range(len(rule.nodes)):
        node = rule.nodes[index]
        for game in range(n_games):
            running[game] = weight * rule.weights[index]
        for player in range(n_players):
            for game in range(n_games):
                gain = own[player, game] - other[player, game]
                before[player, game] = running[game] * gain
                running[game] *= other[player, game] + node * gain
        for game in range(n_games):
            running[game] = 1.0
        for place in range(n_players):
            later = np.uint64(n_players - 1 - place)
            for game in range(n_games):
                gain = own[later, game] - other[later, game]
                values[later, game] += before[later, game] * running[game]
                running[game] *= other[later, game] + node * gain
