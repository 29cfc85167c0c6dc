"""A model that another server runs: KServe, MLServer, MLflow, Triton or TF Serving."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyphi.models.adapters import function
from whyphi.models.adapters.objectives import per_target
from whyphi.models.building import sample_of
from whyphi.models.encoders import unchanged
from whyphi.models.fitted_dtypes import with_text_codes
from whyphi.models.model import BlackBox, Scorer
from whyphi.models.policy import ModelPolicy
from whyphi.models.runtimes.remote.connection import Connection, Rejected
from whyphi.models.runtimes.remote.protocols import PROTOCOLS, Cells, Remote
from whyphi.models.source import Hints
from whyphi.models.verify.comparison import disagrees
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused, RemoteFailure, WhyphiError
from whyphi.schemas.signature import Signature
from whyphi.schemas.specs import RemoteSpec
from whyphi.shapley.arrays import Floats
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows, to_cells
from whyphi.tables.table import Table

_REASON = "The model runs on another server, so it can only be called."
_MOST_ROWS, _MOST_CELLS = 2000, 100_000  # in one request, unless the server takes fewer
_WITNESSES = 32  # probe rows that go along with each request
_MOST_LABELS = 20
_LABELS = (
    "The model server returns class labels, and a label has no Shapley values. Serve "
    "probabilities (in MLflow, log the model with `pyfunc_predict_fn='predict_proba'`), and list "
    "the `classes` in the spec."
)


def connect(spec: RemoteSpec, policy: ModelPolicy) -> Remote:
    """Checks the URL against the policy. Nothing is sent until the model is asked."""
    return PROTOCOLS[spec.protocol](spec, Connection(spec, policy))


def examine(remote: Remote, background: Table, hints: Hints) -> tuple[Remote, Signature, Rows]:
    """Find the first way of calling the model that its server takes, and check its answers.

    Returns the model with that way in its spec, its signature, and the rows it was checked on.
    """
    refusals: dict[str, str] = {}
    for variant in remote.variants(_signature(remote, hints)):
        typed = with_text_codes(hints, partial(_signature, variant), partial(predict, variant))
        signature = _signature(variant, typed)
        rows = sample_of(background, signature)
        try:
            _check(variant, signature, rows)
        except Rejected as error:
            spec = variant.spec.model_dump(include={"layout", "output"}, exclude_none=True)
            way = " and ".join(f"`{key}` {value}" for key, value in spec.items())
            refusal = f"{error.detail} It said: {error.said}" if error.said else error.detail
            refusals.setdefault(refusal, way)
        else:
            return variant, signature, rows
    if len(refusals) == 1:
        raise ModelRefused(*refusals)
    raise ModelRefused("\n".join(f"With {way}: {refusal}" for refusal, way in refusals.items()))


def _signature(fitted: Any, hints: Hints) -> Signature:
    """With `classes` the server gives their probabilities, and without them one number."""
    draft = function.signature(fitted, hints)
    features = list(draft.features)
    if hints.background is not None:
        # Whole numbers are sent as integers, even where the file shows no dtype or has gaps.
        values = RowParser(features).parse_whole(hints.background).values
        for place in np.flatnonzero(~(np.nan_to_num(values) % 1).any(axis=0)).tolist():
            feature = features[place]
            has_dtype = feature.dtype is not None or feature.name in hints.facts.dtypes
            if feature.type == "number" and not has_dtype:
                features[place] = feature.model_copy(update={"dtype": "Int64"})
    # A server's arithmetic is unknown, and may vary with the size of the batch.
    return draft.model_copy(update={"features": tuple(features), "precision": "float32"})


def predict(fitted: Remote, signature: Signature, rows: Rows) -> Floats:
    blocks = _blocks(rows, signature, _block_size(signature))
    return np.vstack([_outputs(fitted, signature, cells) for cells in blocks])


def _check(fitted: Remote, signature: Signature, rows: Rows) -> None:
    """Refuses a model that returns labels, or whose answer to a row is not always the same."""
    cells = next(_blocks(rows, signature, _block_size(signature)))
    answer = _ask(fitted, signature, cells)
    _check_meaning(answer, signature)
    first = _outputs_from(answer, signature)
    # In another order and alone, which shows a model that depends on the rest of its batch.
    again = [_outputs(fitted, signature, each) for each in (cells[::-1], cells[:1], cells[:1])]
    expected = np.vstack([first[::-1], first[:1], first[:1]])
    if disagrees(np.vstack(again), expected, signature).any():
        raise ModelRefused(
            "The model server answers the same row differently from one call to the next, so the "
            "model has no Shapley values. Turn off its randomness and any split of traffic."
        )


def scorers(
    fitted: Remote, signature: Signature, probe_rows: Rows, expected: Floats
) -> dict[Scale, Scorer]:
    """For each scale, a scorer that calls the remote model and checks that it hasn't changed.

    `expected` (probes, targets) is what `predict` gave at registration, NaN where it raised.

    Some probes go in every request, so whichever replica answers it must answer them too.
    """
    is_answered = np.isfinite(expected).all(axis=1)
    probes = to_cells(Rows(probe_rows.values[is_answered], probe_rows.unseen), signature.features)
    expected = expected[is_answered]
    typical = np.median(np.abs(expected), axis=0, keepdims=True)
    size = _request_size(fitted, signature)
    n_witnesses = min(len(probes), _WITNESSES, ceil(size / 4))
    n_turns, turns = ceil(len(probes) / n_witnesses), count()

    def witnessed(cells: Cells) -> Floats:
        chosen = np.arange(next(turns) % n_turns, len(probes), n_turns)
        outputs = _outputs(fitted, signature, cells + [probes[at] for at in chosen])
        actual = expected.copy()
        actual[chosen] = outputs[len(cells) :]
        if disagrees(actual, expected, signature, typical).any():
            raise RemoteFailure(
                "The model server no longer answers as it did when this version was registered. "
                "Restore that model, or register the new one as a new version.",
                code="remote_model_changed",
            )
        return outputs[: len(cells)]

    def scores(rows: Rows) -> Floats:
        # Where a request holds only one row, its probe follows in a request of its own.
        blocks = _blocks(rows, signature, max(size - n_witnesses, 1))
        return np.vstack([expected[:0], *map(witnessed, blocks)])

    head = BlackBox(scores, _REASON, is_remote=True)
    return {signature.default_scale: Scorer(unchanged(len(signature.features)), head)}


def _block_size(signature: Signature) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // max(len(signature.features), len(signature.targets)))


def _request_size(fitted: Remote, signature: Signature) -> int:
    return min(_block_size(signature), fitted.max_batch_size or _MOST_ROWS)


def _blocks(rows: Rows, signature: Signature, size: int) -> Iterator[Cells]:
    for start in range(0, len(rows.values), size):
        yield to_cells(Rows(rows.values[start : start + size], rows.unseen), signature.features)


def _ask(fitted: Remote, signature: Signature, cells: Cells) -> NDArray[Any]:
    """(n, outputs), of whatever type the server sent, in as many requests as it needs."""
    size, answers = _request_size(fitted, signature), []
    try:
        for start in range(0, len(cells), size):
            sent = cells[start : start + size]
            answer = np.asarray(fitted.outputs(sent, signature))
            if answer.ndim not in (1, 2) or len(answer) != len(sent) or not answer.size:
                raise Rejected(
                    f"The model server didn't give one answer for each of {len(sent)} rows."
                )
            answers.append(answer.reshape(len(sent), -1))
        return np.vstack(answers)
    except WhyphiError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Rejected("The model server's answer doesn't follow the stated protocol.") from None


def _outputs(fitted: Remote, signature: Signature, cells: Cells) -> Floats:
    return _outputs_from(_ask(fitted, signature, cells), signature)


def _outputs_from(answer: NDArray[Any], signature: Signature) -> Floats:
    if answer.dtype.kind not in "fiu":
        raise Rejected("The model server's answer holds something other than numbers.")
    outputs = per_target(answer, len(answer), signature, signature.default_scale)
    if outputs.shape[1] != signature.n_outputs:
        raise Rejected(
            f"The model server gives {answer.shape[1]} numbers for each row. It must give one, or "
            "the probability of each of the spec's `classes`."
        )
    return outputs


def _check_meaning(answer: NDArray[Any], signature: Signature) -> None:
    if answer.dtype.kind in "Ub":
        raise ModelRefused(_LABELS)
    if answer.dtype.kind not in "fiu":
        return
    is_classifier = signature.task == "classification"
    if answer.shape[1] == 1 and (answer == np.rint(answer)).all():
        n_distinct = len(np.unique(answer))
        # Labels may come as floats. They then show by repeating.
        may_be_labels = answer.dtype.kind != "f" or 2 * n_distinct <= len(answer)
        if is_classifier or (may_be_labels and n_distinct <= _MOST_LABELS):
            raise ModelRefused(_LABELS)
    adds_up = answer.shape[1] == 1 or np.allclose(answer.sum(axis=1), 1, atol=1e-3)
    if is_classifier and not (adds_up and (np.abs(answer - 0.5) <= 0.5 + 1e-6).all()):
        raise ModelRefused(
            "The model server's numbers are not probabilities of the spec's `classes`. To explain "
            "a single score, leave `classes` out."
        )
