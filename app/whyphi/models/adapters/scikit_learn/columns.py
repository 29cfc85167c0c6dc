"""Describes each column inside a pipeline by how it is computed from the raw features.

`compile_columns` then turns the descriptions into a few steps that each work on many columns.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from whyphi.models import encoders
from whyphi.models.adapters.scikit_learn.prediction import (
    category_values,
    held_values,
    missing_value,
)
from whyphi.models.adapters.scikit_learn.structure import Use, label_of
from whyphi.models.encoders import Binary, Precision, Step, Steps, Unary
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Label
from whyphi.schemas.signature import Feature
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
        """The column rounded to its dtype, as scikit-learn stores the result of an operation."""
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


class ColumnSet(NamedTuple):
    """The input or output of a step."""

    columns: tuple[Column | Blend, ...]
    is_sparse: bool = False

    @property
    def dtype(self) -> Precision:
        """The widest dtype of any column. A step that takes all the columns computes in it."""
        own: list[Precision] = [getattr(column, "dtype", "float64") for column in self.columns]
        return max(own, default="float64")

    def held_as(self, dtype: Precision) -> "ColumnSet":
        columns = (
            each._replace(dtype=dtype) if isinstance(each, Column) and each.dtype != dtype else each
            for each in self.columns
        )
        return self._replace(columns=tuple(columns))

    def rounded(self) -> "ColumnSet":
        columns = (each.rounded() if isinstance(each, Column) else each for each in self.columns)
        return self._replace(columns=tuple(columns))

    def take(self, positions: Iterable[int]) -> "ColumnSet":
        return ColumnSet(tuple(self.columns[position] for position in positions), self.is_sparse)

    def separate(self) -> tuple[Column, ...]:
        """The columns, for a step that needs each to come from one feature."""
        for column in self.columns:
            if isinstance(column, Blend):
                raise NoFastPath(
                    f"{column.maker} mixes columns, and what follows it is not a linear model."
                )
        return tuple(column for column in self.columns if isinstance(column, Column))

    def each(self, operations: Iterable[Operation]) -> "ColumnSet":
        pairs = zip(self.separate(), operations, strict=True)
        return ColumnSet(
            tuple(column.then(operation) for column, operation in pairs), self.is_sparse
        )

    def compute(self, function: str, operands: Any) -> "ColumnSet":
        """Apply a `Binary` function, with one operand for all columns or one for each."""
        each = np.broadcast_to(np.asarray(operands, np.float64), len(self.columns))
        pairs = zip(self.columns, each, strict=True)
        return ColumnSet(tuple(_compute(function, *pair) for pair in pairs), self.is_sparse)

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
    return ColumnSet((column,)).separate()[0].then(Binary(function, np.array([operand]))).rounded()


Chain = tuple[Step | Pick, ...]

# Stand-ins that equal no category.
_UNSEEN, _PYTHON_NONE = "\0 unseen", "\0 None"


def compile_columns(
    columns: Sequence[Column], features: Sequence[Feature], uses: Sequence[Use]
) -> Steps:
    lowering = _Lowering(features, uses)
    chains = [lowering.chain(column) for column in columns]
    sources = np.array([column.source for column in columns], dtype=np.int64)
    alike = defaultdict(list)
    for position, chain in enumerate(chains):
        alike[tuple(map(_shape, chain))].append(position)
    branches = [
        encoders.Branch(
            _stacked_chains([chains[i] for i in positions], sources[positions].tolist(), features),
            np.array(positions, dtype=np.int64),
        )
        for positions in alike.values()
    ]
    if len(branches) == 1:
        return Steps(sources, branches[0].steps)
    return Steps(sources, (encoders.Branches(tuple(branches)),))


class _Lowering:
    """Replaces operations on labels by steps on numbers, keeping shared ones shared."""

    def __init__(self, features: Sequence[Feature], uses: Sequence[Use]) -> None:
        self._features, self._uses = features, uses
        self._steps: dict[Hashable, Step] = {}

    def chain(self, column: Column) -> Chain:
        operations = column.operations
        kind = self._features[column.source].type
        if kind == "text" and [type(operation) for operation in operations] == [AsText]:
            return ()
        if kind == "number":
            return tuple(map(self._on_numbers, operations))
        count = next((i for i, o in enumerate(operations) if type(o) is not Fill), len(operations))
        if count < len(operations) and isinstance(operations[count], Flag | Recode):
            count += 1
        key = (column.source, *map(id, operations[:count]))
        if key not in self._steps:
            self._steps[key] = self._lookup(column.source, operations[:count])
        return (self._steps[key], *map(self._on_numbers, operations[count:]))

    def _lookup(self, source: int, operations: Sequence[Operation]) -> encoders.Lookup:
        feature = self._features[source]
        use = self._uses[source]
        tests = [operation.value for operation in operations if isinstance(operation, Flag)]
        sees_only_gaps = (len(operations), tests) == (1, [None]) or (
            use.vocabularies and not held_values(use)
        )
        if feature.type == "text" and not sees_only_gaps:
            raise NoFastPath(f"The model reads {feature.name!r} as free text.")
        known = [label_of(value) for value in category_values(feature, use)]
        gap = _PYTHON_NONE if missing_value(use) is None else None
        missing, unseen, *values = (_on_label(operations, x) for x in [gap, _UNSEEN, *known])
        unseen = None if isinstance(unseen, str) else unseen
        table = [_number(value) for value in [missing, unseen, *values]]
        return encoders.Lookup.of(np.arange(1), [table])

    def _on_numbers(self, operation: Operation) -> Step | Pick:
        if isinstance(operation, AsText):
            raise NoFastPath("The pipeline changes the labels that its booster reads.")
        if not isinstance(operation, Fill | Flag | Recode):
            return operation
        if id(operation) not in self._steps:
            self._steps[id(operation)] = _numeric_step(operation)
        return self._steps[id(operation)]


def _on_label(operations: Sequence[Operation], label: Label | None) -> Label | None:
    for operation in operations:
        if label == _PYTHON_NONE and not getattr(operation, "only_nan", False):
            label = None
        if isinstance(operation, Fill):
            label = operation.new if label == operation.old else label
        elif isinstance(operation, Flag):
            label = label == operation.value
        elif isinstance(operation, Recode):
            label = operation.table.get(label, operation.default)
    return None if label == _PYTHON_NONE else label


def _number(label: Label | None) -> float:
    if isinstance(label, str):
        raise NoFastPath(f"The model reads the text {label!r} where it otherwise has numbers.")
    return np.nan if label is None else float(label)


def _numeric_step(operation: Fill | Flag | Recode) -> Step:
    if isinstance(operation, Fill):
        return encoders.Replace(*np.array([[_number(operation.old)], [_number(operation.new)]]))
    if isinstance(operation, Flag):
        return encoders.Binary("same", np.array([_number(operation.value)]))
    keys = np.array([_number(label) for label in operation.table])
    order = np.argsort(keys)
    table = np.append(np.array(list(operation.table.values()))[order], operation.default)
    return encoders.Match(keys[order][None], table[None])


def _shape(step: Any) -> object:
    """Equal for steps that can be stacked into one."""
    if isinstance(step, Pick):
        return step.width
    if isinstance(step, encoders.Lookup):
        return encoders.Lookup
    fields = (np.shape(field) if isinstance(field, np.ndarray | tuple) else field for field in step)
    return type(step), *fields


def _stacked_chains(
    chains: list[Chain], slots: list[int], features: Sequence[Feature]
) -> tuple[Step, ...]:
    """`slots` says where each chain's value stands so far. A shared prefix takes one slot."""
    steps: list[Step] = []
    width = len(features)

    def select(wanted: list[int]) -> None:
        if wanted != list(range(width)):
            steps.append(encoders.Select(np.array(wanted, dtype=np.int64)))

    for layer in zip(*chains, strict=True):
        pairs = list(zip(slots, layer, strict=True))
        if isinstance(layer[0], Pick):
            slots = [slot * pick.width + pick.position for slot, pick in pairs]
            width *= layer[0].width
            continue
        distinct = {(slot, id(step)): step for slot, step in pairs}
        select([slot for slot, _ in distinct])
        steps.append(_stacked(list(distinct.values())))
        new_slots = {key: slot for slot, key in enumerate(distinct)}
        slots, width = [new_slots[slot, id(step)] for slot, step in pairs], len(distinct)
    select(slots)
    return tuple(steps)


def _stacked(steps: list[Any]) -> Step:
    if isinstance(steps[0], encoders.Lookup):
        return encoders.Lookup.of(np.arange(len(steps)), [step.table for step in steps])
    return cast(Step, type(steps[0])(*map(_joined, zip(*steps, strict=True))))


def _joined(fields: tuple[Any, ...]) -> Any:
    if isinstance(fields[0], np.ndarray):
        return np.concatenate(fields)
    return tuple(name for (name,) in fields) if isinstance(fields[0], tuple) else fields[0]
