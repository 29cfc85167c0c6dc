"""Records as people see them: found by any id, and with what their pages need."""

import re
from typing import Any, NamedTuple

from whyphi.explain.background.rows import Background
from whyphi.records import search
from whyphi.registry.resolve import find_version, read_inline_background
from whyphi.schemas.base import Cell
from whyphi.schemas.errors import Conflict, NotFound, RemoteFailure, Unavailable
from whyphi.schemas.explanations import RECORD_ID_PATTERN, InlineBackground
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ExplanationRecord, RecordSearch, RefusalRecord
from whyphi.schemas.recourse import RecourseRecord
from whyphi.schemas.registry import ModelVersion, RegisteredModel
from whyphi.schemas.validation import validate
from whyphi.service.core import Service, use_case
from whyphi.service.models.registry import (
    Typical,
    engineered_typical,
    read_model,
    registered_typical,
    typical_of,
)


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


class IdMatches(NamedTuple):
    record_id: str | None  # the one record that is meant, if there is one
    records: list[dict[str, Any]]
    is_complete: bool = True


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
    if row.kind != "explanation":
        other = RecourseRecord(**stored) if row.kind == "recourse" else RefusalRecord(**stored)
        return RecordView(other, model, version, row.payload_hash.hex(), {})
    record = ExplanationRecord(**stored)
    typical = _typical(service, version, record)
    sees_rows = caller.can("investigate") and not for_others
    shown = typical.everything if sees_rows else typical.anonymous
    return RecordView(record, model, version, row.payload_hash.hex(), shown)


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
def look_up(service: Service, caller: Caller, text: str) -> IdMatches:
    """Find the records that match `text` as the id of a record, a decision or a subject."""
    with service.database.read() as connection:
        if re.fullmatch(RECORD_ID_PATTERN, text.lower()):
            try:
                return IdMatches(search.find(connection, text.lower(), caller).id, [])
            except NotFound:
                pass  # callers' own ids may be UUIDs too
        of_decision, of_subject = (
            search.search(connection, validate(RecordSearch, {key: text}), caller, service.hasher)
            for key in ("decision_id", "subject_id")
        )
    found = {item["id"]: item for item in (*of_decision["items"], *of_subject["items"])}
    records = sorted(found.values(), key=lambda record: record["derived_from"] is not None)
    is_one_decision = len(records) == len(of_decision["items"])
    issued = [record for record in records if record["derived_from"] is None] or records
    if records and (is_one_decision or (len(issued) == 1 and not of_subject["next_cursor"])):
        explained = [record for record in issued if record["kind"] == "explanation"]
        return IdMatches((explained or issued)[0]["id"], records)
    return IdMatches(None, records, not (of_decision["next_cursor"] or of_subject["next_cursor"]))
