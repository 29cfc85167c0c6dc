"""The service's answers, with ways to look at them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from pydantic import PrivateAttr

from whyphi.client.encoding import cells
from whyphi.explain.importance import Importance
from whyphi.notebook.views import Attributions, BatchViews, RowViews, matrix_of, positions
from whyphi.schemas import explanations, records
from whyphi.schemas.base import Cell, Label
from whyphi.schemas.explanations import ExplainerLabel, RowFailure, RowResult
from whyphi.schemas.flat import by_column, flatten
from whyphi.shapley.arrays import Floats
from whyphi.tables.spelling import spell
from whyphi.tables.table import as_table, is_pandas

if TYPE_CHECKING:
    import pandas as pd


class Explanation(RowViews, explanations.Explanation):
    """One row's explanation. A notebook shows its waterfall."""


class ExplanationRecord(records.ExplanationRecord, Explanation):
    """An explanation as it was issued, with its request and its caller."""


class RecordPage(records.RecordPage):
    items: list[ExplanationRecord | records.RefusalRecord]  # type: ignore[assignment]


class BatchExplanation(BatchViews, explanations.BatchExplanation):
    """`results` has a `RowResult` or a `RowFailure` for each row, in order.

    `batch[0]` is one row's whole `Explanation`. A slice, a list or a mask selects rows.
    """

    _rows: Any = PrivateAttr(default=None)

    def remember(self, rows: Any) -> None:
        """Keeps the rows that were asked about, as they are now, for their index and values."""
        self._rows = rows.copy()

    @property
    def players(self) -> list[str]:
        return next((list(each.phi) for each in self.results if isinstance(each, RowResult)), [])

    @property
    def failures(self) -> dict[int, RowFailure]:
        """The rows that have no explanation, by position."""
        return {at: each for at, each in enumerate(self.results) if isinstance(each, RowFailure)}

    def to_frame(self) -> "pd.DataFrame":
        """A line for each row, under the index that it came with: `phi_<player>`, and labels."""
        import pandas as pd

        labels = self.model_dump(exclude={"results"})
        results = _as_columns(self.results, self.players)
        paired = (len(each["pairs"]) for each in results["interactions"] if each)
        columns = flatten(labels, results, self.players, next(paired, 0))
        index = self._rows.index if is_pandas(self._rows, "DataFrame") else None
        numbers = [
            f"{key}_{player}" for key in ("phi", "sampling_error") for player in self.players
        ]
        for name in (*numbers, "prediction", "probability"):
            columns[name] = np.array(columns[name], float)
        return pd.DataFrame(columns, index=index)

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Explanation | RowFailure]:  # type: ignore[override]
        return (self[at] for at in range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Explanation | RowFailure: ...
    @overload
    def __getitem__(self, key: Any) -> Self: ...
    def __getitem__(self, key: Any) -> Self | Explanation | RowFailure:
        chosen = positions(key, len(self))
        if isinstance(chosen, int):
            return self._row(chosen)
        results = [self.results[at] for at in chosen]
        part = self.model_copy(update={"results": results, **self._summary_of(results)})
        if is_pandas(self._rows, "DataFrame"):
            part._rows = self._rows.iloc[chosen]
        elif self._rows is not None:
            part._rows = [self._rows[at] for at in chosen]
        for cached in ("_cells", "_engineered_cells"):
            part.__dict__.pop(cached, None)
        return part

    def _row(self, at: int) -> Explanation | RowFailure:
        if isinstance(result := self.results[at], RowFailure):
            return result
        given = vars(self) | vars(result)
        given["output"] = self.output.model_copy(update={"target": result.target})
        given["explainer"] = ExplainerLabel(type=result.explainer, **vars(result))
        given["values"] = {name: column[at] for name, column in self._cells.items()}
        return Explanation(**given)

    def _summary_of(self, results: list[RowResult | RowFailure]) -> dict[str, Any]:
        """The labels that depend on which rows there are."""
        good = [each for each in results if isinstance(each, RowResult)]
        by_target = defaultdict[Label | None, Importance](partial(Importance, self.players))
        for each in good:
            by_target[each.target].add(np.array([list(each.phi.values())]))
            if each.sampling_error is not None:
                by_target[each.target].add_error(np.array(list(each.sampling_error.values())))
        [(target, lone)] = by_target.items() if len(by_target) == 1 else [(None, None)]
        several = {} if lone else {spell(k): each for k, each in by_target.items() if k is not None}
        errors = {name: error for name, each in several.items() if (error := each.standard_error())}
        work = {
            "exact": bool(good) and all(each.exact for each in good),
            "evaluations": sum(each.evaluations for each in good),
            "converged": all(each.converged for each in good),
        }
        return {
            "output": self.output.model_copy(update={"target": target}),
            "explainer": self.explainer.model_copy(update=work),
            "importance": lone and lone.mean(),
            "importance_error": lone and lone.standard_error(),
            "importance_by_target": {name: each.mean() for name, each in several.items()} or None,
            "importance_error_by_target": errors or None,
        }

    @cached_property
    def _cells(self) -> dict[str, list[Cell]]:
        """The values of each player that is a column of the remembered rows."""
        if self._rows is None:
            return {}
        table, players = as_table(self._rows), self.players
        if self._engineered_cells:  # the players are other columns, so all of the rows' are kept
            players = list(table.columns or ())
        if table.columns is not None:
            columns = {name: table.column(name) for name in players if table.find(name)}
        else:
            is_matched = table.n_columns == len(players)
            columns = dict(zip(players, table.data, strict=True)) if is_matched else {}
        return {name: list(map(_as_answered, cells(column))) for name, column in columns.items()}

    @cached_property
    def _engineered_cells(self) -> dict[str, list[Cell]]:
        rows = [getattr(result, "engineered", None) or {} for result in self.results]
        return {name: [row.get(name) for row in rows] for name in next(filter(None, rows), ())}

    def _pair_matrices(self) -> Floats:
        failed = np.full((len(self.players),) * 2, np.nan)
        return np.array(
            [matrix_of(each) if isinstance(each, RowResult) else failed for each in self.results]
        )

    def _attributions(self) -> Attributions:
        players = self.players
        phi = np.full((len(self), len(players)), np.nan)
        totals, errors = np.full((2, len(self)), np.nan), np.zeros_like(phi)
        for at, result in enumerate(self.results):
            if isinstance(result, RowResult):
                phi[at] = list(result.phi.values())
                totals[:, at] = result.base_value, result.prediction
                if result.sampling_error is not None:
                    errors[at] = [result.sampling_error[player] for player in players]
        return Attributions(
            players=players,
            phi=phi,
            base_value=totals[0],
            prediction=totals[1],
            sampling_error=None if self.explainer.exact else errors,
            targets=[getattr(result, "target", None) for result in self.results],
            cells=self._engineered_cells or self._cells,
            groups={},
            model=self.model,
            background=self.background,
            output=self.output,
            explainer=self.explainer,
        )

    def __repr_args__(self) -> Any:
        """Not every result, of which there may be a million."""
        labels = [pair for pair in super().__repr_args__() if pair[0] != "results"]
        return [("rows", len(self.results)), ("failed", len(self.failures)), *labels]


def _as_columns(results: list[RowResult | RowFailure], players: list[str]) -> dict[str, Any]:
    """As `by_column` of each result's `model_dump`, which would copy every number."""
    columns = by_column([*map(vars, results)], players)
    for key in ("reasons", "warnings"):
        columns[key] = [each and [*map(vars, each)] for each in columns[key]]
    columns["error"] = [each and vars(each) for each in columns["error"]]
    columns["interactions"] = [
        each and {"pairs": [*map(vars, each.pairs)]} for each in columns["interactions"]
    ]
    return columns


def _as_answered(cell: Any) -> Cell:
    """A cell that no feature takes is sent as a list, and its row failed."""
    if isinstance(cell, float) and math.isinf(cell):
        return "Infinity" if cell > 0 else "-Infinity"
    return None if isinstance(cell, list) else cell
