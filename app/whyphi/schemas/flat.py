"""A batch's answer as a flat table, in which every line carries its labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from whyphi.schemas.explanations import SkippedLines

_RESULT_KEYS = (
    *("id", "decision_id", "subject_id", "target", "prediction", "probability", "base_value"),
    *("explainer", "exact", "evaluations", "seed", "converged", "derived_from"),
)
_DECISION_KEYS = (
    *("outcome", "cutoff", "decision_score", "decision_revision", "decided_at", "repeat_of"),
)
_NO_PAIR: dict[str, Any] = {"players": (None, None), "value": None, "sampling_error": None}


def flatten(
    labels: Mapping[str, Any],
    results: Sequence[Mapping[str, Any]],
    players: Sequence[str],
    n_pairs: int = 0,
) -> dict[str, list[Any]]:
    """`labels` and `results` are `BatchLabels` and its results, as JSON data."""
    columns = {key: [result.get(key) for result in results] for key in _RESULT_KEYS}
    for key in ("phi", "sampling_error"):
        by_row = [result.get(key) or {} for result in results]
        for player in players:
            columns[f"{key}_{player}"] = [numbers.get(player) for numbers in by_row]
    for name, key, part in (
        ("reason_codes", "reasons", "code"),
        ("reasons", "reasons", "text"),
        ("warnings", "warnings", "message"),
    ):
        columns[name] = [
            " | ".join(entry[part] for entry in result.get(key) or ()) or None for result in results
        ]
    for name, part in (("error_code", "code"), ("error", "detail")):
        columns[name] = [result.get("error", {}).get(part) for result in results]
    summary = labels["background"]["summary"]
    constants = {
        "model": labels["model"]["name"],
        "version": labels["model"]["version"],
        "background": labels["background"]["name"],
        "background_description": labels["background"]["description"],
        "background_rows": labels["background"]["rows"],
        "background_summary": summary and summary["method"],
        "scale": labels["output"]["scale"],
        "unit": labels["output"]["unit"],
        "unanswered_rows": labels["unanswered_rows"],
    }
    columns |= {name: [value] * len(results) for name, value in constants.items()}
    columns["line"] = [result.get("line") for result in results]
    columns["structure"] = [result.get("structure") for result in results]
    # This can be long, so only the first row has it.
    columns["skipped_lines"] = [None] * len(results)
    if results and (skipped := labels["skipped_lines"]):
        columns["skipped_lines"][0] = SkippedLines(**skipped).describe()
    columns |= {key: [result.get(key) for result in results] for key in _DECISION_KEYS}
    columns["tags"] = [as_json_text(result.get("tags")) for result in results]
    ranked = [(result.get("interactions") or {}).get("pairs") for result in results if n_pairs]
    for rank in range(n_pairs):
        pairs, prefix = [each[rank] if each else _NO_PAIR for each in ranked], f"pair_{rank + 1}"
        for place, key in enumerate(("first", "second")):
            columns[f"{prefix}_{key}"] = [pair["players"][place] for pair in pairs]
        for key in ("value", "sampling_error"):
            columns[f"{prefix}_{key}"] = [pair[key] for pair in pairs]
    return columns


def as_json_text(tags: Mapping[str, str] | None) -> str | None:
    """A row's tags as JSON text. Rows may differ in their tags, so one column holds them all."""
    return orjson.dumps(tags).decode() if tags else None
