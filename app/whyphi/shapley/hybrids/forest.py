"""A forest's scores on hybrids.

A hybrid of x and z has a choice only at a fork: a split that sends x and z different ways. So for
each run the trees are pruned to their forks, which leaves a few branches of each. A branch is
taken by the coalitions that hold some players and lack some others. The branches are then either
followed by 64 coalitions at once, one to a bit, or summed into a table of every coalition.
"""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forest import LEAF, Forest, goes_left
from whyphi.shapley.hybrids.batch import Hybrids, end_of_run
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled

_PLAYERS_PER_SET = 62
_LARGEST_TABLE = 20  # players


class PrunedTrees(NamedTuple):
    """The pruned trees of one run. Branch 0 starts at every root, and all hybrids take it.

    Players are numbered as they are met. A set holds only the first `_PLAYERS_PER_SET`, so a later
    player's second fork on a path is kept, and leads to one branch that no coalition takes.
    """

    node: Integers  # where the branch starts
    parent: Integers
    condition: Integers  # twice the number of the player at the fork, plus 1 on the side of x
    inside: Integers  # the set of players that a coalition must hold
    outside: Integers  # and the set that it must lack
    value: Floats  # the leaf that it ends in; 0 if it ends in a fork
    players: Integers  # by number


@compiled()
def scores(forest: Forest, wanted: Integers, hybrids: Hybrids) -> Floats:
    """The wanted scores, (n, wanted)."""
    references, size = hybrids.references, len(forest.left) + 1
    columns = np.empty((5, size), np.int64)
    players = np.empty(hybrids.coalitions.shape[1], np.int64)
    branches = PrunedTrees(
        columns[0], columns[1], columns[2], columns[3], columns[4], np.empty(size), players
    )
    results = np.empty((len(wanted), len(references)))
    start = 0
    while start < len(references):
        stop = end_of_run(references, start)
        coalitions = hybrids.coalitions[start:stop]
        extremes = _extremes(hybrids, references[start], coalitions)
        for position, score in enumerate(wanted):
            count, n_players = _prune(forest, score, extremes, hybrids.player_of_column, branches)
            if _table_is_faster(branches, count, n_players, stop - start):
                _look_up(branches, count, n_players, coalitions, results[position, start:stop])
            else:
                _follow(branches, count, n_players, coalitions, results[position, start:stop])
        start = stop
    return results.T


@compiled()
def _extremes(hybrids: Hybrids, reference: int, coalitions: Flags) -> Floats:
    """z and x (2, columns), made equal in each player that all these coalitions or none hold."""
    held = np.zeros(coalitions.shape[1], np.int64)
    for hybrid in range(len(coalitions)):
        for player in range(len(held)):
            held[player] += coalitions[hybrid, player]
    extremes = np.empty((2, len(hybrids.row)))
    for column, player in enumerate(hybrids.player_of_column):
        own, other = hybrids.row[column], hybrids.background[reference, column]
        extremes[0, column] = own if held[player] == len(coalitions) else other
        extremes[1, column] = own if held[player] > 0 else other
    return extremes


@compiled()
def _prune(
    forest: Forest, score: int, extremes: Floats, player_of_column: Integers, branches: PrunedTrees
) -> tuple[int, int]:
    """Fill in the branches of the trees behind a score. Returns their count, and their players'."""
    starts, parent, condition, inside, outside, value, players = branches
    number_of_player = np.full(len(players), -1)
    inside[0], outside[0], value[0] = 0, 0, forest.offset[score]
    count, n_players = 1, 0
    for tree, root in enumerate(forest.roots):
        slot = score - forest.first_output[tree]
        if slot < 0 or slot >= forest.value.shape[1]:
            continue
        starts[0], branch, following = root, 0, count
        while branch < count:
            node = starts[branch]
            while forest.left[node] != LEAF:
                column = forest.column[node]
                left, right = forest.left[node], forest.right[node]
                z_side = left if goes_left(forest, node, extremes[0, column]) else right
                x_side = left if goes_left(forest, node, extremes[1, column]) else right
                node = z_side
                if x_side == z_side:
                    continue
                player = player_of_column[column]
                if number_of_player[player] < 0:
                    number_of_player[player], players[n_players] = n_players, player
                    n_players += 1
                number = number_of_player[player]
                bit = 1 << number if number < _PLAYERS_PER_SET else 0
                if (inside[branch] | outside[branch]) & bit:
                    node = x_side if inside[branch] & bit else z_side
                    continue
                for side in range(2):
                    starts[count] = x_side if side else z_side
                    parent[count], condition[count], value[count] = branch, 2 * number + side, 0.0
                    inside[count] = inside[branch] | bit * side
                    outside[count] = outside[branch] | bit * (1 - side)
                    count += 1
                break
            else:
                value[branch] += forest.value[node, slot]
            branch, following = following, following + 1
    return count, n_players


@compiled()
def _table_is_faster(branches: PrunedTrees, count: int, n_players: int, n_hybrids: int) -> bool:
    """Compares rough times, in nanoseconds."""
    if n_players > _LARGEST_TABLE:
        return False
    table, following = 0.3 * n_players * (1 << n_players), 0.0
    for branch in range(1, count):
        terms, lacking = 1, branches.outside[branch]
        while lacking:
            terms, lacking = 2 * terms, lacking & (lacking - 1)
        table += terms
        following += n_hybrids * (0.5 if branches.parent[branch] == 0 else 0.05)
    return table < following


@compiled()
def _look_up(
    branches: PrunedTrees, count: int, n_players: int, coalitions: Flags, results: Floats
) -> None:
    """Multiply out each branch, as a product of factors s and 1 - s, then sum over subsets."""
    table = np.zeros(1 << n_players)
    for branch in range(count):
        term, lacking, subset = branches.value[branch], branches.outside[branch], 0
        while term != 0:
            table[branches.inside[branch] | subset] += term
            if subset == lacking:
                break
            # The next subset gains one player and loses all those before it.
            changed = subset ^ ((subset - lacking) & lacking)
            subset ^= changed
            while changed:
                term, changed = -term, changed & (changed - 1)
    for number in range(n_players):
        for first in range(0, len(table), 2 << number):
            # Unsigned indices can't wrap around, which lets the loop be vectorised.
            without, holding = np.uint64(first), np.uint64(first + (1 << number))
            for offset in range(np.uint64(1 << number)):
                table[holding + np.uint64(offset)] += table[without + np.uint64(offset)]
    for hybrid in range(len(coalitions)):
        index = 0
        for number in range(n_players):
            index |= int(coalitions[hybrid, branches.players[number]]) << number
        results[hybrid] = table[index]


@compiled()
def _follow(
    branches: PrunedTrees, count: int, n_players: int, coalitions: Flags, results: Floats
) -> None:
    """Send each word of hybrids down every branch."""
    _, parent, condition, _, _, value, players = branches
    meeting = np.empty(2 * n_players, np.int64)  # the hybrids that meet each condition
    taking = np.empty(count, np.int64)  # and those that take each branch
    for first in range(0, len(coalitions), simd.WORD):
        word = results[first : first + simd.WORD]
        taking[0] = simd.first_bits(len(word))
        for number in range(n_players):
            holding = 0
            for bit in range(len(word)):
                holding |= int(coalitions[first + bit, players[number]]) << bit
            meeting[2 * number], meeting[2 * number + 1] = ~holding, holding
        for bit in range(len(word)):
            word[bit] = value[0]
        for branch in range(1, count):
            taking[branch] = taking[parent[branch]] & meeting[condition[branch]]
            leaf = value[branch]
            remaining = np.uint64(taking[branch] if leaf != 0 else 0)
            while remaining:
                word[simd.lowest_bit(remaining)] += leaf
                remaining = simd.without_lowest_bit(remaining)
