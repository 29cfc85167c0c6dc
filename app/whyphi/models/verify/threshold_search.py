"""Finds the raw values at which an encoded column crosses a threshold."""

from typing import NamedTuple

import numpy as np

from whyphi.models.encoders import Branches, Encoder, Step, Steps, Within
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.rows import Rows

_MAGNITUDE = np.int64(2**63 - 1)


class Crossings(NamedTuple):
    """`values[i]` are two neighbouring floats of `features[i]`, one on each side of a threshold.

    Both are NaN where no crossing was found.
    """

    features: Integers  # (thresholds,)
    values: Floats  # (thresholds, 2)


def find_crossings(
    encoder: Encoder, grid: Rows, columns: Integers, thresholds: Floats
) -> Crossings:
    """Each number rises from row to row of `grid`; crossings are sought between those rows."""
    features = encoder.sources[columns]
    if not len(columns) or (isinstance(encoder, Steps) and not encoder.steps):
        return Crossings(features, np.column_stack([thresholds, np.nextafter(thresholds, np.inf)]))

    encoded = encoder.encode(grid).values[:, columns]
    is_left, is_right = encoded <= thresholds, encoded > thresholds
    changes = (is_left[:-1] & is_right[1:]) | (is_right[:-1] & is_left[1:])
    step = changes.argmax(axis=0)
    starts_left = is_left[step, np.arange(len(columns))]
    low = _flip_negatives(grid.values[step, features].view(np.int64))
    high = _flip_negatives(grid.values[step + 1, features].view(np.int64))

    # A column depends on one feature, so searches on different features can share a row.
    slots = _rank_among_equals(features)
    trial = np.tile(grid.values[len(grid.values) // 2], (slots.max() + 1, 1))
    while (low + 1 < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        trial[slots, features] = _flip_negatives(middle).view(np.float64)
        outcome = encoder.encode(Rows(trial, grid.unseen)).values[slots, columns]
        is_before = (outcome <= thresholds) == starts_left
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    values = _flip_negatives(np.column_stack([low, high])).view(np.float64)
    return Crossings(features, np.where(changes.any(axis=0, keepdims=True).T, values, np.nan))


def steps_of(encoder: Encoder, grid: Rows, columns: Integers) -> tuple[Integers, Floats]:
    """Columns and thresholds that separate the levels of those `columns` that are bins."""
    encoded = np.sort(encoder.encode(grid).values[:, columns], axis=0)
    rises = encoded[1:] > encoded[:-1]
    step, position = np.nonzero(rises & (rises.mean(axis=0) < 0.5))
    return columns[position], encoded[step, position]


def unguarded(encoder: Encoder) -> Encoder:
    """The encoder, giving NaN or infinity outside its domain where it would refuse all the rows."""
    if not isinstance(encoder, Steps):
        return encoder
    return encoder._replace(steps=_without_guards(encoder.steps))


def _without_guards(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    return tuple(
        Branches(tuple(each._replace(steps=_without_guards(each.steps)) for each in step.branches))
        if isinstance(step, Branches)
        else step
        for step in steps
        if not isinstance(step, Within)
    )


def _flip_negatives(bits: Integers) -> Integers:
    """Turns floats' bits into integers in the floats' own order, and back."""
    return np.where(bits < 0, bits ^ _MAGNITUDE, bits)


def _rank_among_equals(keys: Integers) -> Integers:
    order = np.argsort(keys, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
