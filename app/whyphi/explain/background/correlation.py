"""Finds features that carry nearly the same information, and so split the credit for it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from whyphi.explain.background.rows import Background
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats, Integers

STRONG = 0.9
"""The least association that is reported, on the scale of a correlation."""

_MIN_ROWS = 20
_MAX_ROWS = 2000
_BLOCK_COLUMNS = 500
_MAX_LEVELS = 20
_LEVELS_IN_ALL = 4000
_MIN_OVERLAP = 0.25
_MIN_LEVEL_ROWS = 5


def correlated_groups(
    background: Background, features: Sequence[Feature], groups: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """A whole `groups` value: those given, joined by what is strongly associated. Or {} if none is.

    Association is Spearman's correlation between numbers, the correlation ratio of the ranks
    between a number and a category, and Cramér's V between categories.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    places = {feature.name: place for place, feature in enumerate(features)}
    owner = np.arange(len(features))
    for members in groups.values():
        owner[[places[name] for name in members]] = places[members[0]]
    n_players = len(set(owner.tolist()))
    for left, right in _strong_pairs(background, features):
        edges = (np.ones(len(left)), (owner[left], owner[right]))
        _, components = connected_components(coo_array(edges, (len(owner),) * 2), directed=False)
        owner = components[owner]
    if len(set(owner.tolist())) == n_players:
        return {}
    joined: dict[int, list[str]] = {}
    for feature, component in zip(features, owner.tolist(), strict=True):
        joined.setdefault(component, []).append(feature.name)

    given = {members[0]: name for name, members in groups.items()}
    result = {}
    for members in joined.values():
        name = next((given[member] for member in members if member in given), None)
        if name is None and len(members) > 1:
            name = " + ".join(members) if len(members) <= 3 else f"{members[0]} and related"
            name = name[:200].strip()
            while name in places or name in groups or name in result:
                name += " (group)"
        if name is not None:
            unchanged = set(members) == set(groups.get(name, ()))
            result[name] = list(groups[name]) if unchanged else members
    return result


def _strong_pairs(background: Background, features: Sequence[Feature]) -> Iterator[Integers]:
    """Pairs of features (2, pairs), a block at a time."""
    values, weights = background.rows.values, background.weights
    if len(values) > _MAX_ROWS:
        drawn = np.random.default_rng(0).choice(len(values), _MAX_ROWS, p=weights)
        values, weights = values[drawn], np.full(_MAX_ROWS, 1 / _MAX_ROWS)
    # Among a few rows, strong correlations arise by chance.
    if 1 / (weights**2).sum() < _MIN_ROWS - 0.5:
        return
    is_number = np.array([feature.type == "number" for feature in features])
    n_levels = max(_LEVELS_IN_ALL // max(int((~is_number).sum()), 1), 1)
    n_levels = min(n_levels, _MAX_LEVELS, len(values) // 10)
    bases = [_basis(*each, weights, n_levels) for each in zip(values.T, is_number, strict=True)]
    varying = np.flatnonzero([len(basis) for basis in bases])
    if len(varying) < 2:
        return
    sizes = np.array([len(bases[place]) for place in varying])
    starts = np.cumsum(sizes) - sizes
    directions = np.concatenate(bases, dtype=np.float32)
    # A pair is judged on the rows where both are known, if those hold enough of their variance.
    variance = np.add.reduceat(directions**2, starts) / sizes[:, None].astype(np.float32)
    gaps = (np.isnan(values) & is_number).T[varying].astype(np.float32)
    for block in np.array_split(np.arange(len(varying)), -(-len(directions) // _BLOCK_COLUMNS)):
        first, end, later = starts[block[0]], starts[block[-1]] + sizes[block[-1]], block[0]
        # The squared products of two bases add up to the squares of their canonical correlations.
        squares = (directions[first:end] @ directions[first:].T) ** 2
        squares = np.add.reduceat(squares, starts[block] - first, axis=0)
        squares = np.add.reduceat(squares, starts[later:] - first, axis=1)
        needed = STRONG**2 * np.minimum.outer(sizes[block], sizes[later:])
        if gaps.any():
            kept = (1 - variance[block] @ gaps[later:].T) * (1 - gaps[block] @ variance[later:].T)
            needed *= np.maximum(kept, max(_MIN_OVERLAP, _MIN_ROWS / len(values)))
        yield varying[np.argwhere(squares >= needed).T + later]


def _basis(column: Floats, is_number: bool, weights: Floats, n_levels: int) -> Floats:
    """Orthonormal, centred directions (k, rows) that span what the feature says about the rows."""
    distinct, places, counts = np.unique(column, return_inverse=True, return_counts=True)
    known = ~np.isnan(distinct)
    root = np.sqrt(weights)
    # Agreement on one or two rare rows is chance.
    if counts[known].sum() - counts[known].max(initial=0) < _MIN_LEVEL_ROWS:
        return np.zeros((0, len(column)))
    if is_number:
        shares = np.bincount(places, weights) * known
        ranks = np.where(known, np.cumsum(shares) - shares / 2 - shares.sum() / 2, 0.0)
        direction = ranks[places] * root
        return np.asarray(direction[None] / (np.linalg.norm(direction) or 1.0))
    # Rare levels are pooled, or an id would explain every other feature.
    frequent = np.argsort(-counts, kind="stable")[:n_levels]
    frequent = frequent[counts[frequent] >= _MIN_LEVEL_ROWS][: len(distinct) - 1]
    levels = np.column_stack([np.ones(len(column)), places[:, None] == frequent])
    return np.asarray(np.linalg.qr(levels * root[:, None]).Q[:, 1:].T)
