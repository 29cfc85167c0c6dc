"""A model's live traffic: the timeline, what moved between two periods, and the records."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from whyphi.cohorts.columns import as_text
from whyphi.cohorts.timeline import Bar, Timeline
from whyphi.plots import wording
from whyphi.schemas.cohorts import Cohort, PlayerChange
from whyphi.schemas.errors import invalid_field
from whyphi.schemas.explanations import OutputLabel
from whyphi.service import charts
from whyphi.service.records import traffic
from whyphi.service.records.traffic import PeriodChoice, RowChoice
from whyphi.web.paging import Pager
from whyphi.web.templating import link
from whyphi.web.visits import Pages, Response, Visit, chart_response

pages = Pages()

_TRAFFIC = "/console/traffic/{name}"
_NOTABLE_RISE = 0.02  # in the share of rows that have one value


class Strip(NamedTuple):
    """One line of the timeline. A bar's mark has its top and its height, out of 100, and a text."""

    title: str
    extent: str
    marks: list[tuple[float, float, str] | None]


async def _period_form(visit: Visit) -> Response:
    return await visit.page("traffic.html", name=visit.part("name"), traffic=None)


@pages.get(_TRAFFIC, "investigate", form=_period_form)
async def show_traffic(visit: Visit) -> Response:
    """The model's page loads this into itself."""
    name, choice = visit.part("name"), visit.filled(PeriodChoice)
    cohort = _cohort(visit).model_copy(update={"since": None, "until": None})
    found = await traffic.view_traffic(*visit.context, name, cohort, choice)
    return await visit.page(
        "traffic.html",
        name=name,
        traffic=found,
        strips=_strips(found.timeline) if found else [],
        query_of=_query_of,
        rows_behind=_rows_behind,
        field_time=_field_time,
    )


@pages.get(f"{_TRAFFIC}/records", "investigate")
async def list_decisions(visit: Visit) -> Response:
    name, cohort, choice = visit.part("name"), _cohort(visit), visit.filled(RowChoice)
    records, total = await traffic.list_decisions(*visit.context, name, cohort, choice)
    offset = (choice.page - 1) * traffic.RECORDS_PER_PAGE

    def to(page: int) -> str | None:
        exists = 1 <= page <= traffic.MOST_PAGES and (page - 1) * traffic.RECORDS_PER_PAGE < total
        return link("", **visit.fields | {"page": page}) if exists else None

    return await visit.page(
        "traffic_records.html",
        name=name,
        cohort=cohort,
        choice=choice,
        records=records,
        pager=Pager(offset, len(records), total, to(choice.page - 1), to(choice.page + 1)),
    )


@pages.get(f"{_TRAFFIC}/bars.svg", "investigate")
async def show_live_bars(visit: Visit) -> Response:
    live = await _overview(visit)
    return chart_response(await charts.live_bars(visit.service, live, narrow=visit.is_narrow))


@pages.get(f"{_TRAFFIC}/dependence.svg", "investigate")
async def show_live_dependence(visit: Visit) -> Response:
    live, feature = await _overview(visit), visit.fields.get("feature", "")
    return chart_response(
        await charts.live_dependence(visit.service, live, feature, narrow=visit.is_narrow)
    )


async def _overview(visit: Visit) -> traffic.LiveOverview:
    return await traffic.live_overview(*visit.context, visit.part("name"), _cohort(visit))


def _cohort(visit: Visit) -> Cohort:
    for key in {"version", "tag"} & visit.fields.keys():  # typed or pasted, unlike the rest
        visit.fields[key] = visit.fields[key].strip()
    cohort = visit.filled(Cohort)
    if not (tag := visit.fields.get("tag")):
        return cohort
    name, colon, value = tag.partition(":")
    if not colon:
        raise invalid_field("tag", "Write it as name:value.")
    return cohort.model_copy(update={"tags": {name: value}})


def _query_of(cohort: Cohort) -> dict[str, str]:
    """The fields from which `_cohort` makes this one."""
    query = cohort.model_dump(mode="json", exclude_defaults=True, exclude={"tags"})
    for tag in cohort.tags.items():  # there is at most one
        query["tag"] = ":".join(tag)
    return query


def _field_time(moment: datetime) -> str:
    return moment.replace(tzinfo=None).isoformat(timespec="seconds" if moment.second else "minutes")


def _rows_behind(change: PlayerChange) -> dict[str, str]:
    """The `RowChoice` of the decisions that show a finding."""
    query = {"player": change.player, "order": "highest" if change.change >= 0 else "lowest"}
    for each in change.features:
        if each.description is None:
            continue
        old, new = each.baseline, each.current
        if new.missing_rate - old.missing_rate > _NOTABLE_RISE:
            return query | {"feature": each.feature}
        for label, share in each.new_categories.items():
            if share > _NOTABLE_RISE:
                return query | {"feature": each.feature, "value": label}
        if new.commonest_rate - old.commonest_rate > 10 * _NOTABLE_RISE:
            return query | {"feature": each.feature, "value": as_text(new.commonest)}
    return query


def _strips(timeline: Timeline) -> list[Strip]:
    def strip(
        title: str,
        value_of: Callable[[Bar], float | None],
        spell: Callable[[float], str],
        *,
        is_dash: bool = False,
    ) -> Strip:
        values = [value_of(bar) if bar.count else None for bar in timeline.bars]
        known = [value for value in values if value is not None]
        if not known:
            return Strip(title, "not known", [None] * len(values))
        # A score has no natural zero, so it is a dash within its range, and not a column.
        low, high = min(known) if is_dash else 0.0, max(known)
        least = 10 if is_dash else 1.5  # so that 0 is told from no decision
        marks: list[tuple[float, float, str] | None] = [None] * len(values)
        for place, value in enumerate(values):
            if value is not None:
                height = round(least + (100 - least) * (value - low) / (high - low or 1), 1)
                marks[place] = round(100 - height, 1), least if is_dash else height, spell(value)
        # Not "3 to 5", which would be read as a rise.
        lowest, highest = spell(min(known)), spell(high)
        extent = lowest if lowest == highest else f"low {lowest}, high {highest}"
        return Strip(title, extent, marks)

    basis = timeline.basis
    score = wording.quantity(OutputLabel(scale=basis.scale, unit=basis.unit, target=basis.target))
    return [
        strip("Decisions", lambda bar: bar.count, "{:,}".format),
        strip("Adverse rate", lambda bar: bar.adverse_rate, wording.percent),
        strip(f"Mean {score}", lambda bar: bar.score, wording.number, is_dash=True),
        strip("Warnings per 100", lambda bar: bar.warning_rate, lambda x: f"{100 * x:.1f}"),
    ]
