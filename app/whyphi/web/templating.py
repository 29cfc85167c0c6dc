"""The templates, and the words that they may use."""

from datetime import UTC, datetime
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from whyphi.plots import wording
from whyphi.schemas.recourse import CAUTION
from whyphi.tables.spelling import spell


def link(path: str, **query: object) -> str:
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
    counted=wording.counted,
)
