"""Dates and durations. They travel as text, and get their dtype just before a model reads them."""

import re
from collections.abc import Iterable
from typing import Any

from whyphi.schemas.errors import invalid_field
from whyphi.schemas.signature import Feature
from whyphi.tables.spelling import quote

_DATE = r"(\d{4}[-/]\d\d[-/]\d\d|\d{8})"
_TIME = r"[ T]\d\d:\d\d(:\d\d(\.\d+)?)?"
_ZONE = r" ?(Z|[+-]\d\d(:?\d\d)?)"
# As pandas and Python print one, or in ISO 8601 without months and years, which have no one length.
_DURATION = (
    r"-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)?|\d+:\d\d:\d\d(\.\d+)?"
    r"|-?P(?=.)(\d+W)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?"
)
# For each kind: what it takes, and how an error describes that.
_SPELLINGS = {
    "datetime64": (f"{_DATE}({_TIME})?", "a time without a zone, like 2027-01-31T09:30"),
    "zoned": (_DATE + _TIME + _ZONE, "a time with its offset, like 2027-01-31T09:30+01:00"),
    "date": (rf"{_DATE}([ T]00:00(:00(\.0+)?)?)?", "a date, like 2027-01-31"),
    "timedelta64": (_DURATION, "a duration, like P3DT12H or 3 days 12:00:00"),
}


def is_temporal(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("date", "timedelta64"))


def kind_spelt(texts: Iterable[str]) -> str | None:
    """What all these texts are: "datetime64", "zoned" or "timedelta64". None if it is none."""
    texts = [text.strip() for text in texts]
    for kind, (pattern, _) in _SPELLINGS.items():
        if texts and all(re.fullmatch(pattern, text) for text in texts):
            return kind
    return None


def misspelling(label: object, dtype: str) -> str | None:
    """A sentence on why a feature of this dtype can't take the label, or None if it can."""
    pattern, example = _SPELLINGS["zoned" if "," in dtype else dtype.partition("[")[0]]
    if re.fullmatch(pattern, str(label).strip()):
        return None
    return f"Expected {example}, not {quote(label)}."


def cast_times(column: Any, feature: Feature) -> Any:
    """A Series of labels in the feature's dtype. Each distinct label is converted once."""
    import pandas as pd

    dtype = feature.dtype or ""
    codes, labels = pd.Series(column, dtype=object).factorize()
    for label in labels:
        if message := misspelling(label, dtype):
            raise invalid_field(feature.name, message, code="invalid_value")
    # A gap has the code -1, which reads the last entry.
    texts = pd.Series([*(label.strip() for label in labels), None], dtype=object)
    if dtype.startswith("timedelta64"):
        times: Any = pd.to_timedelta(texts)
    else:
        times = pd.to_datetime(texts, format="ISO8601", utc="," in dtype)
    if dtype == "date":
        times = pd.Series([None if pd.isna(each) else each.date() for each in times], dtype=object)
    else:
        times = times.astype(dtype)
    return times.take(codes).reset_index(drop=True)
