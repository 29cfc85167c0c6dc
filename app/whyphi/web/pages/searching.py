"""The search box, and the list of records."""

from starlette.background import BackgroundTask

from whyphi.schemas.records import RecordSearch
from whyphi.service import charts
from whyphi.service.models import registry
from whyphi.service.records import reading, views
from whyphi.web.visits import Pages, Response, Visit, redirect

pages = Pages()


@pages.get("/", "read")
async def search(visit: Visit) -> Response:
    if not (text := visit.fields.get("q", "")).strip():
        latest = await reading.search_records(*visit.context, RecordSearch(limit=8))
        response = await visit.page("home.html", records=latest["items"])
        response.background = BackgroundTask(charts.warm_up)
        return response
    found = await views.look_up(*visit.context, text)
    # Spaces around an id are usually from pasting it, but an id may really have them.
    if found.record_id is None and not found.records and text != text.strip():
        found = await views.look_up(*visit.context, text := text.strip())
    if found.record_id is not None:
        return redirect(f"/console/explanations/{found.record_id}")
    return await visit.page("found.html", 200 if found.records else 404, text=text, found=found)


@pages.get("/console/records", "read")
async def list_records(visit: Visit) -> Response:
    return await visit.page(
        "reading.html",
        page=await reading.search_records(*visit.context, visit.filled(RecordSearch)),
        models=(await registry.list_models(*visit.context)).items,
    )
