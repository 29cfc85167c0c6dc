"""How two sets of decisions differ in their rates and their means, with intervals."""

import math

from scipy import special

from whyphi.cohorts.columns import PHI
from whyphi.cohorts.tally import Mean, Sums, Tally
from whyphi.schemas.cohorts import GroupGap, Interval, PlayerGap, Ratio

FEWEST_DECISIONS = 30

_RISK = 0.05
_Z = float(special.ndtri(1 - _RISK / 2))


def gap_between(reference: Tally, other: Tally, parts: tuple[Sums, Sums] | None) -> GroupGap:
    """How a group's outcomes and contributions differ from the reference group's.

    `parts` are the two groups' sums on a shared basis, or None if their means can't be compared.
    """
    counts = [each.count for each in parts or (reference, other)]
    too_small = min(counts) < FEWEST_DECISIONS
    change = interval = base_value_change = None
    players = []
    if parts is not None:
        before, after = parts
        change, interval = _difference(before.mean("prediction"), after.mean("prediction"), _RISK)
        base_value_change = after.mean("base_value").value - before.mean("base_value").value
        # A base value is the same in every row, so all but rounding is a real change.
        if abs(base_value_change) <= 1e-12 * abs(before.mean("base_value").value):
            base_value_change = 0.0
        is_real = interval is not None and not interval[0] <= 0 <= interval[1]
        everyone = dict.fromkeys([*before.players, *after.players])
        for player in everyone:
            means = before.mean(PHI + player), after.mean(PHI + player)
            own, bounds = _difference(*means, _RISK / len(everyone))  # Bonferroni's correction
            share = own / change if is_real else None
            players.append(PlayerGap(player=player, change=own, interval=bounds, share=share))
    return GroupGap(
        too_small=too_small,
        adverse_rate_ratio=_rate_ratio(reference, other, "adverse"),
        favourable_rate_ratio=_rate_ratio(reference, other, "favourable"),
        prediction_change=change,
        prediction_interval=interval,
        base_value_change=base_value_change,
        players=sorted(players, key=lambda each: -abs(each.change)),
    )


def _difference(before: Mean, after: Mean, risk: float) -> tuple[float, Interval | None]:
    """The change in a mean, with Welch's interval at its most cautious degrees of freedom."""
    change, fewest = after.value - before.value, min(before.rows, after.rows)
    if fewest < FEWEST_DECISIONS:
        return change, None
    error = math.sqrt(before.variance + after.variance)
    rounding = 1e-12 * max(abs(before.value), abs(after.value))
    margin = float(special.stdtrit(fewest - 1, 1 - risk / 2)) * error + rounding
    return change, (change - margin, change + margin)


def _rate_ratio(reference: Tally, other: Tally, outcome: str) -> Ratio | None:
    """The MOVER interval of Donner and Zou, from Wilson's. It holds for small counts and for 0."""
    sizes = [each.count - each.outcomes[None] for each in (other, reference)]
    if not all(sizes):
        return None
    top, top_low, top_high = _wilson(other.outcomes[outcome], sizes[0])
    bottom, bottom_low, bottom_high = _wilson(reference.outcomes[outcome], sizes[1])
    product = top * bottom

    def root(numerator: float, denominator: float) -> tuple[float, float, float]:
        a, c = denominator * (2 * bottom - denominator), numerator * (2 * top - numerator)
        return a, c, product + math.sqrt(max(product * product - a * c, 0))

    # The two roots of a r^2 - 2 product r + c, each in the form that doesn't divide by 0.
    _, c, q = root(top_low, bottom_high)
    low = c / q if top else 0.0
    a, _, q = root(top_high, bottom_low)
    if not bottom:
        return Ratio(value=None, interval=(low, None))
    return Ratio(value=top / bottom, interval=(low, q / a))


def _wilson(hits: int, count: int) -> tuple[float, float, float]:
    """A rate, and the ends of its interval."""
    rate, z2 = hits / count, _Z * _Z
    centre = (hits + z2 / 2) / (count + z2)
    margin = _Z * math.sqrt(hits * (1 - rate) + z2 / 4) / (count + z2)
    return rate, max(centre - margin, 0.0), min(centre + margin, 1.0)
