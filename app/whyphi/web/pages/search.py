"""Finding records: by any id, or by filters."""

from starlette.background import BackgroundTask

from whyphi.schemas.errors import invalid_field
from whyphi.schemas.records import RecordFilter, RecordSearch
from whyphi.schemas.validation import Schema
from whyphi.service import charts
from whyphi.service.models import registry
from whyphi.service.records import finding, reading
from whyphi.store.ids import first_id_at
from whyphi.web.paging import pager
from whyphi.web.visits import Pages, Response, Visit, redirect

pages = Pages()

RECORDS = "/console/records"


@pages.get("/", "read")
async def search(visit: Visit) -> Response:
    if not (text := visit.fields.get("q", "")).strip():
        latest = await reading.search_records(*visit.context, RecordSearch(limit=8))
        response = await visit.page("home.html", records=latest["items"])
        response.background = BackgroundTask(charts.warm_up, visit.service)
        return response
    found = await finding.look_up(*visit.context, text)
    if found.record_id is not None:
        return redirect(f"/console/explanations/{found.record_id}")
    if found.job_id is not None:
        return redirect(f"/console/jobs/{found.job_id}")
    return await visit.page("found.html", 404 if found.is_empty else 200, text=text, found=found)


async def _records_page(visit: Visit, **results: object) -> Response:
    models = (await registry.list_models(*visit.context)).items
    return await visit.page("records.html", models=models, **results)


@pages.get(RECORDS, "read", form=_records_page)
async def list_records(visit: Visit) -> Response:
    wanted = await filled_filter(visit, RecordSearch)
    page = await reading.search_records(*visit.context, wanted)
    total = await finding.count_records(*visit.context, wanted)
    items = page["items"]
    position = pager(visit, RECORDS, _filters(visit), len(items), page["next_cursor"], total)
    return await _records_page(visit, records=items, pager=position)


async def filled_filter(visit: Visit, schema: type[Schema]) -> Schema:
    """As `Visit.filled`, without the spaces that came with pasting."""
    for key, text in visit.fields.items():
        if key in ("decision_id", "subject_id") and text != text.strip():
            visit.fields[key] = await finding.as_recorded(*visit.context, key, text)
        else:
            visit.fields[key] = text.strip()
    period = visit.filled(RecordFilter)
    if period.since and period.until and first_id_at(period.since) >= first_id_at(period.until):
        raise invalid_field("until", "It must be later than `since`.")
    return visit.filled(schema)


def _filters(visit: Visit) -> dict[str, str]:
    return {key: text for key, text in visit.fields.items() if key in RecordSearch.model_fields}
