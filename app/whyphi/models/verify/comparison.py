"""Compares a fast path with the model that it was made from."""

from collections.abc import Sequence

import numpy as np

from whyphi.models.encoders import Encoder
from whyphi.models.model import Head, Scorer
from whyphi.models.sums import Sum
from whyphi.models.verify.input_checks import Predict, answers
from whyphi.models.verify.probes import Prober
from whyphi.models.verify.threshold_search import unguarded
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats

_BACKGROUND = "the background"
_MIXES = "A step before the model makes one column from several features."


def probes_for(scorer: Scorer, prober: Prober) -> dict[str, Floats]:
    """(n, features) probes, by words that say what they are."""
    heads: Sequence[Head] = scorer.head.forests() if isinstance(scorer.head, Sum) else []
    at_thresholds = np.vstack(
        [prober.thresholds(scorer._replace(head=head)) for head in heads or [scorer.head]]
    )
    bases = np.vstack([prober.hybrids(), prober.random.permutation(at_thresholds)[: prober.count]])
    unusual = prober.unusual()
    is_undefined = _undefined_cells(scorer.encoder, prober, unusual)
    return {
        _BACKGROUND: prober.background,
        "mixtures of background rows": prober.hybrids(),
        "the model's categories": prober.categories(len(scorer.encoder.sources)),
        "values at the model's thresholds": at_thresholds,
        "missing values": prober.missing(bases),
        "unseen categories": prober.unknown(bases),
        "values outside the background's range": np.where(
            is_undefined, prober.hybrids(len(unusual)), unusual
        ),
        # Few, and apart from the rest, since one of them makes a model refuse its whole batch.
        "values for which a step is undefined": unusual[is_undefined.any(axis=1)][-2:],
    }


def discrepancy(
    scorer: Scorer, truth: Predict, signature: Signature, prober: Prober, probes: dict[str, Floats]
) -> str | None:
    """A sentence on where `scorer` differs from `truth`, or None if it doesn't."""
    width, values = signature.n_outputs, np.vstack(list(probes.values()))
    kinds = np.arange(len(probes)).repeat([len(each) for each in probes.values()])
    # A call has a cost of its own, so a kind is asked for apart only if some of it went unanswered.
    expected = answers(truth, prober.rows(values), width, max_refusals=0)
    for kind in np.unique(kinds[~np.isfinite(expected).all(axis=1)]):
        expected[kinds == kind] = answers(truth, prober.rows(values[kinds == kind]), width)

    is_answered = np.asarray(np.isfinite(expected).all(axis=1))
    background = list(probes).index(_BACKGROUND)
    if not is_answered[kinds == background].any():
        return "The model gives no finite output on this scale to check a fast path against."
    expected, kinds = expected[is_answered], kinds[is_answered]
    actual = answers(scorer.predict, prober.rows(values[is_answered]), width)
    is_wrong = disagrees(actual, expected, signature, expected[kinds == background])
    if not is_wrong.any():
        return None if _is_separable(scorer.encoder, prober) else _MIXES
    kind = kinds[is_wrong.argmax()]
    gap = np.abs(actual - expected)[is_wrong & (kinds == kind)].max()
    how = f"by up to {gap:.3g}" if np.isfinite(gap) else "in that it gave no number"
    where = list(probes)[kind]
    return f"The fast path differed from the model's own predictions on {where}, {how}."


def disagrees(
    actual: Floats, expected: Floats, signature: Signature, ordinary: Floats | None = None
) -> Flags:
    """For each of (n, targets) rows, whether it is further from `expected` than rounding allows.

    `ordinary` are outputs on ordinary rows, if not all are. They set the scale: one huge output,
    far out of range, must not excuse errors on the others.
    """
    ordinary = expected if ordinary is None else ordinary
    typical = np.maximum(np.abs(ordinary).max(axis=0), np.median(np.abs(expected), axis=0))
    scale = np.maximum(typical, np.abs(expected))
    if signature.task == "classification":
        scale = scale.max(axis=1, keepdims=True)
    is_close: Flags = np.abs(actual - expected) <= signature.tolerance * scale
    return ~np.asarray(is_close.all(axis=1))


def _undefined_cells(encoder: Encoder, prober: Prober, values: Floats) -> Flags:
    """The numbers that are encoded as NaN or infinity, as a logarithm does with negative ones."""
    rows, columns = np.nonzero(~np.isfinite(unguarded(encoder).encode(prober.rows(values)).values))
    is_undefined = np.zeros(values.shape, np.bool_)
    is_undefined[rows, encoder.sources[columns]] = True
    is_undefined &= prober.is_number & ~np.isnan(values)
    return is_undefined


def _is_separable(encoder: Encoder, prober: Prober) -> bool:
    """Fast paths mix encoded rows, which is right only if that equals encoding the mixed rows."""
    one, other = prober.hybrids(32), prober.hybrids(32)
    from_one = prober.random.random(one.shape) < 0.5
    values = np.vstack([one, other, np.where(from_one, one, other)])
    one, other, mixed = np.split(encoder.encode(prober.rows(values)).values, 3)
    remixed = np.where(from_one[:, encoder.sources], one, other)
    return np.allclose(mixed, remixed, rtol=1e-12, atol=0, equal_nan=True)
