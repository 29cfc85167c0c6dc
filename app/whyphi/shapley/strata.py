"""Pairs of a coalition and its complement, grouped by the size of the smaller one."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.compiled import compiled

MAX_PLAYERS = 200
# A coalition's fingerprint is the exclusive or of its members' keys.
_KEYS = np.random.default_rng(0).integers(1 << 63, size=MAX_PLAYERS)


class Strata(NamedTuple):
    """Entry i is for the pairs whose smaller coalition has i + 1 players."""

    population: Floats  # the pairs that there are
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
        repeats = 2 if 2 * size == n_players else 1  # the two halves make the same pair
        population[size - 1] = coalitions / repeats
        weight[size - 1] = n_players / (size * (n_players - size)) / repeats
    if count:
        population[0] = drawn[0] = n_players
    for _ in range(n_draws):
        for stratum in range(1, count):
            if n_draws and drawn[stratum] < population[stratum]:
                drawn[stratum] += 1
                n_draws -= 1
        if not n_draws:
            break
    return Strata(population, drawn, weight)


def draw_pairs(
    ranked: Integers, sizes: Integers, n_draws: Integers, generator: np.random.Generator
) -> Flags:
    """The smaller coalitions (draws, players), run by run and stratum by stratum.

    The players of run r are `ranked[r, : sizes[r]]`. No pair comes twice in a run.
    """
    coalitions = np.zeros((n_draws.sum(), ranked.shape[1]), np.bool_)
    seen = np.zeros(4 << int(n_draws.max()).bit_length(), np.int64)
    _draw_runs(ranked, sizes, n_draws, generator, seen, coalitions)
    return coalitions


@compiled()
def _draw_runs(
    ranked: Integers,
    sizes: Integers,
    n_draws: Integers,
    generator: np.random.Generator,
    seen: Integers,
    coalitions: Flags,
) -> None:
    """`seen` is a hash table of one run's fingerprints, 0 where it is free."""
    filled, ranks = 0, np.empty(ranked.shape[1], np.int64)
    for run in range(len(sizes)):
        n_players, mask = sizes[run], 3
        for rank in range(n_players):
            ranks[rank] = rank
        while mask < 2 * n_draws[run]:
            mask = 2 * mask + 1
        for bucket in range(mask + 1):
            seen[bucket] = 0
        drawn = stratify(n_players, n_draws[run]).drawn
        for size in range(2, len(drawn) + 1):
            # Of two halves, take the one with the player that happens to be in front.
            fixed = 1 if 2 * size == n_players else 0
            stop = filled + drawn[size - 1]
            while filled < stop:
                fingerprint = _KEYS[ranks[0]] * fixed
                for place in range(fixed, size):
                    other = place + int(generator.random() * (n_players - place))
                    ranks[place], ranks[other] = ranks[other], ranks[place]
                    fingerprint ^= _KEYS[ranks[place]]
                bucket = fingerprint & mask
                while seen[bucket] != 0 and seen[bucket] != fingerprint:
                    bucket = (bucket + 1) & mask
                if seen[bucket] == 0:
                    seen[bucket] = fingerprint
                    for place in range(size):
                        coalitions[filled, ranked[run, ranks[place]]] = True
                    filled += 1
