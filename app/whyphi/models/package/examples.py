"""The probe rows that travel in a package. A package may be shared, so none is a real row."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from whyphi.models.verify.input_checks import Predict, answers
from whyphi.models.verify.probes import Prober
from whyphi.schemas.base import Scale
from whyphi.schemas.errors import ModelRefused
from whyphi.schemas.signature import Signature
from whyphi.shapley.arrays import Flags, Floats
from whyphi.tables.parser import RowParser
from whyphi.tables.rows import Rows
from whyphi.tables.table import Table

_ROWS = 64
_OF_EACH_KIND = 16
_COMMON = 5  # a label or word that this many cells share is no one's name or id
_DIGITS = re.compile(r"([\d\-/.,:+ TZPWDHMS]|days?)+")
_YEAR_OR_DIGIT = re.compile(r"(?P<year>\b(19|20)\d\d\b)|\d")


def examples(
    truths: Mapping[Scale, Predict], signature: Signature, background: Table
) -> tuple[Rows, dict[Scale, Floats]]:
    """Made-up rows that the model takes, and its (rows, targets) predictions on each scale.

    None is placed at a threshold, where another machine's last bit could tip it over.
    """
    real = RowParser(signature.features).parse_whole(background)
    prober = Prober(signature.features, _without_rare_labels(signature, real))
    hybrids = prober.hybrids(min(_ROWS, prober.count))
    invented = _invented(prober, hybrids)
    odd = [
        _invented(prober, prober.categories()[:_OF_EACH_KIND]),
        prober.missing(invented[:_OF_EACH_KIND]),
        prober.unknown(invented[:_OF_EACH_KIND]),
    ]
    known = set(_keys(prober.background))
    # A model may take only the numbers that it was trained on, which leaves plain mixtures.
    for candidates in ([invented, *odd], [hybrids]):
        blocks = [values[_is_new(values, known)] for values in candidates]
        if found := _answered(truths, signature, [prober.rows(values) for values in blocks]):
            return found
    # Every row that the model takes is in the background, so none is anyone's in particular.
    if found := _answered(truths, signature, [prober.rows(_every_combination(prober))]):
        return found
    raise ModelRefused(
        "The model fails on every row but the background's own, so it can't be explained: "
        "Shapley values need its output on mixtures of rows."
    )


def _answered(
    truths: Mapping[Scale, Predict], signature: Signature, blocks: list[Rows]
) -> tuple[Rows, dict[Scale, Floats]] | None:
    expected = {
        scale: np.vstack([answers(truth, block, signature.n_outputs) for block in blocks])
        for scale, truth in truths.items()
    }
    keep = np.isfinite(np.hstack(list(expected.values()))).all(axis=1)
    if not keep.any():
        return None
    values = np.vstack([block.values for block in blocks])[keep]
    labelled = [at for at, feature in enumerate(signature.features) if feature.type != "number"]
    rows = Rows(values, blocks[0].unseen).with_only_used_labels(labelled, shared=0)
    return rows, {scale: outputs[keep] for scale, outputs in expected.items()}


def _invented(prober: Prober, values: Floats) -> Floats:
    """Each number moves by a random amount within its range. Whole numbers stay whole."""
    high = np.where(prober.low == prober.high, prober.high + prober.span, prober.high)
    towards = prober.random.uniform(prober.low, high, values.shape)
    moved = values + prober.random.random(values.shape) * (towards - values)
    is_whole = ~(np.nan_to_num(prober.background) % 1).any(axis=0)
    return np.where(
        prober.is_number & np.isfinite(values), np.where(is_whole, np.rint(moved), moved), values
    )


def _every_combination(prober: Prober) -> Floats:
    """Categories, and 0 or 1 for numbers, drawn with no regard to the background."""
    sizes = [len(feature.categories) or 2 for feature in prober.features]
    values = prober.random.integers(sizes, size=(min(_ROWS, prober.count), len(sizes)))
    is_text = [feature.type == "text" for feature in prober.features]
    return np.where(is_text, prober.unseen_code, values)


def _without_rare_labels(signature: Signature, rows: Rows) -> Rows:
    """Text keeps only its common words, which still try a vocabulary, and an id becomes "?"."""
    is_number = np.array([feature.type == "number" for feature in signature.features])
    is_label = (rows.values < 0) & ~is_number  # the cells that refer to `unseen`
    positions = (-1 - rows.values[is_label]).astype(np.int64)
    counts = np.bincount(positions, minlength=len(rows.unseen)).tolist()
    words: Counter[str] = Counter()
    for label, count in zip(rows.unseen, counts, strict=True):
        words.update(dict.fromkeys(str(label).split(), count))

    def common_words(text: str) -> str:
        # A duration stays one, and a date keeps its year.
        if _DIGITS.fullmatch(text) and _YEAR_OR_DIGIT.search(text):
            return _YEAR_OR_DIGIT.sub(lambda found: found["year"] or "1", text)
        return " ".join(sorted({word for word in text.split() if words[word] >= _COMMON}))

    kept = [
        label if count >= _COMMON else common_words(str(label)) or "?"
        for label, count in zip(rows.unseen, counts, strict=True)
    ]
    codes = {label: code for code, label in enumerate(dict.fromkeys(kept))}
    recoded = np.array([codes[label] for label in kept], dtype=np.float64)
    values = rows.values.copy()
    values[is_label] = -1 - recoded[positions]
    return Rows(values, tuple(codes))


def _is_new(values: Floats, known: set[bytes]) -> Flags:
    return np.array([key not in known for key in _keys(values)], dtype=np.bool_)


def _keys(values: Floats) -> list[bytes]:
    """Equal for equal rows, whatever the bits of their gaps and the signs of their zeros."""
    return [row.tobytes() for row in np.where(np.isnan(values), np.nan, values + 0.0)]
