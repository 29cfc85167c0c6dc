"""Finds out which inputs a model accepts, by calling it on rows that it may refuse."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from whyphi.models.model import Model
from whyphi.models.naming import background_places
from whyphi.models.source import Hints
from whyphi.models.verify.probes import Prober
from whyphi.schemas.errors import ModelRefused, RemoteFailure
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import as_table

Predict = Callable[[Rows], Floats]

_BLOCK_ROWS = 2048  # an encoder may widen each row by thousands of columns
_MAX_REFUSALS = 32
_ROWS_AS_GIVEN = 256
_MAX_TRIAL_CELLS = 1_000_000


def answers(predict: Predict, rows: Rows, width: int, max_refusals: int = _MAX_REFUSALS) -> Floats:
    """(n, width) outputs, NaN where the model raises. A refused block is halved, a few times."""
    count = len(rows.values)
    outputs = np.full((count, width), np.nan)
    blocks = deque(range(count)[at : at + _BLOCK_ROWS] for at in range(0, count, _BLOCK_ROWS))
    refusals = 0
    while blocks:
        block = blocks.popleft()
        answer = attempt(predict, Rows(rows.values[block.start : block.stop].copy(), rows.unseen))
        if answer is not None and answer.shape == (len(block), width):
            outputs[block.start : block.stop] = answer
        elif len(block) > 1 and (refusals := refusals + 1) <= max_refusals:
            blocks += block[: len(block) // 2], block[len(block) // 2 :]
    return outputs


def as_accepted(predict: Predict, prober: Prober) -> tuple[Feature, ...]:
    """The features, with `accepts_missing` and `accepts_unknown` false where the model fails."""
    features = prober.features
    missing = np.array([feature.accepts_missing for feature in features])
    unknown = np.array([feature.accepts_unknown for feature in features])
    is_category = np.array([feature.type == "category" for feature in features])
    bases = _bases(predict, prober, is_category)
    if bases is None:  # the model fails whatever is missing, which is for the caller to report
        return tuple(features)
    missing &= ~_refused(predict, bases, missing, np.nan)
    unknown &= ~_refused(predict, bases, unknown & is_category, prober.unseen_code)
    return tuple(
        feature.model_copy(update={"accepts_missing": bool(one), "accepts_unknown": bool(other)})
        for feature, one, other in zip(features, missing, unknown, strict=True)
    )


def check_as_given(model: Model, hints: Hints, predict_given: Callable[[Any], Floats]) -> None:
    """A user's code must answer the rows that we rebuild as it answers the user's own table."""
    table, features = hints.background, model.signature.features
    places = background_places([feature.name for feature in features], hints)
    if table is None or table.original is None or hints.facts.dtypes or len(places) < len(features):
        return
    try:
        given = table.as_given(list(places.values()), _ROWS_AS_GIVEN)
        rows = RowParser(features).parse_whole(as_table(given))
        if table.container == "series":
            given = given.iloc[:, 0]
        expected = predict_given(given)
    except Exception:  # the table isn't in the form that the model takes, so it shows nothing
        return
    actual = model.scorers[model.signature.default_scale].predict(rows)
    if not np.abs(actual - expected).max() <= 1e-5 * np.abs(actual).max():
        raise ModelRefused(
            "The model answers the background itself differently from the same values read back, "
            "so it depends on something that a row doesn't carry, such as None for NaN, null for "
            "NaN or the Python type of a cell. Give the background's columns plain dtypes."
        )


def _bases(predict: Predict, prober: Prober, is_category: Flags) -> Rows | None:
    """Rows that the model takes: two of the background's, as they are or with their gaps filled."""
    first = prober.background[:2]
    is_gap = np.isnan(first) | (is_category & (first < 0))
    filled = np.where(is_gap, np.where(is_category, 0.0, prober.high), first)
    return next((each for each in map(prober.rows, (first, filled)) if _takes(predict, each)), None)


def _takes(predict: Predict, rows: Rows) -> bool:
    answer = attempt(predict, rows)
    return answer is not None and bool(np.isfinite(answer).all())


def _refused(predict: Predict, bases: Rows, candidates: Flags, value: float) -> Flags:
    """Which of the candidate features make the model raise, or give NaN, when set to `value`."""

    def is_taken(positions: Flags) -> bool:
        return _takes(predict, Rows(np.where(positions, value, bases.values), bases.unseen))

    refused = np.zeros_like(candidates)
    if not candidates.any() or is_taken(candidates):
        return refused
    # Past a thousand features, neighbours share a trial, or the time would grow as their square.
    trials = min(int(candidates.sum()), max(1, _MAX_TRIAL_CELLS // len(candidates)))
    for group in np.array_split(np.flatnonzero(candidates), trials):
        positions = np.zeros_like(candidates)
        positions[group] = True
        refused[group] = not is_taken(positions)
    return refused


def attempt(predict: Predict, rows: Rows) -> Floats | None:
    """The outputs, or None if the model raises."""
    try:
        return predict(rows)
    except (MemoryError, RemoteFailure):  # these say nothing about the rows
        raise
    except Exception:  # each library refuses in its own way
        return None
