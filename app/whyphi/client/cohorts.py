"""Questions about many decisions."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal, TypedDict, Unpack

from whyphi.client.exchange import route
from whyphi.client.options import given
from whyphi.client.session import Session, json_call
from whyphi.client.steps import Steps, operation
from whyphi.schemas.base import Label, Scale
from whyphi.schemas.cohorts import Backtest, CohortSummary, Comparison


class CohortOptions(TypedDict, total=False):
    since: datetime | str | None
    until: datetime | str | None
    version: int | str | None
    outcome: Literal["adverse", "favourable"] | None
    tags: Mapping[str, str] | None
    protected: Mapping[str, str] | None
    reason: str | None
    warning: str | None
    batch: str | None
    background: str | None
    scale: Scale | None
    target: Label | None


class Cohorts(Session):
    @operation
    def summary(
        self,
        model: str,
        *,
        by: str | None = None,
        reference: str | None = None,
        **cohort: Unpack[CohortOptions],
    ) -> Steps[CohortSummary]:
        """Exact counts and means of the decisions that meet every condition.

        `by` is `hour`, `day`, `outcome`, `version`, `tags.NAME` or `protected.NAME`.
        """
        content = given({**cohort, "by": by, "reference": reference})
        call = json_call("POST", route("models", model, "summary"), content, repeatable=True)
        return self._ask(call, CohortSummary)

    @operation
    def compare(
        self, model: str, baseline: CohortOptions, current: CohortOptions
    ) -> Steps[Comparison]:
        """What moved between two cohorts. Each is a dict of the conditions that `summary` takes."""
        content = {"baseline": given(baseline), "current": given(current)}
        call = json_call("POST", route("models", model, "compare"), content, repeatable=True)
        return self._ask(call, Comparison)

    @operation
    def backtest(
        self,
        model: str,
        version: int | str,
        cohort: CohortOptions | None = None,
        *,
        background: str | None = None,
    ) -> Steps[Backtest]:
        """Rerun a cohort on another version, and wait to see who flips. It issues no decisions."""
        content = given(
            {"cohort": given(cohort or {}), "version": version, "background": background}
        )
        return self._ask(json_call("POST", route("models", model, "backtest"), content), Backtest)
