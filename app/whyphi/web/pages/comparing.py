"""Two explanations, player by player."""

from whyphi.plots.pairing import pair_up
from whyphi.schemas.errors import NotFound, WhyphiError
from whyphi.service import charts
from whyphi.service.records.views import RecordView, look_up, view_record
from whyphi.web.headers import chart_response
from whyphi.web.visits import Pages, Response, Visit

pages = Pages()


@pages.get("/console/compare", "read")
async def compare(visit: Visit) -> Response:
    if not (visit.fields.get("a") and visit.fields.get("b")):
        return await visit.page("compare.html", sides=None, refusal=None)
    try:
        sides = await _side(visit, "a"), await _side(visit, "b")
        pairs = pair_up(*(side.explanation() for side in sides))
    except WhyphiError as error:
        return await visit.page("compare.html", error.status, sides=None, refusal=error)
    return await visit.page("compare.html", sides=sides, pairs=pairs, refusal=None)


@pages.get("/console/compare.svg", "read")
async def show_comparison(visit: Visit) -> Response:
    one, other = await _side(visit, "a"), await _side(visit, "b")
    return chart_response(await charts.comparison(one, other, narrow=visit.is_narrow))


async def _side(visit: Visit, name: str) -> RecordView:
    text = visit.fields.get(name, "").strip()
    found = await look_up(*visit.context, text)
    if found.record_id is None:
        cause = "several decisions. Give one of them" if found.records else "no record"
        raise NotFound(f"{name.upper()}: “{text}” matches {cause}.")
    return await view_record(*visit.context, found.record_id)
