import numpy as np
import pytest

from whyphi.explain.importance import Importance


@pytest.mark.parametrize("copies", [1, 2])
def test_the_error_counts_repeats_among_more_rows_than_are_remembered(copies):
    rng = np.random.default_rng(0)
    distinct = rng.uniform(0.5, 1, size=(70_000, 1))
    rows = np.concatenate([*[distinct] * copies, np.full((300, 1), 0.4)])
    importance = Importance(["a"])
    importance.add(rows)
    for row in rows:
        importance.add_error(row)
    variance = copies**2 * (distinct**2).sum() + (300 * 0.4) ** 2
    assert importance.standard_error()["a"] == pytest.approx(variance**0.5 / len(rows), rel=0.01)
    assert len(importance._repeats) + len(importance._sketch) < len(distinct)
