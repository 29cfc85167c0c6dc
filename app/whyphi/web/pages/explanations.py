"""One record, and what can be done with it."""

import json
import shlex
from typing import Any

from whyphi.schemas.explanations import ExplainRequest
from whyphi.schemas.jobs import Job
from whyphi.schemas.records import RecordSearch, RefusalRecord, Replay
from whyphi.schemas.validation import validate
from whyphi.service import charts
from whyphi.service.explain import pipeline, rerun
from whyphi.service.records import reading
from whyphi.service.records.views import RecordView, view_record
from whyphi.web.headers import chart_response, origin_of
from whyphi.web.report import report_response
from whyphi.web.visits import Pages, Response, Visit, redirect

pages = Pages()

_RECORD = "/console/explanations/{id}"


@pages.get(_RECORD, "read")
async def show_record(visit: Visit) -> Response:
    return await _page(visit)


@pages.get(f"{_RECORD}/waterfall.svg", "read")
async def show_waterfall(visit: Visit) -> Response:
    return chart_response(await charts.waterfall(await _view(visit), narrow=visit.is_narrow))


@pages.get(f"{_RECORD}/report", "read")
async def show_report(visit: Visit) -> Response:
    return await report_response(*visit.context, visit.part("id"))


@pages.post(f"{_RECORD}/replay", "investigate")
async def replay(visit: Visit) -> Response:
    outcome = await reading.replay_record(*visit.context, visit.part("id"))
    if isinstance(outcome, Job):
        return redirect(f"/console/jobs/{outcome.id}")
    return await _page(visit, outcome)


@pages.post(f"{_RECORD}/exactly", "explain")
async def compute_exactly(visit: Visit) -> Response:
    return await explain(visit, rerun.exact_request(await _view(visit)), prefer_job=True)


@pages.post(f"{_RECORD}/against", "explain")
async def explain_against(visit: Visit) -> Response:
    version, _, background = visit.fields.get("against", "").partition("/")
    return await explain(visit, rerun.request_against(await _view(visit), version, background))


async def explain(visit: Visit, question: dict[str, Any], *, prefer_job: bool = False) -> Response:
    """Leads to the new record, or to the job that will make it."""
    request = validate(ExplainRequest, question)
    answer = await pipeline.explain(*visit.context, request, prefer_job=prefer_job)
    if isinstance(answer, Job):
        return redirect(f"/console/jobs/{answer.id}")
    assert isinstance(answer, bytes)
    return redirect(f"/console/explanations/{json.loads(answer)['id']}")


async def _view(visit: Visit) -> RecordView:
    return await view_record(*visit.context, visit.part("id"))


async def _page(visit: Visit, replayed: Replay | None = None) -> Response:
    view = await _view(visit)
    history: dict[str, Any] = {"items": [], "next_cursor": None}
    if (decision_id := view.record.decision_id) is not None:
        wanted = RecordSearch(decision_id=decision_id, limit=10)
        history = await reading.search_records(*visit.context, wanted)
    if isinstance(view.record, RefusalRecord):
        return await visit.page("refusal.html", view=view, history=history)
    # An inline background can make the command megabytes long.
    curl = await visit.service.pools["light"].run(_curl, visit, view)
    return await visit.page(
        "explanation.html", view=view, history=history, replayed=replayed, curl=curl
    )


def _curl(visit: Visit, view: RecordView) -> str:
    """A command that this key may run: the question again, or else the record."""
    origin, key = origin_of(visit.request), '-H "Authorization: Bearer $WHYPHI_KEY"'
    if not visit.context[1].can("explain"):
        return f"curl {shlex.quote(f'{origin}/explanations/{view.record.id}')} {key}"
    # The shell expands nothing in a quoted here-document, and one line of JSON can't end it.
    return (
        f"curl {shlex.quote(f'{origin}/explain')} {key} \\\n"
        "  -H 'Content-Type: application/json' --data-binary @- <<'JSON'\n"
        f"{json.dumps(rerun.same_request(view))}\nJSON"
    )
