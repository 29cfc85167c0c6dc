"""Charts as SVG. matplotlib is imported by the first one, so a server without viewers is spared."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from whyphi.schemas.errors import NotFound
from whyphi.schemas.keys import Caller
from whyphi.service.models.importance import Overview
from whyphi.service.records.views import RecordView
from whyphi.service.thread_pools import ThreadPool

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Drawing holds the GIL and a lock, so in any shared lane it would keep explanations waiting.
# There is one for the process, as there is one matplotlib.
lane = ThreadPool("drawing", threads=1, waiting=64)


async def warm_up() -> None:
    """Load matplotlib while a person is still typing."""

    def load() -> None:
        import whyphi.plots.waterfall  # noqa: F401

    if not lane.depth:
        await lane.run(load)


async def waterfall(view: RecordView, *, narrow: bool = False) -> bytes:
    def draw() -> "Figure":
        from whyphi.plots.waterfall import waterfall

        return waterfall(record, view.typical, groups=view.version.groups, narrow=narrow)

    record = view.explanation()
    return await _svg(draw)


async def comparison(one: RecordView, other: RecordView, *, narrow: bool) -> bytes:
    def draw() -> "Figure":
        from whyphi.plots.comparison import comparison

        return comparison(one.explanation(), other.explanation(), narrow=narrow)

    return await _svg(draw)


async def importance_bars(overview: Overview, *, narrow: bool) -> bytes:
    def draw() -> "Figure":
        from whyphi.plots.importance import importance_bars

        return importance_bars(overview.importance, narrow=narrow)

    return await _svg(draw)


async def beeswarm(caller: Caller, overview: Overview, *, narrow: bool) -> bytes:
    def draw() -> "Figure":
        from whyphi.plots.beeswarm import beeswarm

        phi = dict(zip(version.players, measured.explanations.phi.T, strict=True))
        numbers = {
            feature.name: column
            for feature, column in zip(version.features, measured.rows.values.T, strict=True)
            if feature.type == "number" and feature.name not in version.groups
        }
        return beeswarm(importance, phi, numbers, narrow=narrow)

    caller.require("investigate")
    importance, version, measured = overview
    return await _svg(draw)


async def dependence(caller: Caller, overview: Overview, name: str, *, narrow: bool) -> bytes:
    def draw() -> "Figure":
        from whyphi.plots.dependence import dependence

        feature = version.features[place]
        groups = (group for group, members in version.groups.items() if name in members)
        player = next(groups, name)
        cells = [measured.rows.cell(feature, x) for x in measured.rows.values[:, place].tolist()]
        phi = measured.explanations.phi[:, version.players.index(player)]
        return dependence(importance, feature, player, cells, phi, narrow=narrow)

    caller.require("investigate")
    importance, version, measured = overview
    names = [feature.name for feature in version.features]
    if name not in names:
        raise NotFound("The model has no such feature.")
    place = names.index(name)
    return await _svg(draw)


async def _svg(draw: Callable[[], "Figure"]) -> bytes:
    def work() -> bytes:
        from whyphi.plots.rendering import render

        return render(draw(), "svg")

    return await lane.run(work)
