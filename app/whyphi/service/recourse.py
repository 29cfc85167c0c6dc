"""Requests for plans. They take an explanation's path, with the search in place of the engine."""

import asyncio
from functools import partial
from typing import Any

from whyphi.jobs.spec import ExplainSpec
from whyphi.jobs.staging import UNSPLIT_ROW_SECONDS
from whyphi.models.watch import TooSlow
from whyphi.records import search
from whyphi.records.issuing import Chunk, describe_request, request_record
from whyphi.records.record import Record, answer_text
from whyphi.records.recorder import AlreadyRecorded
from whyphi.records.recourse import issue_recourse
from whyphi.recourse.search import RecourseSearch, search_cost, settle_question
from whyphi.registry.resolve import ResolvedRequest
from whyphi.schemas.errors import Conflict, TooLarge
from whyphi.schemas.explanations import ExplainRequest
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import RecordSearch
from whyphi.schemas.recourse import RecourseFilter, RecourseRequest
from whyphi.service.core import Service, use_case
from whyphi.service.explain import jobs, pipeline
from whyphi.service.explain.rows import read_rows
from whyphi.service.idempotency import IdempotencyKey
from whyphi.service.records.reading import get_record
from whyphi.store.tables import records

_SHARED_KEYS = {"model", "row", "version", "background", "decision_id", "subject_id"}


async def find_recourse(
    service: Service,
    caller: Caller,
    request: RecourseRequest,
    key: IdempotencyKey | None = None,
    *,
    prefer_job: bool = False,
) -> pipeline.Body | Job:
    """Find plans for a row, and record them. A large search becomes a job."""
    caller.require("explain")
    if request.model is not None:
        caller.require_model(request.model)

    async def answer() -> bytes | Job:
        if await pipeline.first_record(service, key):
            raise AlreadyRecorded
        asked = await _as_explain_request(service, caller, request)
        resolved = await pipeline.resolve_request(service, caller, asked, 1)
        version, engine = resolved.version, resolved.engine
        work = partial(_search, service, caller, resolved, asked, request, key)
        run = partial(pipeline.run_model, service, version, engine, "heavy")
        try:
            # With the default budget, a search never becomes a job unasked.
            outcome = await run(partial(work, prefer_job), request.max_evaluations)
        except TooSlow:
            outcome = await run(partial(work, True), None)
        if isinstance(outcome, Job):
            return outcome
        await asyncio.wrap_future(service.recorder.submit([outcome]))
        return answer_text(outcome.payload)

    return await pipeline.answer_once(service, caller, key, answer)


@use_case("read")
def search_recourse(service: Service, caller: Caller, wanted: RecourseFilter) -> dict[str, Any]:
    """A `RecoursePage`."""
    if wanted.model is not None:
        caller.require_model(wanted.model)
    which = records.c.kind == "recourse"
    if wanted.explanation is not None:
        which &= records.c.derived_from == wanted.explanation
    plain = RecordSearch(**wanted.model_dump(exclude={"explanation"}, exclude_none=True))
    with service.database.read() as connection:
        return search.search(connection, plain, caller, service.hasher, which=which)


async def _as_explain_request(
    service: Service, caller: Caller, request: RecourseRequest
) -> ExplainRequest:
    """The model, the row and its ids, whether they were sent or are a record's."""
    given = {key: each for key in _SHARED_KEYS if (each := getattr(request, key)) is not None}
    if request.explanation is None:
        return ExplainRequest(**given)
    record = await get_record(service, caller, request.explanation)
    if record["kind"] != "explanation":
        raise Conflict(f"{record['id']} is not an explanation.", code="not_explained")
    recorded = {
        "model": record["model"]["name"],
        "version": str(record["model"]["version"]),
        "background": None if "version" in given else record["background"]["name"],
        "row": record["values"],
        "derived_from": record["id"],
        **{key: record[key] for key in ("decision_id", "subject_id")},
    }
    # Unchecked, since an id that came in a file may be longer than a request's.
    return ExplainRequest.model_construct(**recorded | given)


def _search(
    service: Service,
    caller: Caller,
    resolved: ResolvedRequest,
    asked: ExplainRequest,
    request: RecourseRequest,
    key: IdempotencyKey | None,
    prefer_job: bool,
) -> Record | Job:
    """The record to commit, or the job that will make it."""
    version, engine = resolved.version, resolved.engine
    if version.rule is None:
        raise Conflict(
            f"Version {version.version} of {version.name!r} has no decision rule, so no outcome is "
            "favourable. Set one with PUT /models/{name}/versions/{version}/decision.",
            code="no_decision_rule",
        )
    question = settle_question(engine, version.rule, request)
    parsed, [facts], _ = next(read_rows(asked, resolved, 1))
    sent = request.model_dump(exclude_unset=True, exclude={"row"})
    chunk = Chunk(parsed, [sent | facts])
    metadata = describe_request(resolved, caller, is_batch=False)
    cost = search_cost(engine, question)
    if not prefer_job and pipeline.fits_inline(cost):
        record = issue_recourse(metadata, service.hasher, chunk, engine, question)
        return key.mark(record) if key else record

    if (excess := cost.model_seconds / UNSPLIT_ROW_SECONDS) > 1:
        most = int(question.max_evaluations / excess)
        raise TooLarge(f"Set max_evaluations to {most:,} or less.", code="too_costly")
    RecourseSearch(engine, question).pose(parsed.rows)  # so that a bad row is refused now
    spec = ExplainSpec.of(resolved, metadata, question)
    accepted = request_record(metadata, 1, None)
    held = [key.mark(accepted) if key else accepted]
    return jobs.submit(service, caller, spec, engine, resolved.plan, [chunk], lambda rows: held)
