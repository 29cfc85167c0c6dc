"""Turns descriptions of columns into a few steps that each work on many columns at once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np

from whyphi.models import encoders
from whyphi.models.adapters.scikit_learn.columns import (
    AsText,
    Column,
    Fill,
    Flag,
    Operation,
    Pick,
    Recode,
)
from whyphi.models.adapters.scikit_learn.inputs import category_values, held_values, missing_value
from whyphi.models.adapters.scikit_learn.uses import Use, label_of
from whyphi.models.encoders import Step, Steps
from whyphi.models.source import NoFastPath
from whyphi.schemas.base import Label
from whyphi.schemas.signature import Feature

Chain = tuple[Step | Pick, ...]

# TreeBatch-ins that equal no category.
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
        table = np.array([_number(value) for value in [missing, unseen, *values]])
        return encoders.Lookup(np.zeros(1, np.int64), np.array([2]), table)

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
        sizes = np.array([len(step.table) for step in steps])
        table = np.concatenate([step.table for step in steps])
        return encoders.Lookup(np.arange(len(steps)), np.cumsum(sizes) - sizes + 2, table)
    return cast(Step, type(steps[0])(*map(_joined, zip(*steps, strict=True))))


def _joined(fields: tuple[Any, ...]) -> Any:
    if isinstance(fields[0], np.ndarray):
        return np.concatenate(fields)
    return tuple(name for (name,) in fields) if isinstance(fields[0], tuple) else fields[0]
