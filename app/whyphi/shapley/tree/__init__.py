"""Interventional TreeSHAP: exact Shapley values of a forest against a background."""

from typing import NamedTuple

import numpy as np

from whyphi.shapley.arrays import Floats
from whyphi.shapley.compiled import compiled
from whyphi.shapley.forest import LEAF, Forest, goes_left
from whyphi.shapley.game import References


class PreparedForest(NamedTuple):
    forest: Forest
    score: int
    factor: float
    references: References

    @property
    def nbytes(self) -> int:
        return 0


def prepare(
    forest: Forest, score: int, factor: float, references: References, memory_budget: int
) -> PreparedForest:
    return PreparedForest(forest, int(score), float(factor), references)


def shapley_values(prepared: PreparedForest, rows: Floats, threads: int = 1) -> Floats:
    """(n, columns) to (n, players)."""
    return _walk(*prepared, np.ascontiguousarray(rows))


@compiled()
def _walk(
    forest: Forest, score: int, factor: float, references: References, rows: Floats
) -> Floats:
    phi = np.zeros((len(rows), references.n_players))
    side = np.zeros(references.n_players, np.int64)
    path = np.zeros(references.n_players + 1, np.int64)
    stack = np.zeros((len(forest.left) + 1, 4), np.int64)
    for row in range(len(rows)):
        for reference in range(len(references.rows)):
            for tree in range(len(forest.roots)):
                slot = score - forest.first_output[tree]
                if not 0 <= slot < forest.value.shape[1]:
                    continue
                stack[0, 0], stack[0, 1], stack[0, 3] = forest.roots[tree], 0, 0
                top, length = 1, 0
                while top:
                    top -= 1
                    node = stack[top, 0]
                    while length > stack[top, 1]:
                        length -= 1
                        side[path[length]] = 0
                    if stack[top, 3]:
                        path[length] = stack[top, 2]
                        side[path[length]] = stack[top, 3]
                        length += 1
                    while forest.left[node] != LEAF:
                        column = forest.column[node]
                        player = references.player_of_column[column]
                        left, right = forest.left[node], forest.right[node]
                        ours = left if goes_left(forest, node, rows[row, column]) else right
                        value = references.rows[reference, column]
                        theirs = left if goes_left(forest, node, value) else right
                        if ours != theirs and side[player] == 0:
                            stack[top, 0], stack[top, 1] = theirs, length
                            stack[top, 2], stack[top, 3] = player, -1
                            top += 1
                            side[player], path[length] = 1, player
                            length += 1
                        node = theirs if side[player] < 0 else ours
                    gains = 0
                    for position in range(length):
                        gains += side[path[position]] > 0
                    share = factor * references.weights[reference] * forest.value[node, slot]
                    for count in range(1, gains + 1):
                        share *= count / (length - gains + count)
                    for position in range(length):
                        player = path[position]
                        phi[row, player] += share / (gains if side[player] > 0 else gains - length)
                side[:] = 0
    return phi
