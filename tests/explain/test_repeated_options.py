"""An explainer remembers the options that it has checked."""

import numpy as np

import whyphi


def test_equal_options_of_different_types_are_told_apart():
    explainer, row = whyphi.Explainer(lambda rows: rows.prod(axis=1), np.zeros((1, 3))), np.ones(3)
    wanted = (1, True, np.array(2), 1)
    assert [len(explainer(row, interactions=each).pairs[0]) for each in wanted] == [1, 3, 2, 1]
