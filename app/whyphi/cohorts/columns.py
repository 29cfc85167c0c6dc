"""Decisions as Arrow tables, and the selection of a cohort's rows from one.

A table holds decisions of one version. It has the columns of `COMMON`, one named `phi:PLAYER` for
each player, and one named `value:FEATURE` for each feature, of numbers or of text.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from whyphi.schemas.base import Cell
from whyphi.schemas.cohorts import Basis, Cohort
from whyphi.schemas.signature import Feature
from whyphi.shapley.arrays import Integers

if TYPE_CHECKING:
    from whyphi.explain.result import Explanations

PHI, VALUE = "phi:", "value:"

Version = TypeVar("Version")  # a number, or a model's name and a number

_LABELS = pa.map_(pa.string(), pa.string())
_CODES = pa.list_(pa.string())
COMMON = {
    "position": pa.int64(),  # of the record in the store
    "time": pa.string(),  # which becomes milliseconds since 1970
    "basis": pa.string(),  # the JSON of a `Basis`'s fields, in order
    "outcome": pa.string(),
    "batch": pa.string(),
    "tags": _LABELS,
    "protected": _LABELS,
    "reasons": _CODES,
    "warnings": _CODES,
    "exact": pa.bool_(),
    "prediction": pa.float64(),
    "probability": pa.float64(),
    "base_value": pa.float64(),
}
_EPOCH = datetime.fromtimestamp(0, UTC)


def is_repeat(content: Mapping[str, Any]) -> bool:
    """Whether a parsed payload is marked as a later record of a decision."""
    return content["answer"].get("repeat_of") is not None


def tables_by_version(
    decisions: Iterable[tuple[Version, int, Mapping[str, Any]]],
    features: Mapping[Version, Sequence[Feature]],
) -> dict[Version, pa.Table]:
    """A table for each version, without the repeats.

    Each decision is its version, its position, and the parsed payload of its explanation.
    """
    builders: dict[Version, TableBuilder] = {}
    for version, position, content in decisions:
        if not is_repeat(content):
            if version not in builders:
                builders[version] = TableBuilder(features[version])
            builders[version].add(position, content)
    return {version: encoded(builder.table()) for version, builder in builders.items()}


class TableBuilder:
    """Gathers the decisions of one version from their records."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self._players: list[str] = []
        self._common: list[tuple[Any, ...]] = []
        self._phi: list[float] = []
        self._values: list[Cell] = []

    def add(self, position: int, content: Mapping[str, Any]) -> None:
        """Add one decision, from the parsed payload of its `explanation` record."""
        answer = content["answer"]
        background, output, reasons = answer["background"], answer["output"], answer["reasons"]
        basis = (
            *(answer["model"]["version"], background["name"], background["sha256"]),
            *(output["scale"], output["unit"], output["target"]),
        )
        self._common.append(
            (
                position,
                answer.get("decided_at") or answer["created_at"],
                orjson.dumps(basis).decode(),
                answer.get("outcome"),
                content["batch_id"],
                answer.get("tags") or None,
                content.get("protected"),
                distinct_codes(reasons or ()),
                distinct_codes(answer["warnings"]),
                answer["explainer"]["exact"],
                answer["prediction"],
                answer["probability"],
                answer["base_value"],
            )
        )
        # All the records of a version list its players and its features in one order.
        self._players = self._players or list(answer["phi"])
        self._phi.extend(answer["phi"].values())
        self._values.extend(answer["values"].values())

    def table(self) -> pa.Table:
        common = dict(zip(COMMON, zip(*self._common, strict=True), strict=True))
        phi = np.array(self._phi, float).reshape(-1, len(self._players))
        return make_table(common, self._players, phi, self._features, self._values)


def table_of(result: "Explanations") -> pa.Table:
    """The table of rows that were explained in this process. They have no time and no outcome."""
    count, warnings = len(result), result.warnings
    reasons = result.reasons or [[]] * count
    common: dict[str, Any] = {name: [None] * count for name in COMMON} | {
        "position": np.arange(count),
        "time": ["1970-01-01T00:00:00.000Z"] * count,
        "basis": [
            orjson.dumps((0, None, "", result.scale, result.unit, target)).decode()
            for target in result.target
        ],
        "reasons": [*map(distinct_codes, reasons)],
        "warnings": [[each.code for each in warnings.get(row, ())] for row in range(count)],
        "exact": result.exact,
        "prediction": result.prediction,
        "base_value": result.base_value,
    }
    if result.probability is not None:
        common["probability"] = result.probability
    values = [cell for row in result.values for cell in row]
    table = make_table(common, result.players, result.phi, result.signature.features, values)
    return encoded(table.filter([row not in result.errors for row in range(count)]))


def make_table(
    common: Mapping[str, Any],
    players: Sequence[str],
    phi: Any,
    features: Sequence[Feature],
    values: list[Cell],
) -> pa.Table:
    """Build the Arrow table of some decisions. `values` has all their cells, row after row."""
    columns = {name: pa.array(common[name], kind) for name, kind in COMMON.items()}
    columns["time"] = columns["time"].cast(pa.timestamp("ms", "UTC")).cast(pa.int64())
    columns |= {PHI + player: pa.array(phi[:, place]) for place, player in enumerate(players)}
    for place, feature in enumerate(features):
        cells = values[place :: len(features)]
        columns[VALUE + feature.name] = (
            pa.array(np.array(cells, float), from_pandas=True)
            if feature.type == "number"
            else pa.array([None if cell is None else as_text(cell) for cell in cells], pa.string())
        )
    return pa.table(columns)


def distinct_codes(entries: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """The codes of some reasons or warnings, each once."""
    return tuple({each["code"]: 0 for each in entries})


def as_text(label: Cell) -> str:
    """A label as JSON spells it, without quotes."""
    return label if isinstance(label, str) else str(label).lower().removesuffix(".0")


def encoded(table: pa.Table) -> pa.Table:
    """The table in one chunk, with each column of text as codes for the texts that it has."""
    columns = [
        column.cast(pa.string()).combine_chunks().dictionary_encode()
        if pa.types.is_string(column.type) or pa.types.is_dictionary(column.type)
        else column.combine_chunks()
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)


def names(table: pa.Table, prefix: str) -> list[str]:
    """The players, for `PHI`, or the features, for `VALUE`."""
    return [name[len(prefix) :] for name in table.column_names if name.startswith(prefix)]


def codes(column: Any) -> tuple[Integers, list[Any]]:
    """A code for each row, and the value that each code stands for. The last is None."""
    coded = pc.dictionary_encode(column).combine_chunks()
    labels = [*coded.dictionary.to_pylist(), None]
    return coded.indices.fill_null(len(labels) - 1).to_numpy().astype(np.int64), labels


def label(table: pa.Table, kind: str, name: str) -> Any:
    """Each row's value of one of its `tags`, or of its `protected` attributes."""
    found = []
    for maps in table[kind].chunks:  # Arrow's own `map_lookup` takes several times as long
        offsets = maps.offsets.to_numpy()
        keys = maps.keys.slice(offsets[0], offsets[-1] - offsets[0])
        hits = np.flatnonzero(pc.equal(keys, name).to_numpy(zero_copy_only=False))
        entries = np.full(len(maps), -1)
        entries[np.repeat(np.arange(len(maps)), np.diff(offsets))[hits]] = hits + offsets[0]
        found.append(maps.items.take(pa.array(entries, mask=entries < 0)))
    return pa.chunked_array(found, pa.string())


def read_basis(text: str) -> Basis:
    return Basis(**dict(zip(Basis.model_fields, orjson.loads(text), strict=True)))


def period(cohort: Cohort) -> tuple[int, int]:
    """The cohort's first millisecond, and the one after its last."""
    start, stop = (
        default
        if moment is None
        else -((_EPOCH - moment.replace(tzinfo=moment.tzinfo or UTC)) // timedelta(milliseconds=1))
        for moment, default in ((cohort.since, -(2**62)), (cohort.until, 2**62))
    )
    return start, stop


def select(table: pa.Table, cohort: Cohort) -> pa.Table:
    """The rows that belong to a cohort, whose `version` must be a number if it has one."""
    start, stop = period(cohort)
    time = table["time"].to_numpy()
    keep = (time >= start) & (time < stop)

    basis, texts = codes(table["basis"])
    keep &= np.array([_has_basis(cohort, read_basis(text)) for text in texts[:-1]], bool)[basis]
    equalities = [
        *((table[name], getattr(cohort, name)) for name in ("outcome", "batch")),
        *((label(table, "tags", name), text) for name, text in cohort.tags.items()),
        *((label(table, "protected", name), text) for name, text in cohort.protected.items()),
    ]
    for column, wanted in equalities:
        if wanted is not None:
            keep &= pc.equal(column, wanted).fill_null(False).to_numpy()
    for name, wanted in (("reasons", cohort.reason), ("warnings", cohort.warning)):
        if wanted is not None:
            is_wanted = pc.equal(pc.list_flatten(table[name]), wanted)
            has_code = np.zeros(len(table), bool)
            has_code[pc.list_parent_indices(table[name]).filter(is_wanted).to_numpy()] = True
            keep &= has_code
    return table if keep.all() else table.filter(keep)


def _has_basis(cohort: Cohort, basis: Basis) -> bool:
    return (
        cohort.version in (None, str(basis.version))
        and cohort.background in (None, basis.background, basis.background_sha256)
        and cohort.scale in (None, basis.scale)
        and (cohort.target is None or as_text(cohort.target) == as_text(basis.target))
    )
