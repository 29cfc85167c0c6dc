"""When a peer's values differ from whyphi's, asks the model's own `predict` who is right."""

import numpy as np
import pandas as pd

from tests.support.oracle import brute_force

TOLERANCE = 1e-5  # of the largest value; some libraries and peers work in float32
_MAX_CELLS = 2**23  # of the hybrid rows that one check may build
_MAX_DRAWS = 50_000


def _predict(task, rows):
    model, library = task.model, type(task.model).__module__.partition(".")[0]
    if task.scale == "probability":
        outputs = model.predict_proba(rows)
    else:
        raw = {"xgboost": {"output_margin": True}, "lightgbm": {"raw_score": True}}
        outputs = model.predict(rows, **raw.get(library, {}))
    return outputs[:, task.target] if outputs.ndim == 2 else outputs


def _sample(task, row, player):
    """A player's mean contribution to random coalitions, and the standard error of that."""
    rng = np.random.default_rng(0)
    n_references, n_players = task.background.shape
    draws = min(_MAX_DRAWS, _MAX_CELLS // (2 * n_players))
    both = pd.concat([row, task.background], ignore_index=True)
    from_row = rng.random((draws, n_players)) < rng.random((draws, 1))
    references = rng.integers(1, n_references + 1, draws)
    outputs = []
    for is_member in (True, False):
        from_row[:, player] = is_member
        origin = np.where(from_row, 0, references[:, None])
        hybrids = {name: both[name].array[origin[:, column]] for column, name in enumerate(both)}
        outputs.append(_predict(task, pd.DataFrame(hybrids)).astype(np.float64))
    gains = outputs[0] - outputs[1]
    return gains.mean(), gains.std(ddof=1) / np.sqrt(draws)


def dispute(task, ours, theirs):
    """None if the values agree. Otherwise a sentence, and whether whyphi is shown to be wrong."""
    count, scale = min(len(ours), len(theirs)), np.abs(ours).max()
    if theirs.shape[1:] != ours.shape[1:]:
        return "gives values of another shape", False
    gaps = np.abs(ours[:count] - theirs[:count])
    if gaps.max() <= TOLERANCE * scale:
        return None
    index, player = np.unravel_index(gaps.argmax(), gaps.shape)
    row, n_players = task.rows[index : index + 1], ours.shape[1]
    if 2**n_players * task.background.size <= _MAX_CELLS:
        phi, _ = brute_force(lambda hybrids: _predict(task, hybrids), row, task.background)
        truth, error, check = phi[player], 0.0, "enumeration"
    else:
        (truth, error), check = _sample(task, row, player), "sampling"
    we_fit, they_fit = (
        bool(abs(phi[index, player] - truth) <= 4 * error + TOLERANCE * scale / 2)
        for phi in (ours, theirs)
    )
    verdict = {
        (True, False): "sides with whyphi",
        (False, True): "sides with the peer",
        (True, True): "can't tell them apart",
        (False, False): "sides with neither",
    }[we_fit, they_fit]
    rows = int((~(gaps.max(axis=1) <= TOLERANCE * scale)).sum())
    sentence = (
        f"differs on {rows:,} of {count:,} rows, by up to {gaps.max() / scale:.1e} of the largest "
        f"value; there, {check} through the model's `predict` {verdict}"
    )
    return sentence, not we_fit
