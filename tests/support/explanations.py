"""Explanations written by hand, for what only shows them."""

from whyphi.schemas.explanations import Explanation


def explanation(phi, *, base_value=-1.0, values=None, sampling_error=None, **changes):
    return Explanation.model_validate(
        {
            "id": "019b0000-0000-7000-8000-000000000001",
            "created_at": "2027-01-02T09:00:00Z",
            "model": {"name": "credit", "version": 3, "sha256": "a" * 64},
            "background": {
                "name": "default",
                "description": "All applicants of 2026",
                "rows": 1000,
                "summary": None,
                "sha256": "b" * 64,
            },
            "output": {"scale": "raw", "unit": "log-odds", "target": "bad"},
            "explainer": {
                "type": "kernel" if sampling_error else "tree",
                "exact": not sampling_error,
                "evaluations": 50_000 if sampling_error else 0,
                "seed": None,
                "converged": True,
            },
            "prediction": base_value + sum(phi.values()),
            "base_value": base_value,
            "values": values or dict.fromkeys(phi, 1.5),
            "phi": phi,
            "sampling_error": sampling_error,
            "additivity_error": 0.0,
            "warnings": [],
            **dict.fromkeys(("probability", "reasons", "catalogue_revision")),
            **dict.fromkeys(("decision_id", "subject_id", "derived_from")),
            **changes,
        }
    )
