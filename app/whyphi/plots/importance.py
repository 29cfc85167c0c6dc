"""Mean |phi| as bars."""

import numpy as np
from matplotlib.figure import Figure

from whyphi.plots import wording
from whyphi.plots.bar_layout import BarLayout, Entry
from whyphi.plots.sheet import SLATE
from whyphi.schemas.importance import ModelImportance

_MOST_BARS = 20


def importance_bars(importance: ModelImportance, *, narrow: bool = False) -> Figure:
    players = list(importance.importance)[:_MOST_BARS]
    means = np.array([importance.importance[player] for player in players])
    errors = np.array([(importance.importance_error or {}).get(player, 0.0) for player in players])
    caption = overview_caption(importance, len(players))
    if importance.importance_error:
        caption[0] += " ± is one standard error."
    layout = BarLayout(
        f"Mean size of the contribution to the {wording.quantity(importance.output)}",
        [
            Entry(player, amount=wording.estimate(mean, error))
            for player, mean, error in zip(players, means, errors, strict=True)
        ],
        (min(0.0, (means - errors).min()), (means + errors).max()),
        caption,
        narrow=narrow,
        among=importance.importance,
    )
    layout.bars(np.zeros(len(players)), means, [SLATE] * len(players), pointed=False)
    layout.error_bars(means, errors)
    return layout.sheet.figure


def overview_caption(importance: ModelImportance, shown: int | None = None) -> list[str]:
    scope = f"Rows: {importance.rows.description}."
    if shown is not None and shown < len(importance.importance):
        scope += f" The {shown} largest of {len(importance.importance):,} players are shown."
    return [scope, *wording.caption(importance.model, importance.background, importance.explainer)]
