"""Summaries and comparisons of a model's decisions.

They show other people's values, so they are for keys that may read anyone's records. Protected
attributes are for those that may audit.
"""

from typing import TypeVar

from whyphi.cohorts.columns import period
from whyphi.cohorts.comparison import compare
from whyphi.cohorts.summary import summarise
from whyphi.registry.resolve import find_version
from whyphi.schemas.cohorts import (
    Cohort,
    CohortSummary,
    Comparison,
    ComparisonRequest,
    SummaryRequest,
)
from whyphi.schemas.errors import did_you_mean, invalid_field
from whyphi.schemas.keys import Caller
from whyphi.schemas.registry import RegisteredModel
from whyphi.service.core import Service, use_case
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
    return compare(snapshot.tables(baseline), snapshot.tables(current), groups)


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
