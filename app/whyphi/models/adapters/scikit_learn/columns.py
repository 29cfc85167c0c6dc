"""Describes each column inside a pipeline by how it is computed from the raw features."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from whyphi.models.encoders import Binary, Precision, Step, Unary
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Label
from whyphi.shapley.arrays import Floats


class Fill(NamedTuple):
    """Replaces a label or a number. None stands for a missing value."""

    old: Label | None
    new: Label | None
    only_nan: bool = False  # a gap that reaches the model as Python's None is left alone


class Flag(NamedTuple):
    """1 where the value is this one, else 0."""

    value: Label | None
    only_nan: bool = False


class AsText(NamedTuple):
    """Marks a column that a booster reads as labels which it doesn't list."""


class Recode(NamedTuple):
    """Turns categories into numbers."""

    table: dict[Label | None, float]
    default: float


class Pick(NamedTuple):
    """Keeps one of the `width` columns that the operation before it makes from one."""

    position: int
    width: int


# A `Step` here is for one column: each of its arrays has a first axis of length one.
Operation = Fill | Flag | AsText | Recode | Pick | Step


class Column(NamedTuple):
    """Columns that hold the very same operation objects share the work of computing them."""

    source: int
    name: str  # of the raw feature
    operations: tuple[Operation, ...] = ()
    dtype: Precision = "float64"  # in which the library holds it

    def then(self, *operations: Operation) -> "Column":
        return self._replace(operations=(*self.operations, *operations))

    def rounded(self) -> "Column":
        """As the library stores the result of an operation."""
        rounding = Unary(self.dtype)
        last = self.operations[-1] if self.operations else None
        is_rounded = isinstance(last, Unary) and self.dtype in last
        return self if self.dtype == "float64" or is_rounded else self.then(rounding)


class Blend(NamedTuple):
    """An affine function of several columns, which only a linear model can absorb."""

    inputs: tuple[Column, ...]
    weights: Floats  # (inputs,)
    offset: float
    maker: str  # the step that mixed them


class Table(NamedTuple):
    """The input or output of a step."""

    columns: tuple[Column | Blend, ...]
    is_sparse: bool = False

    @property
    def dtype(self) -> Precision:
        """The widest of the columns', in which a step that takes them all works."""
        own: list[Precision] = [getattr(column, "dtype", "float64") for column in self.columns]
        return max(own, default="float64")

    def held_as(self, dtype: Precision) -> "Table":
        columns = (
            each._replace(dtype=dtype) if isinstance(each, Column) and each.dtype != dtype else each
            for each in self.columns
        )
        return self._replace(columns=tuple(columns))

    def rounded(self) -> "Table":
        columns = (each.rounded() if isinstance(each, Column) else each for each in self.columns)
        return self._replace(columns=tuple(columns))

    def take(self, positions: Iterable[int]) -> "Table":
        return Table(tuple(self.columns[position] for position in positions), self.is_sparse)

    def separate(self) -> tuple[Column, ...]:
        """The columns, for a step that needs each to come from one feature."""
        for column in self.columns:
            if isinstance(column, Blend):
                raise NoFastPath(
                    f"{column.maker} mixes columns, and what follows it is not a linear model."
                )
        return tuple(column for column in self.columns if isinstance(column, Column))

    def each(self, operations: Iterable[Operation]) -> "Table":
        pairs = zip(self.separate(), operations, strict=True)
        return Table(tuple(column.then(operation) for column, operation in pairs), self.is_sparse)

    def compute(self, function: str, operands: Any) -> "Table":
        """Apply a `Binary` function, with one operand for all columns or one for each."""
        each = np.broadcast_to(np.asarray(operands, np.float64), len(self.columns))
        pairs = zip(self.columns, each, strict=True)
        return Table(tuple(_compute(function, *pair) for pair in pairs), self.is_sparse)

    def folded(self, weights: Floats, offsets: Floats) -> tuple[tuple[Column, ...], Floats, Floats]:
        """Restate `columns @ weights + offsets` over columns that each come from one feature."""
        inputs: list[Column] = []
        blocks: list[Floats] = []
        block_of_inputs: dict[int, int] = {}
        for column, row in zip(self.columns, weights, strict=True):
            if isinstance(column, Column):
                inputs.append(column)
                blocks.append(row[None])
                continue
            if id(column.inputs) not in block_of_inputs:
                block_of_inputs[id(column.inputs)] = len(blocks)
                inputs += column.inputs
                blocks.append(np.zeros((len(column.inputs), len(row))))
            blocks[block_of_inputs[id(column.inputs)]] += np.outer(column.weights, row)
            offsets = offsets + column.offset * row
        return tuple(inputs), np.concatenate(blocks), offsets


def _compute(function: str, column: Column | Blend, operand: float) -> Column | Blend:
    if isinstance(column, Blend) and function in ("add", "subtract"):
        return column._replace(offset=column.offset + (operand if function == "add" else -operand))
    if isinstance(column, Blend) and function in ("multiply", "divide"):
        factor = operand if function == "multiply" else 1 / operand
        return column._replace(weights=column.weights * factor, offset=column.offset * factor)
    return Table((column,)).separate()[0].then(Binary(function, np.array([operand]))).rounded()
