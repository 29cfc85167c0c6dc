"""A model as the engine sees it: for each output scale, an encoder, a head and a link."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from whyphi.models.cuts import Intake
from whyphi.models.encoders import Encoder, Steps, unchanged
from whyphi.models.links import Link
from whyphi.models.sums import Sum
from whyphi.models.watch import count_evaluations, stop_if_unwanted
from whyphi.schemas.base import Scale
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear, Network, RbfMachine
from whyphi.tables.rows import Rows


class BlackBox(NamedTuple):
    """A head that can only be called. `predict` is safe to call from several threads."""

    predict: Callable[[Rows], Floats]  # to float64 (n, scores)
    reason: str  # why no closed form applies, as a sentence for the user
    is_remote: bool = False

    def watched(self) -> "BlackBox":
        """The same head, whose calls the current `Watch` counts and may refuse."""

        def predict(rows: Rows) -> Floats:
            stop_if_unwanted()
            scores = self.predict(rows)
            count_evaluations(len(scores))
            return scores

        return self._replace(predict=predict)


class Front(NamedTuple):
    """An encoder that is the owner's code. It can only be called, and may mix features.

    `transform` is safe to call from several threads, and raises `InvalidInput` for bad rows.
    """

    transform: Callable[[Rows], Floats]  # raw rows to the head's (n, columns)
    intake: Intake  # the portable part of `transform`, which follows `code`
    reads: Flags  # (columns, features); the features that each column depends on
    is_known: bool  # whether `reads` follows from how the front is built, or was only observed
    code: Callable[[Any], Any] | None = None  # the owner's part of `transform`

    @property
    def sources(self) -> Integers:
        """The first feature that each column depends on."""
        return np.asarray(self.reads.argmax(axis=1), np.int64)

    def encode(self, rows: Rows) -> Rows:
        return Rows(self.transform(rows))


class OffsetForest(NamedTuple):
    """A forest of one score, to which the last column is added."""

    forest: Forest

    def scores(self, rows: Floats) -> Floats:
        return self.forest.scores(rows) + rows[:, -1:]


Head = Forest | OffsetForest | Linear | Network | RbfMachine | Sum | BlackBox


def forest_of(head: Head) -> Forest | None:
    """The trees of a head that has any."""
    if isinstance(head, OffsetForest):
        return head.forest
    return head if isinstance(head, Forest) else None


def forests_in(head: Head) -> list[Forest]:
    """Every forest that adds to a head's scores, whether or not a link bends it first."""
    if isinstance(head, Sum):
        return head.forests()
    return [forest] if (forest := forest_of(head)) else []


class Traits(NamedTuple):
    """What planning needs to know about a kind of head."""

    default_budget: int  # model evaluations for a row: about 100 ms for a typical model
    runs_in: Literal["kernels", "library", "remote"] = "kernels"
    enumeration_discount: int = 1  # how many enumerated hybrids take as long as one sampled
    why_no_closed_form: str = "No closed form applies on this scale."


_KERNEL_TRAITS = {
    Linear: Traits(150_000),
    # Enumerated hybrids share most of their paths through a tree, and sampled ones don't.
    Forest: Traits(120_000, enumeration_discount=8),
    OffsetForest: Traits(120_000, enumeration_discount=8),
    Network: Traits(100_000),
    RbfMachine: Traits(30_000),
    Sum: Traits(60_000, enumeration_discount=4),
}


class Scorer(NamedTuple):
    """Computes one scale. Scales that differ only by link share the same encoder and head."""

    encoder: Encoder
    head: Head
    link: Link = Link()

    @property
    def traits(self) -> Traits:
        if isinstance(self.encoder, Front):
            traits = _KERNEL_TRAITS[type(self.head)]._replace(runs_in="library")
            mixes = self.encoder.reads.sum(axis=1).max() > 1  # then each hybrid is scored whole
            return traits._replace(enumeration_discount=1) if mixes else traits
        if not isinstance(self.head, BlackBox):
            return _KERNEL_TRAITS[type(self.head)]
        if self.head.is_remote:
            return Traits(10_000, "remote", why_no_closed_form=self.head.reason)
        return Traits(50_000, "library", why_no_closed_form=self.head.reason)

    def columns_read(self) -> Flags:
        """A flag for each encoded column, false if it can't change any score."""
        head, n_columns = self.head, len(self.encoder.sources)
        if forest := forest_of(head):
            is_read = np.bincount(forest.column[forest.left != LEAF], minlength=n_columns) > 0
            is_read[-1] |= isinstance(head, OffsetForest)
            return is_read
        if isinstance(head, Sum):
            is_read = np.zeros(n_columns, np.bool_)
            for columns, each in head.plain_heads():
                is_read[columns[Scorer(unchanged(len(columns)), each).columns_read()]] = True
            return is_read
        if isinstance(head, Linear | Network):
            weights = head.coefficients if isinstance(head, Linear) else head.layers[0].weights
            return np.asarray(weights.any(axis=1))
        return np.ones(n_columns, np.bool_)

    def scores(self, encoded: Rows) -> Floats:
        """Encoded rows to the head's (n, scores), before the link."""
        if isinstance(self.head, BlackBox):
            return self.head.predict(encoded)
        return self.head.scores(encoded.values)

    def predict(self, rows: Rows) -> Floats:
        """Raw rows to (n, targets). A regressor with one output gives one column."""
        return self.link.apply(self.scores(self.encoder.encode(rows)))

    def without_front(self, reason: str = "") -> "Scorer":
        """The same scale, as a black box if it has a `Front`. `reason` says why."""
        if not isinstance(self.encoder, Front):
            return self
        head = BlackBox(lambda rows: self.scores(self.encoder.encode(rows)), reason)
        return Scorer(unchanged(self.encoder.reads.shape[1]), head, self.link)


class Model(NamedTuple):
    signature: Signature
    scorers: dict[Scale, Scorer]  # the same scales as `signature.units`
    has_workers: bool = False  # its owner's code runs in other processes, where it may hang
    engineering: "Engineering | None" = None  # with `explain_after`


class Engineering(NamedTuple):
    """A model in two halves, of which only the second is explained."""

    transform: Callable[[Rows], Rows]  # raw rows to engineered ones; raises `InvalidInput`
    steps: Steps | None  # the same, if it is portable
    rest: Model
