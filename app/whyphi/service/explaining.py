"""Explaining one row."""

import asyncio
from typing import Any

import orjson

from whyphi.audit.issuing import Chunk, Issued, Issuer
from whyphi.audit.recorder import AlreadyRecorded
from whyphi.audit.search import payload_of
from whyphi.explain.answers import Answer
from whyphi.jobs.views import read_answer
from whyphi.schemas.errors import Conflict, InvalidInput, Problem, from_problem
from whyphi.schemas.explanations import ExplainRequest, RowTags
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.service import jobs
from whyphi.service.cases import Case, inherit_ids, open_case, recall_case
from whyphi.service.core import Service, require, require_model
from whyphi.service.repeats import Repeat
from whyphi.tables.rows import ParsedRows


async def explain(
    service: Service,
    caller: Caller,
    request: ExplainRequest,
    repeat: Repeat | None = None,
    *,
    prefer_job: bool = False,
) -> Issued | Job:
    """The explanation is committed before it is returned, and so is a mismatch that is raised.

    Work that is too large for one request becomes a job, and so does any with `prefer_job`.
    """
    require(caller, "explain")
    require_model(caller, request.model)
    async with service.turns.take(repeat):
        try:
            issued = await _issue(service, caller, request, repeat, prefer_job)
        except AlreadyRecorded:
            issued = await _first_answer(service, repeat) or {}
            if not issued:
                raise Conflict("The first answer to this request has just been erased.") from None
    if isinstance(issued, dict) and "error" in issued:
        raise from_problem(Problem(**issued["error"]))
    return issued


async def _issue(
    service: Service,
    caller: Caller,
    request: ExplainRequest,
    repeat: Repeat | None,
    prefer_job: bool,
) -> Issued | Job:
    asked: dict[str, Any] = {"row": request.row}
    for key in RowTags.model_fields:
        if (tag := getattr(request, key)) is not None:
            asked[key] = vars(tag) if key == "expected_prediction" else tag

    # An instant answer costs less than looking for an earlier one; the commit finds a repeat.
    case, answer = (None, None) if prefer_job else _answer_instantly(service, request)
    if case is None or answer is None:
        if first := await _first_answer(service, repeat):
            return first
        if request.derived_from is not None:
            await service.lanes["light"].run(inherit_ids, service, caller, [asked])
        case = await open_case(service, caller, request, rows=1)
        answer = None if prefer_job else await _answer_in_a_lane(service, case, request)
        if answer is None:
            return await service.lanes["light"].run(_submit, service, caller, case, asked, repeat)
    if "error" in answer and answer["error"]["code"] != "prediction_mismatch":
        return answer

    issuer = Issuer(case.heading(caller, is_batch=False), service.hasher)
    issued, record = issuer.row(0, answer, asked)
    records = [repeat.mark(record) if repeat else record]
    if inline := case.inline_background():
        records.append(issuer.request(1, inline))
    await asyncio.wrap_future(service.recorder.submit(records))
    return issued


def _answer_instantly(
    service: Service, request: ExplainRequest
) -> tuple[Case, Answer] | tuple[None, None]:
    if request.derived_from is None:
        try:
            case = recall_case(service, request)
        except InvalidInput:
            case = None  # a repeat still gets its first answer, so the long way decides
        if case is not None and case.is_instant():
            parsed = case.inquiry.engine.parser.parse([request.row])
            if not parsed.errors:
                return case, case.answer_one(parsed, request.expected_prediction)
    return None, None


async def _answer_in_a_lane(service: Service, case: Case, request: ExplainRequest) -> Answer | None:
    """None if it is too much work."""

    def size_up() -> tuple[ParsedRows, int, Answer | None]:
        parsed = _parse(case, request.row)
        evaluations = case.inquiry.evaluations_needed(parsed.rows)
        if not case.is_light(evaluations):
            return parsed, evaluations, None
        return parsed, evaluations, case.answer_one(parsed, request.expected_prediction)

    parsed, evaluations, answer = await service.lanes["light"].run(size_up)
    if answer is not None or not case.fits_inline(evaluations, rows=1):
        return answer
    return await service.lanes["heavy"].run(case.answer_one, parsed, request.expected_prediction)


def _parse(case: Case, row: Any) -> ParsedRows:
    parsed = case.inquiry.engine.parser.parse([row])
    if parsed.errors:
        raise parsed.errors[0]
    return parsed


def _submit(
    service: Service, caller: Caller, case: Case, asked: dict[str, Any], repeat: Repeat | None
) -> Job:
    chunk = Chunk(_parse(case, asked["row"]), [asked])
    brief = case.brief(caller, is_batch=False)
    return jobs.submit(service, caller, brief, case.inquiry, [chunk], repeat)


async def _first_answer(service: Service, repeat: Repeat | None) -> Issued | Job | None:
    if repeat is None:
        return None
    return await service.lanes["light"].run(_read_first_answer, service, repeat)


def _read_first_answer(service: Service, repeat: Repeat) -> Issued | Job | None:
    row = repeat.first(service.database)
    if row is None:
        return None
    if row.kind == "request":
        return jobs.open_job(service, row.id) or read_answer(service.database, row.id)
    issued: Issued = orjson.loads(payload_of(row))["answer"]
    return issued
