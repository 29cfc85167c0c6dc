"""Verification, exports, and the acts of administrators."""

from whyphi.http.responses import file_response
from whyphi.schemas.audit import (
    Erasure,
    ErasureRequest,
    ExportRequest,
    Verification,
    VerificationRequest,
)
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.jobs import Job
from whyphi.schemas.records import Paging
from whyphi.service.models import registry
from whyphi.service.records import auditing, erasing
from whyphi.web.visits import Pages, Response, Visit, redirect

pages = Pages()


@pages.get("/console/audit", "audit")
async def show_audit(visit: Visit) -> Response:
    return await _page(visit)


@pages.post("/console/audit/verify", "audit")
async def verify(visit: Visit) -> Response:
    given = {name: visit.fields.get(name, "").strip() or None for name in ("checkpoint", "after")}
    answer = await auditing.verify(*visit.context, VerificationRequest(**given))
    if isinstance(answer, Job):
        return redirect(f"/console/jobs/{answer.id}")
    return await _page(visit, answer)


@pages.post("/console/audit/export", "audit")
async def export(visit: Visit) -> Response:
    bundle = await auditing.export(*visit.context, visit.filled(ExportRequest))
    return file_response(bundle, "application/zip", "whyphi-bundle.zip")


@pages.post("/console/audit/erase", "administer")
async def erase(visit: Visit) -> Response:
    if visit.fields.get("confirm") != "erase":
        raise InvalidInput("Erasure can't be undone. Type `erase` to confirm it.")
    erasure = await erasing.erase_records(*visit.context, visit.filled(ErasureRequest))
    visit.fields.clear()  # or the export form would show the erased id
    return await _page(visit, erasure=erasure)


async def _page(
    visit: Visit, verification: Verification | None = None, erasure: Erasure | None = None
) -> Response:
    paging = visit.filled(Paging).model_copy(update={"limit": 20})
    return await visit.page(
        "audit.html",
        verification=verification,
        erasure=erasure,
        acts=await auditing.list_acts(*visit.context, paging),
        models=(await registry.list_models(*visit.context)).items,
    )
