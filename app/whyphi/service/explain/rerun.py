"""Builds requests that run a record again, as it was or changed. Their answers are derived."""

from typing import Any

from whyphi.explain.methods import EXACT_METHODS
from whyphi.registry.resolve import find_live_version
from whyphi.schemas.explanations import CommonRequest
from whyphi.service.records.views import RecordView

_EFFORT_KEYS = ("explainer", "max_evaluations", "tolerance", "seed")


def same_request(view: RecordView) -> dict[str, Any]:
    """An `ExplainRequest` in which no alias or default can have moved since."""
    record = view.explanation()
    asked = {
        key: value for key, value in record.request.items() if key in CommonRequest.model_fields
    }
    request = {
        **asked,
        "version": record.model.version,
        "background": record.background.name or asked["background"],
        "scale": record.output.scale,
        "target": record.output.target,
        "row": record.values,
        "derived_from": record.id,
    }
    return {key: value for key, value in request.items() if value is not None}


def exact_request(view: RecordView) -> dict[str, Any]:
    available = view.version.explainers[view.explanation().output.scale].available
    method = next((method for method in EXACT_METHODS if method in available), "exact")
    return {**_with_default_effort(view), "explainer": method}


def request_against(view: RecordView, version: str, background: str) -> dict[str, Any]:
    """Features that the other version has dropped are left out of the row."""
    request = _with_default_effort(view)
    taken = {feature.name for feature in find_live_version(view.model, version).features}
    row = {name: value for name, value in request["row"].items() if name in taken}
    return {**request, "version": version, "background": background, "row": row}


def _with_default_effort(view: RecordView) -> dict[str, Any]:
    return {key: value for key, value in same_request(view).items() if key not in _EFFORT_KEYS}
