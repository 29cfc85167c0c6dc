"""The players of two explanations, side by side."""

from typing import NamedTuple

from whyphi.plots import wording
from whyphi.schemas.explanations import Explanation


class Pair(NamedTuple):
    """A contribution is None where an explanation has no such player."""

    player: str
    one: float | None
    other: float | None
    one_error: float
    other_error: float

    @property
    def change(self) -> float:
        return (self.other or 0.0) - (self.one or 0.0)

    def worded_change(self) -> str:
        if self.one is None or self.other is None:
            return "only in B" if self.one is None else "only in A"
        # Two samples may share a seed, so the sum of their errors is the safe bound.
        return wording.with_error(wording.signed(self.change), self.one_error + self.other_error)


def pair_up(one: Explanation, other: Explanation) -> list[Pair]:
    """The largest change first."""
    errors = [each.sampling_error or {} for each in (one, other)]
    pairs = [
        Pair(name, one.phi.get(name), other.phi.get(name), *(e.get(name, 0.0) for e in errors))
        for name in one.phi | other.phi
    ]
    return sorted(pairs, key=lambda pair: (-abs(pair.change), -abs(pair.one or 0.0)))
