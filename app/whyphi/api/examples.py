"""The examples in the OpenAPI document. A test checks each against its schema."""

from typing import Any

from pydantic import BaseModel

from whyphi.schemas.audit import ErasureRequest, ExportRequest, HoldRequest
from whyphi.schemas.errors import Problem
from whyphi.schemas.explanations import BatchRequest, ExplainRequest, Explanation
from whyphi.schemas.keys import KeyRequest
from whyphi.schemas.registry import AliasRequest, RetentionRequest
from whyphi.schemas.specs import BackgroundSpec, ModelSpec, ReasonCatalogue

_ROW = {"income": 38000, "debt": 12500, "home": "rent"}
_BACKGROUND = {"name": "default", "description": "Applicants from January to June"}
_CODES = {
    "income": {"code": "R01", "text": "Income is low for the amount"},
    "debt": {"code": "R02", "text": "Existing debt is high"},
    "home": {"code": "R03", "text": "Type of residence"},
}
_TYPO = "The model has no such feature. Did you mean 'income'?"

EXAMPLES: dict[type[BaseModel], dict[str, Any]] = {
    ModelSpec: {"name": "loans", "background": _BACKGROUND},
    BackgroundSpec: {"name": "near-cutoff", "description": "Applicants who just passed"},
    ReasonCatalogue: {"adverse_class": "default", "codes": _CODES},
    AliasRequest: {"version": 1},
    RetentionRequest: {"days": 800},
    KeyRequest: {"name": "checkout", "role": "explainer", "models": ["loans"]},
    HoldRequest: {"reason": "Complaint 41", "subject_id": "customer-7"},
    ErasureRequest: {"subject_id": "customer-7"},
    ExportRequest: {"decision_id": "application-1042"},
    ExplainRequest: {
        "model": "loans",
        "row": _ROW,
        "reasons": 1,
        "decision_id": "application-1042",
    },
    BatchRequest: {"model": "loans", "rows": [_ROW, [91000, None, "own"]]},
    Explanation: {
        "id": "01a2f4c0-7b10-7c3e-9d41-5be2a7000001",
        "created_at": "2027-01-02T09:00:00.000Z",
        "model": {"name": "loans", "version": 1, "sha256": "9f2c" * 16},
        "background": {**_BACKGROUND, "rows": 500, "summary": None, "sha256": "41d7" * 16},
        "output": {"scale": "raw", "unit": "log-odds", "target": "default"},
        "explainer": {
            "type": "tree",
            "exact": True,
            "evaluations": 0,
            "seed": None,
            "converged": True,
        },
        "prediction": 0.5,
        "probability": 0.6225,
        "base_value": -1.5,
        "values": _ROW,
        "phi": {"income": 1.25, "debt": 1.0, "home": -0.25},
        "sampling_error": None,
        "additivity_error": 0.0,
        "reasons": [{**_CODES["income"], "players": ["income"], "phi": 1.25, "certain": True}],
        "warnings": [],
        "catalogue_revision": 1,
        "decision_id": "application-1042",
        "subject_id": None,
        "derived_from": None,
    },
    Problem: {
        "title": "Unprocessable Entity",
        "status": 422,
        "code": "unknown_feature",
        "detail": f"incme: {_TYPO}",
        "errors": [{"field": "incme", "message": _TYPO}],
    },
}
