"""The game whose Shapley value every method computes.

For a row x and a set S of players, v(S) is the weighted mean, over the reference rows z, of the
model's output on the hybrid row that takes S from x and the rest from z.
"""

from collections.abc import Callable
from typing import NamedTuple

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.native.compiled import compiled


class EncodedBackground(NamedTuple):
    """A background as the model's head sees it: encoded, with equal rows merged."""

    rows: Floats  # (references, columns)
    weights: Floats  # (references,), positive, summing to 1
    player_of_column: Integers  # (columns,)
    n_players: int


class Game(NamedTuple):
    """One row's game, for methods that only evaluate the model.

    `evaluate(references, coalitions)` takes n indices of reference rows and an (n, players) array
    that is true where the hybrid takes the player from x. It returns the n outputs, and bounds
    its own working memory. It is fastest if the hybrids of one reference row are neighbours.
    """

    evaluate: Callable[[Integers, Flags], Floats]
    differs: Flags  # (references, players); false where the player is a dummy for that reference
    weights: Floats  # (references,)
    prediction: float  # the output on x
    reference_outputs: Floats  # (references,)
    # Is shown the references, coalitions and (2, n) outputs of an estimator's complementary draws.
    observe: Callable[[Integers, Flags, Floats], None] | None = None
    is_cheap: bool = False  # a hybrid takes less time to evaluate than to fit a large surrogate to


class Budget(NamedTuple):
    max_evaluations: int  # a hard cap on the hybrids passed to `Game.evaluate`
    tolerance: float | None  # stop once no standard error is larger
    seed: int
    with_pairs: bool = False  # also find the interaction indices


class Solution(NamedTuple):
    """One row's values. `standard_error` is None where nothing was sampled."""

    phi: Floats  # (players,)
    standard_error: Floats | None = None
    evaluations: int = 0
    converged: bool = True  # false if a tolerance was asked for and not reached
    pairs: Floats | None = None  # (players, players) interaction indices, if they were asked for
    pair_errors: Floats | None = None


@compiled(_nrt=False)
def list_players(differs: Flags, players: Integers) -> int:
    """Put those that differ at the front of `players`, and return their count."""
    size = 0
    for player in range(len(differs)):
        players[size] = player
        size += differs[player]
    return size
