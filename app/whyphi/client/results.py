"""The service's answers, with ways to look at them."""

from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import PrivateAttr

from whyphi.client.encoding import cells
from whyphi.schemas import explanations, records
from whyphi.schemas.explanations import RowFailure, RowResult
from whyphi.schemas.flat import flatten
from whyphi.tables.table import Table, as_table, is_pandas

if TYPE_CHECKING:
    import pandas as pd
    import shap
    from matplotlib.figure import Figure


class Explanation(explanations.Explanation):
    """One row's explanation. A notebook shows its waterfall."""

    def waterfall(self) -> "Figure":
        from whyphi.plots.waterfall import waterfall

        return waterfall(self)

    def _repr_svg_(self) -> str:
        from whyphi.plots.rendering import render

        return render(self.waterfall(), "svg").decode()

    def to_shap(self) -> "shap.Explanation":
        """For shap's plots. A group has no value of its own, so its `data` is NaN."""
        players, errors = list(self.phi), self.sampling_error
        return _shap(
            players,
            values=np.array(list(self.phi.values())),
            base_values=self.base_value,
            data=_numbers_if_possible([self.values.get(player) for player in players]),
            error_std=errors and np.array([errors[player] for player in players]),
        )


class ExplanationRecord(records.ExplanationRecord, Explanation):
    """An explanation as it was issued, with its request and its caller."""


class RecordPage(records.RecordPage):
    items: list[ExplanationRecord | records.RefusalRecord]  # type: ignore[assignment]


class BatchExplanation(explanations.BatchExplanation):
    """`results` has a `RowResult` or a `RowFailure` for each row, in order."""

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
        columns = flatten(labels, list(map(_as_data, self.results)), self.players)
        index = self._rows.index if is_pandas(self._rows, "DataFrame") else None
        frame = pd.DataFrame(columns, index=index)
        numbers = [
            f"{key}_{player}" for key in ("phi", "sampling_error") for player in self.players
        ]
        return frame.astype(dict.fromkeys([*numbers, "prediction", "probability"], float))

    def to_shap(self) -> "shap.Explanation":
        """For shap's plots: (rows, players). A row that failed is NaN throughout."""
        players = self.players
        values = np.full((len(self.results), len(players)), np.nan)
        base_values, errors = np.full(len(values), np.nan), np.zeros_like(values)
        for at, result in enumerate(self.results):
            if isinstance(result, RowResult):
                values[at], base_values[at] = list(result.phi.values()), result.base_value
                if result.sampling_error is not None:
                    errors[at] = [result.sampling_error[player] for player in players]
        return _shap(
            players,
            values=values,
            base_values=base_values,
            data=None if self._rows is None else _feature_values(as_table(self._rows), players),
            error_std=None if self.explainer.exact else errors,
        )

    def __repr_args__(self) -> Any:
        """Not every result, of which there may be a million."""
        labels = [pair for pair in super().__repr_args__() if pair[0] != "results"]
        return [("rows", len(self.results)), ("failed", len(self.failures)), *labels]


def _as_data(result: RowResult | RowFailure) -> dict[str, Any]:
    """As `model_dump`, but it copies no numbers."""
    if isinstance(result, RowFailure):
        return result.model_dump()
    reasons, warnings = map(vars, result.reasons or ()), map(vars, result.warnings)
    return {**vars(result), "reasons": list(reasons), "warnings": list(warnings)}


def _feature_values(table: Table, players: list[str]) -> Any:
    """(rows, players), or None where unnamed columns can't be matched with players."""
    if table.columns is not None:
        names = [table.find(player) for player in players]
        columns = [cells(table.column(name)) if name else [None] * len(table) for name in names]
    elif table.n_columns == len(players):
        columns = [cells(column) for column in table.data]
    else:
        return None
    flat = [cell for row in zip(*columns, strict=True) for cell in row]
    return _numbers_if_possible(flat).reshape(len(table), len(players))


def _numbers_if_possible(values: list[Any]) -> Any:
    values = [np.nan if value is None or isinstance(value, list) else value for value in values]
    return np.array(values, dtype=object if str in set(map(type, values)) else float)


def _shap(players: list[str], **arrays: Any) -> "shap.Explanation":
    try:
        import shap
    except ModuleNotFoundError as error:
        raise ImportError("`to_shap` needs shap: run `pip install shap`.") from error
    return shap.Explanation(feature_names=players, **arrays)
