"""Arithmetic on matrices so small that a call to BLAS, or a loop's set-up, would be most of it.

Rows are padded with zeros to a whole number of vectors: see `padded_zeros`.
"""

import numpy as np

from whyphi.shapley.arrays import Floats
from whyphi.shapley.native import simd
from whyphi.shapley.native.compiled import compiled

_ROWS_AT_ONCE = 4  # whose sums are held in registers
_DEPTH_AT_ONCE = 64  # rows of the right factor, which then stay in the cache


@compiled()
def padded_zeros(n_rows: int, n_columns: int) -> Floats:
    return np.zeros((n_rows, (n_columns + simd.LANES - 1) // simd.LANES * simd.LANES))


@compiled(_nrt=False, forceinline=True)
def add_row(target: Floats, row: int, factor: float, source: Floats, other: int) -> None:
    """target[row] += factor * source[other], over the target's width."""
    width, stride = target.shape[1] // simd.LANES, source.shape[1] // simd.LANES
    for vector in range(width):
        scaled = simd.add_scaled(simd.zeros(), factor, simd.load(source, other * stride + vector))
        simd.add_to(target, row * width + vector, scaled)


@compiled(_nrt=False, forceinline=True, fastmath={"reassoc", "contract"})
def dot(first: Floats, second: Floats) -> float:
    """Over the first's length."""
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compiled(_nrt=False)
def add_product(target: Floats, left: Floats, right: Floats) -> None:
    """target += left @ right. `left` needs no padding, and may have rows and columns to spare."""
    width, last = target.shape[1] // simd.LANES, len(target) - 1
    for start in range(0, len(right), _DEPTH_AT_ONCE):
        depths = range(np.uint64(start), np.uint64(min(start + _DEPTH_AT_ONCE, len(right))))
        for row in range(0, len(target), _ROWS_AT_ONCE):
            one, two = left[row], left[min(row + 1, last)]
            three, four = left[min(row + 2, last)], left[min(row + 3, last)]
            for vector in range(width):
                first = second = third = fourth = simd.zeros()
                for depth in depths:
                    part = simd.load(right, np.int64(depth) * width + vector)
                    first = simd.add_scaled(first, one[depth], part)
                    second = simd.add_scaled(second, two[depth], part)
                    third = simd.add_scaled(third, three[depth], part)
                    fourth = simd.add_scaled(fourth, four[depth], part)
                simd.add_to(target, row * width + vector, first)
                if row + 1 <= last:
                    simd.add_to(target, (row + 1) * width + vector, second)
                if row + 2 <= last:
                    simd.add_to(target, (row + 2) * width + vector, third)
                if row + 3 <= last:
                    simd.add_to(target, (row + 3) * width + vector, fourth)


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
