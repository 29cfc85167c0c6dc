"""The path of every request for explanations. A single row is a batch of one.

resolve the request -> place the work -> explain -> record -> respond
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import orjson

from whyphi.explain.cost import CostEstimate, estimate_cost
from whyphi.explain.engine import Engine
from whyphi.explain.methods import RECIPES
from whyphi.jobs import views as job_views
from whyphi.jobs.pieces import ROWS_PER_PIECE
from whyphi.jobs.spec import ExplainSpec
from whyphi.models.watch import TooSlow, Watch
from whyphi.records import search
from whyphi.records.batches import BatchFormat, read_answer, read_pieces, render_batch, results_of
from whyphi.records.issuing import (
    Chunk,
    Issued,
    RequestMetadata,
    describe_request,
    issue,
    request_record,
)
from whyphi.records.record import JSON, RECORDS_PER_COMMIT, PayloadReader, Record, answer_of
from whyphi.records.recorder import AlreadyRecorded
from whyphi.records.repeats import Repeats
from whyphi.records.trace import current_trace, has_caller_gone
from whyphi.registry.resolve import (
    ResolvedRequest,
    find_live_version,
    find_version,
    resolve,
    resolve_from_memory,
)
from whyphi.schemas.errors import (
    Conflict,
    InvalidInput,
    Problem,
    WhyphiError,
    from_problem,
)
from whyphi.schemas.explanations import (
    BatchRequest,
    CommonRequest,
    ExplainRequest,
    InlineBackground,
)
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import VersionFacts
from whyphi.service.core import Service, use_case
from whyphi.service.explain import jobs
from whyphi.service.explain.rows import FileBatch, RequestBody, inherit_ids, read_rows
from whyphi.service.idempotency import IdempotencyKey, InFlight
from whyphi.service.models.registry import read_model
from whyphi.service.priority import priority
from whyphi.service.thread_pools import CORES, PoolName, Result, pool_for
from whyphi.shapley.pairs import count_pairs
from whyphi.store.ids import MAX_ROWS
from whyphi.tables.rows import ParsedRows

Body = bytes | Iterator[bytes]
"""An answer: whole, or if it is a large batch, read from the store as it is sent."""

Placement = Literal["loop", "job"] | PoolName

# Limits on the work of one request. The estimate for trees errs high, and they use every core.
_INLINE_MODEL_SECONDS, _INLINE_TREE_SECONDS = 5, 16
_INLINE_CELLS = 2_000_000  # an answer takes about 350 bytes for each while it is made
_FEW_ROWS = 32  # a batch this small waits with single rows, not behind large batches
_LIGHT_SECONDS = 0.01
# Below this, handing a row to a thread and back costs a good part of what it saves the loop.
_LOOP_SECONDS = 0.002


class _Pending(NamedTuple):
    """Answers whose records are being committed. The commit tells which of them are repeats."""

    answers: Issued
    committed: Future[Repeats]


async def explain(
    service: Service,
    caller: Caller,
    body: RequestBody,
    key: IdempotencyKey | None = None,
    *,
    format: BatchFormat = "json",
    prefer_job: bool = False,
) -> Body | Job:
    """Explain a row or a batch. Every row is recorded before the answer is returned.

    Work that is too large for one request becomes a job, and so does any with `prefer_job`. A
    request that repeats a `key` gets the first answer again.
    """
    request = body.query if isinstance(body, FileBatch) else body
    caller.require("explain")
    caller.require_model(request.model)
    answer = partial(_explain, service, caller, request, body, key, format, prefer_job)
    return await answer_once(service, caller, key, answer, _count_rows(body), format)


async def answer_once(
    service: Service,
    caller: Caller,
    key: IdempotencyKey | None,
    answer: Callable[[], Awaitable[Body | Job]],
    rows: int = 1,
    format: BatchFormat = "json",
) -> Body | Job:
    """Await `answer`. If it raises `AlreadyRecorded`, return the first answer to `key` instead."""
    async with service.in_flight.setdefault(key.key_hash, InFlight()) if key else nullcontext():
        try:
            return await answer()
        except (AlreadyRecorded, InvalidInput) as error:
            # A retry gets its first answer even if it would fail now, as after an alias has moved.
            first = await first_record(service, key)
            if not first and isinstance(error, InvalidInput):
                raise
    if not first:
        raise Conflict("The first answer to this request has just been erased.")
    return await service.pools[_reading_pool(rows)].run(
        _first_answer, service, caller, first, format
    )


async def _explain(
    service: Service,
    caller: Caller,
    request: CommonRequest,
    body: RequestBody,
    key: IdempotencyKey | None,
    format: BatchFormat,
    prefer_job: bool,
) -> Body | Job:
    is_batch, rows = not isinstance(body, ExplainRequest), _count_rows(body)
    model = service.memory.recall(("model", request.model))
    resolved = resolve_from_memory(service.cache, model, request) if model else None
    is_instant = resolved and not (is_batch or prefer_job) and _fits_on_loop(resolved)
    # Such a row takes less than looking for a retry would, so its commit is left to find one.
    if not is_instant and await first_record(service, key):
        raise AlreadyRecorded
    resolved = resolved or await resolve_request(service, caller, request, rows)

    version, engine, reading = resolved.version, resolved.engine, _reading_pool(rows)
    # Working out the cost of rows may call the owner's code, but never a remote model.
    pool = service.pools[
        pool_for(version, engine, reading) if engine.model.has_workers else reading
    ]
    submit_job = partial(_submit_job, service, caller, resolved, body, key)
    if prefer_job:
        return await pool.run_for(version, submit_job)
    limit = _inline_rows(service, version, request.interactions)
    read = partial(_read_and_place, resolved, body, limit)
    chunk, where, evaluations = read() if is_instant else await pool.run_for(version, read)
    if where == "job":
        return await pool.run_for(version, submit_job)

    if any("derived_from" in asked for asked in chunk.asked):
        await service.pools["light"].run(inherit_ids, service, caller, chunk.asked)
    metadata = _describe(resolved, caller, body)
    work = partial(_answer, service, caller, resolved, metadata, chunk, key, format)
    with priority if where == "loop" else nullcontext():
        try:
            answer, pending = (
                work()
                if where == "loop"
                else await run_model(service, version, engine, where, work, evaluations)
            )
        except TooSlow:
            return await pool.run_for(version, submit_job)
        repeats = await asyncio.wrap_future(pending.committed) if pending else None
    if pending and repeats:
        again = partial(_response, resolved, metadata, [(pending.answers, repeats)], format)
        answer = await service.pools[reading].run(again) if is_batch else again()
    if isinstance(answer, WhyphiError):
        raise answer
    return answer


def _read_and_place(
    resolved: ResolvedRequest, body: RequestBody, limit: int
) -> tuple[Chunk, Placement, int | None]:
    # One row more than the limit is enough to tell that the work is a job.
    chunk = next(read_rows(body, resolved, limit + 1))
    is_batch = not isinstance(body, ExplainRequest)
    return chunk, *place(resolved, chunk.parsed, limit, is_batch=is_batch)


def place(
    resolved: ResolvedRequest, parsed: ParsedRows, row_limit: int, *, is_batch: bool
) -> tuple[Placement, int | None]:
    """Decide where rows are explained: on the event loop, in one of the thread pools, or as a job.

    Also returns the count of evaluations, if the work may still become a job by proving slow.
    """
    if not is_batch and _fits_on_loop(resolved):
        return "loop", None
    options, engine = resolved.plan.options, resolved.engine
    cost = estimate_cost(engine, resolved.plan, parsed)
    is_default_row = cost.rows == 1 and options.explainer == "auto" and not options.max_evaluations
    if cost.rows > row_limit or not (is_default_row or fits_inline(cost)):
        return "job", None
    evaluations = None if is_default_row else cost.evaluations
    if cost.rows > _FEW_ROWS:
        return "batch", evaluations
    seconds = max(cost.model_seconds, engine.row_seconds.get(_timing_key(resolved), 0.0))
    is_light = seconds <= _LIGHT_SECONDS and not resolved.inline_background
    return "light" if is_light else "heavy", evaluations


async def run_model(
    service: Service,
    version: VersionFacts,
    engine: Engine,
    usual: PoolName,
    work: Callable[[], Result],
    evaluations: int | None,
) -> Result:
    """Run work that calls a model, within that model's share of threads, until its caller goes.

    Given the count of its `evaluations`, it raises `TooSlow` if a job should do it instead.
    """
    is_predictable = engine.runs_in == {"kernels"} and not engine.model.has_workers
    has_gone = partial(has_caller_gone, current_trace.get())
    watch = Watch(has_gone, None if is_predictable else evaluations)
    pool = service.pools[pool_for(version, engine, usual)]
    return await pool.run_for(version, partial(watch.run, work))


def fits_inline(cost: CostEstimate) -> bool:
    """Whether this much work may be done within one request, rather than as a job."""
    return cost.model_seconds <= _INLINE_MODEL_SECONDS and cost.tree_seconds <= _INLINE_TREE_SECONDS


@use_case("read", "batch")
def get_batch(service: Service, caller: Caller, batch_id: str, format: BatchFormat) -> Body:
    """Read a batch's answer again from its records."""
    with service.database.read() as connection:
        batch = search.find_batch(connection, batch_id, caller)
    return _read_back(service, caller, batch, format)


async def resolve_request(
    service: Service, caller: Caller, request: CommonRequest, rows: int
) -> ResolvedRequest:
    """Read the model afresh, and load it if it is not in the cache."""
    model = await service.pools["light"].run(read_model, service, caller, request.model)
    if resolved := resolve_from_memory(service.cache, model, request):
        return resolved
    version = find_live_version(model, request.version)
    usual: PoolName = "heavy" if isinstance(request.background, InlineBackground) else "loading"
    load = partial(resolve, service.cache, model, request, rows)
    return await service.pools[pool_for(version, None, usual)].run_for(version, load)


def _describe(resolved: ResolvedRequest, caller: Caller, body: RequestBody) -> RequestMetadata:
    metadata = describe_request(resolved, caller, is_batch=not isinstance(body, ExplainRequest))
    return metadata._replace(skipped_lines=_skipped_lines(body))


def _skipped_lines(body: RequestBody) -> dict[str, Any] | None:
    return body.skipped.as_data() if isinstance(body, FileBatch) else None


def _answer(
    service: Service,
    caller: Caller,
    resolved: ResolvedRequest,
    metadata: RequestMetadata,
    chunk: Chunk,
    key: IdempotencyKey | None,
    format: BatchFormat,
) -> tuple[bytes | WhyphiError, _Pending | None]:
    """Explain and record the rows. Returns the response, and any commit still to be awaited."""
    engine, plan, total = resolved.engine, resolved.plan, len(chunk.asked)
    # The thread's own time, since waiting for the GIL says nothing about what a row takes.
    start, threads = time.thread_time(), CORES if total > 1 else 1
    result = engine.explain(plan, chunk.parsed, expected=chunk.expected(), threads=threads)
    is_steady = all(RECIPES[part.choice.method].is_bulk for part in plan.parts)
    if total == 1 and is_steady and engine.runs_in == {"kernels"} and not engine.model.has_workers:
        engine.row_seconds[_timing_key(resolved)] = time.thread_time() - start
    # Of a lone row's errors only a mismatch is recorded, since it says something about a decision.
    if not metadata.is_batch and result.errors and result.errors[0].code != "prediction_mismatch":
        raise result.errors[0]

    def pieces() -> Iterator[tuple[Issued, list[Record]]]:
        left = total
        for answers, records in issue(metadata, service.hasher, chunk, result):
            if not (left := left - len(records)):
                if metadata.is_batch or resolved.inline_background:
                    records.append(request_record(metadata, total, resolved.inline_background))
                if key:
                    holder = -1 if metadata.is_batch else 0
                    records[holder] = key.mark(records[holder])
            yield answers, records

    if total > RECORDS_PER_COMMIT:
        committed = service.recorder.commit_batch(metadata.id, total, caller, pieces())
        return _response(resolved, metadata, priority.giving_way(committed), format), None
    [(answers, records)] = pieces()
    pending = _Pending(answers, service.recorder.submit(records))
    return _response(resolved, metadata, [(answers, {})], format), pending


def _response(
    resolved: ResolvedRequest,
    metadata: RequestMetadata,
    pieces: Iterable[tuple[Issued, Repeats]],
    format: BatchFormat,
) -> bytes | WhyphiError:
    marked = (
        each._replace(rows=[*map(repeats.get, each.ids, each.rows)]) if repeats else each
        for each, repeats in pieces
    )
    if not metadata.is_batch:
        shared, [record_id], [row] = next(marked)
        return _row_response(answer_of(record_id, row, shared))
    targets = resolved.engine.signature.targets
    return b"".join(render_batch(metadata, map(results_of, marked), format, targets))


def _submit_job(
    service: Service,
    caller: Caller,
    resolved: ResolvedRequest,
    body: RequestBody,
    key: IdempotencyKey | None,
) -> Job:
    metadata = _describe(resolved, caller, body)

    def chunks() -> Iterator[Chunk]:
        for chunk in read_rows(body, resolved, ROWS_PER_PIECE):
            inherit_ids(service, caller, chunk.asked)
            yield chunk

    def accepted(rows: int) -> list[Record]:
        # It holds the key from the start, so that no retry is answered while the job runs.
        whole = metadata._replace(skipped_lines=_skipped_lines(body))
        record = request_record(whole, rows, resolved.inline_background)
        return [key.mark(record) if key else record]

    spec = ExplainSpec.of(resolved, metadata)
    return jobs.submit(service, caller, spec, resolved.engine, resolved.plan, chunks(), accepted)


async def first_record(service: Service, key: IdempotencyKey | None) -> search.StoredRow | None:
    if key is None:
        return None
    return await service.pools["light"].run(key.first_record, service.database)


def _first_answer(
    service: Service, caller: Caller, first: search.StoredRow, format: BatchFormat
) -> Body | Job:
    """Answer a retry from the record that holds its key: a lone row's, or a request's."""
    if first.kind != "request":
        with service.database.read() as connection:
            answer = PayloadReader(connection).answer(first.id, search.payload_of(first))
    elif job := jobs.open_job(service, first.id):
        return job
    elif (request := search.read_request(first)).is_batch:
        return _read_back(service, caller, request, format)
    else:
        answer = read_answer(service.database, first.id)
    if isinstance(response := _row_response(answer), WhyphiError):
        raise response
    return response


def _read_back(
    service: Service, caller: Caller, batch: search.StoredRequest, format: BatchFormat
) -> Body:
    record = batch.record
    rows = job_views.rows_recorded(service.database, record.id) or batch.rows
    version = find_version(read_model(service, caller, record.model), str(record.version))
    metadata, targets = RequestMetadata(**batch.heading), version.classes or version.outputs
    pieces = read_pieces(service.database, metadata, rows)
    rendered = render_batch(metadata, pieces, format, targets or (), batch.rows - rows)
    limit = _inline_rows(service, version, metadata.request.get("interactions"))
    return rendered if rows > limit else b"".join(rendered)


def _row_response(answer: JSON) -> bytes | WhyphiError:
    return from_problem(Problem(**answer["error"])) if "error" in answer else orjson.dumps(answer)


def _count_rows(body: RequestBody) -> int:
    """A file's rows are not known before it is read, so it counts as a large batch."""
    if isinstance(body, FileBatch):
        return MAX_ROWS
    return len(body.rows) if isinstance(body, BatchRequest) else 1


def _reading_pool(rows: int) -> PoolName:
    return "light" if rows <= _FEW_ROWS else "batch"


def _inline_rows(service: Service, version: VersionFacts, pairs: int | None = None) -> int:
    width = len(version.features)
    return min(
        service.settings.max_inline_rows,
        _INLINE_CELLS // (width + 2 * min(pairs or 0, count_pairs(width))),
    )


def _fits_on_loop(resolved: ResolvedRequest) -> bool:
    """Whether a row of this plan was last quick. Only closed forms in our kernels are timed."""
    return resolved.engine.row_seconds.get(_timing_key(resolved), 1.0) < _LOOP_SECONDS


def _timing_key(resolved: ResolvedRequest) -> Hashable:
    return tuple(
        (part.choice.method, part.scale, part.target, (part.options.interactions or 0).bit_length())
        for part in resolved.plan.parts
    )
