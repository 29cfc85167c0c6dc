"""Says where a page is in its list, and links to its neighbours."""

from typing import Annotated, NamedTuple

from pydantic import Field, StringConstraints

from whyphi.schemas.base import Request
from whyphi.web.templating import link
from whyphi.web.visits import Visit

_MOST_STEPS_BACK = 50


class _Position(Request):
    """A cursor only leads forward, so the address keeps the way back, as `offset_cursor` steps."""

    offset: int = Field(default=0, ge=0, lt=10**12)
    cursor: str = ""
    back: Annotated[str, StringConstraints(pattern=r"^([0-9]{1,12}_[0-9a-f-]* ?)*$")] = ""


class Pager(NamedTuple):
    offset: int
    shown: int
    total: int | None  # None if there are more, and they were not counted
    previous: str | None
    next: str | None


def pager(
    visit: Visit,
    path: str,
    filters: dict[str, str],
    shown: int,
    next_cursor: str | None,
    total: int | None,
) -> Pager:
    """For a list that is paged by cursor. The links keep `filters`."""
    here = visit.filled(_Position)
    steps, end = here.back.split(), here.offset + shown

    def to(offset: object, cursor: str, back: list[str]) -> str:
        position = {"offset": offset if cursor else "", "cursor": cursor, "back": " ".join(back)}
        return link(path, **filters | position)

    previous = following = None
    if here.cursor:
        offset, _, cursor = (steps[-1] if steps else "0_").partition("_")
        previous = to(offset, cursor, steps[:-1])
    if next_cursor:
        steps.append(f"{here.offset}_{here.cursor}")
        following = to(end, next_cursor, steps[-_MOST_STEPS_BACK:])
    return Pager(here.offset, shown, total if next_cursor else total or end, previous, following)
