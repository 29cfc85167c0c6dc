"""Arithmetic on matrices so small that a call to BLAS, or a loop's set-up, would be most of it.

Every matrix must come from `padded_zeros`, since whole vectors and tiles are read and written.
"""

from typing import Any

import numpy as np

from whyphi.shapley.arrays import Floats
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled, subroutine
from whyphi.shapley.native.simd import LANES

_DEPTH_AT_ONCE = 64  # rows of a factor, which then stay in the cache


@compiled()
def padded_zeros(n_rows: int, n_columns: int) -> Floats:
    """Zeros that fill whole tiles. The shape counts the added columns, but not the added rows."""
    return np.zeros((-(-n_rows // LANES) * LANES, -(-n_columns // LANES) * LANES))[:n_rows]


@subroutine(forceinline=True)
def add_row(target: Floats, row: int, factor: float, source: Floats, other: int) -> None:
    """target[row] += factor * source[other], over the target's width."""
    width, stride = target.shape[1] // LANES, source.shape[1] // LANES
    for vector in range(width):
        scaled = simd.add_scaled(simd.zeros(), factor, simd.load(source, other * stride + vector))
        simd.add_to(target, row * width + vector, scaled)


@compiled(_nrt=False, forceinline=True)
def dot_rows(first: Floats, row: int, second: Floats, other: int) -> float:
    """first[row] @ second[other], for matrices of one width."""
    width, sums = first.shape[1] // LANES, simd.zeros()
    for vector in range(width):
        left = simd.load(first, row * width + vector)
        sums = simd.multiply_add(sums, left, simd.load(second, other * width + vector))
    return float(simd.total(sums))


@subroutine(forceinline=True)
def _multiply(
    tile: Any, left: Floats, row: int, right: Floats, vector: int, start: int, stop: int
) -> Any:
    """Add to a tile the part of left @ right at this row and vector, for a range of depths."""
    stride, width = left.shape[1], right.shape[1] // LANES
    for depth in range(start, stop):
        part = simd.load(right, depth * width + vector)
        tile = simd.add_outer(tile, left, row * stride + depth, stride, part)
    return tile


@compiled(_nrt=False)
def add_product(target: Floats, left: Floats, right: Floats) -> None:
    """target += left @ right. `left` may have columns to spare."""
    width = target.shape[1]
    for row in range(0, len(target), LANES):
        for vector in range(width // LANES):
            tile = _multiply(simd.zero_tile(), left, row, right, vector, 0, len(right))
            simd.add_tile(target, row * width + vector * LANES, width, tile)


@compiled(_nrt=False)
def weighted_gram(target: Floats, matrix: Floats, weights: Floats) -> None:
    """Turn square zeros into matrix.T @ diag(weights) @ matrix. Half of it is mirrored."""
    width = matrix.shape[1]
    for first in range(0, len(matrix), _DEPTH_AT_ONCE):
        some = weights[first : first + _DEPTH_AT_ONCE]
        for row in range(0, width, LANES):
            for vector in range(row // LANES, width // LANES):
                tile = simd.zero_tile()
                for depth in range(len(some)):
                    part = simd.load(matrix, (first + depth) * (width // LANES) + vector)
                    part = simd.add_scaled(simd.zeros(), some[depth], part)
                    tile = simd.add_outer(tile, matrix, (first + depth) * width + row, 1, part)
                simd.add_tile(target, row * width + vector * LANES, width, tile)
    for row in range(width):
        for column in range(row - row % LANES):
            target[row, column] = target[column, row]


@compiled(_nrt=False)
def quadratic_forms(matrix: Floats, form: Floats, scratch: Floats, results: Floats) -> None:
    """Set each row's result to row @ form @ row, for a symmetric form. `scratch` has LANES rows."""
    width = matrix.shape[1]
    for row in range(0, len(matrix), LANES):
        for vector in range(width):
            simd.clear(scratch, vector)
        for vector in range(width // LANES):
            # The form's part above the diagonal stands for that below too, so it is added twice.
            tile, column = simd.zero_tile(), vector * LANES
            for start, stop in ((0, column), (column, column + LANES)):
                tile = _multiply(tile, matrix, row, form, vector, start, stop)
                simd.add_tile(scratch, column, width, tile)
        for place in range(min(LANES, len(matrix) - row)):
            results[row + place] = dot_rows(matrix, row + place, scratch, place)


@compiled(_nrt=False)
def invert(matrix: Floats) -> None:
    """Turn [A, B] into [inverse of A, that times B] by Gauss and Jordan. A is positive definite."""
    for pivot in range(len(matrix)):
        scale = 1 / matrix[pivot, pivot]
        # With the pivot raised by 1, the same subtraction leaves the inverse's column in its place.
        matrix[pivot, pivot] += 1
        for row in range(len(matrix)):
            if row != pivot:
                add_row(matrix, row, -scale * matrix[row, pivot], matrix, pivot)
        add_row(matrix, pivot, scale - 1, matrix, pivot)
        matrix[pivot, pivot] = scale
