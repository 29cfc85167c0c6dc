"""A head that adds up other heads, as voting, stacking and the folds of a calibration do."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from whyphi.models.links import Link
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear, Network, RbfMachine

PlainHead = Forest | Linear | Network | RbfMachine


class Curve(NamedTuple):
    """Straight lines between points, and level beyond the first and the last."""

    x: Floats  # ascending
    y: Floats


class Member(NamedTuple):
    """One term of a `Sum`: a head's scores, through its curves and its link, times weights."""

    columns: Integers  # the sum's columns that the head reads, in the head's order
    head: "PlainHead | Sum"
    link: Link
    weights: Floats  # (the link's outputs, the sum's scores)
    curves: tuple[Curve, ...] = ()  # one for each of the head's scores, or none

    @property
    def is_linear(self) -> bool:
        return self.link.is_linear and not self.curves

    def outputs(self, scores: Floats) -> Floats:
        """The head's (n, scores) to the link's (n, outputs)."""
        if self.curves:
            pairs = zip(scores.T, self.curves, strict=True)
            scores = np.column_stack([np.interp(score, *curve) for score, curve in pairs])
        return self.link.apply(scores)


class Sum(NamedTuple):
    members: tuple[Member, ...]
    intercept: Floats  # (scores,)

    def scores(self, rows: Floats) -> Floats:
        total = np.tile(self.intercept, (len(rows), 1))
        for member in self.members:
            own = member.head.scores(rows.take(member.columns, axis=1))
            total += member.outputs(own) @ member.weights
        return total

    def plain_heads(self) -> Iterator[tuple[Integers, PlainHead]]:
        """Each head at any depth that is not a sum, with this sum's columns that it reads."""
        for columns, head, *_ in self.members:
            if isinstance(head, Sum):
                yield from ((columns[inner], each) for inner, each in head.plain_heads())
            else:
                yield columns, head

    def forests(self) -> list[Forest]:
        """Each forest at any depth, restated over this sum's columns."""
        return [
            head._replace(column=columns[head.column].astype(np.int32))
            for columns, head in self.plain_heads()
            if isinstance(head, Forest)
        ]


def count_scores(head: PlainHead | Sum) -> int:
    if isinstance(head, Network):
        return len(head.layers[-1].bias)
    return len(head.offset if isinstance(head, Forest) else head.intercept)


def add_up(members: Sequence[Member], intercept: Floats, n_columns: int) -> Forest | Linear | Sum:
    """The simplest head for a sum. Where no link is in the way, trees merge, and so do lines."""
    forests, linears, others = [], [], []
    waiting = list(members)
    while waiting:
        member = waiting.pop(0)
        if not member.is_linear:
            others.append(member)
            continue
        columns, head = member.columns, member.head
        weights = member.link.apply(np.eye(count_scores(head))) @ member.weights
        if isinstance(head, Sum):
            intercept = intercept + head.intercept @ weights
            waiting += [
                each._replace(columns=columns[each.columns], weights=each.weights @ weights)
                for each in head.members
            ]
        elif isinstance(head, Forest):
            intercept = intercept + head.offset @ weights
            forests.append((columns, head, weights))
        elif isinstance(head, Linear):
            intercept = intercept + head.intercept @ weights
            linears.append((columns, head.coefficients @ weights))
        else:
            others.append(member)

    identity = np.eye(len(intercept))
    if forests:
        forest = _merged_forest(forests, len(intercept))
        if not linears and not others:
            return forest._replace(offset=intercept)
        others.append(Member(np.arange(n_columns), forest, Link(), identity))
    if linears:
        # Only over their own columns: a tree's may hold NaN, which a coefficient of 0 would spread.
        read = np.unique(np.concatenate([columns for columns, _ in linears]))
        coefficients = np.zeros((len(read), len(intercept)))
        for columns, own in linears:  # a bagged model may have drawn one column twice
            np.add.at(coefficients, read.searchsorted(columns), own)
        if not others and len(read) == n_columns:
            return Linear(coefficients, intercept)
        others.append(Member(read, Linear(coefficients, 0 * identity[0]), Link(), identity))
    return Sum(tuple(others), intercept)


def _merged_forest(forests: list[tuple[Integers, Forest, Floats]], n_scores: int) -> Forest:
    """All the weighted trees, without their offsets. A leaf holds as few scores as it can."""
    blocks = [
        {first: weights[first : first + head.value.shape[1]] for first in set(head.first_output)}
        for _, head, weights in forests
    ]
    touched = [np.flatnonzero(block.any(axis=0)) for each in blocks for block in each.values()]
    width = max((int(np.ptp(scores)) + 1 for scores in touched if len(scores)), default=1)
    moved = []
    nodes = words = 0
    for (columns, head, _), own_blocks in zip(forests, blocks, strict=True):
        first_of_node = np.repeat(head.first_output, np.diff(head.roots, append=len(head.left)))
        first_output, value = head.first_output.copy(), np.zeros((len(head.left), width))
        for first, block in own_blocks.items():
            start = min(int(block.any(axis=0).argmax()), n_scores - width)
            first_output[head.first_output == first] = start
            chosen = first_of_node == first
            value[chosen] = head.value[chosen] @ block[:, start : start + width]
        is_leaf = head.left == LEAF
        moved.append(
            head._replace(
                roots=head.roots + nodes,
                first_output=first_output,
                left=np.where(is_leaf, LEAF, head.left + nodes),
                right=np.where(is_leaf, LEAF, head.right + nodes),
                column=columns[head.column].astype(np.int32),
                category_start=head.category_start[1:] + words,
                value=value,
            )
        )
        nodes, words = nodes + len(head.left), words + len(head.category_words)
    joined = Forest(*(np.concatenate(arrays) for arrays in zip(*moved, strict=True)))
    return joined._replace(
        category_start=np.insert(joined.category_start, 0, 0), offset=np.zeros(n_scores)
    )
