"""Summaries, comparisons and backtests of a model's decisions.

They show other people's values, so they are for keys that may read anyone's records. Protected
attributes are for those that may audit.
"""

from typing import TypeVar

from whyphi.cohorts.backtest import MOST_DECISIONS, read_rows
from whyphi.cohorts.columns import period
from whyphi.cohorts.comparison import compare, mixed_cohort
from whyphi.cohorts.summary import summarise
from whyphi.jobs.spec import ExplainSpec
from whyphi.records.issuing import describe_request
from whyphi.registry.resolve import find_version, resolve
from whyphi.schemas.cohorts import (
    BacktestRequest,
    Cohort,
    CohortSummary,
    Comparison,
    ComparisonRequest,
    SummaryRequest,
)
from whyphi.schemas.errors import TooLarge, did_you_mean, invalid_field
from whyphi.schemas.explanations import CommonRequest
from whyphi.schemas.jobs import Job
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import RegisteredModel
from whyphi.service.core import Service, use_case
from whyphi.service.explain import jobs
from whyphi.service.models.registry import read_model

AnyCohort = TypeVar("AnyCohort", bound=Cohort)


@use_case("investigate", "cohorts")
def summarise_cohort(
    service: Service, caller: Caller, name: str, request: SummaryRequest
) -> CohortSummary:
    if (request.by or "").startswith("protected."):
        caller.require("audit")
    cohort = settle(request, read_model(service, caller, name), caller)
    return summarise(service.decisions.snapshot(name).tables(cohort), request.by, request.reference)


@use_case("investigate", "cohorts")
def compare_cohorts(
    service: Service, caller: Caller, name: str, request: ComparisonRequest
) -> Comparison:
    model = read_model(service, caller, name)
    baseline = settle(request.baseline, model, caller, "baseline.")
    current = settle(request.current, model, caller, "current.")
    snapshot = service.decisions.snapshot(name)
    groups = {version.version: version.groups for version in model.versions}
    return compare(snapshot.tables(baseline), snapshot.tables(current), groups, snapshot.pause)


@use_case("investigate", "cohorts")
def start_backtest(service: Service, caller: Caller, name: str, request: BacktestRequest) -> Job:
    model = read_model(service, caller, name)
    cohort = settle(request.cohort, model, caller, "cohort.")
    if cohort.protected:
        message = "Investigators can read a backtest, and would learn who is in this group."
        raise invalid_field("cohort.protected", message)
    snapshot = service.decisions.snapshot(name)
    found = summarise(snapshot.tables(cohort))
    if not found.count:
        raise invalid_field("cohort", "It has no decisions.", code="empty_cohort")
    if found.count > MOST_DECISIONS:
        raise TooLarge(
            f"This cohort has {found.count:,} decisions, and a backtest takes {MOST_DECISIONS:,}. "
            "Shorten its period."
        )
    if (basis := found.basis) is None:
        raise mixed_cohort("cohort", found.parts)

    options = CommonRequest(
        model=name,
        version=request.version,
        background=request.background,
        scale=basis.scale,
        target=basis.target,
    )
    resolved = resolve(service.cache, model, options, found.count)
    if (unit := resolved.engine.signature.units[basis.scale]) != basis.unit:
        message = f"It predicts in {unit}, and the cohort is in {basis.unit}. Try another `scale`."
        raise invalid_field("version", message, code="unlike_cohorts")
    recorded = {each.name for each in find_version(model, str(basis.version)).features}
    if lacking := [each.name for each in resolved.version.features if each.name not in recorded]:
        message = f"It takes features that the cohort's records lack: {', '.join(lacking[:20])}."
        raise invalid_field("version", message, code="features_not_recorded")

    spec = ExplainSpec.of(resolved, describe_request(resolved, caller, is_batch=True))
    spec.kind = "backtest"
    positions = [at for table in snapshot.tables(cohort) for at in table["position"].to_pylist()]
    chunks = read_rows(service.database, positions, resolved.engine.parser)
    return jobs.submit(service, caller, spec, resolved.engine, resolved.plan, chunks)


def settle(cohort: AnyCohort, model: RegisteredModel, caller: Caller, at: str = "") -> AnyCohort:
    """Check that the caller may ask for this cohort, and turn its version's alias to a number."""
    if cohort.protected:
        caller.require("audit")
    start, stop = period(cohort)
    if start > stop:
        raise invalid_field(f"{at}since", "This is after `until`.")
    names = {each.name for version in model.versions for each in version.backgrounds}
    if cohort.background not in (None, *names) and len(cohort.background or "") != 64:
        hint = did_you_mean(cohort.background, names)
        message = f"No version has a background {cohort.background!r}.{hint}"
        raise invalid_field(f"{at}background", message)
    if cohort.version is None:
        return cohort
    return cohort.model_copy(update={"version": str(find_version(model, cohort.version).version)})
