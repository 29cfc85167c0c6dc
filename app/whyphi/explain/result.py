"""The result of explaining some rows, with the warnings that go with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from whyphi.explain.background.rows import Background
from whyphi.schemas.base import Cell, Label, Method, Notice, Scale, Structure
from whyphi.schemas.decisions import Outcome
from whyphi.schemas.errors import WhyphiError
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.pairs import Pairs, count_pairs
from whyphi.tables import long_integers
from whyphi.tables.rows import Rows, to_cells

if TYPE_CHECKING:
    import pandas as pd


_NOT_SHAPLEY = Notice(
    code="not_shapley_values",
    message="This explainer's values only resemble Shapley values, however long it runs.",
)
_NOT_CONVERGED = Notice(
    code="not_converged",
    message="The budget ran out before the tolerance was reached. Raise max_evaluations.",
)


_MAX_NAMES = 10

# A message names features only: the background's extremes are other people's data.
_MESSAGES = {
    "unseen_category": (
        "The model was not trained on this row's category of {names}. "
        "It is explained as the model treats an unknown category."
    ),
    "outside_background_range": (
        "This row lies outside the background's range of {names}. "
        "Check the value and its unit, and that the background suits this row."
    ),
    "unexpected_missing": (
        "This row has no value for {names}, which the background always has. "
        "Check that it was meant to be missing."
    ),
}


class RowWarnings:
    """Finds rows that are unlike what the model, or the background, has seen."""

    def __init__(self, background: Background, features: Sequence[Feature]) -> None:
        self._names = tuple(feature.name for feature in features)
        self._is_number = np.array([feature.type == "number" for feature in features])
        # An unseen category has a negative code, so one comparison finds both kinds.
        unbounded = np.array([feature.type != "category" for feature in features])
        self._low = np.where(unbounded, -np.inf, 0.0)
        self._high = np.full(len(features), np.inf)
        # One row is a point to compare with, and has no range.
        if background.source_rows > 1:
            low, high = background.bounds
            self._low = np.where(self._is_number, low, self._low)
            self._high = np.where(self._is_number, high, self._high)
        # A mean or a median says nothing of the gaps in the rows that it was made from.
        compared = background.rows.values
        self._always_given = ~np.isnan(compared).any(axis=0) & (len(compared) > 1)

    def __call__(self, rows: Rows) -> dict[int, list[Notice]]:
        """The notices of each row that has any, by the row's place."""
        values = long_integers.nearest(*rows) if rows.unseen else rows.values
        unusual = (values < self._low) | (values > self._high)
        gaps = np.isnan(values) & self._always_given
        notices: dict[int, list[Notice]] = {}
        if np.count_nonzero(unusual):
            self._add(notices, "unseen_category", unusual & ~self._is_number)
            self._add(notices, "outside_background_range", unusual & self._is_number)
        if np.count_nonzero(gaps):
            self._add(notices, "unexpected_missing", gaps)
        return notices

    def _add(self, notices: dict[int, list[Notice]], code: str, flags: Flags) -> None:
        """Rows with the same unusual features share a notice."""
        places, columns = np.nonzero(flags)
        names = [self._names[column] for column in columns.tolist()]
        start = 0
        for place, count in Counter(places.tolist()).items():
            shown = tuple(names[start : start + min(count, _MAX_NAMES)])
            notices.setdefault(place, []).append(_notice(code, shown, count))
            start += count


@lru_cache(maxsize=4096)
def _notice(code: str, shown: tuple[str, ...], count: int) -> Notice:
    names = ", ".join(shown) + (f" and {count - len(shown)} more" if count > len(shown) else "")
    return Notice(code=code, message=_MESSAGES[code].format(names=names))


class ReasonJSON(TypedDict):
    """One reason, with the keys of `schemas.explanations.Reason`."""

    code: str
    text: str
    players: list[str]
    phi: float
    certain: bool


class PairJSON(TypedDict):
    """One pair, with the keys of `schemas.explanations.Pair`."""

    players: list[str]
    value: float
    sampling_error: float | None


class SolverStats(NamedTuple):
    """How one row's values were reached."""

    method: Method
    approximate: bool = False  # the method doesn't converge to Shapley values
    evaluations: int = 0
    converged: bool = True
    seed: int | None = None
    standard_error: Floats | None = None  # (players,), if anything was sampled
    structure: Structure | None = None  # how we know what the owner's steps mix, if that was used

    @property
    def exact(self) -> bool:
        return self.standard_error is None and not self.approximate


class RuleOutcomes(NamedTuple):
    """What a decision rule makes of each row."""

    scale: Scale
    target: Label | None
    cutoff: float
    scores: list[float]
    names: list[Outcome]


@dataclass(slots=True)
class Explanations:
    """Shapley values for n rows. Every array has one entry, or one line, for each row."""

    signature: Signature
    players: tuple[str, ...]
    scale: Scale
    explainer: Method
    rows: Rows = field(repr=False)  # as typed; a background row may stand in for one that failed
    target_index: Integers
    prediction: Floats
    probability: Floats | None  # of the target, where the model has one
    base_value: Floats
    phi: Floats  # (n, players)
    stats: list[SolverStats]
    errors: dict[int, WhyphiError]  # the rows that have no answer; their numbers mean nothing
    find_warnings: RowWarnings = field(repr=False)
    reasons: list[list[ReasonJSON]] | None = None  # if they were asked for
    pair_values: Pairs | None = field(default=None, repr=False)  # likewise
    outcomes: RuleOutcomes | None = None  # if there is a decision rule
    engineered_rows: Rows | None = field(default=None, repr=False)  # with `explain_after`
    _matrices: Floats | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.phi)

    @property
    def unit(self) -> str:
        return self.signature.units[self.scale]

    @property
    def target(self) -> list[Label | None]:
        labels = self.signature.targets or (None,)
        return [labels[index] for index in self.target_index.tolist()]

    @property
    def values(self) -> list[list[Cell]]:
        """Each row's raw values, in the order of the model's features."""
        return to_cells(self.rows, self.signature.features)

    @property
    def explained_rows(self) -> Rows:
        """The rows whose columns form the players: engineered with `explain_after`, else raw."""
        return self.engineered_rows or self.rows

    @property
    def explained_values(self) -> list[list[Cell]]:
        """`explained_rows` as their user would write them."""
        return to_cells(self.explained_rows, self.signature.explained)

    @property
    def engineered(self) -> list[dict[str, Cell]] | None:
        """With `explain_after`, each row's engineered values by name."""
        if not (names := [column.name for column in self.signature.engineered]):
            return None
        return [dict(zip(names, row, strict=True)) for row in self.explained_values]

    @property
    def warnings(self) -> dict[int, list[Notice]]:
        """The warnings of each row that has any, by the row's index."""
        found = self.find_warnings(self.rows)
        for index, each in enumerate(self.stats):
            if each.approximate:
                found.setdefault(index, []).append(_NOT_SHAPLEY)
            if not each.converged:
                found.setdefault(index, []).append(_NOT_CONVERGED)
        return found

    @property
    def additivity_error(self) -> Floats:
        """How far each row's base value and phi are from adding up to its prediction."""
        gap: Floats = np.abs(self.base_value + self.phi.sum(axis=1) - self.prediction)
        return gap

    @property
    def sampling_error(self) -> Floats | None:
        """(n, players) standard errors, or None if nothing was sampled."""
        errors = [each.standard_error for each in self.stats]
        if all(error is None for error in errors):
            return None
        none = np.zeros(len(self.players))
        return np.array([none if error is None else error for error in errors])

    @property
    def pairs(self) -> list[list[PairJSON]] | None:
        """Each row's pairs with their whole interaction index, the largest first."""
        if self.pair_values is None:
            return None
        codes, values, errors = self.pair_values.ranked()
        names = np.array(self.players, object)[np.stack(np.divmod(codes, len(self.players)), -1)]
        stated = np.where(np.isnan(errors), np.array(None), errors)
        return [
            [
                {"players": players, "value": value, "sampling_error": error}
                for players, value, error in zip(*row, strict=True)
            ]
            for row in zip(names.tolist(), values.tolist(), stated.tolist(), strict=True)
        ]

    @property
    def interactions(self) -> Floats | None:
        """(n, players, players) in shap's layout, or None unless every pair was asked for.

        Each side has half of a pair's index, and the diagonal makes each line sum to phi.
        """
        found = self.pair_values
        if found is None or found.codes.shape[1] < count_pairs(len(self.players)):
            return None
        if self._matrices is None:
            self._matrices = found.matrices(self.phi)
        return self._matrices

    @property
    def interactions_error(self) -> Floats | None:
        """The standard errors of `interactions` off its diagonal, if anything was sampled."""
        found = self.pair_values
        if found is None or np.isnan(found.errors).all() or self.interactions is None:
            return None
        return found.halves(np.nan_to_num(found.errors), len(self.players))

    @property
    def exact(self) -> Flags:
        return np.array([each.exact for each in self.stats])

    @property
    def evaluations(self) -> Integers:
        return np.array([each.evaluations for each in self.stats])

    @property
    def converged(self) -> Flags:
        return np.array([each.converged for each in self.stats])

    @property
    def structure(self) -> list[Structure | None]:
        """For values that rest on which features the model's own steps mix: how that is known."""
        return [each.structure for each in self.stats]

    def extend(self, later: "Sequence[Explanations]") -> None:
        """Append the results for further rows of the same table."""
        for each in later:
            self.errors |= {len(self.stats) + index: error for index, error in each.errors.items()}
            self.stats += each.stats
        parts = [self, *later]
        self.rows = self.rows._replace(values=np.concatenate([each.rows.values for each in parts]))
        if self.pair_values:
            self.pair_values = Pairs.join([each.pair_values for each in parts if each.pair_values])
        for name in ("target_index", "prediction", "probability", "base_value", "phi"):
            if getattr(self, name) is not None:
                setattr(self, name, np.concatenate([getattr(each, name) for each in parts]))

    def to_frame(self) -> "pd.DataFrame":
        """phi, with a column for each player."""
        import pandas as pd

        return pd.DataFrame(self.phi, columns=list(self.players))
