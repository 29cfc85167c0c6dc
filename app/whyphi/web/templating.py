"""The templates, and the words that they may use."""

import re
from datetime import UTC, datetime
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from whyphi.plots import wording
from whyphi.records.erasure import ERASURE_ACT
from whyphi.schemas.audit import Act
from whyphi.schemas.base import Cell
from whyphi.schemas.recourse import CAUTION
from whyphi.tables.spelling import spell

# The cause of the act that clears such a job's request. No person's record is erased by it.
_JOB_WITHOUT_ROWS = "a job that left no rows"
_NUMBER = re.compile(r"(?<![\w.])(-?[0-9][0-9.,]{0,24}(?:e[-+]?[0-9]{1,3})?)(?![\w.])")


def link(path: str, /, **query: object) -> str:
    given = {key: value for key, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def _moment(time: datetime | str) -> str:
    parsed = datetime.fromisoformat(time) if isinstance(time, str) else time
    return f"{parsed.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return wording.counted(round(seconds / length), unit)
    return wording.counted(max(round(seconds), 1), "second")


def _unbroken(text: str) -> Markup:
    """Text in which no number is split over two lines, as a long name beside it may be."""
    whole, parts = Markup('<span class="whole">{}</span>'), _NUMBER.split(text)
    return Markup().join(whole.format(part) if at % 2 else part for at, part in enumerate(parts))


def field_text(cell: Cell) -> str:
    return "" if cell is None else spell(cell)


def _act_title(act: Act) -> str:
    cause = act.details.get("cause") if act.action == ERASURE_ACT else None
    if cause == _JOB_WITHOUT_ROWS:
        return "Job ended before it recorded a row"
    title = re.sub("[._]", " ", act.action).capitalize()
    return f"{title} ({cause})" if cause else title


templates = Environment(
    loader=PackageLoader("whyphi.web"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals.update(wording=wording, link=link, caution=CAUTION)
templates.filters.update(
    moment=_moment,
    duration=_duration,
    number=wording.number,
    signed=wording.signed,
    estimate=wording.estimate,
    percent=wording.percent,
    cell=wording.cell,
    spell=spell,
    field_text=field_text,
    unbroken=_unbroken,
    act_title=_act_title,
    counted=wording.counted,
)
