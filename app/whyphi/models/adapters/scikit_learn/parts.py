"""A model in the course of conversion, and sums of such models."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whyphi.models.adapters.scikit_learn.columns import Column
from whyphi.models.encoders import Encoder
from whyphi.models.links import Link
from whyphi.models.model import Head
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Scale
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.forest import LEAF, Forest
from whyphi.shapley.forms import Linear


class Part(NamedTuple):
    """A head, the columns that it reads, and the link to each scale."""

    columns: tuple[Column, ...]
    head: Head
    links: dict[Scale, Link]
    last_encoder: Encoder | None = None  # a booster's own, between the columns and the head
    is_before_link: bool = False  # its prediction is its scores after a link that `links` lacks


def weighted_sum(
    parts: Sequence[Part], weights: Sequence[float], firsts: Sequence[int] | None = None
) -> tuple[tuple[Column, ...], Forest | Linear]:
    """One head for all parts. A part adds to the scores from its entry in `firsts` onwards."""
    if any(part.last_encoder is not None for part in parts):
        raise NoFastPath("A booster in the ensemble recodes its input in a way of its own.")
    columns, places = _merged_columns(parts)
    firsts = firsts or [0] * len(parts)
    forests = [part.head for part in parts if isinstance(part.head, Forest)]
    linears = [part.head for part in parts if isinstance(part.head, Linear)]
    if len(linears) == len(parts):
        return columns, _sum_of_linears(linears, weights, firsts, places, len(columns))
    if len(forests) == len(parts) and len({forest.value.shape[1] for forest in forests}) == 1:
        return columns, _sum_of_forests(forests, weights, firsts, places)
    raise NoFastPath("The ensemble's members are neither all trees nor all linear models.")


def _merged_columns(parts: Sequence[Part]) -> tuple[tuple[Column, ...], list[Integers]]:
    distinct = {id(column): column for part in parts for column in part.columns}
    place = {key: position for position, key in enumerate(distinct)}
    places = [np.array([place[id(column)] for column in part.columns]) for part in parts]
    return tuple(distinct.values()), places


def _sum_of_offsets(
    offsets: list[Floats], weights: Sequence[float], firsts: Sequence[int]
) -> Floats:
    total = np.zeros(max(firsts) + len(offsets[-1]))
    for offset, weight, first in zip(offsets, weights, firsts, strict=True):
        total[first : first + len(offset)] += weight * offset
    return total


def _sum_of_linears(
    heads: list[Linear],
    weights: Sequence[float],
    firsts: Sequence[int],
    places: list[Integers],
    width: int,
) -> Linear:
    intercept = _sum_of_offsets([head.intercept for head in heads], weights, firsts)
    coefficients = np.zeros((width, len(intercept)))
    for head, weight, first, place in zip(heads, weights, firsts, places, strict=True):
        # A bagged model may have drawn one column twice.
        scores = coefficients[:, first : first + len(head.intercept)]
        np.add.at(scores, place, weight * head.coefficients)
    return Linear(coefficients, intercept)


def _sum_of_forests(
    heads: list[Forest], weights: Sequence[float], firsts: Sequence[int], places: list[Integers]
) -> Forest:
    moved = []
    nodes = words = 0
    for head, weight, first, place in zip(heads, weights, firsts, places, strict=True):
        is_leaf = head.left == LEAF
        moved.append(
            head._replace(
                roots=head.roots + nodes,
                first_output=head.first_output + first,
                left=np.where(is_leaf, LEAF, head.left + nodes),
                right=np.where(is_leaf, LEAF, head.right + nodes),
                column=place[head.column].astype(np.int32),
                category_start=head.category_start[1:] + words,
                value=head.value * weight,
            )
        )
        nodes, words = nodes + len(head.left), words + len(head.category_words)
    joined = Forest(*(np.concatenate(arrays) for arrays in zip(*moved, strict=True)))
    return joined._replace(
        category_start=np.insert(joined.category_start, 0, 0),
        offset=_sum_of_offsets([head.offset for head in heads], weights, firsts),
    )
