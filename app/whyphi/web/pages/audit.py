"""Verification, exports, and the acts of administrators."""

from whyphi.http.responses import file_response
from whyphi.schemas.audit import (
    Erasure,
    ErasureRequest,
    ExportRequest,
    Verification,
    VerificationRequest,
)
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.jobs import Job
from whyphi.schemas.records import Paging, RecordFilter
from whyphi.service.models import registry
from whyphi.service.records import auditing, erasing, finding
from whyphi.web.pages.search import RECORDS, filled_filter
from whyphi.web.paging import pager
from whyphi.web.visits import Pages, Response, Visit, redirect

pages = Pages()

_AUDIT = "/console/audit"


@pages.get(_AUDIT, "audit")
async def show_audit(visit: Visit) -> Response:
    return await _page(visit)


@pages.post(f"{_AUDIT}/verify", "audit", form=show_audit)
async def verify(visit: Visit) -> Response:
    given = {name: visit.fields.get(name, "").strip() or None for name in ("checkpoint", "after")}
    answer = await auditing.verify(*visit.context, VerificationRequest(**given))
    if isinstance(answer, Job):
        return redirect(f"/console/jobs/{answer.id}")
    return await _page(visit, answer)


@pages.post(f"{_AUDIT}/export", "audit", form=show_audit)
async def export(visit: Visit) -> Response:
    request = await filled_filter(visit, ExportRequest)
    if "preview" in visit.fields:
        return redirect(
            RECORDS, **{key: visit.fields.get(key) for key in RecordFilter.model_fields}
        )
    bundle = await auditing.export(*visit.context, request)
    return file_response(bundle, "application/zip", "whyphi-bundle.zip")


@pages.post(f"{_AUDIT}/erase", "administer", form=show_audit)
async def erase(visit: Visit) -> Response:
    if visit.fields.get("confirm") != "erase":
        raise invalid_field("body", "Erasure can't be undone. Type “erase” to confirm it.")
    # What can't be undone is not done on a guess at which id was meant.
    for key in ("subject_id", "decision_id"):
        text = visit.fields.get(key, "")
        if text != text.strip() and text != await finding.as_recorded(*visit.context, key, text):
            raise invalid_field(
                key, "No record has this id with the spaces around it. Remove them."
            )
    visit.fields["record_id"] = visit.fields.get("record_id", "").strip()
    erasure = await erasing.erase_records(*visit.context, visit.filled(ErasureRequest))
    return await _page(visit, erasure=erasure)


async def _page(
    visit: Visit, verification: Verification | None = None, erasure: Erasure | None = None
) -> Response:
    paging = visit.filled(Paging).model_copy(update={"limit": 20})
    acts = await auditing.list_acts(*visit.context, paging)
    total = await finding.count_acts(*visit.context)
    return await visit.page(
        "audit.html",
        verification=verification,
        erasure=erasure,
        acts=acts.items,
        pager=pager(visit, _AUDIT, {}, len(acts.items), acts.next_cursor, total),
        models=(await registry.list_models(*visit.context)).items,
    )
