"""A record as one page that needs nothing else, for a regulator or a customer."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ExplanationRecord
from whyphi.service import charts
from whyphi.service.core import Service
from whyphi.service.records.views import view_record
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


async def report_response(service: Service, caller: Caller, record_id: str) -> Response:
    view = await view_record(service, caller, record_id, for_others=True)
    wide = narrow = None
    if isinstance(view.record, ExplanationRecord):
        wide = b64encode(await charts.waterfall(service, view)).decode()
        narrow = b64encode(await charts.waterfall(service, view, narrow=True)).decode()
    html = await service.pools["light"].run(
        templates.get_template("report.html").render,
        view=view,
        wide=wide,
        narrow=narrow,
        style=_STYLE,
        policy=_POLICY,
    )
    return secured(HTMLResponse(html), f"{_POLICY}; frame-ancestors 'none'")
