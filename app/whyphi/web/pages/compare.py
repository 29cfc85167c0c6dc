"""Two explanations side by side."""

from functools import partial

from whyphi.plots.wording import pair_up, player_value
from whyphi.schemas.errors import Conflict, NotFound
from whyphi.schemas.explanations import OutputLabel
from whyphi.service import charts
from whyphi.service.records.finding import look_up
from whyphi.service.records.views import RecordView, view_record
from whyphi.web.pages.explanations import explain, same_request
from whyphi.web.visits import Pages, Response, Visit, chart_response

pages = Pages()

_COMPARE = "/console/compare"


async def _form(visit: Visit) -> Response:
    return await visit.page("compare.html", sides=None, doubtful={})


@pages.get(_COMPARE, "read", form=_form)
async def compare(visit: Visit) -> Response:
    if not all(visit.fields.get(name, "").strip() for name in "ab"):
        return await _form(visit)
    found = {name: await look_up(*visit.context, visit.fields[name]) for name in "ab"}
    if doubtful := {
        name: each
        for name, each in found.items()
        if each.record_id is None and (each.of_decision or each.of_subject)
    }:
        return await visit.page("compare.html", sides=None, doubtful=doubtful)
    one, other = await _side(visit, "a"), await _side(visit, "b")
    return await visit.page(
        "compare.html",
        sides=(one, other),
        doubtful={},
        pairs=pair_up(one.explanation(), other.explanation()),
        values_of=partial(_values, (one, other)),
        can_match={"a": _can_give(one, other), "b": _can_give(other, one)},
    )


@pages.get(f"{_COMPARE}.svg", "read")
async def show_comparison(visit: Visit) -> Response:
    one, other = await _side(visit, "a"), await _side(visit, "b")
    return chart_response(
        await charts.comparison(visit.service, one, other, narrow=visit.is_narrow)
    )


@pages.post(f"{_COMPARE}/match", "explain", form=compare)
async def match_outputs(visit: Visit) -> Response:
    """Explain one side again, for the other's scale and class, so that they can be subtracted."""
    redone, kept = ("a", "b") if visit.fields.get("side") == "a" else ("b", "a")
    view, other = await _side(visit, redone), await _side(visit, kept)
    if not _can_give(view, other):
        raise Conflict(f"The model of {redone.upper()} doesn't give the output of {kept.upper()}.")
    output = other.explanation().output
    request = same_request(view) | {"scale": output.scale, "target": output.target}
    if output.scale != view.explanation().output.scale:  # on which its method may not fit
        request.pop("explainer", None)
    return await explain(visit, request, beside={kept: other.record.id}, per_page=False)


async def _side(visit: Visit, name: str) -> RecordView:
    text = visit.fields.get(name, "")
    if (record_id := (await look_up(*visit.context, text)).record_id) is None:
        raise NotFound(f"{name.upper()}: No one explanation has the id “{text.strip()}”.")
    return await view_record(*visit.context, record_id)


def _values(sides: tuple[RecordView, RecordView], player: str) -> list[str]:
    """A player's value on each side, in full if rounding would hide that they differ."""

    def worded(digits: int) -> list[str]:
        return [
            player_value(player, side.explanation().explained, side.version.groups, digits)
            if player in side.explanation().phi
            else "\N{EN DASH}"
            for side in sides
        ]

    short, full = worded(6), worded(15)
    return full if len(set(short)) < len(set(full)) else short


def _can_give(view: RecordView, other: RecordView) -> bool:
    """Whether the version behind one record can explain the other record's output."""
    version, wanted = view.version, other.explanation().output
    return not version.retired_at and any(
        OutputLabel(scale=scale, unit=choice.unit, target=target) == wanted
        for scale, choice in version.explainers.items()
        for target in version.classes or version.outputs or (None,)
    )
