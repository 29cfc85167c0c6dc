"""Exact values of raw columns, through a transformation that mixes them.

Each transformed column depends on a few players, so for a row x and a background row z it takes
only a few values. `design` picks a few mixtures of x and z that hold them all, `mixer` has those
transformed and checks them, and `walk` (trees) and `table` (sums, and look-ups) compute from them.
"""
