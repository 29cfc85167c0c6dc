"""The probe rows that travel in a package. A package may be shared, so none is a real row."""

from collections.abc import Mapping

import numpy as np

from whyphi.models.asking import Predict, answers
from whyphi.models.probes import Prober
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table

_ROWS = 64
_OF_EACH_KIND = 16


def examples(
    truths: Mapping[Scale, Predict], signature: Signature, background: Table
) -> tuple[Rows, dict[Scale, Floats]]:
    """Made-up rows that the model takes, and its (rows, targets) predictions on each scale.

    None is placed at a threshold, where another machine's last bit could tip it over.
    """
    prober = Prober(signature.features, RowParser(signature.features).parse_whole(background))
    hybrids = prober.hybrids(min(_ROWS, prober.count))
    invented = _invented(prober, hybrids)
    odd = [
        _invented(prober, prober.categories()[:_OF_EACH_KIND]),
        prober.missing(invented[:_OF_EACH_KIND]),
        prober.unknown(invented[:_OF_EACH_KIND]),
    ]
    # A model may take only the numbers that it was trained on, which leaves plain mixtures.
    for candidates in ([invented, *odd], [hybrids]):
        blocks = [_made_up(prober, values) for values in candidates]
        width = max(1, len(signature.targets))
        expected = {
            scale: np.vstack([answers(truth, block, width) for block in blocks])
            for scale, truth in truths.items()
        }
        keep = np.isfinite(np.hstack(list(expected.values()))).all(axis=1)
        if keep.any():
            values = np.vstack([block.values for block in blocks])[keep]
            return Rows(values, blocks[0].unseen), {
                scale: outputs[keep] for scale, outputs in expected.items()
            }
    raise ModelRefused(
        "The model fails on every row but the background's own, so it can't be explained: "
        "Shapley values need its output on mixtures of rows."
    )


def _invented(prober: Prober, values: Floats) -> Floats:
    """Each number moves by a random amount within its range. Whole numbers stay whole."""
    is_constant = prober.low == prober.high
    high = np.where(is_constant, prober.high + prober.span, prober.high)
    towards = prober.random.uniform(prober.low, high, values.shape)
    moved = values + prober.random.random(values.shape) * (towards - values)
    is_whole = ~(np.nan_to_num(prober.background) % 1).any(axis=0)
    return np.where(prober.is_number, np.where(is_whole, np.rint(moved), moved), values)


def _made_up(prober: Prober, values: Floats) -> Rows:
    """Without the real rows, and with the background's own labels, such as names, replaced."""
    is_label = ~prober.is_number & (values < 0)
    is_text = np.array([feature.type == "text" for feature in prober.features])
    # Text in the background's own words tries a vocabulary, but no phrase of anyone's survives.
    words = sorted({word for label in prober.unseen for word in str(label).split()})
    random = np.random.default_rng(0)
    count = _ROWS if is_text.any() and words else 0
    phrases = dict.fromkeys(" ".join(random.choice(words, 5)) for _ in range(count))
    unseen = (prober.unseen[-1], *phrases)
    codes = -1.0 - prober.random.integers(len(unseen), size=values.shape) * is_text
    is_real = _is_among(values, prober.background) & ~is_label.any(axis=1)
    if is_real.all() and not prober.is_number.any():
        # Every combination occurs, so a draw that ignores the background gives nobody away.
        sizes = [max(1, len(feature.categories)) for feature in prober.features]
        return Rows(prober.random.integers(sizes, size=values.shape).astype(np.float64), unseen)
    return Rows(np.where(is_label, codes, values)[~is_real], unseen)


def _is_among(values: Floats, others: Floats) -> Flags:
    def keys(matrix: Floats) -> list[bytes]:
        return [row.tobytes() for row in np.where(np.isnan(matrix), np.inf, matrix + 0.0)]

    known = set(keys(others))
    return np.array([key in known for key in keys(values)], dtype=np.bool_)
