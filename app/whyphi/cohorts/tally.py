"""Exact counts and sums over any number of decisions, taken a table at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from whyphi.cohorts.columns import PHI, VALUE, codes, names, read_basis
from whyphi.schemas.cohorts import Averages, Basis, CohortFigures, Outcomes, PlayerSummary
from whyphi.shapley.arrays import Floats, Integers

_MOST_PARTS = 20
_MOST_INLINE_BACKGROUNDS = 20
_SCORES = ("prediction", "probability", "base_value")
_CODED = ("reasons", "warnings")


class Mean(NamedTuple):
    value: float
    variance: float  # of the mean
    rows: int


@dataclass
class Sums:
    """The count and sums of the decisions that share a basis."""

    count: int
    columns: list[str]  # `_SCORES`, and then those of phi
    moments: Floats  # (columns, 3): the sums of x, of |x| and of x squared

    def mean(self, column: str) -> Mean:
        """A column's mean and that mean's variance. A player that this basis lacks has phi 0."""
        if column not in self.columns:
            return Mean(0.0, 0.0, self.count)
        mean, _, square = (self.moments[self.columns.index(column)] / self.count).tolist()
        return Mean(mean, max(square - mean * mean, 0) / max(self.count - 1, 1), self.count)

    @property
    def players(self) -> list[str]:
        return [column.removeprefix(PHI) for column in self.columns[len(_SCORES) :]]


@dataclass
class Tally:
    """What is known of some decisions, without their rows."""

    count: int = 0
    estimated: int = 0
    outcomes: Counter[str | None] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)
    asked: Counter[str] = field(default_factory=Counter)  # rows whose version has the feature
    parts: dict[str, Sums] = field(default_factory=dict)  # by the text of their basis

    def add(self, other: "Tally") -> None:
        self.count += other.count
        self.estimated += other.estimated
        for name in ("outcomes", *_CODED, "missing", "asked"):
            getattr(self, name).update(getattr(other, name))
        for basis, sums in other.parts.items():
            if (own := self.parts.get(basis)) is not None:
                count, moments = own.count + sums.count, own.moments + sums.moments
                self.parts[basis] = Sums(count, own.columns, moments)
            # Each request may bring its own background, so only the first few get means.
            elif len(self.parts) < _MOST_INLINE_BACKGROUNDS or read_basis(basis).background:
                self.parts[basis] = sums

    def largest_parts(self) -> list[tuple[Basis, Sums]]:
        ranked = sorted(self.parts.items(), key=lambda part: (-part[1].count, part[0]))
        return [(read_basis(basis), sums) for basis, sums in ranked[:_MOST_PARTS]]

    def figures(self) -> CohortFigures:
        parts = [_averages(*part) for part in self.largest_parts()]
        is_mixed = len(parts) != 1 or parts[0].count < self.count
        means: dict[str, Any] = dict.fromkeys(Averages.model_fields) | {"players": {}}
        adverse, favourable = self.outcomes["adverse"], self.outcomes["favourable"]
        return CohortFigures(
            **(means if is_mixed else vars(parts[0])) | {"count": self.count},
            outcomes=Outcomes(adverse=adverse, favourable=favourable, unknown=self.outcomes[None]),
            adverse_rate=adverse / (adverse + favourable) if adverse or favourable else None,
            missing_rate={name: self.missing[name] / rows for name, rows in self.asked.items()},
            reasons=_commonest_first(self.reasons),
            warnings=_commonest_first(self.warnings),
            estimated=self.estimated,
            parts=parts if is_mixed else [],
        )


def _commonest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda each: (-each[1], each[0])))


def _averages(basis: Basis, sums: Sums) -> Averages:
    means = (sums.moments / sums.count).tolist()
    prediction, probability, base_value = (mean for mean, _, _ in means[: len(_SCORES)])
    players = sorted(zip(sums.players, means[len(_SCORES) :], strict=True), key=lambda p: -p[1][1])
    return Averages(
        count=sums.count,
        basis=basis,
        mean_prediction=prediction,
        mean_probability=None if np.isnan(probability) else probability,
        mean_base_value=base_value,
        players={name: PlayerSummary(mean_phi=m[0], mean_abs_phi=m[1]) for name, m in players},
    )


def tallies(table: pa.Table, groups: Integers | None = None) -> Iterator[tuple[int, Tally]]:
    """A tally for each pair of a group and a basis in the table, with the group's code."""
    basis, bases = codes(table["basis"])
    cell, keys = codes(pa.chunked_array([basis if groups is None else basis + groups * len(bases)]))
    size = len(keys) - 1
    counts = np.bincount(cell, minlength=size).tolist()

    def total(weights: Any) -> Any:
        # With one cell, which is usual, a plain sum is several times as fast.
        return weights.sum(keepdims=True) if size == 1 else np.bincount(cell, weights, size)

    columns = [*_SCORES, *(PHI + player for player in names(table, PHI))]
    moments = np.empty((size, len(columns), 3))
    for place, column in enumerate(columns):
        x = table[column].to_numpy()
        moments[:, place] = np.transpose([total(x), total(np.abs(x)), total(x * x)])
    features = names(table, VALUE)
    missing = {
        name: total(column.is_null().to_numpy())
        for name in features
        if (column := table[VALUE + name]).null_count
    }
    estimated = total(~table["exact"].to_numpy())
    coded = {"outcomes": _count_values(table["outcome"], cell, size)}
    for name in _CODED:
        owners = cell[pc.list_parent_indices(table[name]).to_numpy()]
        coded[name] = _count_values(pc.list_flatten(table[name]), owners, size)

    for place, (key, count) in enumerate(zip(keys[:-1], counts, strict=True)):
        group, code = divmod(key, len(bases))
        tally = Tally(
            count=count,
            estimated=int(estimated[place]),
            missing=Counter({name: int(gaps[place]) for name, gaps in missing.items()}),
            asked=Counter(dict.fromkeys(features, count)),
            parts={bases[code]: Sums(count, columns, moments[place].copy())},
            **{name: found[place] for name, found in coded.items()},
        )
        yield group, tally


def _count_values(column: Any, cell: Integers, size: int) -> Sequence[Counter[Any]]:
    """How often each value occurs in each cell."""
    found: list[Counter[Any]] = [Counter() for _ in range(size)]
    if len(column):
        code, labels = codes(column)
        keys, counts = pc.value_counts(cell * len(labels) + code).flatten()
        for key, count in zip(keys.to_pylist(), counts.to_pylist(), strict=True):
            found[key // len(labels)][labels[key % len(labels)]] = count
    return found
