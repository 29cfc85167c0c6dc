"""Charts, a notebook's display and `to_shap`, for one row and for many."""

from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from math import comb
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from whyphi.explain.importance import Importance
from whyphi.plots import wording
from whyphi.schemas.base import Cell, Label
from whyphi.schemas.errors import InvalidInput, did_you_mean, invalid_field
from whyphi.schemas.explanations import (
    Attribution,
    BackgroundLabel,
    ExplainerLabel,
    Explanation,
    ModelLabel,
    OutputLabel,
)
from whyphi.schemas.importance import ModelImportance, SurveyedRows
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Floats, Integers
from whyphi.tables.spelling import INFINITIES

if TYPE_CHECKING:
    import shap
    from matplotlib.figure import Figure

_SHOWN_ROWS, _SHOWN_PLAYERS, _SHOWN_CHARACTERS = 10, 8, 40


class Attributions(NamedTuple):
    """Many rows' results as arrays. A row that failed is NaN throughout."""

    players: Sequence[str]
    phi: Floats  # (n, players)
    base_value: Floats
    prediction: Floats
    sampling_error: Floats | None  # (n, players)
    targets: Sequence[Label | None]
    cells: Mapping[str, Sequence[Cell]]  # each known feature's values
    groups: Mapping[str, Sequence[str]]
    model: ModelLabel | None
    background: BackgroundLabel
    output: OutputLabel
    explainer: ExplainerLabel


class RowViews:
    """For a subclass of `Explanation`. A notebook shows its waterfall."""

    def _groups(self) -> Mapping[str, Sequence[str]]:
        """A server's answer doesn't list them."""
        return {}

    def waterfall(self) -> "Figure":
        from whyphi.plots.waterfall import waterfall

        return _shown(waterfall(cast(Explanation, self), groups=self._groups()))

    def _repr_svg_(self) -> str:
        return _svg(self.waterfall())

    def to_shap(self, *, interactions: bool = False) -> "shap.Explanation":
        """For shap's plots. A group has no value of its own, so its `data` is NaN.

        With `interactions`, the values are the (players, players) matrix of pairs.
        """
        row = cast(Explanation, self)
        players, errors = list(row.phi), row.sampling_error
        return _shap(
            players,
            values=matrix_of(row) if interactions else np.array(list(row.phi.values())),
            base_values=row.base_value,
            data=_as_written(
                [None if each in self._groups() else row.explained.get(each) for each in players]
            ),
            error_std=None
            if interactions or not errors
            else np.array([errors[player] for player in players]),
        )


class BatchViews:
    """For a result of many rows. A notebook shows a table of the first ones."""

    def _attributions(self) -> Attributions:
        raise NotImplementedError

    def _pair_matrices(self) -> Floats:
        raise NotImplementedError

    def bar(self) -> "Figure":
        """Each player's mean |phi|."""
        from whyphi.plots.importance import importance_bars

        return _shown(importance_bars(self._overview()[0]))

    def beeswarm(self) -> "Figure":
        """Every row's contributions, coloured by the features' values."""
        from whyphi.plots.beeswarm import beeswarm

        overview, found = self._overview()
        numbers = {
            player: np.array(cells, dtype=float)
            for player in found.players
            if (cells := _own_cells(found, player)) and not _has_text(cells)
        }
        phi = dict(zip(found.players, found.phi.T, strict=True))
        return _shown(beeswarm(overview, phi, numbers))

    def dependence(self, feature: str) -> "Figure":
        """One feature's values against its contribution, or against that of its group."""
        from whyphi.plots.dependence import dependence

        overview, found = self._overview()
        player = next((name for name, group in found.groups.items() if feature in group), feature)
        if feature not in found.cells or player not in found.players:
            hint = did_you_mean(feature, found.cells.keys() - {feature})
            raise invalid_field("feature", f"This result has no values of {feature!r}.{hint}")
        cells, phi = found.cells[feature], found.phi[:, list(found.players).index(player)]
        described = Feature(name=feature, type="category" if _has_text(cells) else "number")
        return _shown(dependence(overview, described, player, cells, phi))

    def to_shap(self, *, interactions: bool = False) -> "shap.Explanation":
        """For shap's plots: (rows, players), or with `interactions` (rows, players, players).

        Some of them take only finite numbers and NaN. So in `data` a text is its rank among its
        column's texts, and `display_data` has the values themselves.
        """
        found = self._attributions()
        gaps = [None] * len(found.phi)
        columns = [_own_cells(found, player) or gaps for player in found.players]
        data = display = None
        if found.cells:
            data = np.column_stack([_as_numbers(column) for column in columns])
            written = [_as_written(column) for column in columns]
            if any(each.dtype == object or np.isinf(each).any() for each in written):
                display = np.column_stack([each.astype(object) for each in written])
        return _shap(
            found.players,
            values=self._pair_matrices() if interactions else found.phi.copy(),
            base_values=found.base_value.copy(),
            data=data,
            display_data=display,
            error_std=None if interactions else found.sampling_error,
        )

    def _overview(self) -> tuple[ModelImportance, Attributions]:
        """The charts' labels, and the rows that have an explanation."""
        found = self._attributions()
        kept = np.flatnonzero(~np.isnan(found.base_value)).tolist()
        if not kept:
            raise invalid_field("rows", "No row has an explanation, so there is nothing to draw.")
        if len({found.targets[at] for at in kept}) > 1:
            message = "These rows explain different classes. Explain them with one `target`."
            raise invalid_field("target", message)
        cells = {name: [column[at] for at in kept] for name, column in found.cells.items()}
        found = found._replace(phi=found.phi[kept], cells=cells)
        importance = Importance(found.players)
        importance.add(found.phi)
        for errors in () if found.sampling_error is None else found.sampling_error[kept]:
            importance.add_error(errors)
        rows = SurveyedRows(count=len(kept), sampled=False, description=f"{len(kept):,} explained")
        overview = ModelImportance.model_construct(
            model=cast(ModelLabel, found.model),  # the charts' captions take None
            background=found.background,
            output=found.output.model_copy(update={"target": found.targets[kept[0]]}),
            explainer=found.explainer,
            rows=rows,
            importance=importance.mean(),
            importance_error=importance.standard_error(),
        )
        return overview, found

    def _repr_html_(self) -> str:
        found = self._attributions()
        sizes = np.nansum(np.abs(found.phi), axis=0)
        shown = np.argsort(-sizes, kind="stable")[:_SHOWN_PLAYERS].tolist()
        has_targets = len(set(found.targets) - {None}) > 1
        header = ["row", *["target"] * has_targets, "prediction", "base value"]
        lines = [_html_row("th", [[name] for name in header] + [[found.players[p]] for p in shown])]
        for at in range(min(len(found.phi), _SHOWN_ROWS)):
            cells = [[str(at)], *[[str(found.targets[at])]] * has_targets]
            if np.isnan(found.base_value[at]):
                cells.append(["failed"])
            else:
                cells += [
                    [wording.number(each[at])] for each in (found.prediction, found.base_value)
                ]
                phi = wording.without_residue(found.phi[at].tolist())
                cells += [_contribution(found, at, place, phi[place]) for place in shown]
            lines.append(_html_row("td", cells))
        size = f"{wording.counted(len(found.phi), 'row')}, {wording.counted(len(sizes), 'player')}"
        if len(found.phi) > _SHOWN_ROWS or len(sizes) > _SHOWN_PLAYERS:
            size += "; the first rows and the largest players are shown"
        notes = [f"Contributions to the {wording.quantity(found.output)}: {size}."]
        notes += wording.caption(found.model, found.background, found.explainer)
        # Without these classes, a notebook would typeset what lies between two dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{"".join(lines)}</table>'
            f"<p>{'<br>'.join(map(escape, notes))}</p></div>"
        )


def positions(key: Any, count: int) -> int | Integers:
    """The row, or the rows, that an integer, a slice, a list of positions or a mask selects."""
    if isinstance(key, tuple | str | bool):
        raise TypeError(
            "A result is indexed by rows. For players, use `to_frame()` or `to_shap()`."
        )
    if isinstance(key, int | np.integer):
        return range(count)[key]
    chosen = key if isinstance(key, slice) else np.asarray(key, None if len(key) else np.int64)
    return np.arange(count)[chosen]


def _svg(figure: "Figure") -> str:
    from whyphi.plots.rendering import render

    return render(figure, "svg").decode()


def _shown(figure: "Figure") -> "Figure":
    """A notebook draws a plain figure only once pyplot has been used there."""
    vars(figure)["_repr_svg_"] = partial(_svg, figure)
    return figure


def matrix_of(row: Attribution) -> Floats:
    """One row's pairs in shap's layout."""
    place = {player: at for at, player in enumerate(row.phi)}
    if row.interactions is None or len(row.interactions.pairs) < comb(len(place), 2):
        raise too_few_pairs(len(place))
    halves = np.zeros((len(place), len(place)))
    for pair in row.interactions.pairs:
        first, second = (place[player] for player in pair.players)
        halves[first, second] = halves[second, first] = pair.value / 2
    return np.asarray(halves + np.diag(list(row.phi.values()) - halves.sum(axis=1)))


def too_few_pairs(n_players: int) -> InvalidInput:
    message = f"A matrix needs every pair. Explain with interactions={max(comb(n_players, 2), 1)}."
    return invalid_field("interactions", message)


def _own_cells(found: Attributions, player: str) -> Sequence[Cell] | None:
    return None if player in found.groups else found.cells.get(player)


def _has_text(cells: Sequence[Cell]) -> bool:
    return any(isinstance(cell, str) and cell not in INFINITIES for cell in cells)


def _as_written(cells: Sequence[Cell]) -> Any:
    gaps = [np.nan if cell is None else cell for cell in cells]
    return np.array(gaps, dtype=object if _has_text(cells) else float)


def _as_numbers(cells: Sequence[Cell]) -> Floats:
    if _has_text(cells):
        ranks = {cell: rank for rank, cell in enumerate(sorted(set(cells) - {None}, key=str))}
        return np.array([ranks.get(cell) for cell in cells], dtype=float)
    numbers = np.array(cells, dtype=float)
    return np.where(np.isinf(numbers), np.nan, numbers)


def _contribution(found: Attributions, at: int, place: int, phi: float) -> list[str]:
    error = None if found.sampling_error is None else found.sampling_error[at, place]
    cells = _own_cells(found, found.players[place])
    amount = wording.signed(phi, error)
    return [amount, wording.cell(cells[at])[:_SHOWN_CHARACTERS]] if cells else [amount]


def _html_row(tag: str, cells: list[list[str]]) -> str:
    """Each cell has a text, and perhaps a smaller one under it."""
    parts = [
        escape(text) + "".join(f"<br><small>{escape(each)}</small>" for each in under)
        for text, *under in cells
    ]
    return "<tr>" + "".join(f"<{tag}>{part}</{tag}>" for part in parts) + "</tr>"


def _shap(players: Sequence[str], **arrays: Any) -> "shap.Explanation":
    try:
        import shap
    except ModuleNotFoundError as error:
        raise ImportError("`to_shap` needs shap: run `pip install shap`.") from error
    return shap.Explanation(feature_names=list(players), **arrays)
