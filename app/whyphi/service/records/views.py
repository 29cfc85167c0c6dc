"""Records as people see them, with what their pages need."""

import asyncio
from typing import NamedTuple

from whyphi.explain.background.rows import Background
from whyphi.jobs.staging import JobCost
from whyphi.records import search
from whyphi.registry.resolve import ResolvedRequest, find_version, read_inline_background
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import (
    Conflict,
    RemoteFailure,
    TooLarge,
    Unavailable,
    WhyphiError,
)
from whyphi.schemas.explanations import ExplainRequest, InlineBackground
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ExplanationRecord, RecordSearch, RefusalRecord
from whyphi.schemas.recourse import RecourseRecord
from whyphi.schemas.registry import ModelVersion, RegisteredModel
from whyphi.service.core import Service, use_case
from whyphi.service.explain.pipeline import resolve_request
from whyphi.service.explain.rows import read_rows
from whyphi.service.models.registry import (
    Typical,
    engineered_typical,
    read_model,
    registered_typical,
    typical_of,
)
from whyphi.store.tables import records

_SECONDS_TO_CHECK = 3  # a record's page must open even if its model is slow to load


class RecordView(NamedTuple):
    record: ExplanationRecord | RefusalRecord | RecourseRecord
    model: RegisteredModel
    version: ModelVersion
    payload_sha256: str
    typical: dict[str, Cell]

    def explanation(self) -> ExplanationRecord:
        if isinstance(self.record, RefusalRecord):
            raise Conflict(
                f"The request behind {self.record.id} was refused, so it has no explanation.",
                code="not_explained",
            )
        if isinstance(self.record, RecourseRecord):
            raise Conflict(
                f"{self.record.id} holds plans, not an explanation.", code="not_explained"
            )
        return self.record


@use_case("read")
def view_record(
    service: Service, caller: Caller, record_id: str, *, for_others: bool = False
) -> RecordView:
    """What is `for_others` is handed on, so it shows no background row whoever asks for it."""
    with service.database.read() as connection:
        row = search.find(connection, record_id, caller)
        stored = search.read_record(connection, row)
    model = read_model(service, caller, row.model)
    version = find_version(model, str(row.version))
    stored = version.record_as_written(stored)
    if row.kind != "explanation":
        other = RecourseRecord(**stored) if row.kind == "recourse" else RefusalRecord(**stored)
        return RecordView(other, model, version, row.payload_hash.hex(), {})
    record = ExplanationRecord(**stored)
    typical = _typical(service, version, record)
    sees_rows = caller.can("investigate") and not for_others
    shown = typical.everything if sees_rows else typical.anonymous
    return RecordView(record, model, version, row.payload_hash.hex(), version.as_written(shown))


def _typical(service: Service, version: ModelVersion, record: ExplanationRecord) -> Typical:
    """Of the columns that the record explains."""
    background: str | Background = record.background.sha256
    if record.background.name is None:
        if "rows" not in (inline := record.request["background"]):  # erased
            return Typical({}, {})
        background = read_inline_background(version, InlineBackground(**inline))
    try:
        if version.engineered:
            return engineered_typical(service, version, background)
        if isinstance(background, str):
            return registered_typical(service, version, background)
    except (Unavailable, RemoteFailure):
        return Typical({}, {})  # the record can be read without them
    return typical_of(version, background)


@use_case("read")
def find_reruns(
    service: Service, caller: Caller, record: ExplanationRecord
) -> list[ExplanationRecord]:
    """The latest records that put this one's question again: the same row, version and output."""
    which = (records.c.kind == "explanation") & (records.c.derived_from == record.id)
    with service.database.read() as connection:
        page = search.search(connection, RecordSearch(), caller, service.hasher, which=which)
    return [
        other
        for other in (ExplanationRecord(**item) for item in page["items"])
        if all(
            getattr(other, key) == getattr(record, key)
            for key in ("model", "background", "output", "values")
        )
    ]


async def is_too_costly(service: Service, caller: Caller, request: ExplainRequest) -> bool | None:
    """Whether a job would refuse the request for its size. None if its model is not ready."""

    def check(resolved: ResolvedRequest) -> None:
        cost = JobCost(resolved.engine, resolved.plan, service.settings)
        cost.add(next(read_rows(request, resolved, 1)).parsed)

    try:
        async with asyncio.timeout(_SECONDS_TO_CHECK):
            resolved = await resolve_request(service, caller, request, 1)
            await service.pools["heavy"].run(check, resolved)
    except TooLarge:
        return True
    except (WhyphiError, TimeoutError):
        return None
    return False
