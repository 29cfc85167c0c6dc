"""Bit counts and vector arithmetic for kernels, which numba has no functions for.

These are LLVM's portable vector operations, so they compile on any processor. None checks bounds.
They use numba's internals, so pyproject.toml caps it at the release that they are tested on.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import DTypeLike, NDArray

LANES = 8  # the floats in one vector
WORD = 64  # the integers compared at once, each giving one bit
GATHERED = 4  # the neighbouring floats that `gather` reads at each index

_CACHE_LINE = 64
_FLOATS = ir.VectorType(ir.DoubleType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), WORD)


def matrix(n_rows: int, n_columns: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Zeros in which a whole word can be read from any position.

    Rows that can hold a vector start on a cache line, if their length allows.
    """
    size = n_rows * n_columns
    memory = np.zeros(size + 2 * WORD, dtype)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize if n_columns >= LANES else 0
    return memory[start : start + size].reshape(n_rows, n_columns)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("whyphi.vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _generator(emit: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    """What numba calls to generate code: `emit`, given a pointer for each array."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointers_for_arrays = (
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(arguments, values, strict=True)
        )
        return emit(builder, *pointers_for_arrays)

    return generate


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a kernel function from one that takes LLVM's builder and arguments of these types."""
    signature = result(*arguments)

    def decorate(emit: Callable[..., Any]) -> Any:
        generate = _generator(emit, arguments)
        # numba counts the parameters of the function that it is given.
        by_count = [
            lambda typing: (signature, generate),
            lambda typing, first: (signature, generate),
            lambda typing, first, second: (signature, generate),
            lambda typing, first, second, third: (signature, generate),
            lambda typing, first, second, third, fourth: (signature, generate),
            lambda typing, first, second, third, fourth, fifth: (signature, generate),
        ]
        return intrinsic(by_count[len(arguments)])

    return decorate


def _address(builder: Any, array: Any, index: Any, vector_type: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), vector_type.as_pointer())


def _repeat(builder: Any, value: Any, vector_type: Any) -> Any:
    single = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
    everywhere = ir.VectorType(ir.IntType(32), vector_type.count)(None)
    return builder.shuffle_vector(single, single, everywhere)


@_operation(types.uint64, types.uint64)
def count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@_operation(types.uint64, types.uint64)
def lowest_bit(builder: Any, word: Any) -> Any:
    """The position of the lowest set bit."""
    return builder.cttz(word, cgutils.false_bit)


@_operation(types.uint64, types.uint64)
def without_lowest_bit(builder: Any, word: Any) -> Any:
    return builder.and_(word, builder.sub(word, word.type(1)))


@_operation(types.uint64, types.uint64)
def first_bits(builder: Any, count: Any) -> Any:
    """A word with the lowest `count` bits set, or all of them."""
    partial = builder.sub(builder.shl(count.type(1), count), count.type(1))
    is_partial = builder.icmp_unsigned("<", count, count.type(WORD))
    return builder.select(is_partial, partial, count.type(-1))


@_operation(types.uint64, types.uint64, types.uint64)
def hash_bits(builder: Any, key: Any, count: Any) -> Any:
    """A hash of `count` bits: the top of the key times the golden ratio."""
    product = builder.mul(key, key.type(0x9E3779B97F4A7C15))
    return builder.lshr(product, builder.sub(count.type(WORD), count))


def _comparison(operator: str) -> Any:
    """Makes a function that sets bit i if `array[i] operator limit`, never for a NaN."""

    def emit(builder: Any, array: Any, limit: Any) -> Any:
        floats = ir.VectorType(ir.DoubleType(), WORD)
        values = builder.load(builder.bitcast(array, floats.as_pointer()), align=8)
        flags = builder.fcmp_ordered(operator, values, _repeat(builder, limit, floats))
        return builder.bitcast(flags, ir.IntType(WORD))

    return _operation(types.uint64, types.float64[::1], types.float64)(emit)


at_most, above = _comparison("<="), _comparison(">")


@_operation(types.uint64, types.uint32[::1], types.int64, types.uint32)
def disjoint(builder: Any, array: Any, start: Any, mask: Any) -> Any:
    """Bit i is set if array[start + i] shares no bit with the mask."""
    values = builder.load(_address(builder, array, start, _INTEGERS), align=4)
    shared = builder.and_(values, _repeat(builder, mask, _INTEGERS))
    return builder.bitcast(builder.icmp_unsigned("==", shared, _INTEGERS(None)), ir.IntType(WORD))


def _prefetch(builder: Any, array: Any, index: Any) -> None:
    """Ask for array.flat[index] to be cached. Harmless past the array's end."""
    address, flag = _address(builder, array, index, ir.IntType(8)), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, flag(0), flag(3), flag(1)])  # to read, to keep, as data


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    signature = types.void(array, types.int64)
    return signature, _generator(_prefetch, signature.args)


@_operation(_vector)
def zeros(builder: Any) -> Any:
    return _FLOATS(None)


def _add(builder: Any, address: Any, vector: Any) -> None:
    builder.store(builder.fadd(builder.load(address, align=8), vector), address, align=8)


def _row(builder: Any, vectors: Any, index: Any, vector_type: Any = _FLOATS) -> Any:
    return _address(builder, vectors, builder.mul(index, index.type(LANES)), vector_type)


@_operation(_vector, types.float64[:, ::1], types.int64)
def load(builder: Any, vectors: Any, index: Any) -> Any:
    """One row of an (n, LANES) array."""
    return builder.load(_row(builder, vectors, index), align=8)


@_operation(types.void, types.float64[:, ::1], types.int64)
def clear(builder: Any, vectors: Any, index: Any) -> None:
    builder.store(_FLOATS(None), _row(builder, vectors, index), align=8)


@_operation(types.void, types.float64[:, ::1], types.int64, _vector)
def add_to(builder: Any, vectors: Any, index: Any, vector: Any) -> None:
    _add(builder, _row(builder, vectors, index), vector)


@_operation(types.UniTuple(_vector, GATHERED), types.float64[::1], types.uint32[::1], types.int64)
def gather(builder: Any, array: Any, indices: Any, start: Any) -> Any:
    """Vector k has array[i + k], for the LANES indices i from `start` on."""

    def read(lane: int) -> Any:
        index = builder.load(builder.gep(indices, [builder.add(start, start.type(lane))]))
        address = _address(builder, array, builder.zext(index, start.type), neighbours)
        return builder.load(address, align=8)

    def pick(first: Any, second: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), LANES)(lanes))

    neighbours, every = ir.VectorType(ir.DoubleType(), GATHERED), list(range(LANES))
    vectors = [pick(read(lane), read(lane + GATHERED), every) for lane in range(GATHERED)]
    # Transpose both halves, by swapping blocks of two lanes and then of one.
    for one, other in ((0, 2), (1, 3), (0, 1), (2, 3)):
        step, both = other - one, (vectors[one], vectors[other])
        lanes = [lane - step + LANES if lane & step else lane for lane in every]
        vectors[one], vectors[other] = pick(*both, lanes), pick(*both, [at + step for at in lanes])
    return cgutils.pack_array(builder, vectors)


@_operation(types.void, types.float64[:, ::1], types.int64, _vector)
def add_at(builder: Any, array: Any, start: Any, vector: Any) -> None:
    """array.flat[start : start + LANES] += vector."""
    _add(builder, _address(builder, array, start, _FLOATS), vector)


@_operation(types.void, types.float64[::1], types.int64, _vector)
def store_at(builder: Any, array: Any, start: Any, vector: Any) -> None:
    builder.store(vector, _address(builder, array, start, _FLOATS), align=8)


@_operation(_vector, _vector, types.float64, _vector)
def add_scaled(builder: Any, total: Any, factor: Any, vector: Any) -> Any:
    """total + factor * vector."""
    return _multiply_add(builder, total, _repeat(builder, factor, _FLOATS), vector)


def _multiply_add(builder: Any, total: Any, first: Any, second: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=["contract"]), flags=["contract"])


multiply_add = _operation(_vector, _vector, _vector, _vector)(_multiply_add)


@_operation(types.float64, _vector)
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    while (half := vector.type.count // 2) > 0:
        kind = ir.VectorType(ir.IntType(32), half)
        halves = (kind(list(range(start, start + half))) for start in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, each) for each in halves))
    return builder.extract_element(vector, ir.IntType(32)(0))


@_operation(types.void, types.uint64[:, ::1], types.int64, types.int64, types.int64)
def intersect(builder: Any, words: Any, target: Any, first: Any, second: Any) -> None:
    """words[target] = words[first] & words[second], for an (n, LANES) array."""
    kind = ir.VectorType(ir.IntType(WORD), LANES)
    rows = [_row(builder, words, index, kind) for index in (target, first, second)]
    builder.store(builder.and_(*(builder.load(row, align=8) for row in rows[1:])), rows[0], align=8)


# A tile is LANES vectors that stay in registers. Each vector has a flat position in an array: the
# first's is `start`, and the others follow at a `stride`.
_tile = types.UniTuple(_vector, LANES)


def _positions(builder: Any, start: Any, stride: Any) -> list[Any]:
    return [builder.add(start, builder.mul(stride, stride.type(row))) for row in range(LANES)]


@_operation(_tile)
def zero_tile(builder: Any) -> Any:
    return ir.ArrayType(_FLOATS, LANES)(None)


@_operation(types.void, types.float64[:, ::1], types.int64, types.int64, _tile)
def add_tile(builder: Any, array: Any, start: Any, stride: Any, tile: Any) -> None:
    """Add each of the tile's vectors to the array, at its position."""
    for row, position in enumerate(_positions(builder, start, stride)):
        _add(builder, _address(builder, array, position, _FLOATS), builder.extract_value(tile, row))


@_operation(_tile, _tile, types.float64[:, ::1], types.int64, types.int64, _vector)
def add_outer(builder: Any, tile: Any, array: Any, start: Any, stride: Any, vector: Any) -> Any:
    """To each of the tile's vectors, add `vector` times the array's number at its position."""
    for row, position in enumerate(_positions(builder, start, stride)):
        factor = _repeat(builder, builder.load(builder.gep(array, [position])), _FLOATS)
        added = _multiply_add(builder, builder.extract_value(tile, row), factor, vector)
        tile = builder.insert_value(tile, added, row)
    return tile


@_operation(_tile, _tile, types.uint64[:, ::1], types.int64, types.float64)
def add_where(builder: Any, tile: Any, words: Any, index: Any, value: Any) -> Any:
    """Add the value to the tile's number i if bit i of words.flat[index] is set."""
    address = _address(builder, words, index, ir.IntType(8))
    for row in range(LANES):
        byte = builder.load(builder.gep(address, [index.type(row)]))
        flags = builder.bitcast(byte, ir.VectorType(ir.IntType(1), LANES))
        vector = builder.extract_value(tile, row)
        added = builder.fadd(vector, _repeat(builder, value, _FLOATS))
        tile = builder.insert_value(tile, builder.select(flags, added, vector), row)
    return tile
