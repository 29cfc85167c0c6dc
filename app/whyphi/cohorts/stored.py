"""Stored records become the tables of `columns`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from whyphi.cohorts.columns import COMMON, distinct_codes, encoded, make_table, tables_by_version
from whyphi.records.record import FLOAT, Packed, PayloadReader, Shared, is_packed, unpack
from whyphi.schemas.base import Cell
from whyphi.schemas.signature import Feature
from whyphi.store.ids import created_at, request_id_of

STORED_COLUMNS = ("position", "version", "id", "decision_hash", "payload")
# Records from before repeats were marked keep their decision's hash here, to find their repeats.
UNMARKED = "unmarked_decision"


def version_tables(
    reader: PayloadReader,
    stored: Iterable[Sequence[Any]],
    features: Mapping[int, Sequence[Feature]],
) -> dict[int, pa.Table]:
    """By version, the explanations among `stored` that are not marked as repeats.

    Each is its `STORED_COLUMNS`. The tables also have the column `UNMARKED`.
    """
    packed: dict[int, list[tuple[int, str, Packed]]] = defaultdict(list)
    unmarked: dict[int, bytes | None] = {}

    def parsed() -> Iterator[tuple[int, int, Any]]:
        """The JSON payloads, one at a time. Packed ones are set aside."""
        for position, version, record_id, decision_hash, payload in stored:
            if not is_packed(payload):
                content = orjson.loads(payload)
                if "repeat_of" not in content["answer"]:
                    unmarked[position] = decision_hash
                yield version, position, content
            elif (row := unpack(payload)).repeat_of is None:
                packed[version].append((position, record_id, row))

    tables = tables_by_version(parsed(), features)
    for version, table in tables.items():
        hashes = pa.array(map(unmarked.get, table["position"].to_pylist()), pa.binary())
        tables[version] = table.append_column(UNMARKED, hashes)
    for version, found in packed.items():
        positions, ids, rows = zip(*found, strict=True)
        table = encoded(_packed_table(positions, ids, rows, reader.shared, features[version]))
        table = table.append_column(UNMARKED, pa.nulls(len(table), pa.binary()))
        if version in tables:
            table = encoded(pa.concat_tables([tables[version], table])).sort_by("position")
        tables[version] = table
    return tables


def _packed_table(
    positions: Sequence[int],
    ids: Sequence[str],
    rows: Sequence[Packed],
    shared: Callable[[bytes], Shared],
    features: Sequence[Feature],
) -> pa.Table:
    """The table that `TableBuilder` would make of these records, built a column at a time."""

    @cache
    def of_request(prefix: str, digest: bytes) -> tuple[str, str | None]:
        request_id = request_id_of(prefix + "000000")
        return created_at(request_id), request_id if shared(digest).is_batch else None

    @cache
    def basis(digest: bytes, target: Cell, inline: str | None) -> str:
        labels = shared(digest)
        background = labels.background or {"name": None, "sha256": inline}
        fields = (labels.model["version"], background["name"], background["sha256"])
        return orjson.dumps((*fields, labels.scale, labels.unit, target)).decode()

    requests = [of_request(each[:-6], row.shared) for each, row in zip(ids, rows, strict=True)]
    common = {
        "position": positions,
        "time": [row.decided_at or made for row, (made, _) in zip(rows, requests, strict=True)],
        "basis": [
            basis(row.shared, row.target, row.background["sha256"] if row.background else None)
            for row in rows
        ],
        "batch": [batch for _, batch in requests],
        "tags": [row.tags or None for row in rows],
        "reasons": [distinct_codes(row.reasons) if row.reasons else () for row in rows],
        "warnings": [distinct_codes(row.warnings) if row.warnings else () for row in rows],
    }
    common |= {key: [*map(attrgetter(key), rows)] for key in COMMON.keys() - common.keys()}
    phi = np.frombuffer(b"".join(map(attrgetter("phi"), rows)), FLOAT).reshape(len(rows), -1)
    values = [*chain.from_iterable(map(attrgetter("values"), rows))]
    return make_table(common, shared(rows[0].shared).players, phi, features, values)
