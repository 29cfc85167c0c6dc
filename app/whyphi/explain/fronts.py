"""A model's front against one background: encodes rows together with their mixtures."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from whyphi.explain.background.rows import Background, merge_equal_rows
from whyphi.models.model import Front, Scorer
from whyphi.schemas.base import Structure
from whyphi.schemas.errors import InvalidInput
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.game import EncodedBackground
from whyphi.shapley.mixtures.design import find_design
from whyphi.shapley.mixtures.mixer import Mixer, TransformedBackground, trace
from whyphi.shapley.mixtures.table import Mixtures
from whyphi.tables.rows import Rows

# What the front may be sent for one row. A model that needs more is treated as a black box.
_MOST_ROWS, _MOST_CELLS = 1 << 18, 1 << 24
# A batch goes to the front in calls of this size, which repay their overhead.
_ROWS_PER_CALL, _CELLS_PER_CALL = 1 << 16, 1 << 21


class EncodedRows(NamedTuple):
    """Rows as a head reads them."""

    rows: Rows
    # By index, the rows for which a column may depend on more than its usual one player. None
    # stands for a row that has no usable mixtures, and must be explained through the whole model.
    mixtures: Mapping[int, Mixtures | None]


class PreparedFront(NamedTuple):
    front: Front
    references: EncodedBackground
    mixer: Mixer | None  # None if each column is known to depend on one player
    mixed_reads: Flags | None  # (columns, players), if some column depends on several

    @property
    def structure(self) -> Structure:
        return "known" if self.front.is_known else "observed"

    @property
    def rows_per_row(self) -> int:
        """How many rows the front is sent for each row that is explained."""
        return self.mixer.rows_per_row if self.mixer else 1

    @property
    def rows_per_block(self) -> int:
        """How many rows to explain with one call of the front."""
        most = min(_ROWS_PER_CALL, _CELLS_PER_CALL // max(self.front.reads.shape))
        return max(most // self.rows_per_row, 1)

    @property
    def nbytes(self) -> int:
        return self.mixer.nbytes if self.mixer else 0

    def encode(self, rows: Rows) -> EncodedRows:
        if not len(rows.values):  # the owner's steps may refuse an empty table
            return EncodedRows(Rows(self.references.rows[:0]), {})
        if self.mixer is None:
            return EncodedRows(self.front.encode(rows), {})
        try:
            encoded, found = self._mix(rows)
        except InvalidInput:
            encoded = self.front.transform(rows)  # raises again if a row itself is at fault
            found = self._mix_halves(rows)
        mixtures = {
            index: each
            for index, each in enumerate(found)
            if self.mixed_reads is not None or each is None or each.design is not self.mixer.design
        }
        return EncodedRows(Rows(encoded), mixtures)

    def _mix(self, rows: Rows) -> tuple[Floats, list[Mixtures | None]]:
        assert self.mixer is not None
        return self.mixer.mix(
            lambda values: self.front.transform(Rows(values, rows.unseen)),
            rows.values,
            _most_rows(self.front),
        )

    def _mix_halves(self, rows: Rows) -> list[Mixtures | None]:
        """For rows of which some have a mixture that the front refuses. Those get None."""
        if len(rows.values) == 1:
            return [None]
        found = []
        for values in np.array_split(rows.values, 2):
            try:
                found += self._mix(rows._replace(values=values))[1]
            except InvalidInput:
                found += self._mix_halves(rows._replace(values=values))
        return found


def prepare_front(
    scorer: Scorer, background: Background, player_of_feature: Integers
) -> PreparedFront | None:
    """Prepare the background for a model behind a `Front`.

    Returns None if one row would need too many mixtures with this background.
    """
    front, n_players = scorer.encoder, int(player_of_feature.max()) + 1
    assert isinstance(front, Front)
    is_needed = scorer.columns_read()
    reads = np.zeros((len(is_needed), n_players), np.bool_)
    columns, features = np.nonzero(front.reads & is_needed[:, None])
    reads[columns, player_of_feature[features]] = True
    # Rows that are equal only once transformed may still mix differently.
    raw, weights = merge_equal_rows(background.rows.values, background.weights)
    if not front.is_known:
        distinct = background.rows._replace(values=raw)
        reads |= _reads_within(front, distinct, player_of_feature) & is_needed[:, None]
    design = find_design(reads)
    if design is None or (len(design.coalitions) - 2) * len(raw) > _most_rows(front):
        return None
    encoded = front.transform(background.rows._replace(values=raw))
    references = EncodedBackground(encoded, weights, reads.argmax(axis=1), n_players)
    if design.is_column_wise and front.is_known:
        return PreparedFront(front, references, None, None)
    transformed = TransformedBackground(raw, encoded, player_of_feature)
    mixer = Mixer(transformed, reads, design, is_needed, is_known=front.is_known)
    return PreparedFront(front, references, mixer, None if design.is_column_wise else reads)


def _reads_within(front: Front, background: Rows, player_of_feature: Integers) -> Flags:
    """(columns, players), as seen in a background, which may not be the one first observed."""
    n_players = int(player_of_feature.max()) + 1
    n_paths = max(_MOST_CELLS // 4 // ((n_players + 1) * max(front.reads.shape)), 1)
    starts = background.values[:: -(-len(background.values) // n_paths)]
    try:
        return trace(
            lambda values: front.transform(background._replace(values=values)),
            starts,
            np.roll(starts, len(starts) // 2, axis=0),
            player_of_feature,
        )
    except InvalidInput:  # each row's own check remains
        return np.zeros((len(front.reads), n_players), np.bool_)


def _most_rows(front: Front) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // max(front.reads.shape))
