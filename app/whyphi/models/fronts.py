"""Cuts a model in two: a front of the owner's code, which is only called, and a head of our own.

An adapter that can cut a model has `cuts`, which says where, and `feed`, which passes rows to a
function as the model takes them. This module converts the rest of the model, and finds
which raw features each of the front's columns depends on.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from whyphi.models import offsets
from whyphi.models.adapters import source_for
from whyphi.models.cuts import Bound, Cut, Intake
from whyphi.models.model import BlackBox, Front, Model, Scorer
from whyphi.models.source import NoFastPath
from whyphi.models.verify.probes import Prober
from whyphi.models.verify.threshold_search import unguarded
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.signature import MAX_FEATURES, Signature
from whyphi.shapley.arrays import Flags, Floats, Integers
from whyphi.shapley.mixtures.design import find_design
from whyphi.shapley.mixtures.mixer import trace
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table, as_table

_CELLS = 16_000_000  # in all paths together, so a wide model gets fewer paths
_CELLS_PER_CALL = 2_000_000
_FEWEST_PATHS = 4
_MAX_REFUSALS = 32
# A proof is worth some more mixtures than the observed sets need: this many, or twice as many.
_CHEAP_MIXTURES = 8


def scorers_with_front(
    fitted: Any, signature: Signature, cut: Cut, rows: Rows, build: Callable[[Any, Table], Model]
) -> dict[Scale, Scorer]:
    """Unverified scorers of raw rows. `build` converts and verifies the rest of the model.

    Raises `NoFastPath` if the rest has no closed form, or if the front mixes too many features.
    """
    rest = cut.rest
    if not isinstance(rest, Model):
        rest = build(rest, _engineered(fitted, signature, cut, rows))
    closed = {s: each for s, each in rest.scorers.items() if not isinstance(each.head, BlackBox)}
    if not closed:
        raise NoFastPath("The model's last step has no closed form.")
    encoder = next(iter(closed.values())).encoder
    columns = rest.signature.features
    intake = Intake(columns, encoder)

    # Dependencies show even on probes that the rest of the model would refuse.
    anything = {"accepts_missing": True, "accepts_infinity": True}
    lenient = Intake(
        tuple(each.model_copy(update=anything) for each in columns), unguarded(encoder)
    )
    shape = (len(columns), len(signature.features))
    bound = Bound(
        np.broadcast_to(cut.bound.may_read, shape), np.broadcast_to(cut.bound.reads_one, shape[0])
    )
    transform = partial(_transform, fitted, signature, cut.code)
    prober = Prober(signature.features, rows)
    found = _find_reads(partial(transform, lenient), encoder.sources, bound, prober)
    if found is None:
        raise NoFastPath("The steps before the model make a column from too many features.")
    reads, is_known = found
    front = Front(partial(transform, intake), intake, reads[encoder.sources], is_known, cut.code)
    return {
        scale: each._replace(encoder=front)
        for scale, each in closed.items()
        if each.encoder is encoder
    }


def transform_of(
    fitted: Any, signature: Signature, code: Callable[[Any], Any], intake: Intake
) -> Callable[[Rows], Floats]:
    """The `transform` of a `Front` that was found earlier, from its stored parts."""
    own = offsets.signature_without(signature)
    transform = partial(_transform, fitted, own, code, intake)
    if signature.offset is None:
        return transform
    reads = np.zeros((len(intake.encoder.sources), len(own.features)), np.bool_)
    joined = offsets.encoder_with(Front(transform, intake, reads, False), signature)
    return lambda rows: joined.encode(rows).values


def _transform(
    fitted: Any, signature: Signature, code: Callable[[Any], Any], intake: Intake, rows: Rows
) -> Floats:
    def columns(given: Any) -> Floats:
        found = intake.read(code(given))
        if len(found) != np.shape(given)[0]:
            raise ValueError("a step drops rows")
        return found

    return _feed(fitted, signature, rows, columns)


def _feed(fitted: Any, signature: Signature, rows: Rows, call: Callable[[Any], Floats]) -> Floats:
    """Call a function on rows, put in the form that the whole model's `predict` takes."""
    source: Any = source_for(fitted)
    return np.ascontiguousarray(source.feed(fitted, signature, rows, call), np.float64)


def _engineered(fitted: Any, signature: Signature, cut: Cut, rows: Rows) -> Table:
    """The front's output for the background."""
    outputs = []

    def keep(given: Any) -> Floats:
        outputs.append(cut.code(given))
        return np.zeros((np.shape(given)[0], 1))

    _feed(fitted, signature, rows, keep)
    output = max(outputs, key=lambda each: np.shape(each)[0])  # kinds of row may come apart
    if np.shape(output)[1] > MAX_FEATURES:
        raise NoFastPath("The steps before the model make too many columns.")
    return as_table(output.toarray() if sparse.issparse(output) else output)


def _find_reads(
    transform: Callable[[Rows], Floats], sources: Integers, bound: Bound, prober: Prober
) -> tuple[Flags, bool] | None:
    """The (engineered columns, features) dependency sets, and whether they are known for sure.

    `transform` gives the head's columns, each made from the engineered column in `sources`.
    Returns None if the columns are mixed so much that mixtures would save nothing.
    """
    changes = _observe(transform, len(sources), prober)
    if changes is None:
        return None
    observed = np.zeros(bound.may_read.shape, np.bool_)
    np.logical_or.at(observed, sources, changes)
    is_settled = bound.reads_one & (observed.sum(axis=1) == 1)
    known = np.where(is_settled[:, None], observed, bound.may_read)
    known[np.setdiff1d(np.arange(len(known)), sources)] = False

    by_observation, by_construction = _count_mixtures(observed), _count_mixtures(known)
    is_cheap = by_construction <= max(2 * by_observation, _CHEAP_MIXTURES)
    if by_construction < np.inf and is_cheap and not (observed & ~known).any():
        return known, True
    return (observed, False) if by_observation < np.inf else None


def _count_mixtures(reads: Flags) -> float:
    """Infinity if there is no design, or if it is just every coalition of all features."""
    design = find_design(reads)
    if design is None or len(design.coalitions) >= 2 ** reads.shape[1]:
        return np.inf
    return len(design.coalitions)


def _observe(transform: Callable[[Rows], Floats], width: int, prober: Prober) -> Flags | None:
    """(columns, features): swap one feature at a time, between probes of every kind."""
    n_features = len(prober.features)
    cells_per_path = (n_features + 1) * max(n_features, width)
    n_paths = _CELLS // cells_per_path
    if n_paths < _FEWEST_PATHS:
        return None
    kinds = [
        prober.background,
        prober.categories(),
        prober.missing(prober.hybrids()),
        prober.unknown(prober.hybrids()),
        prober.unusual(),
    ]
    # Blocks hold one kind of probe each, so that a kind which the front refuses costs only itself.
    blocks: deque[Floats] = deque()
    step = max(_CELLS_PER_CALL // cells_per_path, 1)
    for probes in kinds:
        chosen = prober.random.permutation(probes)[: -(-n_paths // len(kinds))]
        blocks += (chosen[start : start + step] for start in range(0, len(chosen), step))

    changes, refusals = np.zeros((width, n_features), np.bool_), 0
    while blocks:
        starts = blocks.popleft()
        try:
            changes |= trace(
                lambda values: transform(prober.rows(values)),
                starts,
                prober.hybrids(len(starts)),
                np.arange(n_features),
            )
        except InvalidInput:
            if len(starts) > 1 and (refusals := refusals + 1) <= _MAX_REFUSALS:
                blocks += np.array_split(starts, 2)
    return changes
