"""What moved between two cohorts.

The changes in mean phi and in the base value sum to the change in the mean prediction, so each
player has an exact share of it. A mean misses a feature that is stuck at its median, so a player is
`shifted` by its distribution: the change must be too large for chance, and large enough to matter.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from whyphi.cohorts.columns import PHI, VALUE, codes, read_basis
from whyphi.cohorts.distributions import Values, compare_numbers, compare_values, rate
from whyphi.cohorts.gaps import FEWEST_DECISIONS, gap_between
from whyphi.cohorts.tally import Sums, Tally, tallies
from whyphi.plots.wording import counted, number, quantity, signed
from whyphi.schemas.base import Notice
from whyphi.schemas.cohorts import Averages, Basis, Comparison, GroupGap, PlayerChange
from whyphi.schemas.errors import InvalidInput, invalid_field
from whyphi.schemas.explanations import OutputLabel
from whyphi.shapley.arrays import Floats

# The chances of a false alarm by way of the features' values and by way of phi. Together, 1%.
_VALUES_RISK, _PHI_RISK = 0.007, 0.003
_SMALLEST_DISTANCE = 0.03  # in standard deviations of the prediction
_MOST_LEFT_OUT = 0.05  # of a cohort, for having another basis
_SAMPLE_ROWS, _SAMPLE_CELLS = 50_000, 2_000_000
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

Groups = Mapping[int, Mapping[str, Sequence[str]]]
"""By version, the features of each player that stands for several."""


class _Part(NamedTuple):
    """The decisions of a cohort that are compared: those of its main basis."""

    basis: Basis
    tally: Tally
    sums: Sums
    sample: pa.Table

    def phi(self, player: str) -> Floats:
        if PHI + player not in self.sums.columns:
            return np.zeros(len(self.sample))
        return np.asarray(self.sample[PHI + player].to_numpy())

    def values(self, feature: str) -> Values:
        return Values(self.sample[VALUE + feature], self.tally.missing[feature], self.tally.count)


def compare(
    baseline: Iterable[pa.Table],
    current: Iterable[pa.Table],
    groups: Groups | None = None,
    pause: Callable[[], None] = lambda: None,
) -> Comparison:
    """Compare the rows of two sets of tables, with one table and two samples in memory.

    `pause` is called between the players' tests.
    """
    old_whole, old = _read(baseline, "baseline")
    new_whole, new = _read(current, "current")
    gap = gap_between(old_whole, new_whole, (old.sums, new.sums) if old and new else None)
    players: list[PlayerChange] = []
    warnings: list[Notice] = []
    sample_rows = None
    if old and new:
        warnings = [*_left_out("baseline", old_whole, old), *_left_out("current", new_whole, new)]
        warnings += _check_alike(old.basis, new.basis)
        players = _find_shifts(old, new, gap, groups or {}, pause)
        sampled = [len(part.sample) for part in (old, new) if len(part.sample) < part.sums.count]
        sample_rows = max(sampled, default=None)
    if old and new and not gap.too_small:
        headline = _headline(players, gap, old.basis, new.basis)
    else:
        sizes = [part.sums.count if part else 0 for part in (old, new)]
        headline = (
            f"Too small to tell: the baseline has {counted(sizes[0], 'decision')} and the current "
            f"cohort {sizes[1]:,}. Each needs {FEWEST_DECISIONS}."
        )
    return Comparison(
        **vars(gap) | {"players": players},
        headline=headline,
        alert=any(each.shifted for each in players),
        baseline=old_whole.figures(),
        current=new_whole.figures(),
        sample_rows=sample_rows,
        warnings=warnings,
    )


def _read(tables: Iterable[pa.Table], field: str) -> tuple[Tally, _Part | None]:
    """A cohort's tally, and its main part unless it is empty."""
    whole = Tally()
    by_basis: dict[str, Tally] = defaultdict(Tally)
    samples: dict[str, _Sample] = defaultdict(_Sample)
    for table in filter(len, tables):
        basis, texts = codes(table["basis"])
        for code, tally in tallies(table, basis):
            whole.add(tally)
            if texts[code] in whole.parts:
                by_basis[texts[code]].add(tally)
                samples[texts[code]].add(table, np.flatnonzero(basis == code))
    if not whole.count:
        return whole, None
    main = max(by_basis, key=lambda text: by_basis[text].count)
    if by_basis[main].count < (1 - _MOST_LEFT_OUT) * whole.count:
        raise mixed_cohort(field, whole.figures().parts)
    return whole, _Part(read_basis(main), by_basis[main], whole.parts[main], samples[main].table())


def mixed_cohort(field: str, parts: Sequence[Averages]) -> InvalidInput:
    listed = "; ".join(f"{each.count:,} of {_name(each.basis)}" for each in parts[:5] if each.basis)
    message = (
        f"This cohort mixes decisions whose numbers can't be averaged: {listed}. "
        "Narrow it with `version`, `background`, `scale` or `target`."
    )
    return invalid_field(field, message, code="mixed_cohort")


class _Sample:
    """The rows whose positions hash lowest, which are the same however they come in tables."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._keys = np.empty(0, np.uint64)
        self._size = _SAMPLE_ROWS
        self._bound = np.uint64(2**64 - 1)

    def add(self, table: pa.Table, rows: "np.typing.NDArray[np.intp]") -> None:
        wanted = [name for name in table.column_names if name.startswith((PHI, VALUE))]
        self._size = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(wanted), 1000))
        keys = table["position"].to_numpy()[rows].astype(np.uint64) * _GOLDEN_RATIO
        if len(keys) > self._size:
            self._bound = min(self._bound, np.partition(keys, self._size - 1)[self._size - 1])
        is_kept = keys <= self._bound
        self._tables.append(table.select(["prediction", *wanted]).take(rows[is_kept]))
        self._keys = np.concatenate([self._keys, keys[is_kept]])
        if len(self._keys) > 2 * self._size:
            self.table()

    def table(self) -> pa.Table:
        if len(self._keys) > self._size:
            self._bound = np.partition(self._keys, self._size - 1)[self._size - 1]
        is_kept = self._keys <= self._bound
        self._keys = self._keys[is_kept]
        self._tables = [pa.concat_tables(self._tables).filter(is_kept)]
        return self._tables[0]


def _name(basis: Basis) -> str:
    background = basis.background or f"{basis.background_sha256} (inline)"
    target = "" if basis.target is None else f", target {basis.target}"
    return f"version {basis.version}, background {background}, scale {basis.scale}{target}"


def _left_out(field: str, whole: Tally, part: _Part) -> list[Notice]:
    if part.sums.count == whole.count:
        return []
    message = (
        f"The changes leave out {counted(whole.count - part.sums.count, 'decision')} of the "
        f"{field} cohort, whose basis is not {_name(part.basis)}."
    )
    return [Notice(code="left_out", message=message)]


def _check_alike(old: Basis, new: Basis) -> list[Notice]:
    if (old.scale, old.unit, old.target) != (new.scale, new.unit, new.target):
        message = (
            f"The baseline explains the {_quantity(old)} and this cohort the {_quantity(new)}, so "
            "their numbers can't be compared. Give both one `scale` and `target`."
        )
        raise invalid_field("current", message, code="unlike_cohorts")
    notices = {}
    if old.version != new.version:
        notices["different_versions"] = (
            f"The cohorts are of versions {old.version} and {new.version}, so a change may come "
            "from the model or from the rows. A backtest tells them apart."
        )
    if old.background_sha256 != new.background_sha256:
        notices["different_backgrounds"] = (
            "The cohorts have different backgrounds, which moves phi even if no prediction moves."
        )
    return [Notice(code=code, message=message) for code, message in notices.items()]


def _quantity(basis: Basis) -> str:
    return quantity(OutputLabel(scale=basis.scale, unit=basis.unit, target=basis.target))


def _find_shifts(
    old: _Part, new: _Part, gap: GroupGap, groups: Groups, pause: Callable[[], None]
) -> list[PlayerChange]:
    predictions = [part.sample["prediction"].to_numpy() for part in (old, new)]
    spread = float(predictions[0].std()) or float(predictions[1].std())
    rounding = 1e-9 * float(np.abs(predictions[0]).max())
    floor = max(_SMALLEST_DISTANCE * spread, rounding)
    members = {**groups.get(old.basis.version, {}), **groups.get(new.basis.version, {})}
    shared = old.tally.asked.keys() & new.tally.asked.keys()

    found, by_values, by_phi, unchanged = [], set(), set(), set()
    for each in gap.players:
        pause()
        player = each.player
        distance, p_phi = compare_numbers(old.phi(player), new.phi(player), rounding)
        own = members.get(player, [player])
        features = [
            compare_values(name, old.values(name), new.values(name))
            for name in own
            if name in shared
        ]
        p_values = min(p for _, p in features) * len(features) if features else p_phi
        if distance > floor and not gap.too_small:
            if p_values * len(gap.players) < _VALUES_RISK:
                by_values.add(player)
            if p_phi * len(gap.players) < _PHI_RISK:
                by_phi.add(player)
        # An engineered column has no values here, so its group may have changed unseen.
        if p_values > _VALUES_RISK and len(features) in (0, len(own)):
            unchanged.add(player)
        found.append({**vars(each), "distance": distance, "features": [f for f, _ in features]})

    # A broken feature also moves the phi of those that it interacts with. They are not the cause.
    if by_values and old.basis == new.basis:
        by_phi -= unchanged
    players = [PlayerChange(**each, shifted=each["player"] in by_values | by_phi) for each in found]
    return sorted(players, key=lambda each: (not each.shifted, -each.distance))


def _headline(players: list[PlayerChange], gap: GroupGap, old: Basis, new: Basis) -> str:
    change, (low, high) = gap.prediction_change or 0.0, gap.prediction_interval or (0.0, 0.0)
    lead = players[0]
    mean = f"the mean {_quantity(new)}"
    movement = f"{'rise' if change > 0 else 'fall'} in {mean} ({signed(change)})"
    if not lead.shifted:
        if lead.share is not None:
            return f"No player shifted enough to matter, despite a {movement}."
        return (
            f"No player shifted. A change in {mean} of under {number((high - low) / 2, 2)} "
            "would not show in cohorts of this size."
        )

    described = [each.description for each in lead.features if each.description]
    cause = described[0] if described else f"{lead.player} contributes differently."
    if not described and old.version != new.version:
        cause = f"{lead.player} contributes differently in version {new.version}."
    if lead.share is None:
        effect = f"That moves single predictions, though {mean} hardly changed."
    elif lead.share < 0:
        effect = f"That works against the {movement}."
    else:
        amount = "all" if lead.share >= 0.995 else rate(lead.share)
        effect = (
            f"That explains {'more than all' if lead.share > 1.05 else amount} of the {movement}."
        )
    others = sum(each.shifted for each in players) - 1
    return f"{cause} {effect}" + (f" {counted(others, 'other player')} shifted." if others else "")
