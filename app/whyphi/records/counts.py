"""How much this process has explained and recorded, for its metrics."""

import collections
from collections.abc import Iterable

import orjson
from prometheus_client import Counter

from whyphi.records.record import Record

EXPLANATIONS = Counter(
    "whyphi_explanations", "Rows explained and recorded.", ["explainer"], registry=None
)
EVALUATIONS = Counter(
    "whyphi_evaluations", "Model rows evaluated for them.", ["explainer"], registry=None
)

_WITHOUT_EVALUATIONS = ("tree", "linear")


def explainer_of(record: Record) -> str | None:
    return record.method and record.method.partition("/")[0]


def count_committed(records: Iterable[Record]) -> None:
    rows = collections.Counter[str]()
    for record in records:
        if explainer := explainer_of(record):
            rows[explainer] += 1
            # Beside any other explainer's work, reading the payload costs nothing.
            if explainer not in _WITHOUT_EVALUATIONS:
                label = orjson.loads(record.payload)["answer"]["explainer"]
                EVALUATIONS.labels(explainer).inc(label["evaluations"])
    for explainer, count in rows.items():
        EXPLANATIONS.labels(explainer).inc(count)
