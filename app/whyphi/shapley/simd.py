"""Bit counts and vector arithmetic for kernels, which numba has no functions for.

These are LLVM's portable vector operations, so they compile on any processor. None checks bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8  # the floats in one vector
WORD = 64  # the integers compared at once, each giving one bit

_FLOATS = ir.VectorType(ir.DoubleType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), WORD)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("whyphi.vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a kernel function from one that takes LLVM's builder and arguments of these types."""
    signature = result(*arguments)

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            pointers_for_arrays = (
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(arguments, values, strict=True)
            )
            return emit(builder, *pointers_for_arrays)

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


@_operation(types.uint64, types.int32[::1], types.int64, types.int32)
def at_most(builder: Any, array: Any, start: Any, limit: Any) -> Any:
    """Bit i is set if array[start + i] <= limit."""
    values = builder.load(_address(builder, array, start, _INTEGERS), align=4)
    flags = builder.icmp_signed("<=", values, _repeat(builder, limit, _INTEGERS))
    return builder.bitcast(flags, ir.IntType(WORD))


@_operation(types.uint64, types.uint32[::1], types.int64, types.uint32)
def disjoint(builder: Any, array: Any, start: Any, mask: Any) -> Any:
    """Bit i is set if array[start + i] shares no bit with the mask."""
    values = builder.load(_address(builder, array, start, _INTEGERS), align=4)
    shared = builder.and_(values, _repeat(builder, mask, _INTEGERS))
    return builder.bitcast(builder.icmp_unsigned("==", shared, _INTEGERS(None)), ir.IntType(WORD))


@_operation(types.void, types.float64[::1], types.int64)
def prefetch(builder: Any, array: Any, index: Any) -> None:
    """Ask for array[index] to be cached. Harmless past the array's end."""
    address, flag = _address(builder, array, index, ir.IntType(8)), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, flag(0), flag(3), flag(1)])  # to read, to keep, as data


@_operation(_vector)
def zeros(builder: Any) -> Any:
    return _FLOATS(None)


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
    row = _row(builder, vectors, index)
    builder.store(builder.fadd(builder.load(row, align=8), vector), row, align=8)


@_operation(_vector, _vector, types.float64, _vector)
def add_scaled(builder: Any, total: Any, factor: Any, vector: Any) -> Any:
    """total + factor * vector."""
    scaled = builder.fmul(_repeat(builder, factor, _FLOATS), vector, flags=["contract"])
    return builder.fadd(total, scaled, flags=["contract"])
