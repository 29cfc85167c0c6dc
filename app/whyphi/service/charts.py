"""Charts as SVG. matplotlib is imported by the first one, so a server without viewers is spared."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING, Concatenate

from whyphi.schemas.base import Cell
from whyphi.schemas.errors import NotFound
from whyphi.schemas.keys import Caller
from whyphi.schemas.signature import Feature
from whyphi.service.core import Service
from whyphi.service.models.importance import Overview
from whyphi.service.records.traffic import LiveOverview
from whyphi.service.records.views import RecordView
from whyphi.service.thread_pools import Parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure


async def warm_up(service: Service) -> None:
    """Load matplotlib while a person is still typing."""
    if not (pool := service.pools["drawing"]).depth:
        await pool.run(import_module, "whyphi.plots.waterfall")


def _as_svg(
    draw: Callable[Parameters, "Figure"],
) -> Callable[Concatenate[Service, Parameters], Awaitable[bytes]]:
    """Make a function that returns a figure run in the service's drawing pool, and return SVG."""

    def svg(*args: Parameters.args, **kwargs: Parameters.kwargs) -> bytes:
        from whyphi.plots.rendering import render

        return render(draw(*args, **kwargs), "svg")

    return lambda service, /, *args, **kwargs: service.pools["drawing"].run(svg, *args, **kwargs)


@_as_svg
def waterfall(view: RecordView, *, narrow: bool = False) -> "Figure":
    from whyphi.plots.waterfall import waterfall

    return waterfall(view.explanation(), view.typical, groups=view.version.groups, narrow=narrow)


@_as_svg
def comparison(one: RecordView, other: RecordView, *, narrow: bool) -> "Figure":
    from whyphi.plots.comparison import comparison

    return comparison(one.explanation(), other.explanation(), narrow=narrow)


@_as_svg
def importance_bars(overview: Overview, *, narrow: bool) -> "Figure":
    from whyphi.plots.importance import importance_bars

    return importance_bars(overview.importance, narrow=narrow)


@_as_svg
def beeswarm(caller: Caller, overview: Overview, *, narrow: bool) -> "Figure":
    from whyphi.plots.beeswarm import beeswarm

    caller.require("investigate")
    importance, version, measured, _ = overview
    phi = dict(zip(version.players, measured.explanations.phi.T, strict=True))
    rows = measured.explanations.explained_rows
    numbers = {
        feature.name: column
        for feature, column in zip(version.explained, rows.values.T, strict=True)
        if feature.type == "number" and feature.name not in version.groups
    }
    return beeswarm(importance, phi, numbers, narrow=narrow)


@_as_svg
def heat_map(overview: Overview, *, narrow: bool) -> "Figure":
    from whyphi.plots.pairs import heat_map

    assert overview.pairs is not None
    players, strengths, _ = overview.pairs
    return heat_map(overview.importance, players, strengths, narrow=narrow)


@_as_svg
def dependence(caller: Caller, overview: Overview, name: str, *, narrow: bool) -> "Figure":
    from whyphi.plots.dependence import dependence
    from whyphi.plots.pairs import Partner

    caller.require("investigate")
    importance, version, measured, pairs = overview
    names = [feature.name for feature in version.explained]
    if name not in names:
        raise NotFound("The model has no such feature.")

    rows = measured.explanations.explained_rows

    def column(name: str) -> tuple[Feature, list[Cell]]:
        feature, values = version.explained[names.index(name)], rows.values
        cells = (rows.cell(feature, x) for x in values[:, names.index(name)].tolist())
        return feature, [version.as_written({name: cell})[name] for cell in cells]

    feature, cells = column(name)
    player = next((group for group, members in version.groups.items() if name in members), name)
    partner, strongest = None, pairs.partners.get(player) if pairs else None
    if strongest is not None and strongest not in version.groups:  # a group has no one value
        other, theirs = column(strongest)
        partner = Partner(strongest, theirs, other.type == "number")
    phi = measured.explanations.phi[:, version.players.index(player)]
    return dependence(importance, feature, player, cells, phi, partner=partner, narrow=narrow)


@_as_svg
def live_bars(live: LiveOverview, *, narrow: bool) -> "Figure":
    from whyphi.plots.importance import importance_bars

    return importance_bars(live.importance, narrow=narrow)


@_as_svg
def live_dependence(live: LiveOverview, name: str, *, narrow: bool) -> "Figure":
    import numpy as np

    from whyphi.plots.dependence import dependence

    version = live.version
    feature = next((each for each in version.explained if each.name == name), None)
    if feature is None:
        raise NotFound("The model has no such feature.")
    player = next((group for group, members in version.groups.items() if name in members), name)
    cells = [record.explained[name] for record in live.sample]
    phi = np.array([record.phi[player] for record in live.sample])
    return dependence(live.of_sample(), feature, player, cells, phi, narrow=narrow)
