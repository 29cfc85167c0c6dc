"""A forest's scores on hybrids.

A hybrid of x and z has a choice only at a fork: a split that sends x and z different ways. So for
each run the trees are pruned to their forks, which leaves a few branches of each. A branch is
taken by the coalitions that hold some players and lack some others. The branches are then either
followed by hundreds of coalitions at once, one to a bit, or summed into a table of every coalition.

A *condition* is twice a player's number, plus 1 if coalitions must hold the player, not lack it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forest import LEAF, Forest, goes_left, which_go_left
from whyphi.shapley.hybrids.batch import Hybrids, end_of_run
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine
from whyphi.shapley.native.simd import LANES, WORD

Words = NDArray[np.uint64]
Numbers = NDArray[np.uint32]

_MOST_NODES = 1 << 20  # in all the runs that are pruned together
_LARGEST_TABLE = 20  # players
# A word of a table has a bit for each coalition of six players. Entry s of `_MEETING` has the bits
# of those that hold the set s, and entry WORD + s of those that lack it.
_PLAYERS_PER_WORD = 6
_MEETING = np.array(
    [
        sum(1 << held for held in range(WORD) if (held ^ flip) & members == members)
        for flip in (0, WORD - 1)
        for members in range(WORD)
    ],
    np.uint64,
)


class _Pruned(NamedTuple):
    """The pruned trees of several runs. Branch 0 starts at every root, and all hybrids take it."""

    branches: Numbers  # (runs, n, 2); each one's parent and condition
    leaves: Numbers  # (runs, n, 2); each one's branch, and its place in the forest's `value`
    n_branches: Words  # (runs,)
    n_leaves: Words


class _Run(NamedTuple):
    """One run's part of `_Pruned`, in which only the players at its forks are numbered."""

    branches: Numbers
    leaves: Numbers
    players: Integers  # by number
    coalitions: Flags


class _Walk(NamedTuple):
    """Working memory for taking several runs down the trees together. Each is a bit of a word."""

    values: Floats  # (columns, WORD); the runs' reference rows
    settled: Words  # (conditions,); the runs in which every hybrid that gets here meets it
    stack: Words  # (n, 5); the nodes still to visit: see `_push`
    path: Words  # (depth, 2); the runs that forked at each step to here, and on what condition
    current: Numbers  # (depth, runs); the branch that each run is on


@compiled()
def scores(forest: Forest, wanted: Integers, hybrids: Hybrids) -> Floats:
    """The wanted scores, (n, wanted)."""
    n_hybrids, n_players = hybrids.coalitions.shape
    size = (len(forest.left) + 2) | 8  # an uneven stride spreads the runs' lists over the cache
    at_once = min(max(_MOST_NODES // size, 1), WORD)
    lists, counts = np.empty((2, at_once, size, 2), np.uint32), np.empty((2, at_once), np.uint64)
    pruned = _Pruned(lists[0], lists[1], counts[0], counts[1])
    walk = _Walk(
        np.empty((len(hybrids.row), WORD)),
        np.empty(2 * n_players, np.uint64),
        np.empty((size, 5), np.uint64),
        np.empty((size, 2), np.uint64),
        np.empty((size, at_once), np.uint32),
    )
    edges, numbering = np.zeros(at_once + 1, np.int64), np.empty((2, n_players), np.int64)
    results = np.zeros((len(wanted), n_hybrids + WORD))  # the last word may reach past the end
    while edges[0] < n_hybrids:
        n_runs = _start_walk(hybrids, edges, walk)
        for position, score in enumerate(wanted):
            _prune(forest, score, hybrids, n_runs, walk, pruned)
            for index in range(n_runs):
                start, stop = edges[index], edges[index + 1]
                branches = pruned.branches[index, : pruned.n_branches[index]]
                leaves = pruned.leaves[index, : pruned.n_leaves[index]]
                players = numbering[0, : _renumber(branches, numbering[0], numbering[1])]
                run = _Run(branches, leaves, players, hybrids.coalitions[start:stop])
                for hybrid in range(start, stop):
                    results[position, hybrid] = forest.offset[score]
                if _table_is_faster(run):
                    _look_up(run, forest.value, results[position, start:stop])
                else:
                    _follow(run, forest.value, results, position * results.shape[1] + start)
        edges[0] = edges[n_runs]
    return results[:, :n_hybrids].T


@subroutine()
def _start_walk(hybrids: Hybrids, edges: Integers, walk: _Walk) -> int:
    """Take up the runs from `edges[0]` on. Returns their count, and leaves their ends in `edges`.

    A player that all of a run's coalitions hold, or none, is settled from the start.
    """
    for condition in range(len(walk.settled)):
        walk.settled[condition] = 0
    run = 0
    while run + 1 < len(edges) and edges[run] < len(hybrids.references):
        start, reference = edges[run], hybrids.references[edges[run]]
        stop = edges[run + 1] = end_of_run(hybrids.references, start)
        for column, player in enumerate(hybrids.player_of_column):
            value = walk.values[column, run] = hybrids.background[reference, column]
            if value != hybrids.row[column]:
                is_held, hybrid = hybrids.coalitions[start, player], start
                while hybrid < stop and hybrids.coalitions[hybrid, player] == is_held:
                    hybrid += 1
                walk.settled[2 * player + is_held] |= np.uint64(hybrid == stop) << np.uint64(run)
        run += 1
    return run


@subroutine()
def _prune(
    forest: Forest, score: int, hybrids: Hybrids, n_runs: int, walk: _Walk, pruned: _Pruned
) -> None:
    """Fill in the runs' branches and leaves, in the trees behind a score."""
    values, settled, stack, path, current = walk
    zero, one, width = np.uint64(0), np.uint64(1), forest.value.shape[1]
    for run in range(n_runs):
        pruned.n_branches[run], pruned.n_leaves[run], current[0, run] = 1, 0, 0
    for tree, root in enumerate(forest.roots):
        slot, steps = score - forest.first_output[tree], zero
        everyone = simd.first_bits(n_runs) if 0 <= slot < width else zero
        height = _push(stack, zero, root, zero, everyone, zero, zero)
        while True:
            depth = stack[height - one, 1] if height else zero
            while steps > depth:  # go back up to the next node's parent
                steps -= one
                settled[path[steps, 1]] ^= path[steps, 0]
            if not height:
                break
            height, steps = height - one, depth + one
            node, reaching = stack[height, 0], stack[height, 2]
            forking, condition = stack[height, 3], stack[height, 4]
            path[depth, 0], path[depth, 1] = forking, condition
            settled[condition] ^= forking
            for run in range(current.shape[1]):
                current[steps, run] = current[depth, run]
            _append(forking, current[steps], condition, pruned.branches, pruned.n_branches)
            if forest.left[node] == LEAF:
                place = np.int64(node) * width + slot
                _append(reaching, current[steps], place, pruned.leaves, pruned.n_leaves)
                continue
            column, left, right = forest.column[node], forest.left[node], forest.right[node]
            z_left = which_go_left(forest, node, values[column], reaching)
            x_left = goes_left(forest, node, hybrids.row[column])
            x_side, z_side, apart = (left, right, ~z_left) if x_left else (right, left, z_left)
            lacking = np.uint64(2 * hybrids.player_of_column[column])
            to_z = reaching & apart & ~settled[lacking + one]
            to_x = reaching & ~(apart & settled[lacking])
            height = _push(stack, height, z_side, steps, to_z, to_z & to_x, lacking)
            height = _push(stack, height, x_side, steps, to_x, to_z & to_x, lacking + one)


@compiled(inline="always")
def _push(
    stack: Words,
    height: np.uint64,
    node: int,
    depth: np.uint64,
    reaching: np.uint64,
    forking: np.uint64,
    condition: np.uint64,
) -> np.uint64:
    """Stack a node if any runs reach it. Those `forking` do so on a new branch, on `condition`."""
    stack[height, 0], stack[height, 1], stack[height, 2] = node, depth, reaching
    stack[height, 3], stack[height, 4] = forking, condition
    return height + np.uint64(reaching != 0)


@subroutine(forceinline=True)
def _append(runs: np.uint64, current: Numbers, item: int, lists: Numbers, lengths: Words) -> None:
    """List each run's current branch with the item. The new entry becomes its current one."""
    while runs:
        run, runs = simd.lowest_bit(runs), simd.without_lowest_bit(runs)
        length = lengths[run]
        lists[run, length, 0], lists[run, length, 1] = current[run], item
        current[run], lengths[run] = length, length + np.uint64(1)


@subroutine()
def _renumber(branches: Numbers, players: Integers, numbers: Integers) -> int:
    """Number the conditions' players as they are met, list them, and return their count."""
    for place in range(len(numbers)):
        numbers[place] = -1
    count, one = 0, np.uint32(1)
    for branch in range(1, len(branches)):
        condition = branches[np.uint64(branch), 1]
        player = np.uint64(condition >> one)
        if numbers[player] < 0:
            numbers[player], players[count] = count, player
            count += 1
        branches[np.uint64(branch), 1] = 2 * numbers[player] + np.int64(condition & one)
    return count


@subroutine()
def _table_is_faster(run: _Run) -> bool:
    """Compares rough times, in nanoseconds."""
    n_players, n_leaves = len(run.players), len(run.leaves)
    following = len(run.coalitions) * (0.017 * n_leaves + 0.002 * len(run.branches))
    table = 0.05 * n_players * 2.0**n_players + 12 * n_leaves
    return n_players <= _LARGEST_TABLE and table < following


@compiled()
def _look_up(run: _Run, values: Floats, results: Floats) -> None:
    """Make a table of every coalition, with a row for each set of the players after the first six.

    A branch is a product of factors s and 1 - s. Those of the later players are multiplied out, and
    each term goes in its set's row. Then each row is summed over its subsets.
    """
    branches, leaves, players, coalitions = run
    n_later = max(len(players) - _PLAYERS_PER_WORD, 0)
    table, word = np.zeros((1 << n_later, WORD)), np.empty((1, 1), np.uint64)
    sets = np.zeros((len(branches), 2), np.int64)  # the players that each must lack, and hold
    for branch in range(1, len(branches)):
        parent, condition = branches[branch, 0], np.int64(branches[branch, 1])
        sets[branch, 0], sets[branch, 1] = sets[parent, 0], sets[parent, 1]
        sets[branch, condition & 1] |= 1 << (condition >> 1)
    for leaf in range(len(leaves)):
        lacking, holding = sets[leaves[leaf, 0], 0], sets[leaves[leaf, 0], 1]
        word[0, 0] = _MEETING[holding % WORD] & _MEETING[WORD + lacking % WORD]
        holding, lacking = holding >> _PLAYERS_PER_WORD, lacking >> _PLAYERS_PER_WORD
        subset = lacking
        for _ in range(1 << np.int64(simd.count_bits(lacking))):
            sign = 1.0 - 2.0 * (simd.count_bits(subset) & np.uint64(1))
            term = simd.add_where(simd.zero_tile(), word, 0, sign * values.flat[leaves[leaf, 1]])
            simd.add_tile(table, (holding | subset) * WORD, LANES, term)
            subset = (subset - 1) & lacking
    for number in range(n_later):
        step = LANES << number  # in vectors
        for first in range(0, len(table) * LANES, 2 * step):
            for vector in range(first, first + step):
                simd.add_to(table, vector + step, simd.load(table, vector))
    for hybrid in range(len(coalitions)):
        index = 0
        for number in range(len(players)):
            index |= int(coalitions[hybrid, np.uint64(players[number])]) << number
        results[hybrid] += table.flat[index]


@compiled()
def _follow(run: _Run, values: Floats, results: Floats, start: int) -> None:
    """Send the hybrids down every branch, and add their leaves to `results.flat[start:]`."""
    branches, leaves, players, coalitions = run
    # The hybrids that take each branch, and then those that meet each condition.
    words = np.empty((len(branches) + 2 * len(players), LANES), np.uint64)
    for first in range(0, len(coalitions), LANES * WORD):
        n_words = min(-((first - len(coalitions)) // WORD), LANES)
        for word in range(n_words):
            some = coalitions[first + word * WORD : first + (word + 1) * WORD]
            words[0, word] = simd.first_bits(len(some))
            for number, player in enumerate(players):
                holding, row = 0, len(branches) + 2 * number
                for bit in range(len(some)):
                    holding |= int(some[bit, player]) << bit
                words[row, word], words[row + 1, word] = ~holding, holding
        for branch in range(np.uint64(1), np.uint64(len(branches))):
            simd.intersect(words, branch, branches[branch, 0], len(branches) + branches[branch, 1])
        for word in range(n_words):
            sums = simd.zero_tile()
            for leaf in range(len(leaves)):
                value = values.flat[leaves[leaf, 1]]
                sums = simd.add_where(sums, words, leaves[leaf, 0] * LANES + word, value)
            simd.add_tile(results, start + first + word * WORD, LANES, sums)
