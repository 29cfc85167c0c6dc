"""Finds what a person means by an id that they pasted, and counts what a list holds."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, func, literal, select

from whyphi.jobs import views as job_views
from whyphi.records import acts, search
from whyphi.schemas.errors import InvalidInput, NotFound
from whyphi.schemas.explanations import RECORD_ID_PATTERN
from whyphi.schemas.jobs import JobSearch
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import RecordFilter, RecordSearch
from whyphi.schemas.validation import validate
from whyphi.service.core import Service, use_case
from whyphi.store.tables import records

_MOST_COUNTED = 10_000
_ROWS_LISTED = 20

Item = dict[str, Any]


class Batch(NamedTuple):
    """A batch that was answered within its request, and so is no job."""

    id: str
    rows: int
    first: list[Item]  # the records of its first rows, less any that are erased


class IdMatches(NamedTuple):
    """Each list has one record for a decision and a model: the first that was issued."""

    record_id: str | None = None  # the one record that is meant, if there is no doubt
    job_id: str | None = None
    of_decision: list[Item] = []
    of_subject: list[Item] = []
    is_complete: bool = True
    batch: Batch | None = None

    @property
    def is_empty(self) -> bool:
        return not any((self.record_id, self.job_id, self.of_decision, self.of_subject, self.batch))


@use_case("read")
def look_up(service: Service, caller: Caller, text: str) -> IdMatches:
    """Find what an id names: a record, a job, a batch, a decision, a subject, or several."""
    found = _look_up(service, caller, text)
    # Spaces around an id are usually from pasting it, but an id may really have them.
    if found.is_empty and text != text.strip():
        return _look_up(service, caller, text.strip())
    return found


def _look_up(service: Service, caller: Caller, text: str) -> IdMatches:
    # Callers' own ids may be UUIDs too, so the search goes on if this is none of ours.
    if re.fullmatch(RECORD_ID_PATTERN, ours := text.lower()):
        with suppress(NotFound), service.database.read() as connection:
            return IdMatches(record_id=search.find(connection, ours, caller).id)
        with suppress(NotFound):
            return IdMatches(job_id=job_views.find(service.database, ours, caller).id)
        with suppress(NotFound), service.database.read() as connection:
            return IdMatches(batch=_batch(service, caller, connection, ours))
    try:
        searches = [validate(RecordSearch, {key: text}) for key in ("decision_id", "subject_id")]
    except InvalidInput:
        return IdMatches()
    is_original = records.c.kind.in_(search.EXPLAIN_KINDS) & records.c.derived_from.is_(None)
    pages = []
    with service.database.read() as connection:
        for wanted in searches:
            page = search.search(connection, wanted, caller, service.hasher, which=is_original)
            if not page["items"]:  # a key may be able to read only what it derived
                page = search.search(connection, wanted, caller, service.hasher)
            pages.append(page)
    of_decision, of_subject = (_firsts(page["items"]) for page in pages)
    is_complete = not any(page["next_cursor"] for page in pages)
    ids = {item["id"] for item in of_decision + of_subject}
    meant = ids.pop() if len(ids) == 1 and is_complete else None
    return IdMatches(meant, None, of_decision, of_subject, is_complete)


def _batch(service: Service, caller: Caller, connection: Connection, batch_id: str) -> Batch:
    rows = search.find_batch(connection, batch_id, caller).rows
    which = search.is_row_of(batch_id, 0, _ROWS_LISTED)
    wanted = RecordSearch(limit=_ROWS_LISTED)
    page = search.search(connection, wanted, caller, service.hasher, which=which)
    return Batch(batch_id, rows, page["items"][::-1])


def _firsts(items: list[Item]) -> list[Item]:
    groups: dict[tuple[str, str], list[Item]] = {}
    for item in items:
        key = item["decision_id"] or item["id"], item["model"]["name"]
        groups.setdefault(key, []).append(item)
    return [
        min(group, key=lambda item: (item["kind"] != "explanation", bool(item.get("repeat_of"))))
        for group in groups.values()
    ]


@use_case("read")
def as_recorded(service: Service, caller: Caller, key: str, text: str) -> str:
    """A `decision_id` or `subject_id` without the spaces around it, unless a record has them."""
    wanted = validate(RecordFilter, {key: text})
    with service.database.read() as connection:
        is_known = _count(connection, search.matching(wanted, caller, service.hasher), 1) != 0
    return text if is_known else text.strip()


@use_case("read")
def count_records(service: Service, caller: Caller, wanted: RecordSearch) -> int | None:
    """Count a search's records. Returns None if they are too many, or would have to be read."""
    if wanted.model_dump(exclude_defaults=True).keys() - {
        *RecordFilter.model_fields,
        "cursor",
        "limit",
    }:
        return None
    conditions = search.matching(wanted, caller, service.hasher)
    with service.database.read() as connection:
        return _count(connection, [*conditions, records.c.kind.in_(search.EXPLAIN_KINDS)])


@use_case("read")
def count_jobs(service: Service, caller: Caller, wanted: JobSearch) -> int | None:
    with service.database.read() as connection:
        return _count(connection, job_views.matching(wanted, caller))


@use_case("audit")
def count_acts(service: Service, caller: Caller) -> int | None:
    with service.database.read() as connection:
        return _count(connection, acts.readable(caller))


def _count(
    connection: Connection, conditions: list[ColumnElement[bool]], most: int = _MOST_COUNTED
) -> int | None:
    """How many rows meet the conditions, or None if more than `most` do."""
    found = select(literal(1)).where(*conditions).limit(most + 1).subquery()
    count = connection.execute(select(func.count()).select_from(found)).scalar_one()
    return count if count <= most else None
