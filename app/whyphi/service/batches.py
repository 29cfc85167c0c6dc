"""Explaining many rows."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import orjson

from whyphi.audit import search
from whyphi.audit.batches import BatchFormat, read_pieces, render_batch
from whyphi.audit.erasure import blank
from whyphi.audit.issuing import Chunk, Heading, Issued, Issuer
from whyphi.audit.recorder import RECORDS_PER_COMMIT, AlreadyRecorded
from whyphi.audit.storing import BatchPart, close_batch
from whyphi.explain.answers import Answer
from whyphi.jobs.pieces import ROWS_PER_PIECE
from whyphi.jobs.views import rows_recorded
from whyphi.registry.reading import find_version, read_model
from whyphi.schemas.errors import Conflict, NotFound
from whyphi.schemas.explanations import BatchRequest
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.service import jobs
from whyphi.service.batch_rows import FileBatch, read_batch
from whyphi.service.cases import Case, inherit_ids, open_case
from whyphi.service.core import Service, require, require_model, use_case
from whyphi.service.lanes import CORES, LaneName
from whyphi.service.repeats import Repeat
from whyphi.store.ids import row_id
from whyphi.tables.lines import SkipLog

Body = bytes | Iterator[bytes]
"""A batch's answer: whole, or if it is large, read from the store as it is sent."""

# A batch this small waits with single rows, not behind large batches.
_FEW_ROWS = 32
# An answer takes about 350 bytes for each cell while it is made.
_MOST_INLINE_CELLS = 2_000_000


async def explain_batch(
    service: Service,
    caller: Caller,
    batch: BatchRequest | FileBatch,
    format: BatchFormat,
    repeat: Repeat | None = None,
    *,
    prefer_job: bool = False,
) -> Body | Job:
    """Every row is committed before the answer is returned.

    Work that is too large for one request becomes a job, and so does any with `prefer_job`.
    """
    question = batch.query if isinstance(batch, FileBatch) else batch
    require(caller, "explain")
    require_model(caller, question.model)
    rows = service.settings.max_inline_rows if isinstance(batch, FileBatch) else len(batch.rows)
    lane: LaneName = "heavy" if rows <= _FEW_ROWS else "batch"
    async with service.turns.take(repeat):
        while True:
            if repeat and (
                first := await service.lanes["light"].run(repeat.first, service.database)
            ):
                job = await service.lanes["light"].run(jobs.open_job, service, first.id)
                return job or await service.lanes[lane].run(_reread, service, first, format)
            case = await open_case(service, caller, question, rows)
            if rows <= _FEW_ROWS and case.inquiry.is_closed_form() and case.is_light(0):
                lane = "light"
            try:
                if not prefer_job and (
                    answer := await service.lanes[lane].run(
                        _answer, service, caller, case, batch, format, repeat
                    )
                ):
                    return answer
                return await service.lanes[lane].run(_submit, service, caller, case, batch, repeat)
            except AlreadyRecorded:
                continue  # another replica answered first


@use_case("read", "batch")
def get_batch(service: Service, caller: Caller, batch_id: str, format: BatchFormat) -> Body:
    with service.database.read() as connection:
        row = search.find(connection, batch_id, caller, kinds=["request"])
    return _reread(service, row, format)


def _answer(
    service: Service,
    caller: Caller,
    case: Case,
    batch: BatchRequest | FileBatch,
    format: BatchFormat,
    repeat: Repeat | None,
) -> bytes | None:
    """None if it is too much work."""
    most = _most_inline_rows(service, len(case.version.features))
    skipped = SkipLog()
    chunk = next(read_batch(batch, case.inquiry.engine.parser, most + 1, skipped))
    count = len(chunk.asked)
    good_rows = case.inquiry.engine.with_stand_ins(chunk.parsed.rows, chunk.parsed.errors)
    if count > most or not case.fits_inline(case.inquiry.evaluations_needed(good_rows), count):
        return None
    inherit_ids(service, caller, chunk.asked)
    answers = case.inquiry.answer(chunk.parsed, chunk.expected(), threads=CORES)
    heading = case.heading(caller, is_batch=True)._replace(skipped_lines=skipped.as_data())
    pieces = _record(service, caller, heading, case.inline_background(), chunk, answers, repeat)
    return b"".join(render_batch(heading, pieces, format, case.inquiry.engine.signature.targets))


def _submit(
    service: Service,
    caller: Caller,
    case: Case,
    batch: BatchRequest | FileBatch,
    repeat: Repeat | None,
) -> Job:
    skipped = SkipLog()

    def chunks() -> Iterator[Chunk]:
        for chunk in read_batch(batch, case.inquiry.engine.parser, ROWS_PER_PIECE, skipped):
            inherit_ids(service, caller, chunk.asked)
            yield chunk

    brief = case.brief(caller, is_batch=True)
    return jobs.submit(service, caller, brief, case.inquiry, chunks(), repeat, skipped)


def _record(
    service: Service,
    caller: Caller,
    heading: Heading,
    inline: dict[str, Any] | None,
    chunk: Chunk,
    answers: list[Answer],
    repeat: Repeat | None,
) -> Iterator[list[Issued]]:
    """Each piece is committed while the next is made. All are, once this is exhausted."""
    issuer = Issuer(heading, service.hasher)
    total = len(answers)
    committed: Future[None] | None = None
    try:
        for start in range(0, total, RECORDS_PER_COMMIT):
            stop = min(start + RECORDS_PER_COMMIT, total)
            piece, records = [], []
            for index in range(start, stop):
                asked = chunk.recorded_with(index, answers[index])
                issued, record = issuer.row(index, answers[index], asked)
                piece.append(issued)
                records.append(record)
            if stop == total:
                closing = issuer.request(total, inline)
                records.append(repeat.mark(closing) if repeat else closing)
            if committed is not None:
                committed.result()
            part = BatchPart(heading.id, start, stop, total) if stop - start < total else None
            committed = service.recorder.submit(records, part)
            yield piece
        assert committed is not None
        committed.result()
    except (AlreadyRecorded, Conflict) as error:
        is_repeat = isinstance(error, AlreadyRecorded)
        cause = "duplicate of a concurrent request" if is_repeat else "a batch that was refused"
        with service.database.write() as connection:
            never_issued = [row_id(heading.id, index) for index in range(start)]
            blank(connection, caller, never_issued, cause)
            close_batch(connection, heading.id)
        raise


def _reread(service: Service, row: search.StoredRow, format: BatchFormat) -> Body:
    content = orjson.loads(search.payload_of(row))
    heading = Heading(**content["heading"])
    if not heading.is_batch:
        raise NotFound(f"{row.id} is not a batch.")
    rows = rows_recorded(service.database, row.id) or content["rows"]
    with service.database.read() as connection:
        version = find_version(read_model(connection, row.model), str(row.version))
    pieces = read_pieces(service.database, row.id, rows)
    targets = version.classes or version.outputs or ()
    rendered = render_batch(heading, pieces, format, targets, content["rows"] - rows)
    is_large = rows > _most_inline_rows(service, len(version.features))
    return rendered if is_large else b"".join(rendered)


def _most_inline_rows(service: Service, n_features: int) -> int:
    return min(service.settings.max_inline_rows, _MOST_INLINE_CELLS // n_features)
