"""Puts an error in the words of the form that caused it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from whyphi.schemas.errors import FieldError, WhyphiError

_TIME = "Give a date and a time, from 1970 on."
# The label of each field, and what to say in place of the schema's own message.
_FIELDS: dict[str, tuple[str, str | None]] = {
    "decision_id": ("Decision id", None),
    "subject_id": ("Subject id", None),
    "record_id": ("Record id", "Give the whole id, as the record's page shows it."),
    "since": ("From", _TIME),
    "until": ("Before", _TIME),
    "baseline_since": ("Baseline from", _TIME),
    "baseline_until": ("Baseline before", _TIME),
    "model": ("Model", "Choose one from the list."),
    "version": ("Version", "Give a version's number, or an alias."),
    "tag": ("Tag", "Write it as name:value."),
    "checkpoint": ("Earlier checkpoint", None),
    "after": ("Start after this checkpoint", None),
    "scale": ("Scale", None),
    "target": ("Class", None),
}


class Refusal(NamedTuple):
    action: str  # the name of the handler that refused, which tells a page's forms apart
    status: int
    messages: list[str]
    fields: set[str]  # the names of the inputs, or of the row's features, that are at fault


def refusal_of(error: WhyphiError, action: str, sent: Collection[str]) -> Refusal:
    """`sent` has the names of the form's inputs."""
    messages = [_worded(each, sent) for each in error.errors] or [error.detail]
    fields = {_name(each, sent) for each in error.errors}
    return Refusal(action, error.status, [_with_labels(each) for each in messages], fields)


def _name(error: FieldError, sent: Collection[str]) -> str:
    first = error.field.partition(".")[0]
    return first if first in sent else error.field


def _worded(error: FieldError, sent: Collection[str]) -> str:
    if error.field in ("body", "row"):
        return error.message
    name = _name(error, sent)
    if name not in sent or name not in _FIELDS:  # a feature may be named as a field is
        return f"{name}: {error.message}"
    label, advice = _FIELDS[name]
    is_technical = error.message.startswith(("Input should", "String should"))
    return f"{label}: {advice if advice and is_technical else error.message}"


def _with_labels(message: str) -> str:
    return re.sub(f"`({'|'.join(_FIELDS)})`", lambda key: f"“{_FIELDS[key[1]][0]}”", message)
