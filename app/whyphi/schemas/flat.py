"""A batch's answer as a flat table, in which every line carries its labels."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import orjson

from whyphi.schemas.explanations import RowResult, SkippedLines

ROW_KEYS = tuple(RowResult.model_fields)
_RESULT_KEYS = (
    *("id", "decision_id", "subject_id", "target", "prediction", "probability", "base_value"),
    *("explainer", "exact", "evaluations", "seed", "converged", "derived_from"),
)
_DECISION_KEYS = (
    *("outcome", "cutoff", "decision_score", "decision_revision", "decided_at", "repeat_of"),
)
_NO_PAIR: dict[str, Any] = {"players": (None, None), "value": None, "sampling_error": None}


def by_column(results: Sequence[Mapping[str, Any]], players: Sequence[str]) -> dict[str, Any]:
    """A batch's results, as JSON data, in the form that `flatten` takes."""
    keys = (*ROW_KEYS, "error")
    columns = dict(zip(keys, _by_key(results, keys), strict=True))
    return columns | {"phi": _by_key(columns["phi"], players)}


def _by_key(rows: Sequence[Mapping[str, Any] | None], keys: Sequence[str]) -> list[Any]:
    if not any(rows):
        return [[None] * len(rows)] * len(keys)
    # Each row is visited once, since many rows don't fit in the processor's cache.
    cells = [*chain.from_iterable(map((row or {}).get, keys) for row in rows)]
    return [cells[place :: len(keys)] for place in range(len(keys))]


def flatten(
    labels: Mapping[str, Any],
    results: Mapping[str, Any],
    players: Sequence[str],
    n_pairs: int = 0,
) -> dict[str, Any]:
    """A column for each name of the flat table. `labels` are `BatchLabels`, as JSON data.

    `results` has a column for each of `ROW_KEYS` and `error`. Its `phi` has one for each player.
    """
    count = len(results["id"])
    columns = {key: results[key] for key in _RESULT_KEYS}
    errors = _by_key(results["sampling_error"], players)
    for key, numbers in (("phi", results["phi"]), ("sampling_error", errors)):
        columns |= {f"{key}_{name}": each for name, each in zip(players, numbers, strict=True)}
    for name, key, part in (
        ("reason_codes", "reasons", "code"),
        ("reasons", "reasons", "text"),
        ("warnings", "warnings", "message"),
    ):
        columns[name] = [
            " | ".join([entry[part] for entry in each]) if each else None for each in results[key]
        ]
    for name, part in (("error_code", "code"), ("error", "detail")):
        columns[name] = [error and error[part] for error in results["error"]]
    constants = label_cells(labels) | {"unanswered_rows": labels["unanswered_rows"]}
    columns |= {name: [value] * count for name, value in constants.items()}
    columns |= {key: results[key] for key in ("line", "structure")}
    # This can be long, so only the first row has it.
    columns["skipped_lines"] = [None] * count
    if count and (skipped := labels["skipped_lines"]):
        columns["skipped_lines"][0] = SkippedLines(**skipped).describe()
    columns |= {key: results[key] for key in _DECISION_KEYS}
    columns["tags"] = [as_json_text(tags) for tags in results["tags"]]
    ranked = [each and each["pairs"] for each in results["interactions"]] if n_pairs else []
    for rank in range(n_pairs):
        pairs, prefix = [each[rank] if each else _NO_PAIR for each in ranked], f"pair_{rank + 1}"
        for place, key in enumerate(("first", "second")):
            columns[f"{prefix}_{key}"] = [pair["players"][place] for pair in pairs]
        for key in ("value", "sampling_error"):
            columns[f"{prefix}_{key}"] = [pair[key] for pair in pairs]
    return columns


def label_cells(labels: Mapping[str, Any]) -> dict[str, Any]:
    """The cells that name the model, background and scale of a batch or a record."""
    model, background, output = labels["model"], labels["background"], labels["output"]
    return {
        "model": model["name"],
        "version": model["version"],
        "background": background["name"],
        "background_description": background["description"],
        "background_rows": background["rows"],
        "background_summary": background["summary"] and background["summary"]["method"],
        "scale": output["scale"],
        "unit": output["unit"],
    }


def as_json_text(tags: Mapping[str, str] | None) -> str | None:
    """A row's tags as JSON text. Rows may differ in their tags, so one column holds them all."""
    return orjson.dumps(tags).decode() if tags else None
