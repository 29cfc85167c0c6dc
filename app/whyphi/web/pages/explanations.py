"""A record's page, and the buttons that run it again."""

import json
import shlex
from typing import Any

from whyphi.explain.methods import EXACT_METHODS
from whyphi.registry.resolve import find_live_version
from whyphi.schemas.base import Request
from whyphi.schemas.explanations import CommonRequest, ExplainRequest, RecordId
from whyphi.schemas.jobs import Job
from whyphi.schemas.records import RecordSearch, RefusalRecord, Replay
from whyphi.schemas.recourse import RecourseFilter, RecourseRecord
from whyphi.schemas.validation import validate
from whyphi.service import charts
from whyphi.service.explain import pipeline
from whyphi.service.records import reading
from whyphi.service.records.views import RecordView, find_reruns, is_too_costly, view_record
from whyphi.service.recourse import search_recourse
from whyphi.web.report import report_response
from whyphi.web.visits import Pages, Response, Visit, chart_response, origin_of, redirect

pages = Pages()

RECORD = "/console/explanations/{id}"
_PAIRS = 10
_FEW_PLAYERS = 16  # enumerating so few is offered even before the model has loaded
_EFFORT_KEYS = ("explainer", "max_evaluations", "tolerance", "seed")


class _ReportQuery(Request):
    recourse: RecordId | None = None


@pages.get(RECORD, "read")
async def show_record(visit: Visit) -> Response:
    return await _record_page(visit)


@pages.get(f"{RECORD}/waterfall.svg", "read")
async def show_waterfall(visit: Visit) -> Response:
    view = await _view(visit)
    return chart_response(await charts.waterfall(visit.service, view, narrow=visit.is_narrow))


@pages.get(f"{RECORD}/report", "read")
async def show_report(visit: Visit) -> Response:
    return await report_response(
        *visit.context, visit.part("id"), visit.filled(_ReportQuery).recourse
    )


@pages.post(f"{RECORD}/replay", "investigate", form=show_record)
async def replay(visit: Visit) -> Response:
    outcome = await reading.replay_record(*visit.context, visit.part("id"))
    if isinstance(outcome, Job):
        return redirect(f"/console/jobs/{outcome.id}")
    return await _record_page(visit, outcome)


@pages.post(f"{RECORD}/exactly", "explain", form=show_record)
async def compute_exactly(visit: Visit) -> Response:
    request = _exact_request(await _view(visit))
    return await explain(visit, request, prefer_job=True, per_page=False)


@pages.post(f"{RECORD}/pairs", "explain", form=show_record)
async def find_pairs(visit: Visit) -> Response:
    request = same_request(view := await _view(visit))
    if view.explanation().explainer.type in ("deep", "gradient"):  # which give none
        request = _with_default_effort(view)
    request["interactions"] = _PAIRS
    return await explain(visit, request, anchor="#pairs", per_page=False)


@pages.post(f"{RECORD}/against", "explain", form=show_record)
async def explain_against(visit: Visit) -> Response:
    version, _, background = visit.fields.get("against", "").partition("/")
    return await explain(visit, _request_against(await _view(visit), version, background))


async def explain(
    visit: Visit,
    body: dict[str, Any],
    *,
    beside: dict[str, str] | None = None,
    anchor: str = "",
    prefer_job: bool = False,
    per_page: bool = True,
) -> Response:
    """Explain a row, and redirect to the new record or to the job that will make it.

    `beside` has one side of a comparison, of which the new record is then the other.
    """
    request = validate(ExplainRequest, body)
    key = visit.idempotency_key(request, per_page=per_page)
    answer = await pipeline.explain(*visit.context, request, key, prefer_job=prefer_job)
    if isinstance(answer, Job):
        return redirect(f"/console/jobs/{answer.id}")
    assert isinstance(answer, bytes)
    new = json.loads(answer)["id"]
    if beside is not None:
        return redirect("/console/compare", **{"a": new, "b": new} | beside)
    return redirect(f"/console/explanations/{new}{anchor}")


async def _view(visit: Visit) -> RecordView:
    return await view_record(*visit.context, visit.part("id"))


async def _record_page(visit: Visit, replayed: Replay | None = None) -> Response:
    view = await _view(visit)
    if isinstance(view.record, RecourseRecord):
        return await visit.page("recourse.html", view=view, replayed=replayed)
    history: dict[str, Any] = {"items": [], "next_cursor": None}
    if (decision_id := view.record.decision_id) is not None:
        wanted = RecordSearch(decision_id=decision_id, limit=10)
        history = await reading.search_records(*visit.context, wanted)
    if isinstance(view.record, RefusalRecord):
        return await visit.page("refusal.html", view=view, history=history)
    # An inline background can make the command megabytes long.
    curl = await visit.service.pools["light"].run(_curl, visit, view)
    latest = await search_recourse(
        *visit.context, RecourseFilter(explanation=view.record.id, limit=1)
    )
    plans = [RecourseRecord(**view.version.record_as_written(each)) for each in latest["items"]]
    reruns = await find_reruns(*visit.context, view.record)
    exact = next((each for each in reruns if each.explainer.exact), None)
    can_explain = visit.context[1].can("explain") and not view.version.retired_at
    too_costly: bool | None = False
    if can_explain and not (exact or view.record.explainer.exact):
        request = validate(ExplainRequest, _exact_request(view))
        too_costly = await is_too_costly(*visit.context, request)
        if too_costly is None and len(view.record.phi) <= _FEW_PLAYERS:
            too_costly = False
    return await visit.page(
        "explanation.html",
        view=view,
        history=history,
        replayed=replayed,
        curl=curl,
        found=plans[0] if plans else None,
        can_explain=can_explain,
        exact=exact,
        too_costly=too_costly,
        with_pairs=next((each for each in reruns if each.interactions), None),
    )


def _curl(visit: Visit, view: RecordView) -> str:
    """A command that this key may run: the request again, or else the record."""
    origin, key = origin_of(visit.request), '-H "Authorization: Bearer $WHYPHI_KEY"'
    if not visit.context[1].can("explain"):
        return f"curl {shlex.quote(f'{origin}/explanations/{view.record.id}')} {key}"
    # The shell expands nothing in a quoted here-document, and one line of JSON can't end it.
    return (
        f"curl {shlex.quote(f'{origin}/explain')} {key} \\\n"
        "  -H 'Content-Type: application/json' --data-binary @- <<'JSON'\n"
        f"{json.dumps(same_request(view))}\nJSON"
    )


def same_request(view: RecordView) -> dict[str, Any]:
    """The body of a request that runs a record again, with its aliases and defaults pinned."""
    record = view.explanation()
    asked = {
        key: value for key, value in record.request.items() if key in CommonRequest.model_fields
    }
    request = {
        **asked,
        "version": record.model.version,
        "background": record.background.name or asked["background"],
        "scale": record.output.scale,
        "target": record.output.target,
        "row": record.values,
        "derived_from": record.id,
    }
    return {key: value for key, value in request.items() if value is not None}


def _exact_request(view: RecordView) -> dict[str, Any]:
    available = view.version.explainers[view.explanation().output.scale].available
    method = next((method for method in EXACT_METHODS if method in available), "exact")
    return {**_with_default_effort(view), "explainer": method}


def _request_against(view: RecordView, version: str, background: str) -> dict[str, Any]:
    """Features that the other version has dropped are left out of the row."""
    request = _with_default_effort(view)
    taken = {feature.name for feature in find_live_version(view.model, version).features}
    row = {name: value for name, value in request["row"].items() if name in taken}
    return {**request, "version": version, "background": background, "row": row}


def _with_default_effort(view: RecordView) -> dict[str, Any]:
    return {key: value for key, value in same_request(view).items() if key not in _EFFORT_KEYS}
