"""Tests of whether two samples differ, and what happened to a feature's values."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from whyphi.plots.wording import cell
from whyphi.schemas.cohorts import FeatureChange, ValueSummary
from whyphi.shapley.arrays import Floats

_MOST_CATEGORIES = 10
_HUGE = 1e300  # stands for infinity, which has no differences and no JSON
_NOTICEABLE = 0.01  # the p-value under which a change is put into words


def compare_numbers(before: Floats, after: Floats, rounding: float = 0) -> tuple[float, float]:
    """The Wasserstein distance between two samples, and the Kolmogorov-Smirnov test's p-value.

    The test takes numbers that are no more than `rounding` apart for ties.
    """
    n, m = len(before), len(after)
    if not (n and m):
        return 0.0, 1.0
    both = np.concatenate([np.sort(before), np.sort(after)])
    order = np.argsort(both, kind="stable")  # which merges two sorted runs in one pass
    steps = np.diff(both[order])
    gaps = np.abs(np.cumsum(np.where(order < n, 1 / n, -1 / m)))[:-1]
    largest = gaps[steps > rounding].max(initial=0.0)
    return float(gaps @ steps), float(special.kolmogorov(math.sqrt(n * m / (n + m)) * largest))


def compare_counts(before: Any, n: int, after: Any, m: int) -> Floats:
    """For each pair of counts, the p-value of the G-test, with Yates's correction."""
    hits = np.array([before, after], float).reshape(2, -1)
    observed = np.array([hits, [[n], [m]] - hits])
    expected = observed.sum(axis=1, keepdims=True) * np.array([[n], [m]]) / (n + m)
    observed += np.clip(expected - observed, -0.5, 0.5)
    g = 2 * special.rel_entr(observed, expected).sum(axis=(0, 1))
    return np.asarray(special.chdtrc(1, np.maximum(g, 0)), float)


class Values(NamedTuple):
    """One feature in one cohort. The counts are exact, and `sample` may be of fewer rows."""

    sample: pa.ChunkedArray
    missing: int
    rows: int


def compare_values(name: str, before: Values, after: Values) -> tuple[FeatureChange, float]:
    """What happened to a feature, and the p-value of its being unchanged."""
    sides = before, after
    [p_missing] = compare_counts(before.missing, before.rows, after.missing, after.rows).tolist()
    present = [side.sample.drop_null() for side in sides]
    new: dict[str, float] = {}
    lost: dict[str, float] = {}
    if all(pa.types.is_floating(column.type) for column in present):
        numbers = [np.clip(column.to_numpy(), -_HUGE, _HUGE) for column in present]
        old, now = map(_summarise_numbers, sides, numbers)
        if all(len(side) and np.isin(side, (0, 1)).all() for side in numbers):
            p_present, change = _compare_flags(name, *numbers)
        else:
            p_present, change = compare_numbers(*numbers)[1], _describe_numbers(name, old, now)
    else:
        was, is_now = counts = [_count_labels(column) for column in present]
        old, now = map(_summarise_labels, sides, counts)
        new, lost = _only_in(is_now, was, after), _only_in(was, is_now, before)
        p_present, change = _compare_labels(name, was, is_now, new, lost)

    description = change if p_present < _NOTICEABLE else None
    if p_missing < min(p_present, _NOTICEABLE):
        rates = _from(now.missing_rate, old.missing_rate)
        description = f"{name} is missing in {rates}."
    found = FeatureChange(
        feature=name,
        baseline=old,
        current=now,
        new_categories=new,
        lost_categories=lost,
        description=description,
    )
    return found, min(2 * min(p_missing, p_present), 1.0)


def _summarise_numbers(side: Values, numbers: Floats) -> ValueSummary:
    if not len(numbers):
        return _summarise_labels(side, Counter())
    distinct, counts = np.unique(numbers, return_counts=True)
    return ValueSummary(
        missing_rate=side.missing / side.rows,
        median=_as_cell(float(np.median(numbers))),
        commonest=_as_cell(float(distinct[counts.argmax()])),
        commonest_rate=counts.max() / len(side.sample),
    )


def _as_cell(number: float) -> float | str:
    """Infinity as records spell it. A median may lie half way to it."""
    if abs(number) < _HUGE / 4:
        return number
    return "Infinity" if number > 0 else "-Infinity"


def _compare_flags(name: str, before: Floats, after: Floats) -> tuple[float, str]:
    """Test and describe the rate of a feature that is only 0 or 1. A median would hide it."""
    [p_value] = compare_counts(before.sum(), len(before), after.sum(), len(after)).tolist()
    was, now = float(before.mean()), float(after.mean())
    if now == 0:
        return p_value, f"{name} is 0 in {_from(1, 1 - was)}."
    return p_value, f"{name} is 1 in {_from(now, was)}."


def _describe_numbers(name: str, old: ValueSummary, now: ValueSummary) -> str:
    if now.commonest_rate > old.commonest_rate + 0.15:
        return (
            f"{name} is {cell(now.commonest)} in {rate(now.commonest_rate)} of rows, where no "
            f"value was in more than {rate(old.commonest_rate)}."
        )
    if old.median is None or now.median is None or cell(old.median) == cell(now.median):
        return f"{name} is spread differently around a median of {cell(now.median)}."
    text = f"The median of {name} went from {cell(old.median)} to {cell(now.median)}"
    if isinstance(old.median, str) or isinstance(now.median, str):
        return f"{text}."
    times = now.median / old.median if old.median else 0
    if times >= 2:
        return f"{text}, {times:,.{int(times < 10)}f} times as much."
    return (
        f"{text}, {1 / times:,.{int(times > 0.1)}f} times less." if 0 < times <= 0.5 else f"{text}."
    )


def _count_labels(column: pa.ChunkedArray) -> Counter[str]:
    """In the order of the labels, so that ties break the same way on every replica."""
    labels, counts = pc.value_counts(column.cast(pa.string())).flatten()
    return Counter(dict(sorted(zip(labels.to_pylist(), counts.to_pylist(), strict=True))))


def _summarise_labels(side: Values, counts: Counter[str]) -> ValueSummary:
    commonest, count = counts.most_common(1)[0] if counts else (None, 0)
    return ValueSummary(
        missing_rate=side.missing / side.rows,
        median=None,
        commonest=commonest,
        commonest_rate=count / len(side.sample),
    )


def _only_in(counts: Counter[str], others: Counter[str], side: Values) -> dict[str, float]:
    own = Counter({label: count for label, count in counts.items() if label not in others})
    return {label: count / len(side.sample) for label, count in own.most_common(_MOST_CATEGORIES)}


def _compare_labels(
    name: str, was: Counter[str], now: Counter[str], new: dict[str, float], lost: dict[str, float]
) -> tuple[float, str]:
    """Test each label's rate, and all the new labels as one, and describe the clearest change."""
    n, m = was.total(), now.total()
    if not (n and m):
        return 1.0, ""
    labels = [label for label, _ in (was + now).most_common(1000)]
    p_values = compare_counts([was[each] for each in labels], n, [now[each] for each in labels], m)
    p_value = float(p_values.min()) * len(labels)
    label = labels[int(p_values.argmin())]
    if new and lost and label in new | lost:
        label = next(iter(new))
        gone = next(iter(lost))
        return p_value, (
            f"{name} has the new category “{label}” in {rate(new[label])} of rows, and “{gone}” "
            f"is gone from {rate(lost[gone])}."
        )
    if label in new:
        return p_value, f"{name} has the new category “{label}” in {rate(new[label])} of rows."
    return p_value, f"{name} is “{label}” in {_from(now[label] / m, was[label] / n)}."


def _from(now: float, before: float) -> str:
    return f"{rate(now)} of rows, {'up' if now > before else 'down'} from {rate(before)}"


def rate(share: float) -> str:
    """A percentage, with decimals where a whole one would pass for 0% or 100%."""
    near = min(share, abs(1 - share))
    decimals = 0 if not near or near >= 0.01 else min(1 - math.floor(math.log10(100 * near)), 6)
    return f"{share:.{decimals}%}"
