"""Pairs of a coalition and its complement, grouped by the size of the smaller one."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import list_players
from whyphi.shapley.native.compiled import compiled

MAX_PLAYERS = 200
# A coalition's fingerprint is the exclusive or of its members' keys.
_KEYS = np.random.default_rng(0).integers(1 << 63, size=MAX_PLAYERS)


class Strata(NamedTuple):
    """Entry i is for the pairs whose smaller coalition has i + 1 players.

    If the draws are too few for a variance in each, all but the single players form one stratum.
    Its sizes are drawn by weight, and its pairs with replacement.
    """

    population: Floats  # the pairs that there are; infinite with replacement
    drawn: Integers
    weight: Floats  # in Shapley's formula


@compiled()
def stratify(n_players: int, n_draws: int) -> Strata:
    """Every single player, and `n_draws` more pairs spread evenly over the larger sizes."""
    count = n_players // 2
    population, drawn, weight = np.empty(count), np.zeros(count, np.int64), np.empty(count)
    coalitions = 1.0
    for size in range(1, count + 1):
        coalitions = coalitions * (n_players - size + 1) / size
        population[size - 1] = coalitions / (2 if 2 * size == n_players else 1)
        weight[size - 1] = size_weight(n_players, size)
    if count:
        population[0] = drawn[0] = n_players
    if n_draws < 2 * (count - 1):
        for stratum in range(2, count):
            weight[1] += weight[stratum]
        population[1], count = np.inf, 2
    for _ in range(n_draws):
        for stratum in range(1, count):
            if n_draws and drawn[stratum] < population[stratum]:
                drawn[stratum] += 1
                n_draws -= 1
        if not n_draws:
            break
    return Strata(population[:count], drawn[:count], weight[:count])


@compiled(_nrt=False)
def size_weight(n_players: int, size: int) -> float:
    """Of the pairs whose smaller coalition has this size. Two halves make only one pair."""
    return n_players / (size * (n_players - size)) / (2 if 2 * size == n_players else 1)


def draw_pairs(differs: Flags, n_draws: Integers, generator: np.random.Generator) -> Flags:
    """The smaller coalitions (draws, players), run by run and stratum by stratum.

    The players of run r are those in `differs[r]`.
    """
    coalitions = np.zeros((n_draws.sum(), differs.shape[1]), np.bool_)
    seen = np.zeros(8 << int(n_draws.max()).bit_length(), np.int64)
    _draw_runs(differs, n_draws, generator.bit_generator.random_raw(1), seen, coalitions)
    return coalitions


@compiled()
def _draw_runs(
    differs: Flags,
    n_draws: Integers,
    state: NDArray[np.uint64],
    seen: Integers,
    coalitions: Flags,
) -> None:
    """`seen` is a hash table of one run's fingerprints, 0 where it is free."""
    filled, players = 0, np.empty(differs.shape[1], np.int64)
    order = np.empty(differs.shape[1], np.uint64)  # unsigned indices need no check for wrapping
    for run in range(len(differs)):
        n_players, mask = list_players(differs[run], players), 3
        for place in range(n_players):
            order[place] = place
        while mask < 4 * n_draws[run]:
            mask = 2 * mask + 1
        for bucket in range(mask + 1):
            seen[bucket] = 0
        population, drawn, weight = stratify(n_players, n_draws[run])
        for stratum in range(1, len(drawn)):
            size, stop = stratum + 1, filled + drawn[stratum]
            is_merged = population[stratum] == np.inf
            while filled < stop:
                if is_merged:
                    size = _size_at(n_players, _uniform(state) * weight[stratum])
                # Of two halves, take the one with the player that happens to be in front.
                fixed = 1 if 2 * size == n_players else 0
                fingerprint = _KEYS[order[0]] * fixed
                for place in range(np.uint64(fixed), np.uint64(size)):
                    other = place + np.uint64(int(_uniform(state) * (n_players - int(place))))
                    order[place], order[other] = order[other], order[place]
                    fingerprint ^= _KEYS[order[place]]
                bucket = fingerprint & mask
                while seen[bucket] != 0 and seen[bucket] != fingerprint:
                    bucket = (bucket + 1) & mask
                if seen[bucket] == 0 or is_merged:
                    seen[bucket] = fingerprint
                    for member in range(size):
                        coalitions[filled, np.uint64(players[order[member]])] = True
                    filled += 1


@compiled(_nrt=False, forceinline=True)
def _uniform(state: NDArray[np.uint64]) -> float:
    """SplitMix64. Calling numpy's generator from a kernel took longer than the rest of a draw."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ state[0] >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ bits >> np.uint64(31)) >> np.uint64(11))) * 2.0**-53


@compiled(_nrt=False)
def _size_at(n_players: int, place: float) -> int:
    """With the sizes from 2 up laid end to end, each as long as its weight."""
    for size in range(2, n_players // 2):
        place -= size_weight(n_players, size)
        if place < 0:
            return size
    return n_players // 2
