"""What a record's page does with other values: an edited row, and the search for plans."""

from typing import Any

from whyphi.schemas.base import Cell
from whyphi.schemas.errors import InvalidInput, NotFound
from whyphi.schemas.jobs import Job
from whyphi.schemas.recourse import RecourseRecord, RecourseRequest
from whyphi.schemas.signature import Feature
from whyphi.schemas.validation import validate
from whyphi.service.records.views import RecordView, view_record
from whyphi.service.recourse import find_recourse
from whyphi.web.pages.explanations import RECORD, explain, same_request, show_record
from whyphi.web.pages.models import cell_of
from whyphi.web.templating import field_text
from whyphi.web.visits import Pages, Response, Visit, redirect

pages = Pages()


@pages.post(f"{RECORD}/edited", "explain", form=show_record)
async def explain_edited(visit: Visit) -> Response:
    view = await view_record(*visit.context, visit.part("id"))
    values = view.explanation().values
    row = {
        feature.name: _edited(feature, values[feature.name], visit.fields.get(f"value-{place}", ""))
        for place, feature in enumerate(view.version.features)
    }
    return await _explain_changed(visit, view, row)


@pages.post(f"{RECORD}/plans", "explain", form=show_record)
async def find_plans(visit: Visit) -> Response:
    view = await view_record(*visit.context, visit.part("id"))
    changeable = {
        feature.name: None if way == "none" else {"direction": way}
        for place, feature in enumerate(view.version.features)
        if (way := visit.fields.get(f"way-{place}"))
    }
    declared = view.version.rule.changeable if view.version.rule else None
    if all(way is None for way in {**(declared or {}), **changeable}.values()):
        raise InvalidInput("Choose at least one feature that may change.")
    request = validate(RecourseRequest, {"explanation": view.record.id, "changeable": changeable})
    answer = await find_recourse(*visit.context, request, visit.idempotency_key(request))
    if isinstance(answer, Job):
        return redirect(f"/console/jobs/{answer.id}")
    return redirect(f"/console/explanations/{view.record.id}#plans")


@pages.post(f"{RECORD}/planned", "explain", form=show_record)
async def explain_plan(visit: Visit) -> Response:
    """`id` is the plans' own record."""
    record = (await view_record(*visit.context, visit.part("id"))).record
    if isinstance(record, RecourseRecord) and record.derived_from:
        for place, plan in enumerate(record.plans):
            if visit.fields.get("plan") == str(place):
                row = record.values | {name: change.to for name, change in plan.changes.items()}
                view = await view_record(*visit.context, record.derived_from)
                return await _explain_changed(visit, view, row, version=record.model.version)
    raise NotFound("There is no such plan for an explanation.")


async def _explain_changed(
    visit: Visit, view: RecordView, row: dict[str, Cell], **options: Any
) -> Response:
    request = {**same_request(view), "row": row, **options}
    return await explain(visit, request, beside={"a": view.record.id})


def _edited(feature: Feature, before: Cell, text: str) -> Cell:
    """A field's value. One that was not touched stays exactly as it was."""
    shown = field_text(before)
    # A browser leaves line breaks out of a field.
    if "".join(text.splitlines()) == "".join(shown.splitlines()):
        return before
    return cell_of(feature, text or None)
