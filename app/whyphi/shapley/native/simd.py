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


def _row(builder: Any, vectors: Any, index: Any) -> Any:
    return _address(builder, vectors, builder.mul(index, index.type(LANES)), _FLOATS)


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


@_operation(types.UniTuple(_vector, 2), types.float64[::1], types.uint32[::1], types.int64)
def gather_pairs(builder: Any, array: Any, indices: Any, start: Any) -> Any:
    """array[i], and array[i + 1], for the LANES indices i from `start` on."""

    def pair(lane: int) -> Any:
        index = builder.load(builder.gep(indices, [builder.add(start, start.type(lane))]))
        kind = ir.VectorType(ir.DoubleType(), 2)
        return builder.load(
            _address(builder, array, builder.zext(index, start.type), kind), align=8
        )

    def pick(first: Any, second: Any, lanes: list[int]) -> Any:
        order = ir.VectorType(ir.IntType(32), len(lanes))(lanes)
        return builder.shuffle_vector(first, second, order)

    def join(pairs: list[Any]) -> Any:
        if len(pairs) == 1:
            return pairs[0]
        half = len(pairs) // 2
        return pick(join(pairs[:half]), join(pairs[half:]), list(range(2 * len(pairs))))

    # In this order, one interleaving instruction gives each result.
    even, odd = (join([pair(lane) for lane in range(first, LANES, 2)]) for first in (0, 1))
    lanes = [lane - lane % 2 + lane % 2 * LANES for lane in range(LANES)]
    return cgutils.pack_array(builder, [pick(even, odd, [at + k for at in lanes]) for k in (0, 1)])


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
    scaled = builder.fmul(_repeat(builder, factor, _FLOATS), vector, flags=["contract"])
    return builder.fadd(total, scaled, flags=["contract"])
