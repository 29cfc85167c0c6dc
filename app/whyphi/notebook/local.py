"""What `Explainer` returns: the engine's result, with a notebook's conveniences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, overload

import numpy as np
from pydantic import Field

from whyphi.explain.result import Explanations
from whyphi.notebook.views import Attributions, BatchViews, RowViews, positions, too_few_pairs
from whyphi.schemas.explanations import (
    BackgroundLabel,
    ExplainerLabel,
    Explanation,
    Interactions,
    OutputLabel,
    Reason,
)
from whyphi.shapley.arrays import Floats, Integers
from whyphi.shapley.pairs import Pairs
from whyphi.tables.rows import Rows

_FIELDS = tuple(each.name for each in fields(Explanations) if each.init)


class LocalExplanation(RowViews, Explanation):
    """One row, as the service would answer. It is no record, and its model has no name."""

    id: None = None  # type: ignore[assignment]
    created_at: None = None  # type: ignore[assignment]
    model: None = None  # type: ignore[assignment]
    decision_id: None = None
    subject_id: None = None
    derived_from: None = None
    catalogue_revision: None = None
    groups: Mapping[str, Sequence[str]] = Field(exclude=True, repr=False)

    def _groups(self) -> Mapping[str, Sequence[str]]:
        return self.groups


@dataclass(kw_only=True, eq=False, slots=True)
class LocalExplanations(BatchViews, Explanations):
    """`result[0]` is one row's explanation. A slice, a list or a mask selects rows."""

    background: BackgroundLabel = field(repr=False)
    groups: Mapping[str, Sequence[str]] = field(repr=False)

    @classmethod
    def joined(cls, parts: Sequence[Explanations], **labels: Any) -> Self:
        """Join the results for consecutive blocks of one table, none of which has errors."""
        whole, *later = parts
        if later:
            whole.extend(later)
            whole.reasons = whole.reasons and [row for each in parts for row in each.reasons or ()]
        return cls(**_fields_of(whole), **labels)

    @overload
    def __getitem__(self, key: int) -> LocalExplanation: ...
    @overload
    def __getitem__(self, key: Any) -> Self: ...
    def __getitem__(self, key: Any) -> Self | LocalExplanation:
        chosen = positions(key, len(self))
        if isinstance(chosen, int):
            return self[chosen : chosen + 1]._only_row()
        return replace(
            self, **{name: _take(each, chosen) for name, each in _fields_of(self).items()}
        )

    def __iter__(self) -> Iterator[LocalExplanation]:
        return (self[at] for at in range(len(self)))

    def _only_row(self) -> LocalExplanation:
        def by_player(numbers: Any) -> dict[str, float]:
            return dict(zip(self.players, numbers[0].tolist(), strict=True))

        errors, names = self.sampling_error, [each.name for each in self.signature.features]
        pairs = self.pairs
        return LocalExplanation(
            prediction=self.prediction[0],
            probability=None if self.probability is None else self.probability[0],
            base_value=self.base_value[0],
            phi=by_player(self.phi),
            sampling_error=None if errors is None else by_player(errors),
            additivity_error=self.additivity_error[0],
            reasons=None if self.reasons is None else [Reason(**each) for each in self.reasons[0]],
            interactions=None
            if pairs is None
            else Interactions.model_validate({"index": "SII", "pairs": pairs[0]}),
            warnings=self.warnings.get(0, []),
            values=dict(zip(names, self.values[0], strict=True)),
            engineered=next(iter(self.engineered or ()), None),
            groups=self.groups,
            background=self.background,
            output=self._output(),
            explainer=self._explainer(),
        )

    def _output(self) -> OutputLabel:
        targets = set(self.target)
        target = targets.pop() if len(targets) == 1 else None
        return OutputLabel(scale=self.scale, unit=self.unit, target=target)

    def _explainer(self) -> ExplainerLabel:
        lone = self.stats[0] if len(self) == 1 else None
        return ExplainerLabel(
            type=lone.method if lone else self.explainer,
            exact=bool(self.exact.all()),
            evaluations=int(self.evaluations.sum()),
            seed=lone.seed if lone else None,
            converged=bool(self.converged.all()),
            structure=next(filter(None, self.structure), None),
        )

    def _pair_matrices(self) -> Floats:
        if self.interactions is None:
            raise too_few_pairs(len(self.players))
        return self.interactions.copy()

    def _attributions(self) -> Attributions:
        rows = self.explained_values
        return Attributions(
            players=self.players,
            phi=self.phi,
            base_value=self.base_value,
            prediction=self.prediction,
            sampling_error=self.sampling_error,
            targets=self.target,
            cells={
                feature.name: [row[place] for row in rows]
                for place, feature in enumerate(self.signature.explained)
            },
            groups=self.groups,
            model=None,
            background=self.background,
            output=self._output(),
            explainer=self._explainer(),
        )


def _take(whole: Any, rows: Integers) -> Any:
    """These rows of a field, or all of one that doesn't have an entry for each row."""
    if isinstance(whole, Rows):
        return whole._replace(values=whole.values[rows])
    if isinstance(whole, Pairs):
        return Pairs._make(array[rows] for array in whole)
    if isinstance(whole, list):
        return [whole[at] for at in rows]
    return whole[rows] if isinstance(whole, np.ndarray) else whole


def _fields_of(result: Explanations) -> dict[str, Any]:
    """The arguments that would make the same `Explanations`."""
    return {name: getattr(result, name) for name in _FIELDS}
