"""Has a row's mixtures transformed, and finds out which players each column depends on."""

import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.mixtures.design import Design, find_design
from whyphi.shapley.mixtures.table import Mixtures, look_up

Transform = Callable[[Floats], Floats]  # (n, features) to (n, columns), each row on its own
# The check of one row. It yields rows that it needs transformed, and returns the row's mixtures.
_Check = Generator[Floats, Floats, Mixtures | None]

# Background rows with which a row is checked. A small background's rows are used several times.
_FEWEST_CHECKED, _MOST_CHECKED = 16, 128
_WIDENINGS = 4
_TRACED = 32  # failed checks that are followed up at each widening
# Vectorised code may round a row differently according to its place in the batch.
_ROUNDING = 1e-14


class TransformedBackground(NamedTuple):
    rows: Floats  # (background rows, features)
    transformed: Floats  # (background rows, columns)
    player_of_feature: Integers


class Mixer:
    """Makes the mixtures of rows with one background. Safe to use from several threads.

    `reads` is (columns, players). Unless it `is_known`, random mixtures are sent along with the
    design's and must match their looked-up columns. They are the same for every row, so that a
    row's answer never depends on its batch. Only the columns that are `is_needed` count.
    """

    def __init__(
        self,
        background: TransformedBackground,
        reads: Flags,
        design: Design,
        is_needed: Flags,
        *,
        is_known: bool,
        suspects: Integers | None = None,
    ) -> None:
        self.design, self._background = design, background
        self._reads, self._is_needed = reads, is_needed
        count, random = len(background.rows), np.random.default_rng(0)
        n_checked = 0 if is_known else int(np.clip(count, _FEWEST_CHECKED, _MOST_CHECKED))
        checked = np.resize(random.permutation(count), n_checked)
        if suspects is not None:
            checked = np.concatenate([checked, np.resize(suspects, _FEWEST_CHECKED)])
        checks = _separating_coalitions(len(checked), reads.shape[1], random)
        self._checked = checked.repeat(checks.shape[1])
        self._checks = np.ascontiguousarray(checks.reshape(-1, reads.shape[1]))

        inner = design.coalitions[1:-1]
        others = np.concatenate([np.tile(np.arange(count), len(inner)), [0], self._checked])
        coalitions = np.vstack([inner.repeat(count, axis=0), design.coalitions[-1:], self._checks])
        self._others, self._from_row = others, coalitions[:, background.player_of_feature]
        self._n_mixed = len(inner) * count + 1

    @property
    def rows_per_row(self) -> int:
        """How many rows are transformed for each row that is explained."""
        return len(self._others)

    @property
    def nbytes(self) -> int:
        return self._from_row.nbytes + self._background.transformed.nbytes

    def mix(
        self, transform: Transform, rows: Floats, most_rows: int
    ) -> tuple[Floats, list[Mixtures | None]]:
        """The transformed (n, features) rows, and each one's mixtures, normally from one call.

        A row that fails its check gets wider dependency sets, for itself alone, which takes two
        more calls that such rows share. It has no mixtures if it would need more than `most_rows`
        of them, or keeps failing.
        """
        inputs = self._inputs(rows)
        outputs = transform(inputs.reshape(-1, rows.shape[1])).reshape(*inputs.shape[:2], -1)
        outputs = np.ascontiguousarray(outputs)
        checks = [self._check(row, own, most_rows) for row, own in zip(rows, outputs, strict=True)]
        return outputs[:, self._n_mixed - 1].copy(), _run_together(transform, checks, most_rows)

    def _inputs(self, rows: Floats) -> Floats:
        """(n, features) to (n, rows per row, features)."""
        return np.where(self._from_row, rows[:, None], self._background.rows[self._others])

    def _check(self, row: Floats, outputs: Floats, most_rows: int) -> _Check:
        mixer, background = self, self._background
        for attempt in range(_WIDENINGS + 1):
            mixtures = Mixtures(mixer.design, background.transformed, outputs[: mixer._n_mixed])
            if not len(mixer._checked):
                return mixtures
            expected = look_up(mixtures, mixer._checked, mixer._checks)
            is_wrong = _differs(outputs[mixer._n_mixed :], expected) & self._is_needed
            if not is_wrong.any():
                return mixtures
            if attempt == _WIDENINGS:
                break
            paths = _paths(*mixer._ends_to_trace(row, is_wrong), background.player_of_feature)
            found = _changes((yield paths), self._reads.shape[1])
            reads = mixer._reads | (found & self._is_needed[:, None])
            design = find_design(reads)
            if design is None or (reads == mixer._reads).all():
                break
            if (len(design.coalitions) - 2) * len(background.rows) > most_rows:
                break
            suspects = np.unique(mixer._checked[is_wrong.any(axis=1)])
            mixer = Mixer(
                background, reads, design, self._is_needed, is_known=False, suspects=suspects
            )
            outputs = yield mixer._inputs(row[None])[0]
        return None

    def _ends_to_trace(self, row: Floats, is_wrong: Flags) -> tuple[Floats, Floats]:
        """Some checks that have a wrong column, and the mixtures in which that was looked up.

        The two have the column's known players alike, so a path between them meets a new one.
        """
        rows, _, player_of_feature = self._background
        failed = np.flatnonzero(is_wrong.any(axis=1))
        traced = failed[:: -(-len(failed) // _TRACED)]
        columns, checks = is_wrong[traced].argmax(axis=1), self._checks[traced]
        held = np.take_along_axis(checks, self.design.players[columns], axis=1)
        patterns = held @ (1 << np.arange(held.shape[1])) % (1 << self.design.sizes[columns])
        looked_up = self.design.coalitions[self.design.mixture[columns, patterns]]
        others = rows[self._checked[traced]]
        return (
            np.where(checks[:, player_of_feature], row, others),
            np.where(looked_up[:, player_of_feature], row, others),
        )


def _separating_coalitions(count: int, n_players: int, random: np.random.Generator) -> Flags:
    """(count, size, players) random sets of coalitions, each of which separates every two players.

    That is, for any players p and q some coalition of the set holds p and not q. Each player is in
    its own choice of half of the coalitions, so 6 serve 20 players and 10 serve 252.
    """
    size = 2
    while math.comb(size, size // 2) < n_players:
        size += 2
    words = np.arange(1 << size)[:, None] >> np.arange(size) & 1 == 1
    halves: Flags = words[words.sum(axis=1) == size // 2]
    chosen = random.permuted(np.tile(np.arange(len(halves)), (count, 1)), axis=1)
    return np.asarray(halves[chosen[:, :n_players]].transpose(0, 2, 1))


def _run_together(
    transform: Transform, checks: list[_Check], most_rows: int
) -> list[Mixtures | None]:
    """Run every check to its end. What several want transformed goes in one call."""
    results: list[Mixtures | None] = [None] * len(checks)
    ready: list[tuple[int, Any]] = [(index, None) for index in range(len(checks))]
    while ready:
        wanted: dict[int, Floats] = {}
        total = 0
        while ready and total < most_rows:
            index, answer = ready.pop()
            try:
                wanted[index] = checks[index].send(answer)
                total += len(wanted[index])
            except StopIteration as end:
                results[index] = end.value
        if wanted:
            outputs = np.ascontiguousarray(transform(np.concatenate(list(wanted.values()))))
            ends = np.cumsum([len(each) for each in wanted.values()])
            ready += zip(wanted, np.split(outputs, ends[:-1]), strict=True)
    return results


def trace(
    transform: Transform, starts: Floats, stops: Floats, player_of_feature: Integers
) -> Flags:
    """Turn `starts` into `stops`, player by player, and say which player changed which column.

    Both are (n, features), and the result is (columns, players).
    """
    outputs = transform(_paths(starts, stops, player_of_feature))
    return _changes(outputs, int(player_of_feature.max()) + 1)


def _paths(starts: Floats, stops: Floats, player_of_feature: Integers) -> Floats:
    """(n * (players + 1), features): each path's rows in turn, the i-th with i players swapped."""
    # Every other path starts from its far end, so that a player is swapped in both surroundings.
    is_reversed = (np.arange(len(starts)) % 2 == 1)[:, None]
    first, last = np.where(is_reversed, stops, starts), np.where(is_reversed, starts, stops)
    is_swapped = player_of_feature < np.arange(player_of_feature.max() + 2)[:, None]
    return np.where(is_swapped, last[:, None], first[:, None]).reshape(-1, starts.shape[1])


def _changes(outputs: Floats, n_players: int) -> Flags:
    """From transformed `_paths` to (columns, players)."""
    by_path = outputs.reshape(-1, n_players + 1, outputs.shape[1])
    return np.asarray(_differs(by_path[:, 1:], by_path[:, :-1]).any(axis=0).T)


def _differs(one: Floats, other: Floats) -> Flags:
    """Where two arrays differ by more than rounding. NaN equals NaN."""
    unequal: Flags = one != other
    if unequal.any():
        left, right = one[unequal], other[unequal]
        with np.errstate(invalid="ignore"):
            is_close = np.abs(left - right) <= _ROUNDING * np.minimum(np.abs(left), np.abs(right))
        is_close &= np.isfinite(left)
        unequal[unequal] = ~(is_close | (np.isnan(left) & np.isnan(right)))
    return unequal
