"""Rows on which a faulty copy of a model is likely to differ from the model."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from whyphi.models.encoders import Encoder
from whyphi.models.model import Scorer
from whyphi.models.verify.threshold_search import Crossings, find_crossings, steps_of, unguarded
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Flags, Floats, Indices, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.tables.rows import Rows

_ROWS = 256  # of each kind, unless the model is so wide that they would exceed `_CELLS`
_CELLS = 250_000
_TREES = 128
_MAX_CATEGORY_CELLS = 20_000_000
_FAR = np.array([1e30, 1e12, 1e6, 1e3])


def sample_size(n_features: int) -> int:
    """How many of a background's rows are enough to check a model on."""
    return int(np.clip(4 * _CELLS // n_features, 64, 4 * _ROWS))


class Prober:
    """Makes (n, features) probes from a background, the same ones every time."""

    def __init__(self, features: Sequence[Feature], background: Rows) -> None:
        self.features = features
        self.background = background.values
        self.unseen = (*background.unseen, _new_label(features, background))
        self.unseen_code = -float(len(self.unseen))
        self.random = np.random.default_rng(0)
        self.count = int(np.clip(_CELLS // len(features), 16, _ROWS))
        self.is_number = np.array([feature.type == "number" for feature in features])
        finite = np.where(np.isinf(self.background), np.nan, self.background)
        self.low = np.nan_to_num(np.fmin.reduce(finite))
        self.high = np.nan_to_num(np.fmax.reduce(finite))
        spread = self.high - self.low
        self.span = np.where(spread > 0, spread, np.maximum(np.abs(self.high), 1.0))

    def rows(self, values: Floats) -> Rows:
        return Rows(np.ascontiguousarray(values), self.unseen)

    def hybrids(self, count: int | None = None) -> Floats:
        """Every cell from a background row of its own."""
        shape = (self.count if count is None else count, len(self.features))
        origin = self.random.integers(len(self.background), size=shape)
        return np.take_along_axis(self.background, origin, axis=0)

    def categories(self, n_encoded: int = 0) -> Floats:
        """Every category of every feature, unless so many rows would encode to too many cells."""
        sizes = [len(feature.categories) for feature in self.features]
        if not any(sizes):
            return self.background[:0]
        most = max(_MAX_CATEGORY_CELLS // max(len(sizes), n_encoded), 16)
        values = self.hybrids(min(max(self.count, *sizes), most))
        for position in np.flatnonzero(sizes):
            count = max(len(values), sizes[position])
            values[:, position] = self.random.permutation(count)[: len(values)] % sizes[position]
        return values

    def missing(self, bases: Floats) -> Floats:
        accepts = np.array([feature.accepts_missing for feature in self.features])
        return self.replaced(bases, accepts, np.nan)

    def unknown(self, bases: Floats) -> Floats:
        accepts = np.array([feature.accepts_unknown for feature in self.features])
        return self.replaced(bases, accepts & ~self.is_number, self.unseen_code)

    def unusual(self) -> Floats:
        """Values above and below the background's range, and zero, which can mean missing."""
        distance = self.span * self.random.uniform(0, 3, (self.count // 4, len(self.features)))
        return np.vstack(
            [
                self.replaced(self.hybrids(len(distance)), self.is_number, replacement)
                for replacement in (self.high + distance, 0.0, self.low - distance)
            ]
        )

    def thresholds(self, scorer: Scorer) -> Floats:
        """Both sides of the edges of the encoder's bins and of the head's splits."""
        encoder, head = unguarded(scorer.encoder), scorer.head
        if not self.is_number.any():
            return self.background[:0]
        grid = self._grid(encoder)
        is_numeric = self.is_number[encoder.sources]
        columns, thresholds = steps_of(encoder, grid, np.flatnonzero(is_numeric))
        if isinstance(head, Forest):
            splits = np.flatnonzero((head.left != LEAF) & is_numeric[head.column])
            splits = self.random.choice(splits, min(len(splits), 4 * self.count), replace=False)
            columns = np.concatenate([columns, head.column[splits]])
            thresholds = np.concatenate([thresholds, head.threshold[splits]])
        if not len(columns):
            return self.background[:0]
        scattered = self._scattered(find_crossings(encoder, grid, columns, thresholds))
        if not isinstance(head, Forest) or not len(head.roots):
            return scattered

        bases = np.vstack([self.hybrids(), scattered])
        nodes = self._reached_splits(head, encoder.encode(self.rows(bases)).values, is_numeric)
        bases, nodes = bases[nodes != LEAF], nodes[nodes != LEAF]
        found = find_crossings(
            encoder, grid, head.column[nodes].astype(np.int64), head.threshold[nodes]
        )
        is_usable = _is_usable(found)
        sides = np.stack([bases, bases])
        sides[:, np.arange(len(bases)), found.features] = found.values.T
        return np.vstack([scattered, *sides[:, is_usable]])

    def replaced(self, bases: Floats, eligible: Flags, replacement: Floats | float) -> Floats:
        """Each row has one eligible feature replaced, by turns; every other row has several."""
        positions = self.random.permutation(np.flatnonzero(eligible))
        if not len(positions):
            return bases[:0]
        share = np.arange(len(bases))[:, None] % 2 * 0.3
        chosen = eligible & (self.random.random(bases.shape) < share)
        chosen[np.arange(len(bases)), np.resize(positions, len(bases))] = True
        return np.where(chosen, replacement, bases)

    def _grid(self, encoder: Encoder) -> Rows:
        """Rows in which every number rises, as far beyond the background as the encoder allows."""
        ordered = np.sort(np.where(np.isfinite(self.background), self.background, self.low), axis=0)
        inside = ordered[np.linspace(0, len(ordered) - 1, 64).astype(int)]
        reach = np.concatenate([_FAR, np.linspace(4, 0.1, 8)])[:, None] * self.span
        # An encoder such as the logarithm takes small positive numbers, but no negative ones.
        wide = np.vstack([self.low - reach, inside, self.high + reach, 1e-9 * self.span])
        wide = np.where(self.is_number, np.sort(wide, axis=0), self.background[0])
        with suppress(Exception):  # whatever a library's encoder raises for values out of range
            encoder.encode(self.rows(wide))
            return self.rows(wide)
        return self.rows(np.where(self.is_number, inside, self.background[0]))

    def _scattered(self, found: Crossings) -> Floats:
        """Rows with most values at some threshold. They reach nodes that no background row does."""
        values = self.hybrids()
        is_usable = _is_usable(found)
        for feature in np.unique(found.features[is_usable]):
            choices = found.values[is_usable & (found.features == feature)].ravel()
            chosen = self.random.random(len(values)) < 0.8
            values[chosen, feature] = self.random.choice(choices, chosen.sum())
        return values

    def _reached_splits(self, forest: Forest, encoded: Floats, is_numeric: Flags) -> Integers:
        """For each row, a numeric split on its way through one tree, or LEAF if it meets none."""
        picked = np.full(len(encoded), LEAF)
        splits = np.flatnonzero(forest.left != LEAF)
        parent = np.full(len(forest.left), LEAF)
        parent[forest.left[splits]] = parent[forest.right[splits]] = splits
        rows = np.arange(len(encoded))
        roots = self.random.permutation(forest.roots)[:_TREES]
        nodes = _leaves(forest, roots, encoded)[rows, rows % len(roots)]
        met = np.zeros(len(encoded))
        while (has_parent := parent[nodes] != LEAF).any():
            rows, nodes = rows[has_parent], parent[nodes[has_parent]]
            counts = is_numeric[forest.column[nodes]]
            met[rows] += counts
            # Reservoir sampling: each split on the way is as likely to be kept as any other.
            keep = counts & (self.random.random(len(rows)) * met[rows] < 1)
            picked[rows[keep]] = nodes[keep]
        return picked


def _leaves(forest: Forest, roots: Indices, encoded: Floats) -> Integers:
    """(rows, roots): where each row ends, by scoring trees whose values are their nodes' ids."""
    numbered = forest._replace(
        roots=roots,
        first_output=np.arange(len(roots), dtype=np.int32),
        value=np.arange(len(forest.left), dtype=np.float64).reshape(-1, 1),
        offset=np.zeros(len(roots)),
    )
    return numbered.scores(encoded).astype(np.int64)


def _is_usable(found: Crossings) -> Flags:
    """Libraries use huge and infinite thresholds to set missing values apart."""
    is_usable: Flags = (np.abs(found.values) < _FAR[0]).all(axis=1)
    return is_usable


def _new_label(features: Sequence[Feature], background: Rows) -> str | int:
    """A label that no feature has: a number if all labels are, as a library may insist on that."""
    labels = [*background.unseen, *(label for each in features for label in each.categories)]
    numbers = [label for label in labels if not isinstance(label, str)]
    if labels and len(numbers) == len(labels):
        return int(max(numbers)) + 1
    label = "unseen"
    while label in labels:
        label += "?"
    return label
