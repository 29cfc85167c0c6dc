"""Asks a model about rows that it may refuse."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from whyphi.models.verify.probes import Prober
from whyphi.schemas.errors import RemoteFailure
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.rows import Rows

Predict = Callable[[Rows], Floats]

_BLOCK_ROWS = 2048  # an encoder may widen each row by thousands of columns
_MAX_REFUSALS = 32
_MAX_TRIAL_CELLS = 1_000_000


class _Silence:
    """Warning filters belong to the process, so threads that overlap share one change to them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._filters = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._filters.enter_context(warnings.catch_warnings(action="ignore"))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._filters.close()


_SILENCE = _Silence()


@contextmanager
def quietly() -> Iterator[None]:
    """Probes are odd on purpose, and what libraries say about them means nothing to a user."""
    with _SILENCE, np.errstate(all="ignore"):
        yield


def answers(predict: Predict, rows: Rows, width: int) -> Floats:
    """(n, width) outputs, NaN where the model raises. A refused block is halved, a few times."""
    count = len(rows.values)
    outputs = np.full((count, width), np.nan)
    blocks = deque(range(count)[at : at + _BLOCK_ROWS] for at in range(0, count, _BLOCK_ROWS))
    refusals = 0
    while blocks:
        block = blocks.popleft()
        answer = _attempt(predict, Rows(rows.values[block], rows.unseen))
        if answer is not None and answer.shape == (len(block), width):
            outputs[block] = answer
        elif len(block) > 1 and (refusals := refusals + 1) <= _MAX_REFUSALS:
            blocks += block[: len(block) // 2], block[len(block) // 2 :]
    return outputs


def as_accepted(predict: Predict, prober: Prober) -> tuple[Feature, ...]:
    """The features, with `accepts_missing` and `accepts_unknown` false where the model balks."""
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


def _bases(predict: Predict, prober: Prober, is_category: Flags) -> Rows | None:
    """Rows that the model takes: two of the background's, as they are or with their gaps filled."""
    first = prober.background[:2]
    is_gap = np.isnan(first) | (is_category & (first < 0))
    filled = np.where(is_gap, np.where(is_category, 0.0, prober.high), first)
    return next((each for each in map(prober.rows, (first, filled)) if _takes(predict, each)), None)


def _takes(predict: Predict, rows: Rows) -> bool:
    answer = _attempt(predict, rows)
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


def _attempt(predict: Predict, rows: Rows) -> Floats | None:
    try:
        return predict(rows)
    except (MemoryError, RemoteFailure):  # these say nothing about the rows
        raise
    except Exception:  # each library refuses in its own way
        return None
