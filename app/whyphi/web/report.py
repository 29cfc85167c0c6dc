"""Printable pages that need nothing else: a record's report, and a model's document."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

from whyphi.schemas.errors import NotFound
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ExplanationRecord
from whyphi.service import charts
from whyphi.service.core import Service
from whyphi.service.models.document import get_document
from whyphi.service.records.views import view_record
from whyphi.store.ids import now
from whyphi.web.templating import templates
from whyphi.web.visits import secured

_STYLE = "".join(
    files("whyphi.web").joinpath("static", name).read_text(encoding="utf-8")
    for name in ("base.css", "report.css")
)
# The page also states this policy itself, for when it has been saved or sent on.
_POLICY = (
    "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; "
    f"style-src 'sha256-{b64encode(sha256(_STYLE.encode()).digest()).decode()}'"
)


async def report_response(
    service: Service, caller: Caller, record_id: str, recourse_id: str | None = None
) -> Response:
    """`recourse_id` names plans to include, which must have been found for this record."""
    view = await view_record(service, caller, record_id, for_others=True)
    found = (await view_record(service, caller, recourse_id)).record if recourse_id else None
    if found and (found.kind, found.derived_from) != ("recourse", record_id):
        raise NotFound(f"{recourse_id} does not hold plans for {record_id}.")
    wide = narrow = None
    if isinstance(view.record, ExplanationRecord):
        wide = b64encode(await charts.waterfall(service, view)).decode()
        narrow = b64encode(await charts.waterfall(service, view, narrow=True)).decode()
    return await _page(service, "report.html", view=view, found=found, wide=wide, narrow=narrow)


async def document_response(service: Service, caller: Caller, name: str, version: str) -> Response:
    document = await get_document(service, caller, name, version)
    return await _page(service, "model_document.html", now=now(), **document._asdict())


async def _page(service: Service, template: str, **content: object) -> Response:
    render = templates.get_template(template).render
    html = await service.pools["light"].run(render, style=_STYLE, policy=_POLICY, **content)
    return secured(HTMLResponse(html), f"{_POLICY}; frame-ancestors 'none'")
