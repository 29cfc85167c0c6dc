"""The scores of linear models, networks and RBF machines on hybrids.

Each starts with units that have one term for every player: a sum of them in a linear layer, a
product in a similarity to a support vector. Within a run the players that differ are taken four
at a time, and their 16 combinations tabulated. A hybrid then costs one look-up for each four,
and just one if it differs from the hybrid before it only in the first four, as when enumerating.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forms import Linear, Network, RbfMachine
from whyphi.shapley.hybrids.batch import Hybrids, end_of_run
from whyphi.shapley.native.compiled import compiled

_GROUP = 4  # players
# Blocks that stay in the processor's cache, yet are long enough to repay their tables.
_HYBRIDS_PER_BLOCK = 1024
_UNITS_PER_BLOCK = 128


class Units(NamedTuple):
    """Sums of value * weight, or else products of exp(-gamma * (value - weight)^2)."""

    weights: Floats  # (columns, units)
    start: Floats  # (units,); the first term or factor
    is_product: bool = False
    gamma: float = 0.0
    floor: float = -np.inf  # a smaller sum is raised to it


def prepare(head: Linear | Network | RbfMachine, wanted: Integers) -> Callable[[Hybrids], Floats]:
    """A function from n hybrids to their wanted scores, (n, wanted)."""
    if isinstance(head, Linear):
        units = Units(head.coefficients[:, wanted].copy(), head.intercept[wanted])
        return lambda hybrids: _evaluate(units, hybrids)
    if isinstance(head, Network):
        return _prepare_network(head, wanted)
    return _prepare_machine(head, wanted)


def _prepare_network(network: Network, wanted: Integers) -> Callable[[Hybrids], Floats]:
    first, rest = network.layers[0], Network(network.layers[1:])
    weights = np.require(first.weights, np.float64, ["C", "W"])
    units = Units(weights, first.bias.copy(), floor=first.floor)

    def scores(hybrids: Hybrids) -> Floats:
        return rest.scores(first.bend(_evaluate(units, hybrids)))[:, wanted]

    return _in_blocks(scores, 2 * _HYBRIDS_PER_BLOCK)


def _prepare_machine(machine: RbfMachine, wanted: Integers) -> Callable[[Hybrids], Floats]:
    def scores(hybrids: Hybrids) -> Floats:
        total = np.tile(machine.intercept[wanted], (len(hybrids.references), 1))
        for block, units in similarities(machine):
            total += _evaluate(units, hybrids) @ machine.coefficients[block, wanted]
        return total

    return _in_blocks(scores, _HYBRIDS_PER_BLOCK)


def similarities(machine: RbfMachine) -> Iterator[tuple[slice, Units]]:
    """The support vectors as units, a block at a time."""
    for start in range(0, len(machine.support), _UNITS_PER_BLOCK):
        block = slice(start, start + _UNITS_PER_BLOCK)
        vectors = machine.support[block].T.copy()
        yield block, Units(vectors, np.ones(vectors.shape[1]), True, float(machine.gamma))


def _in_blocks(scores: Callable[[Hybrids], Floats], size: int) -> Callable[[Hybrids], Floats]:
    def blocked(hybrids: Hybrids) -> Floats:
        starts = range(0, len(hybrids.references), size)
        return np.concatenate([scores(hybrids.between(start, start + size)) for start in starts])

    return blocked


@compiled()
def _evaluate(units: Units, hybrids: Hybrids) -> Floats:
    """(n, units)."""
    _, background, player_of_column, references, coalitions = hybrids
    n_players, width = coalitions.shape[1], len(units.start)
    results = np.empty((len(references), width))
    tables = np.empty((((n_players + _GROUP - 1) // _GROUP) << _GROUP, width))
    own, rest = player_terms(units, hybrids.row, player_of_column, n_players), np.empty(width)
    start = 0
    while start < len(references):
        stop = end_of_run(references, start)
        other = player_terms(units, background[references[start]], player_of_column, n_players)
        players = _tabulate(units, own, other, tables)
        entries = _entries(players, coalitions[start:stop])
        _look_up(units, tables, entries, rest, results[start:stop])
        start = stop
    return results


@compiled()
def _entries(players: Integers, coalitions: Flags) -> NDArray[np.uint8]:
    """Each hybrid's place in each table, (tables, n)."""
    entries = np.zeros((max((len(players) + _GROUP - 1) // _GROUP, 1), len(coalitions)), np.uint8)
    for position in range(len(players)):
        table, place = np.uint64(position // _GROUP), position % _GROUP
        player = np.uint64(players[position])
        for hybrid in range(len(coalitions)):
            entries[table, hybrid] |= np.uint8(coalitions[hybrid, player]) << place
    return entries


@compiled(_nrt=False)
def _look_up(
    units: Units, tables: Floats, entries: NDArray[np.uint8], rest: Floats, results: Floats
) -> None:
    """`rest` is scratch, for joining a hybrid's entries in all tables but the first."""
    floor, is_product = units.floor, units.is_product
    for hybrid in range(len(results)):
        is_new = hybrid == 0
        for table in range(1, len(entries)):
            is_new |= entries[table, hybrid] != entries[table, max(hybrid - 1, 0)]
        if is_new:
            for unit in range(len(rest)):
                rest[unit] = 1.0 if is_product else 0.0
            for table in range(1, len(entries)):
                entry = np.uint64((table << _GROUP) + entries[table, hybrid])
                for unit in range(len(rest)):
                    rest[unit] = _join(rest[unit], tables[entry, unit], is_product)
        entry = np.uint64(entries[0, hybrid])
        for unit in range(len(rest)):
            value = _join(rest[unit], tables[entry, unit], is_product)
            results[hybrid, unit] = floor if value < floor else value


@compiled()
def player_terms(units: Units, row: Floats, player_of_column: Integers, n_players: int) -> Floats:
    """Each player's term in each unit, (players, units)."""
    weights, start, is_product, gamma, _ = units
    terms = np.zeros((n_players, len(start)))
    for column, player in enumerate(player_of_column):
        value = row[column]
        if is_product:
            for unit in range(len(start)):
                terms[player, unit] -= gamma * (value - weights[column, unit]) ** 2
        elif value != 0:
            for unit in range(len(start)):
                terms[player, unit] += value * weights[column, unit]
    if is_product:
        for player in range(n_players):
            for unit in range(len(start)):
                terms[player, unit] = np.exp(terms[player, unit])
    return terms


@compiled()
def _tabulate(units: Units, own: Floats, other: Floats, tables: Floats) -> Integers:
    """Fill in the tables, and return the players that index them. The rest go in the first."""
    width, is_product = tables.shape[1], units.is_product
    players, count = np.empty(len(own), np.int64), 0
    for unit in range(width):
        tables[0, unit] = units.start[unit]
    for player in range(len(own)):
        differs = False
        for unit in range(width):
            differs |= own[player, unit] != other[player, unit]
        if differs:
            players[count] = player
            count += 1
        else:
            for unit in range(width):
                tables[0, unit] = _join(tables[0, unit], own[player, unit], is_product)
    for position in range(count):
        player, first = players[position], position // _GROUP << _GROUP
        filled = 1 << position % _GROUP
        if filled == 1 and first > 0:
            for unit in range(width):
                tables[first, unit] = 1.0 if is_product else 0.0
        for entry in range(first, first + filled):
            without, holding = tables[entry], tables[entry + filled]
            for unit in range(width):
                holding[unit] = _join(without[unit], own[player, unit], is_product)
            for unit in range(width):
                without[unit] = _join(without[unit], other[player, unit], is_product)
    return players[:count]


@compiled(inline="always")
def _join(one: float, other: float, is_product: bool) -> float:
    return one * other if is_product else one + other
