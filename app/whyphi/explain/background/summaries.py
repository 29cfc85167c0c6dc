"""Ways to shrink a background. Values are (rows, features); weights are (rows,) and sum to 1."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from whyphi.schemas.errors import TooLarge
from whyphi.schemas.signature import Feature
from whyphi.schemas.specs import Summary
from whyphi.shapley.arrays import Floats, Integers

MAX_KMEANS_CELLS = 100_000_000
"""The most rows times columns, with each category as a column."""
MAX_KMEANS_WORK = 200_000_000_000
"""The most multiplications in finding the centres, or in assigning the rows to them."""

_ITERATIONS = 50
_FITTED_CELLS = 2_000_000
_CATEGORIES_TOLD_APART = 32
# Sums of weights that differ by less than this are equal but for rounding.
_TIE = 1e-10

Centre = Callable[[Floats, Floats], float]


def summarise(
    values: Floats, weights: Floats, features: Sequence[Feature], summary: Summary
) -> tuple[Floats, Floats]:
    """Fewer rows and their weights. The same input gives the same summary."""
    if summary.method in ("mean", "median"):
        centre = _mean if summary.method == "mean" else weighted_median
        return _one_row(values, weights, features, centre)[None], np.ones(1)
    size = summary.size or 1
    if size >= len(values):
        return values, weights
    generator = _generator(values)
    if summary.method == "sample":
        chosen, shares = _sample(weights, size, generator)
        return values[chosen], shares
    return _kmeans(values, weights, features, size, generator)


def typical_row(values: Floats, weights: Floats, features: Sequence[Feature]) -> Floats:
    """Each feature's median or most frequent category."""
    return _one_row(values, weights, features, weighted_median)


def _one_row(
    values: Floats,
    weights: Floats,
    features: Sequence[Feature],
    centre: Centre,
    *,
    gaps_vote: bool = False,
) -> Floats:
    """A gap counts as a category. A number is a gap if all are, or with `gaps_vote` if most are."""
    row = np.full(len(features), np.nan)
    for place, feature in enumerate(features):
        column = np.ascontiguousarray(values[:, place])
        if feature.type != "number":
            row[place] = _most_frequent(column, weights)
            continue
        known = ~np.isnan(column)
        shares = weights[known]
        if shares.sum() > (weights.sum() / 2 if gaps_vote else 0):
            row[place] = centre(column[known], shares / shares.sum())
    return row


def _mean(column: Floats, weights: Floats) -> float:
    """Of the finite numbers, unless most are infinite."""
    finite = np.isfinite(column)
    if not finite.all():
        if weights[finite].sum() < 0.5:
            return _most_frequent(column[~finite], weights[~finite])
        column, weights = column[finite], weights[finite] / weights[finite].sum()
    # Rounding must not move the mean of equal values off that value, and across a tree's split.
    return float(np.clip((column * weights).sum(), column.min(), column.max()))


def weighted_median(column: Floats, weights: Floats) -> float:
    """As if each row were repeated in proportion to its weight. The weights sum to 1."""
    if weights.min() == weights.max() and np.isfinite(column).all():
        return float(np.median(column))
    order = np.argsort(column)
    middle = np.searchsorted(np.cumsum(weights[order]), [0.5 - _TIE, 0.5 + _TIE])
    pair = column[order[middle]]
    return float(pair.mean() if np.isfinite(pair).all() else pair[np.abs(pair).argmin()])


def _most_frequent(codes: Floats, weights: Floats) -> float:
    """A tie goes to the lowest code, and so to any category before a gap."""
    distinct, places = np.unique(codes, return_inverse=True)
    totals = np.bincount(places, weights)
    return float(distinct[np.argmax(totals >= totals.max() * (1 - _TIE))])


def _generator(values: Floats) -> np.random.Generator:
    content = np.nan_to_num(values + 0.0, copy=False, nan=np.inf).astype("<f8", copy=False)
    return np.random.default_rng(int.from_bytes(hashlib.sha256(content.tobytes()).digest()))


def _sample(weights: Floats, size: int, generator: np.random.Generator) -> tuple[Integers, Floats]:
    """`size` different rows and their new weights, under which every mean is unbiased.

    A row that is heavy enough to be certain keeps its weight. The others are drawn in proportion
    to theirs, by systematic sampling in a random order, and share what is left equally.
    """
    order = np.argsort(-weights, kind="stable")
    remaining = np.cumsum(weights[order][::-1])[::-1]
    is_light = weights[order[:size]] * (size - np.arange(size)) < remaining[:size]
    n_certain = int(np.argmax(is_light)) if is_light.any() else size - 1
    n_drawn = size - n_certain
    light = generator.permutation(order[n_certain:])
    step = remaining[n_certain] / n_drawn
    marks = (generator.random() + np.arange(n_drawn)) * step
    drawn = light[np.searchsorted(np.cumsum(weights[light])[:-1], marks, side="right")]
    chosen = np.concatenate([order[:n_certain], drawn])
    shares = np.concatenate([weights[order[:n_certain]], np.full(n_drawn, step)])
    in_order = np.argsort(chosen)
    return chosen[in_order], shares[in_order] / shares.sum()


def _kmeans(
    values: Floats,
    weights: Floats,
    features: Sequence[Feature],
    size: int,
    generator: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Each cluster's mean numbers and most frequent categories, weighted by the cluster's size."""
    clusters = _clusters(_coordinates(values, weights, features), weights, size, generator)
    order = np.argsort(clusters, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1)
    members.sort(key=lambda rows: int(rows[0]))
    centres = [
        _one_row(values[rows], weights[rows], features, _mean, gaps_vote=True) for rows in members
    ]
    shares = np.array([weights[rows].sum() for rows in members])
    return np.array(centres), shares / shares.sum()


def _coordinates(values: Floats, weights: Floats, features: Sequence[Feature]) -> Floats:
    """Rows as points (rows, columns), in which no feature dominates because of its unit."""
    columns = []
    for feature, column in zip(features, values.T, strict=True):
        gaps = ~np.isfinite(column)
        kinds = np.isnan(column), column == np.inf, column == -np.inf
        columns += [kind for kind in kinds if kind.any()]
        if gaps.all():
            continue
        if feature.type == "number":
            shares = weights[~gaps] / weights[~gaps].sum()
            centred = np.where(gaps, 0.0, column - _mean(column[~gaps], shares))
            columns.append(centred / (np.sqrt((weights * centred**2).sum()) or 1.0))
        else:
            codes, counts = np.unique(column[~gaps], return_counts=True)
            frequent = codes[np.argsort(-counts, kind="stable")[:_CATEGORIES_TOLD_APART]]
            columns += [column == code for code in frequent]
        if len(columns) * len(values) > MAX_KMEANS_CELLS:
            raise _too_much_for_kmeans()
    return np.stack(columns, axis=1, dtype=np.float64)


def _clusters(
    points: Floats, weights: Floats, size: int, generator: np.random.Generator
) -> Integers:
    """Centres are fitted on a sample of a large background; then every row joins the nearest."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    n_fitted = min(len(points), max(_FITTED_CELLS // points.shape[1], 10 * size))
    if max(len(points), _ITERATIONS * n_fitted) * points.shape[1] * size > MAX_KMEANS_WORK:
        raise _too_much_for_kmeans()
    fitted, shares = np.arange(len(points)), weights
    if n_fitted < len(points):
        fitted, shares = _sample(weights, n_fitted, generator)
    # Repeated rows may leave fewer points than there are centres to find.
    distinct, places = np.unique(points[fitted], axis=0, return_inverse=True)
    seed = int(generator.integers(2**32))
    model = KMeans(min(size, len(distinct)), n_init=1, max_iter=_ITERATIONS, random_state=seed)
    # Threads would add in another order on another machine.
    with threadpool_limits(1):
        model.fit(distinct, sample_weight=np.bincount(places.ravel(), shares))
        return np.asarray(model.predict(points), dtype=np.int64)


def _too_much_for_kmeans() -> TooLarge:
    return TooLarge(
        "The background is too large for a k-means summary of this size. Ask for fewer centres, "
        "send fewer rows, or use the summary 'sample'."
    )
