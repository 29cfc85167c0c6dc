"""Reading, searching and replaying records."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from whyphi.audit.replay import REPLAYABLE_KINDS, Evidence, rerun, restate, unavailable
from whyphi.explain.cost import estimate_cost
from whyphi.explain.engine import Engine
from whyphi.explain.plan import Plan
from whyphi.jobs.spec import ReplaySpec
from whyphi.models.watch import TooSlow
from whyphi.records import search
from whyphi.records.exports import render_records
from whyphi.records.issuing import Chunk
from whyphi.recourse.search import search_cost
from whyphi.registry.reading import list_models, read_catalogue, read_model, read_rule
from whyphi.registry.resolve import find_version
from whyphi.schemas.errors import Overloaded, WhyphiError, invalid_field
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.schemas.records import ContentFilter, RecordSearch, Replay
from whyphi.service.core import Service, use_case
from whyphi.service.explain import jobs
from whyphi.service.explain.pipeline import fits_inline, run_model
from whyphi.service.models import registry
from whyphi.service.thread_pools import pool_for
from whyphi.tables.rows import ParsedRows
from whyphi.tables.writing import Format

_RECORDS_PER_CHUNK = 500


@use_case("read")
def get_record(service: Service, caller: Caller, record_id: str) -> dict[str, Any]:
    """An `ExplanationRecord`, a `RefusalRecord` or a `RecourseRecord`."""
    with service.database.read() as connection:
        row = search.find(connection, record_id, caller)
        return search.read_record(connection, row, protected=caller.can("audit"))


@use_case("read")
def search_records(service: Service, caller: Caller, wanted: RecordSearch) -> dict[str, Any]:
    """A `RecordPage`."""
    return _search(service, caller, wanted, _content(service, caller, wanted))


@use_case("read", "batch")
def search_as_table(
    service: Service, caller: Caller, wanted: RecordSearch, format: Format, *, one_page: bool
) -> tuple[Iterator[bytes], str | None]:
    """One page and the cursor of the next, or else every match, read as it is sent."""
    content = _content(service, caller, wanted)
    wanted = wanted if one_page else wanted.model_copy(update={"limit": _RECORDS_PER_CHUNK})
    first = _search(service, caller, wanted, content)

    def pages() -> Iterator[list[dict[str, Any]]]:
        page = first
        yield page["items"]
        while not one_page and (cursor := page["next_cursor"]):
            page = _search(service, caller, wanted.model_copy(update={"cursor": cursor}), content)
            yield page["items"]

    with service.database.read() as connection:
        if one_page or not first["next_cursor"]:
            names = {record["model"]["name"] for record in first["items"]}
        else:
            names = {each.name for each in list_models(connection) if caller.reaches(each.name)}
        players = {
            player: None
            for name in ([wanted.model] if wanted.model else sorted(names))
            for version in read_model(connection, name, suggest=caller.models is None).versions
            for player in version.players
        }
    table = render_records(pages(), list(players), format, caller.can("audit"))
    return table, first["next_cursor"] if one_page else None


def _content(service: Service, caller: Caller, wanted: RecordSearch) -> ContentFilter:
    """Check that the caller may make this search, and settle its version."""
    if wanted.model is not None:
        caller.require_model(wanted.model)
    if wanted.protected:
        caller.require("audit")
    if wanted.version is None or wanted.version.isdecimal():
        return wanted.content(None if wanted.version is None else int(wanted.version))
    if wanted.model is None:
        raise invalid_field("version", "An alias needs `model`.")
    model = registry.read_model(service, caller, wanted.model)
    return wanted.content(find_version(model, wanted.version).version)


def _search(
    service: Service, caller: Caller, wanted: RecordSearch, content: ContentFilter
) -> dict[str, Any]:
    with service.database.read() as connection:
        return search.search(connection, wanted, caller, service.hasher, content)


async def replay_record(
    service: Service, caller: Caller, record_id: str, *, prefer_job: bool = False
) -> Replay | Job:
    """A replay that is too large or slow for one request becomes a job, as with `prefer_job`."""
    evidence = await _read_evidence(service, caller, record_id)
    if isinstance(evidence, Replay):
        return evidence
    version, question = evidence.version, evidence.question

    def load() -> tuple[Engine, Plan, ParsedRows]:
        engine, plan = restate(evidence, service.cache)
        return engine, plan, engine.parser.parse([evidence.record["values"]])

    try:
        pool = service.pools[pool_for(version, None, "loading")]
        engine, plan, parsed = await pool.run_for(version, load)
        if question:
            cost = search_cost(engine, question)._replace(evaluations=question.max_evaluations)
        else:
            estimate = partial(estimate_cost, engine, plan, parsed)
            cost = await run_model(service, version, engine, "heavy", estimate, None)
        if not prefer_job and fits_inline(cost):
            with suppress(TooSlow):
                again = partial(rerun, evidence, engine, plan, parsed)
                return await run_model(service, version, engine, "heavy", again, cost.evaluations)
    except Overloaded:
        raise
    except WhyphiError as error:
        return unavailable(error.detail)
    # As if derived from the record, so that erasing the record reaches the job.
    chunk = Chunk(parsed, [{"derived_from": record_id}])
    spec = ReplaySpec(**evidence._asdict())
    submit = partial(jobs.submit, service, caller, spec, engine, plan, [chunk])
    return await run_model(service, version, engine, "light", submit, None)


@use_case("investigate")
def _read_evidence(service: Service, caller: Caller, record_id: str) -> Evidence | Replay:
    """What a replay needs, or else its outcome, which says why there is nothing to replay."""
    with service.database.read() as connection:
        row = search.find(connection, record_id, caller)
        if row.payload is None:
            return unavailable("The record's payload was erased.")
        if row.kind not in REPLAYABLE_KINDS:
            return unavailable("The request was refused, so there is no explanation to replay.")
        record = search.read_record(connection, row)
        version = find_version(read_model(connection, row.model), str(row.version))
        revision = record.get("catalogue_revision")
        catalogue = revision and read_catalogue(connection, row.model, row.version, revision)
        revision = record.get("decision_revision")
        rule = read_rule(connection, row.model, row.version, revision).rule if revision else None
    return Evidence(record, row.method, version, catalogue.catalogue if catalogue else None, rule)
